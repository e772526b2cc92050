"""The store's file and its log are backed up, restored, parted and searched, as operators do."""

import asyncio
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from temporalio.client import Client
from temporalio.service import RPCError

from helpers import servers
from helpers.by_hand import Hand, finish, payloads
from helpers.faults import disk_is, on_faulty_disk
from helpers.servers import run_outlast
from helpers.support import PATIENCE_S, eventually, refused, seconds

pytestmark = pytest.mark.outlast_only("these are Outlast's own file and commands")


async def start_many(server, prefix, count, **fields):
    client = await Client.connect(server.address)
    hands = [Hand(client, f"{prefix}{number}") for number in range(count)]
    await asyncio.gather(*(hand.start(**fields) for hand in hands))
    return hands


def stop(server):
    server.process.terminate()
    assert server.process.wait(PATIENCE_S) == 0


def log_of(store):
    return store.with_name(f"{store.name}-wal")


def assert_refused(server, words):
    """By each command, which leaves the file and its log as they were."""
    files = [file for file in (server.store, log_of(server.store)) if file.exists()]
    before = [file.read_bytes() for file in files]
    copy = [servers.OUTLAST, "copy", "--from", server.store, "--to", server.store.with_name("refused.db")]
    for argv in server.check, copy, server.argv:
        ended = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE_S)
        assert ended.returncode == 1 and words in ended.stderr, ended
    assert [file.read_bytes() for file in files] == before


async def by_outlast_copy(server, backup):
    await run_outlast("copy", "--from", server.store, "--to", backup)


async def by_cp_after_a_stop(server, backup):
    stop(server)
    shutil.copy(server.store, backup)
    server.start()


async def by_sqlite_backup(server, backup):
    with closing(sqlite3.connect(server.store)) as source, closing(sqlite3.connect(backup)) as target:
        source.backup(target)


async def by_vacuum_into(server, backup):
    with closing(sqlite3.connect(server.store)) as source:
        source.execute("VACUUM INTO ?", [str(backup)])


@pytest.mark.parametrize("back_up", [by_outlast_copy, by_cp_after_a_stop, by_sqlite_backup, by_vacuum_into])
async def test_an_old_log_beside_a_restored_file_is_refused(tmp_path, back_up):
    with servers.outlast(tmp_path) as server:
        await start_many(server, "before", 3)
        await back_up(server, tmp_path / "backup.db")
        await start_many(server, "after", 20)
        server.kill()
        shutil.copy(tmp_path / "backup.db", server.store)
        assert_refused(server, "is of another store")

        log_of(server.store).unlink()
        server.start()
        assert (await (await Client.connect(server.address)).count_workflows()).count == 3


async def test_a_file_without_its_log_is_refused_and_an_idle_one_lacks_nothing(tmp_path):
    with servers.outlast(tmp_path) as server:
        await start_many(server, "w", 100)
        # An idle log holds one page, of 16 KiB.
        await eventually(
            lambda: asyncio.to_thread(log_of(server.store).stat), lambda log: log.st_size < 2**15
        )
    (tmp_path / "taken").mkdir()
    taken = servers.outlast(tmp_path / "taken")
    shutil.copy(server.store, taken.store)
    assert_refused(taken, "-wal file is missing")

    await run_outlast("copy", "--without-wal", "--from", taken.store, "--to", tmp_path / "saved.db")
    assert "100 runs match" in await run_outlast("check", "--store", tmp_path / "saved.db")
    shutil.copy(log_of(server.store), log_of(taken.store))
    assert "100 runs match" in await run_outlast("check", "--store", taken.store)


async def test_a_backup_that_met_a_checkpoint_is_told_how_to_open(tmp_path):
    with servers.outlast(tmp_path) as server:
        await start_many(server, "w", 10)
        await by_sqlite_backup(server, backup := tmp_path / "backup.db")
    # The mark is odd during a checkpoint.
    with backup.open("r+b") as file:
        file.seek(51)
        file.write(b"\x01")
    assert "backup by `sqlite3` can show this" in await run_outlast("check", "--store", backup, status=1)
    await run_outlast("copy", "--without-wal", "--from", backup, "--to", tmp_path / "saved.db")
    assert "10 runs match" in await run_outlast("check", "--store", tmp_path / "saved.db")


async def test_a_log_that_sqlite_has_taken_in_is_not_missed(tmp_path):
    with servers.outlast(tmp_path) as server:
        await start_many(server, "w", 10)
        server.kill()
        with closing(sqlite3.connect(server.store)) as shell:
            shell.execute("SELECT count(*) FROM machines")
        assert not log_of(server.store).exists()
        assert "10 runs match" in await run_outlast("check", "--store", server.store)


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD and /proc")
async def test_writes_stop_while_the_file_cannot_be_synced(tmp_path):
    with on_faulty_disk(tmp_path) as server:
        client, accepted = await Client.connect(server.address), 0
        with disk_is(server, "flawed"):
            with pytest.raises(RPCError, match="cannot be copied into the store's file: disk I/O error"):
                # Twice what makes a checkpoint due.
                while accepted < 32:
                    await Hand(client, f"w{accepted}").start(input=payloads("x" * 1_000_000))
                    accepted += 1
            with refused("UNAVAILABLE", "writes have stopped"):
                await Hand(client, "small").start()
            assert "writes have stopped" in server.log.read_text()
            server.kill()
        server.start()
        client = await Client.connect(server.address)
        await Hand(client, "small").start()
        assert (await client.count_workflows()).count == accepted + 1


async def test_what_was_deleted_is_not_in_the_file(tmp_path):
    async def begin(number, size):
        hand = Hand(client, f"w{number}")
        await hand.start(input=payloads(f"<{number}>" * size), memo={"fields": {f"<{number}>": {}}})
        return hand

    def numbers_in_the_files():
        stored = b"".join(file.read_bytes() for file in tmp_path.glob("outlast.db*"))
        return [number for number in range(len(hands)) if f"<{number}>".encode() in stored]

    async def delete(hands):
        for hand in hands:
            await hand.call("delete_workflow_execution", workflow_execution=hand.execution)
        for hand in hands:
            await eventually(hand.is_gone)

    with servers.outlast(tmp_path) as server:
        client = await Client.connect(server.address)
        hands = await asyncio.gather(*(begin(number, [1, 100, 5000][number % 3]) for number in range(60)))
        # More than one commit erases.
        for _ in range(6):
            await hands[59].signal("large", input=payloads("<59>" * 250_000))
        stop(server)
        server.start()
        await delete(hands[1::2])
        stop(server)
        assert numbers_in_the_files() == list(range(0, 60, 2))

        server.start()
        await delete(hands[2::2])
        await eventually(lambda: asyncio.to_thread(numbers_in_the_files), lambda numbers: numbers == [0])


@pytest.mark.parametrize("kind", ["file", "postgres"])
async def test_looking_at_an_old_backup_does_not_erase_it(tmp_path, request, kind):
    async def close_both(hand):
        await hand.begin(finish())
        activity = {"activity_id": hand.id, "activity_type": {"name": "A"}, "task_queue": hand.queue}
        await hand.call("start_activity_execution", **activity, start_to_close_timeout=seconds(60))
        await hand.call("terminate_activity_execution", activity_id=hand.id)

    async def counts(hand):
        methods = "count_workflow_executions", "count_activity_executions"
        return [(await hand.call(method)).count for method in methods]

    backup = tmp_path / "backup.db" if kind == "file" else request.getfixturevalue(kind).fresh()
    settings = {"limits.retention_seconds_min": 1}
    with servers.outlast(tmp_path, settings) as server:
        hand = await Hand(await Client.connect(server.address), "old", "brief").register(retention_s=5)
        await close_both(hand)
    await run_outlast("copy", "--from", server.store, "--to", backup)
    await asyncio.sleep(6)
    with servers.outlast(tmp_path, settings, url=str(backup)) as server:
        hand = Hand(await Client.connect(server.address), "new", "brief")
        await close_both(hand)
        # What closes now expires as usual, and later than the old ones were due.
        await eventually(hand.is_gone)
        await eventually(lambda: counts(hand), lambda found: found == [1, 1])
        assert not await Hand(hand.client, "old", "brief").is_gone()
