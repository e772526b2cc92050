"""The bound on the heartbeat details that one run keeps."""

import asyncio

import grpc
import pytest
from temporalio.api.workflowservice.v1 import RecordActivityTaskHeartbeatRequest, WorkflowServiceStub

from helpers.by_hand import payloads, values
from helpers.support import refused

pytestmark = pytest.mark.outlast_only("it terminates a run whose state passes 8 MB")

LARGE = "x" * 1_000_000
FITTING = 8


async def running_activities(hand, count):
    await hand.begin(*(hand.activity(activity_id=str(number)) for number in range(count)))
    return [await hand.poll_activity() for _ in range(count)]


async def test_details_past_the_bound_are_refused_and_nothing_else_is_lost(hand):
    *filling, late = await running_activities(hand, FITTING + 1)
    for task in filling:
        await hand.heartbeat(task, LARGE)
    await hand.heartbeat(late, "checkpoint")

    async def pending():
        described = await hand.describe()
        assert described.ByteSize() < 9 << 20
        return next(it for it in described.pending_activities if it.activity_id == late.activity_id)

    before = await pending()
    with refused("INVALID_ARGUMENT", "limits.pending_activities_bytes"):
        await hand.heartbeat(late, LARGE)
    after = await pending()
    assert values(after.heartbeat_details) == ["checkpoint"]
    assert after.last_heartbeat_time.ToNanoseconds() > before.last_heartbeat_time.ToNanoseconds()

    # Those that have room keep it, and give it back when they end.
    await hand.heartbeat(filling[0], LARGE.upper())
    await hand.call("respond_activity_task_completed", task_token=filling[0].task_token, result=payloads())
    await hand.heartbeat(late, LARGE)
    await hand.fail_activity(late)
    assert values((await hand.poll_activity()).heartbeat_details) == [LARGE]


async def test_an_activity_with_no_room_still_hears_that_it_is_to_stop(hand):
    *filling, late = await running_activities(hand, FITTING + 1)
    for task in filling:
        await hand.heartbeat(task, LARGE)
    await hand.call("pause_activity", execution=hand.execution, id=late.activity_id)
    assert (await hand.heartbeat(late, LARGE)).activity_paused


async def test_a_java_activity_with_no_room_is_not_failed(server, hand):
    """Java's SDK would throw the refusal in the activity. The log has it instead."""
    *filling, late = await running_activities(hand, FITTING + 1)
    for task in filling:
        await hand.heartbeat(task, LARGE)
    request = RecordActivityTaskHeartbeatRequest(task_token=late.task_token, details=payloads(LARGE))
    with grpc.insecure_channel(server.address) as channel:
        heartbeat = WorkflowServiceStub(channel).RecordActivityTaskHeartbeat
        await asyncio.to_thread(heartbeat, request, metadata=[("client-name", "temporal-java")])
    described = await hand.describe()
    [pending] = [it for it in described.pending_activities if it.activity_id == late.activity_id]
    assert pending.HasField("last_heartbeat_time") and not pending.HasField("heartbeat_details")
