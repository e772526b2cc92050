"""Past a bound callers are refused, a flood before others, and what was accepted still happens.

A stalled disk holds the accepted calls in flight, so that no test depends on speed.
"""

import asyncio
import sys

import pytest
from temporalio.client import Client
from temporalio.service import RPCError

from helpers.by_hand import Hand, finish, payloads
from helpers.faults import connect, disk_is, on_faulty_disk, wait_until_closed
from helpers.support import eventually, refused

pytestmark = [
    pytest.mark.outlast_only("its limits have other names"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD"),
]


async def outcome(call):
    try:
        await call
    except RPCError as error:
        return error.status.name
    return "OK"


async def barrier(hand):
    """Needs no disk, and follows the earlier calls on the same connection."""
    await asyncio.sleep(0.1)
    assert await Hand(hand.client, "nobody", namespace=hand.namespace).is_gone()


@pytest.mark.parametrize(
    ("limits", "size", "accepted"),
    [
        ({"namespace_calls_at_once": 4, "namespace_calls_in_line": 6}, 0, 10),
        # Each is counted three times, and starts may take a third.
        ({"working_calls_bytes": 10_000_000}, 100_000, 11),
    ],
)
async def test_a_flood_of_starts_is_refused_before_reports_and_other_namespaces(
    tmp_path, limits, size, accepted
):
    with on_faulty_disk(tmp_path, {f"limits.{name}": value for name, value in limits.items()}) as server:
        client = await Client.connect(server.address)
        quiet, working = await Hand(client, "w", namespace="quiet").register(), Hand(client, "working")
        await working.start()
        task = await working.poll()
        flood, fields = [Hand(client, f"flood-{n}") for n in range(50)], {"input": payloads("x" * size)}
        with disk_is(server, "stalled"):
            starts = [asyncio.create_task(outcome(hand.start(**fields))) for hand in flood[:accepted]]
            await barrier(quiet)
            # Until half a second has passed it is only a burst.
            await asyncio.sleep(1)
            for hand in flood[accepted:]:
                with refused("RESOURCE_EXHAUSTED", "overloaded"):
                    await hand.start(**fields)
            others = asyncio.gather(working.complete(task, finish("x" * size)), quiet.start(**fields))
            await barrier(quiet)
        await others
        assert await asyncio.gather(*starts) == ["OK"] * accepted
        assert [await hand.is_gone() for hand in flood] == [False] * accepted + [True] * (50 - accepted)


async def test_calls_that_wait_keep_no_work_out(tmp_path):
    settings = {"limits.namespace_calls_at_once": 1, "limits.waiting_calls_bytes": 200_000}
    with on_faulty_disk(tmp_path, settings) as server:
        client = await Client.connect(server.address)
        hand = Hand(client, "w")
        await hand.start()
        update = asyncio.create_task(outcome(hand.update("u")))
        read = {"execution": hand.execution, "wait_new_event": True, "history_event_filter_type": 2}
        await eventually(hand.describe, lambda run: run.workflow_execution_info.state_transition_count > 1)
        waits = [
            asyncio.create_task(outcome(hand.call("get_workflow_execution_history", **read)))
            for _ in range(50)
        ]
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        assert {each.result() for each in done} == {"RESOURCE_EXHAUSTED"}
        await Hand(client, "other").begin(finish())
        assert not update.done()
        await hand.terminate()
        assert {*await asyncio.gather(update, *waits)} == {"OK", "RESOURCE_EXHAUSTED", "NOT_FOUND"}


async def test_callers_that_give_up_cannot_pile_up_commits(tmp_path):
    with on_faulty_disk(tmp_path, {"limits.uncommitted_bytes": 250_000}) as server:
        client = await Client.connect(server.address)
        hand = Hand(client, "w")
        await hand.start()
        with disk_is(server, "stalled"):
            for _ in range(20):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(hand.signal("s", input=payloads("x" * 100_000)), 0.05)
            # A new connection, to be sure that the server has heard of the last caller's going.
            await Client.connect(server.address)
        assert len(await hand.events("WorkflowExecutionSignaled")) <= 4
        await hand.signal("s")


async def test_a_connection_too_many_is_closed(tmp_path):
    with on_faulty_disk(tmp_path, {"limits.connections": 3}) as server:
        hand = Hand(await Client.connect(server.address), "w")
        with connect(server), connect(server), connect(server) as extra:
            extra.settimeout(20)
            wait_until_closed(extra)
            await hand.begin(finish())
