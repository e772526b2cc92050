"""A store that loses its last commits, beneath a real worker that keeps its cache."""

import asyncio
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest
from temporalio import workflow
from temporalio.client import Client

from helpers import servers
from helpers.by_hand import Hand
from helpers.clusters import ALL_ROLES, Cluster, Node
from helpers.databases import PASSWORD, USER, Postgres, find
from helpers.replicas import Standby
from helpers.servers import run_outlast
from helpers.support import PATIENCE_S, eventually, refused, running, seconds, worker

pytestmark = pytest.mark.outlast_only("it is about Outlast's own stores")

QUICK = {"lease_seconds": 3}
# Stops PostgreSQL so that it needs no recovery, which syncs every file.
ORDERLY = signal.SIGINT


@workflow.defn
class Total:
    """Sums its signals, until one is 2."""

    def __init__(self) -> None:
        self.amounts: list[int] = []

    @workflow.run
    async def run(self) -> int:
        await workflow.wait_condition(lambda: 2 in self.amounts)
        return sum(self.amounts)

    @workflow.signal
    def add(self, amount: int) -> None:
        self.amounts.append(amount)

    @workflow.query
    def total(self) -> int:
        return sum(self.amounts)


class Totals:
    """A few workflows, so that every node has some."""

    async def begin(self, client):
        options = {"task_queue": "q", "task_timeout": seconds(5)}
        self.handles = [await client.start_workflow(Total.run, id=f"t{n}", **options) for n in range(4)]
        await self.add(1)
        return self

    async def add(self, amount):
        """Returns once the worker has seen it."""
        for handle in self.handles:
            await handle.signal(Total.add, amount)
            await handle.query(Total.total)

    async def finish(self):
        for handle in self.handles:
            await handle.signal(Total.add, 2)
        return await asyncio.wait_for(asyncio.gather(*(it.result() for it in self.handles)), PATIENCE_S)


@pytest.fixture
def primary():
    for database in running(Postgres):
        database.crash_signal = ORDERLY
        yield database


def errors(*nodes):
    return "".join(line for node in nodes for line in node.log.read_text().splitlines() if "ERROR" in line)


async def until_ready(node):
    await eventually(lambda: asyncio.to_thread(node.status_of, "/ready"), lambda status: status == 200)


@pytest.mark.parametrize("nodes_restart", [False, True])
async def test_an_asynchronous_replica_is_promoted(primary, tmp_path, nodes_restart):
    url = primary.fresh()
    with Standby(primary) as standby, Cluster(tmp_path, url, [ALL_ROLES] * 2, QUICK) as cluster:
        client = await Client.connect(cluster.address)
        async with worker(client, "q", Total):
            totals = await Totals().begin(client)
            await asyncio.to_thread(standby.catch_up)
            await asyncio.to_thread(standby.cut_off)
            await totals.add(100)
            await Hand(client, "", "lost").register()
            if nodes_restart:
                cluster.kill()
            standby.crash_signal = ORDERLY
            await asyncio.to_thread(standby.take_over)
            if nodes_restart:
                await asyncio.to_thread(cluster.start)
            await until_ready(cluster.nodes[0])
            untouched = totals.handles.pop()
            assert await totals.finish() == [3] * 3
            assert await untouched.query(Total.total) == 1
        assert "lost commits" in errors(*cluster.nodes)

        for node in cluster.nodes:
            await until_ready(node)
            client = await Client.connect(node.address)
            with refused("NOT_FOUND"):
                await Hand(client, "", "lost").call("describe_namespace")
            for number in range(4):
                await Hand(client, f"{node.address}-{number}").start()
        assert (await client.count_workflows()).count == 4 + 2 * 4


async def test_keys_that_were_reserved_in_lost_commits_are_not_used(primary, tmp_path):
    """The database would give them to another node too."""
    url = primary.fresh()
    with Standby(primary) as standby, Node(tmp_path, url, ALL_ROLES, QUICK) as node:
        node.stop()
        await asyncio.to_thread(standby.catch_up)
        await asyncio.to_thread(standby.cut_off)
        await asyncio.to_thread(node.start)
        await Hand(await Client.connect(node.address), "lost").start()
        standby.crash_signal = ORDERLY
        await asyncio.to_thread(standby.take_over)
        # The node may still read as ready on its old lease, so the start must be retried, as the SDK does.
        client = await Client.connect(node.address)
        await client.start_workflow("ByHand", id="kept", task_queue="kept")
        # A count moves the run from the log to the tables.
        assert (await client.count_workflows()).count == 1
        unreserved = "SELECT count(*) FROM outlast_machines, outlast_store WHERE machine > last_key"
        assert standby.sql(unreserved, url.rsplit("/", 1)[1]) == "0"


@pytest.mark.parametrize("node_stays_up", [True, False])
async def test_a_database_is_put_back_from_a_snapshot_of_its_disk(primary, tmp_path, node_stays_up):
    """Nothing in the database shows it. A node that stays up notices, and otherwise it takes a command."""
    url, data, snapshot = primary.fresh(), primary.folder / "data", primary.folder / "snapshot"

    def take_snapshot():
        primary.kill()
        primary.run("cp", "-a", str(data), str(snapshot))
        primary.start()

    def put_back():
        primary.kill()
        shutil.rmtree(data)
        snapshot.rename(data)
        primary.start()

    with Node(tmp_path, url, ALL_ROLES, QUICK) as node:
        client = await Client.connect(node.address)
        async with worker(client, "q", Total):
            totals = await Totals().begin(client)
            await asyncio.to_thread(take_snapshot)
            await until_ready(node)
            await totals.add(100)
            assert "lost commits" not in errors(node)
            if not node_stays_up:
                node.kill()
            await asyncio.to_thread(put_back)
            if not node_stays_up:
                assert "restored" in await run_outlast("cluster", "mark-restored", "--store", url)
                await asyncio.to_thread(node.start)
            await until_ready(node)
            assert await totals.finish() == [3] * 4
        assert ("lost commits" in errors(node)) == node_stays_up


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
async def test_a_dump_is_restored_while_no_node_runs(kind, request, tmp_path):
    database = request.getfixturevalue(kind)
    url = database.fresh()
    name = url.rsplit("/", 1)[1]
    if kind == "postgres":
        dump = [find("pg_dump"), "--clean", url]
        load = [find("psql"), "-Xq", "-v", "ON_ERROR_STOP=1", url]
    else:
        login = f"--no-defaults -h 127.0.0.1 -P {database.port} -u {USER} -p{PASSWORD}".split()
        dump = [find("mysqldump"), *login, "--single-transaction", "--set-gtid-purged=OFF", name]
        load = [find("mysql"), *login, name]

    with Node(tmp_path, url, ALL_ROLES, QUICK) as node:
        client = await Client.connect(node.address)
        async with worker(client, "q", Total):
            totals = await Totals().begin(client)
            backup = await asyncio.to_thread(subprocess.check_output, dump)
            await totals.add(100)
            node.kill()
            # MySQL gives a table's time of creation to the second, and these tables may be younger than that.
            await asyncio.sleep(1)
            await asyncio.to_thread(subprocess.run, load, input=backup, check=True, capture_output=True)
            await asyncio.to_thread(node.start)
            assert await totals.finish() == [3] * 4
        assert "lost commits" in errors(node)


@pytest.mark.parametrize("keeps_lock_file", [True, False])
async def test_a_file_that_sqlite_restored_is_noticed_or_else_marked(tmp_path, keeps_lock_file):
    def back_up(source, target):
        with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
            old.backup(new)

    with servers.outlast(tmp_path) as server:
        client = await Client.connect(server.address)
        async with worker(client, "q", Total):
            totals = await Totals().begin(client)
            back_up(server.store, tmp_path / "backup.db")
            await totals.add(100)
            server.process.terminate()
            await asyncio.to_thread(server.process.wait)
            back_up(tmp_path / "backup.db", server.store)
            if not keeps_lock_file:
                (tmp_path / "outlast.db-lock").unlink()
                await run_outlast("cluster", "mark-restored", "--store", server.store)
            await asyncio.to_thread(server.start)
            assert await totals.finish() == [3] * 4
        assert ("lost commits" in errors(server)) == keeps_lock_file
    assert "cannot open" in await run_outlast(
        "cluster", "mark-restored", "--store", tmp_path / "no", status=1
    )
    assert not (tmp_path / "no").exists()


def test_a_node_runs_on_a_database_that_withholds_its_timeline(postgres, tmp_path):
    url = postgres.fresh()
    name = url.rsplit("/", 1)[1]
    postgres.sql(f"CREATE USER {name} PASSWORD '{PASSWORD}'; ALTER DATABASE {name} OWNER TO {name}")
    postgres.sql("REVOKE EXECUTE ON FUNCTION pg_control_system FROM PUBLIC", name)
    with Node(tmp_path, url.replace(f"{USER}:", f"{name}:"), ALL_ROLES, {}) as node:
        assert errors(node) == ""
