"""The real binary meets a bad disk, a lack of descriptors, a damaged store and bad clients."""

import asyncio
import gzip
import os
import resource
import socket
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing

import grpc
import pytest
from temporalio.api.workflowservice import v1 as service
from temporalio.client import Client

from helpers import servers
from helpers.by_hand import Hand, command, finish, payloads
from helpers.faults import (
    SERVICE,
    Deaf,
    connect,
    disk_is,
    nested,
    on_faulty_disk,
    peak_mib,
    wait_until_closed,
)
from helpers.support import eventually, refused, seconds

pytestmark = [
    pytest.mark.outlast_only("these are faults of Outlast's own process and file"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD, prlimit and /proc"),
]


async def hands(server, *ids, queue=""):
    client = await Client.connect(server.address)
    return [Hand(client, each, queue=queue) for each in ids]


async def logged(server, words):
    await eventually(lambda: asyncio.to_thread(server.log.read_text), lambda log: words in log)


async def count(hand):
    return (await hand.call("count_workflow_executions")).count


@pytest.mark.parametrize(("fault", "words"), [("full", "disk is full"), ("broken", "I/O error")])
async def test_a_bad_disk_refuses_writes_serves_reads_and_recovers(tmp_path, fault, words):
    with on_faulty_disk(tmp_path) as server:
        old, timed, new = await hands(server, "old", "timed", "new")
        await old.begin()
        await timed.begin(command("start_timer", timer_id="t", start_to_fire_timeout=seconds(2)))
        with disk_is(server, fault):
            # Too large for the room that an earlier failure may have left at the end of the log.
            for write in [new.start, lambda **fields: old.signal("lost", **fields)] * 30:
                with refused("UNAVAILABLE", words):
                    await write(input=payloads("x" * 100_000))
            assert (await old.kinds())[-1] == "WorkflowTaskCompleted"
            assert await new.is_gone() and await count(old) == 2
            if not await timed.events("TimerFired"):
                await logged(server, "cannot act on a deadline")
        await timed.event("TimerFired")
        await old.signal("kept")
        await new.begin(finish())
        assert server.log.read_text().count("a commit failed") <= 20

        server.restart()
        old, new = await hands(server, "old", "new")
        assert (await old.wait_for("WorkflowExecutionSignaled")).signal_name == "kept"
        await new.event("WorkflowExecutionCompleted")


async def test_connected_clients_are_served_when_descriptors_run_out(tmp_path):
    with servers.outlast(tmp_path) as server:
        crowd = await hands(server, *(f"w{number}" for number in range(20)))
        limit = len(os.listdir(f"/proc/{server.process.pid}/fd")) + 5
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
        with ExitStack() as hogs:
            for _ in range(20):
                hogs.enter_context(connect(server))
            await logged(server, "Too many open files")
            # At once, so that each of the store's connections has its first use now.
            await asyncio.gather(*(hand.begin(finish("x" * 200_000)) for hand in crowd))
            assert await asyncio.gather(*map(count, crowd)) == [20] * 20
        [late] = await hands(server, "late")
        await late.begin(finish())


def cut(size):
    return lambda store: os.truncate(store, size(store.stat().st_size))


def scribble(store):
    with store.open("r+b") as file:
        file.seek(100)
        file.write(b"\xff" * 1000)


@pytest.mark.parametrize(
    "damage",
    [
        cut(lambda size: size // 2),
        cut(lambda size: size - 100),
        cut(lambda size: size - 4096),
        cut(lambda _: 90),
        scribble,
    ],
)
async def test_a_damaged_store_is_refused_and_left_as_it_is(tmp_path, damage):
    server = servers.outlast(tmp_path)
    with server:
        await (await hands(server, "w"))[0].begin(input=payloads("x" * 200_000))
        server.process.terminate()
        server.process.wait()
    damage(server.store)
    before = server.store.read_bytes()
    for argv in [server.argv, server.check]:
        ended = subprocess.run(argv, capture_output=True, text=True, timeout=30)
        assert ended.returncode == 1 and str(server.store) in ended.stderr and "damaged" in ended.stderr
    assert server.store.read_bytes() == before


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE machines SET state = x'ff' WHERE key = ?",
        "UPDATE history SET events = x'ff' WHERE id >> 24 = ?",
    ],
)
async def test_unreadable_runs_stop_no_others(tmp_path, damage):
    server = servers.outlast(tmp_path)
    server.check = ()
    with server:
        *bad, good = await hands(server, *(f"bad{number}" for number in range(30)), "good", queue="shared")
        for hand in [*bad, good]:
            await hand.begin(hand.activity(schedule_to_close_timeout=seconds(600)))
        for hand in [*bad, good]:
            await hand.signal("s")
        # A list moves the runs from the log to the tables.
        assert await count(good) == 31
        server.kill()
        with closing(sqlite3.connect(server.store)) as store, store:
            keys = store.execute("SELECT key FROM machines WHERE name LIKE 'bad%'").fetchall()
            store.executemany(damage, keys)
            store.executemany("UPDATE machines SET wake_at_us = 1 WHERE key = ?", keys)
        server.start()
        bad, good = await hands(server, "bad0", "good", queue="shared")
        with refused("INTERNAL", "damaged"):
            await bad.call("get_workflow_execution_history_reverse", execution=bad.execution)

        async def good_task(method):
            def is_good(task):
                return task.workflow_execution.workflow_id == "good"

            return await eventually(lambda: good.call(method, task_queue=good.queue), is_good)

        await good_task("poll_activity_task_queue")
        timer = command("start_timer", timer_id="t", start_to_fire_timeout=seconds(1))
        await good.complete(await good_task("poll_workflow_task_queue"), timer)
        await good.event("TimerFired")
        log = server.log.read_text()
        assert "bad" in log and log.count("damaged") <= 45


async def test_a_client_that_never_reads_holds_little_and_is_cut_off(tmp_path):
    settings = {"limits.transfer_seconds": 2, "limits.transfers_bytes": 16 << 20}
    with servers.outlast(tmp_path, settings) as server:
        [hand] = await hands(server, "w")
        await hand.start(input=payloads("x" * 1_000_000))
        before = peak_mib(server)
        read = service.GetWorkflowExecutionHistoryRequest(namespace="default", execution=hand.execution)
        with Deaf(server) as deaf, connect(server) as mute:
            for _ in range(1000):
                deaf.call("GetWorkflowExecutionHistory", read.SerializeToString())
            await hand.decide(finish())
            wait_until_closed(deaf.socket)
            wait_until_closed(mute)
        assert peak_mib(server) - before < 400, "the answers come to 1,000 MB"
        assert len(await hand.kinds()) == 5


async def test_http_bodies_that_never_come_hold_nothing_and_are_cut_off(tmp_path):
    settings = {"limits.transfer_seconds": 2, "limits.transfers_bytes": 16 << 20}
    with servers.outlast(tmp_path, settings) as server, ExitStack() as stack:
        [hand] = await hands(server, "w")
        host, port = server.http_address.split(":")
        idlers = [stack.enter_context(socket.create_connection((host, int(port)))) for _ in range(40)]
        for idler in idlers:
            idler.sendall(
                b"POST /ui/default/sign-in HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4000000\r\n\r\n"
            )
        await hand.start(input=payloads("x" * 1_000_000))
        for idler in idlers:
            wait_until_closed(idler)


async def test_gzip_bombs_hold_little(tmp_path):
    with servers.outlast(tmp_path, {"limits.transfer_seconds": 2}) as server:
        [hand] = await hands(server, "w")
        before = peak_mib(server)
        large, small = gzip.compress(bytes(300_000_000)), gzip.compress(bytes(4_000_000))
        with Deaf(server) as deaf:
            deaf.call("StartWorkflowExecution", large, is_gzip=True)
            # Each is within the limit, and waits for an end that never comes.
            for method in ["StartWorkflowExecution", "NoSuchMethod"] * 125:
                deaf.call(method, small, is_gzip=True, ends=False)
            await hand.begin(finish())
            wait_until_closed(deaf.socket)
        assert peak_mib(server) - before < 200, "they unpack to 1,300 MB"


def raw_refusal(server, method, request):
    with (
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError) as raised,
    ):
        channel.unary_unary(f"{SERVICE}/{method}")(request, timeout=30)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return raised.value.details()


async def test_what_is_too_deep_or_too_many_is_refused_and_the_task_goes_on(server, hand):
    await hand.start()
    task = await hand.poll()
    token, failure = nested(1, task.task_token), b""
    for _ in range(10_000):
        failure = nested(4, failure)
    assert "recursion limit" in raw_refusal(server, "RespondWorkflowTaskFailed", token + nested(3, failure))
    empty_commands = nested(2, b"") * 2_000_000
    assert "65536 entries" in raw_refusal(server, "RespondWorkflowTaskCompleted", token + empty_commands)
    await hand.complete(task, finish())
