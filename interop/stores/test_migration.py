"""The migration from format 1, which adds checksums and index entries, as an operator meets it."""

import asyncio
import re
import signal
import sqlite3
import subprocess
import time
from contextlib import ExitStack, suppress
from functools import partial

import pytest
from temporalio.client import Client

from helpers.by_hand import Hand
from helpers.clusters import ALL_ROLES, Node
from helpers.commands import run
from helpers.servers import OUTLAST, ROOT
from helpers.support import PATIENCE_S
from upgrade.expected import Expected
from upgrade.sites import Sites
from upgrade.survey import compare, survey

pytestmark = pytest.mark.outlast_only("these are Outlast's stores")

DATABASES = ["postgres", "mysql"]
STORES = ["sqlite", *DATABASES]
# In the order of the migration's first steps, each with the column that gets a checksum.
TABLES = {"machines": "state", "patches": "bytes", "history": "events"}
# A transaction of the migration takes at most 1,000 rows, so each table needs several.
FILLERS = 5000
FIRST_FILLER = 1_000_000
CHECKSUM_BYTES = 4
MIGRATED = "the store has been migrated to format 2"


class OldStore:
    """The fixture of format 1, and a server for it whose clock stands where the release's stopped."""

    def __init__(self, kind, sites):
        fixture = ROOT / "interop/fixtures/format-1" / kind
        self.kind, self.server, self.expected = kind, sites.east, Expected.load(fixture)
        self.url, self.sql = self.server.data.url, self.server.data.sql
        self.server.data.load(fixture / "east")
        sites.set_clock(self.expected.stopped_at)

    def add_fillers(self):
        """Adds schedules that nothing leads to, each with one byte of state, of patch and of history."""
        digits = f"({' UNION ALL '.join(f'SELECT {digit} AS digit' for digit in range(10))})"
        numbers = (
            f"SELECT {FIRST_FILLER} + a.digit + 10 * b.digit + 100 * c.digit + 1000 * d.digit AS id"
            f" FROM {digits} a, {digits} b, {digits} c, {digits} d"
        )
        byte = self.literal(b"x")
        if self.kind == "sqlite":
            rows = {
                "machines": f"id, 1, 3, 'filler', 1, NULL, {byte}",
                "patches": f"(id << 24) + 1, {byte}",
                "history": f"(id << 24) + 1, 1, {byte}",
            }
        else:
            entity = "machine, namespace, kind, name, slot, version, state"
            rows = {
                f"outlast_machines ({entity})": f"id, 1, 3, 'filler', 0, 1, {byte}",
                "outlast_patches": f"id, 1, {byte}",
                "outlast_history": f"id, 1, 1, 1, {byte}",
            }
        for table, row in rows.items():
            self.sql(
                f"INSERT INTO {table} SELECT {row} FROM ({numbers}) n WHERE id < {FIRST_FILLER + FILLERS}"
            )

    def literal(self, raw):
        return f"decode('{raw.hex()}', 'hex')" if self.kind == "postgres" else f"x'{raw.hex()}'"

    def rows_of(self, table, row_ids):
        """The SQL from FROM on. `row_ids` is a comparison, such as `= 0`."""
        if self.kind != "sqlite":
            return f"FROM outlast_{table} WHERE machine {row_ids}"
        return f"FROM {table} WHERE {'key' if table == 'machines' else 'id >> 24'} {row_ids}"

    def is_migrating(self):
        return self.sql(f"SELECT count(*) {self.rows_of('machines', '= 0')}") == "1"

    def count_fillers_with_one_checksum(self, table):
        rows = self.rows_of(table, f">= {FIRST_FILLER}")
        return int(self.sql(f"SELECT count(*) {rows} AND length({TABLES[table]}) = {1 + CHECKSUM_BYTES}"))

    def kill_server_when(self, holds):
        """The server runs only a moment between looks, so that it cannot finish unseen."""
        with self.server.log.open("a") as log:
            process = subprocess.Popen(self.server.argv, env=self.server.env, stdout=log, stderr=log)
        deadline = time.monotonic() + PATIENCE_S
        try:
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.005)
                process.send_signal(signal.SIGSTOP)
                # The server may have been stopped while it held the file's lock.
                with suppress(sqlite3.OperationalError):
                    if holds():
                        return
                process.send_signal(signal.SIGCONT)
        finally:
            process.kill()
            process.wait()
        pytest.fail(f"the migration did not get that far:\n{self.server.log.read_text()}")

    async def assert_shows_what_the_release_did(self, address):
        client = await Client.connect(address)
        compare(self.expected.surveys["east"], await survey(client))
        await assert_finds_runs_by_entries_of_format_2(client)

    def assert_fillers_have_one_checksum(self, scratch):
        for table in TABLES:
            assert self.count_fillers_with_one_checksum(table) == FILLERS, table
        # `check` reads only runs and activities, but `copy` verifies every checksum.
        run(OUTLAST, "copy", "--from", self.url, "--to", scratch / "verified.db")


async def assert_finds_runs_by_entries_of_format_2(client):
    async def listed(query):
        return list((await Hand(client, "").call("list_workflow_executions", query=query)).executions)

    runs = await listed("")
    assert {it.HasField("close_time") for it in runs} == {True, False}
    for one in runs:
        assert await listed(f"RunId = '{one.execution.run_id}'") == [one]
    for queue in {it.task_queue for it in runs}:
        assert await listed(f"TaskQueue = '{queue}'") == [it for it in runs if it.task_queue == queue]
    assert await listed("ORDER BY StartTime") == sorted(runs, key=lambda it: it.start_time.ToNanoseconds())


@pytest.fixture
def old(request, tmp_path):
    database = None if request.param == "sqlite" else request.getfixturevalue(request.param)
    with Sites(database, tmp_path) as sites:
        yield OldStore(request.param, sites)


def count_checked_runs(url):
    runs = int(run(OUTLAST, "check", "--store", url).split()[0])
    assert runs > 0
    return runs


@pytest.mark.parametrize("old", STORES, indirect=True)
async def test_a_migration_that_is_killed_goes_on_where_it_stopped(old, tmp_path):
    old.add_fillers()
    runs, copy = count_checked_runs(old.url), tmp_path / "copy.db"

    # At the start, and within each table.
    for point in [old.is_migrating, *(partial(old.count_fillers_with_one_checksum, it) for it in TABLES)]:
        old.kill_server_when(point)
        for command in [["check", "--store", old.url], ["copy", "--from", old.url, "--to", copy]]:
            assert "its migration has not finished; start a server" in run(OUTLAST, *command, status=1)
        assert not copy.exists()

    await old.server.open()
    await old.assert_shows_what_the_release_did(old.server.address)
    old.server.stop()

    log = old.server.log.read_text()
    progress = [(int(step), int(share)) for step, share in re.findall(r"step (\d) of 4 is about (\d+)%", log)]
    assert progress == sorted(progress)
    assert {step for step, _ in progress} >= {1, 2, 3}
    assert log.count(MIGRATED) == 1
    assert count_checked_runs(old.url) == runs
    old.assert_fillers_have_one_checksum(tmp_path)


@pytest.mark.parametrize("old", DATABASES, indirect=True)
async def test_nodes_that_start_together_migrate_once(old, tmp_path):
    old.add_fillers()
    runs = count_checked_runs(old.url)
    nodes = [Node(tmp_path, old.url, ALL_ROLES, {"cluster_name": "east"}) for _ in range(3)]

    with ExitStack() as stack:

        def start(node):
            node.env = old.server.env
            stack.enter_context(node)

        failures = await asyncio.gather(
            *(asyncio.to_thread(start, it) for it in nodes), return_exceptions=True
        )
        assert failures == [None] * len(nodes)
        await old.assert_shows_what_the_release_did(nodes[0].address)

    assert sum("migrating the store" in node.log.read_text() for node in nodes) > 1, "the nodes did not race"
    assert count_checked_runs(old.url) == runs
    old.assert_fillers_have_one_checksum(tmp_path)


@pytest.mark.parametrize("old", ["mysql"], indirect=True)
async def test_a_state_that_filled_its_column_gets_its_checksum(old):
    column_bytes, row = 3000, "WHERE name = 'Queued0'"

    def stored_bytes():
        return int(old.sql(f"SELECT length(state) FROM outlast_machines {row}"))

    def field_2(content):
        """Protobuf, for content whose length takes two bytes."""
        return bytes([0x12, len(content) & 0x7F | 0x80, len(content) >> 7]) + content

    # An origin with a long run id. The state's own origin comes later, and replaces it.
    padding = field_2(field_2(b"x" * (column_bytes - stored_bytes() - 6)))
    old.sql(f"UPDATE outlast_machines SET state = concat({old.literal(padding)}, state) {row}")
    assert stored_bytes() == column_bytes
    runs = count_checked_runs(old.url)

    await old.server.open()
    await old.assert_shows_what_the_release_did(old.server.address)
    old.server.stop()

    assert stored_bytes() == column_bytes + CHECKSUM_BYTES
    assert count_checked_runs(old.url) == runs


@pytest.mark.parametrize("old", STORES, indirect=True)
def test_a_copy_gets_checksums_and_leaves_the_original_as_it_is(old, tmp_path):
    def stored_bytes():
        return old.sql(f"SELECT sum(length(events)) {old.rows_of('history', '> 0')}")

    runs, before = count_checked_runs(old.url), stored_bytes()
    database = old.server.data.database
    for target in [tmp_path / "copy.db", *([database.fresh()] if database else [])]:
        run(OUTLAST, "copy", "--from", old.url, "--to", target)
        assert count_checked_runs(target) == runs
    assert stored_bytes() == before
