"""What an operator does to a stuck run: pause it, change its activities, or delete it."""

import asyncio

import pytest
from temporalio.api.enums.v1 import PendingActivityState

from helpers.by_hand import finish, values
from helpers.support import eventually, seconds


async def operate(hand, method, **fields):
    return await hand.call(method, execution=hand.execution, id="a", identity="operator", **fields)


async def activity_state(hand):
    [pending] = (await hand.describe()).pending_activities
    return PendingActivityState.Name(pending.state).removeprefix("PENDING_ACTIVITY_STATE_")


async def held_back(poll):
    """Starts a poll, and returns it once it has gone unanswered for a while."""
    waiting = asyncio.create_task(poll)
    await asyncio.sleep(0.5)
    assert not waiting.done()
    return waiting


async def test_a_paused_activity_finishes_its_attempt_and_waits_to_be_unpaused(hand):
    await hand.begin(hand.activity(retry_policy={"initial_interval": seconds(0.01)}))
    task, history = await hand.poll_activity(), await hand.history()
    await operate(hand, "pause_activity")
    assert (await hand.heartbeat(task)).activity_paused
    assert await activity_state(hand) == "PAUSE_REQUESTED"
    await hand.fail_activity(task)
    assert await activity_state(hand) == "PAUSED"
    poll = await held_back(hand.poll_activity())
    await operate(hand, "unpause_activity")
    assert (await poll).attempt == 2
    assert await hand.history() == history


@pytest.mark.parametrize(("reset_heartbeat", "details"), [(False, ["halfway"]), (True, [])])
async def test_resetting_an_activity_ends_its_backoff_and_counts_anew(hand, reset_heartbeat, details):
    await hand.begin(hand.activity(retry_policy={"initial_interval": seconds(3600)}))
    task = await hand.poll_activity()
    await hand.heartbeat(task, "halfway")
    await hand.fail_activity(task)
    await operate(hand, "reset_activity", reset_heartbeat=reset_heartbeat)
    task = await hand.poll_activity()
    assert (task.attempt, values(task.heartbeat_details)) == (1, details)


async def test_a_running_attempt_learns_of_a_reset_from_a_heartbeat(hand):
    await hand.begin(hand.activity())
    task = await hand.poll_activity()
    await operate(hand, "reset_activity")
    assert (await hand.heartbeat(task)).activity_reset


async def test_changed_options_apply_to_the_waiting_retry_and_can_be_restored(hand):
    await hand.begin(hand.activity(retry_policy={"initial_interval": seconds(3600)}))
    await hand.fail_activity(await hand.poll_activity())
    options = {"retry_policy": {"initial_interval": seconds(0.01)}, "start_to_close_timeout": seconds(90)}
    mask = {"paths": ["retry_policy.initial_interval", "start_to_close_timeout"]}
    await operate(hand, "update_activity_options", activity_options=options, update_mask=mask)
    assert (await hand.poll_activity()).attempt == 2
    [pending] = (await hand.describe()).pending_activities
    assert pending.activity_options.start_to_close_timeout.seconds == 90
    restored = (await operate(hand, "update_activity_options", restore_original=True)).activity_options
    assert (restored.retry_policy.initial_interval.seconds, restored.start_to_close_timeout.seconds) == (
        3600,
        60,
    )


async def test_a_paused_workflow_takes_signals_but_runs_no_task(client, hand):
    await hand.begin()
    fields = {"workflow_id": hand.id, "identity": "operator", "reason": "incident"}
    await hand.call("pause_workflow_execution", **fields, request_id="r1")
    await hand.signal("meanwhile")
    poll = await held_back(hand.poll())
    assert (await hand.kinds())[4:] == ["WorkflowExecutionPaused", "WorkflowExecutionSignaled"]
    await hand.call("unpause_workflow_execution", **fields, request_id="r2")
    await hand.complete(await poll, finish("done"))
    assert await client.get_workflow_handle(hand.id).result() == "done"


@pytest.mark.parametrize("closed", [False, True])
async def test_a_deleted_run_is_gone_and_frees_its_id(hand, closed):
    await hand.start()
    if closed:
        await hand.decide(finish())
    await hand.call("delete_workflow_execution", workflow_execution=hand.execution)
    await eventually(hand.is_gone)
    assert (await hand.start(workflow_id_reuse_policy="WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE")).started
