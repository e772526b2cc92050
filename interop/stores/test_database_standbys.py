"""A commit is acknowledged only once the database's synchronous standby has it."""

import asyncio

import pytest
from temporalio.client import Client

from helpers import servers
from helpers.by_hand import Hand
from helpers.databases import PASSWORD, USER, Postgres
from helpers.replicas import Standby, configure
from helpers.servers import run_outlast
from helpers.support import eventually, running

pytestmark = pytest.mark.outlast_only("these are Outlast's own stores")

# The node stays in touch while the database holds up its renewals.
LONG_LEASE = {"lease_seconds": 120}
# The one workflow of a test, in the log or in the tables.
STORED = """SELECT (SELECT count(*) FROM outlast_log) + count(*) FROM outlast_machines WHERE name = 'paid'"""


@pytest.fixture
def primary():
    yield from running(Postgres)


async def begin_start(server, workflow_id, has_reached_database):
    """Gives a start that the database has, and that has had the time to be acknowledged."""
    start = asyncio.create_task(Hand(await Client.connect(server.address), workflow_id).start())
    await eventually(lambda: asyncio.to_thread(has_reached_database), lambda has: has or start.done())
    await asyncio.wait([start], timeout=3)
    return start


@pytest.mark.parametrize(
    "settings",
    [
        {"statement_timeout": "1s"},
        {"statement_timeout": "1s", "client_min_messages": "error"},
        {"synchronous_commit": "local"},
    ],
    ids=" ".join,
)
async def test_a_start_waits_for_the_standby(primary, tmp_path, settings):
    def has_begun_to_commit():
        waits = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query LIKE 'CALL%'"
        return primary.sql(waits) != "0" or primary.sql(STORED, "fresh_1") == "1"

    server = servers.outlast(tmp_path, LONG_LEASE, url=primary.fresh())
    with Standby(primary, synchronous=True) as standby, server:
        for setting, value in settings.items():
            configure(primary, setting, value)
        standby.cut_off()
        start = await begin_start(server, "paid", has_begun_to_commit)
        assert not start.done(), "it was answered, and the standby lacks it"

        standby.reconnect()
        await start
        standby.cut_off()
        standby.promote()
        assert standby.sql(STORED, "fresh_1") == "1"


def statuses_shown(mysql):
    return int(mysql.sql("SHOW GLOBAL STATUS LIKE 'Com_show_status'").split()[-1])


async def test_a_start_is_not_acknowledged_once_mysql_has_stopped_waiting(mysql, tmp_path):
    mysql.sql("INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'")
    try:
        url = mysql.fresh()
        with servers.outlast(tmp_path, LONG_LEASE, url=url) as server:
            # While the plugin is off, a commit does not ask for its status. A lease's renewal may.
            client, asked = await Client.connect(server.address), statuses_shown(mysql)
            for number in range(20):
                await Hand(client, f"w{number}").start()
            assert statuses_shown(mysql) - asked < 10
            # A count applies the log, whose rows would pass for the next start's.
            await client.count_workflows()

            mysql.sql(
                "SET GLOBAL rpl_semi_sync_source_timeout = 100, GLOBAL rpl_semi_sync_source_enabled = ON"
            )
            start = await begin_start(server, "paid", lambda: mysql.sql(STORED, url.split("/")[-1]) == "1")
            assert not start.done(), "it was answered, and no replica has it"
            assert "allow_unsynced=true" in server.log.read_text()

            mysql.sql("SET GLOBAL rpl_semi_sync_source_enabled = OFF")
            assert (await start).started
    finally:
        mysql.sql("UNINSTALL PLUGIN rpl_semi_sync_source")


async def test_a_url_with_several_hosts_follows_the_primary(primary, tmp_path):
    primary.fresh()
    with Standby(primary, synchronous=True) as standby:
        url = f"postgres://{USER}:{PASSWORD}@127.0.0.1:{standby.port},127.0.0.1:{primary.port}/fresh_1"
        with servers.outlast(tmp_path, url=url) as server:
            client = await Client.connect(server.address)
            await client.start_workflow("W", id="before", task_queue="q")
            primary.kill()
            refusal = await run_outlast("check", "--store", url, status=1)
            assert (
                f"{standby.port}: " in refusal and f"{primary.port}: " in refusal and PASSWORD not in refusal
            )

            standby.promote()
            await client.start_workflow("W", id="after", task_queue="q")
            assert "2 runs match" in await run_outlast("check", "--store", url)
