"""Resetting a run to one of its workflow tasks."""

import pytest
from temporalio.api.enums.v1 import WorkflowExecutionStatus, WorkflowTaskFailedCause

from by_hand import Hand, command, failure, finish, values
from support import refused, worker
from workflows import Notebook

FIRST_TASK_COMPLETED = 4


async def is_open(hand, run_id):
    status = (await hand.describe(run_id)).workflow_execution_info.status
    return status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING


@pytest.mark.parametrize(
    ("excluded", "notes"), [([], ["signal", "update"]), (["SIGNAL"], ["update"]), (["UPDATE"], ["signal"])]
)
async def test_signals_and_updates_are_reapplied_unless_excluded(client, name, start, hand, excluded, notes):
    async with worker(client, name, Notebook):
        handle = await start(Notebook.run)
        await hand.event("WorkflowTaskCompleted")
        await handle.signal(Notebook.note, "signal")
        await handle.execute_update(Notebook.add, "update")
        types = [f"RESET_REAPPLY_EXCLUDE_TYPE_{each}" for each in excluded]
        new_run = await hand.reset(FIRST_TASK_COMPLETED, reset_reapply_exclude_types=types)
        assert await handle.query(Notebook.read) == notes
    assert (await hand.kinds(handle.result_run_id))[-1] == "WorkflowExecutionTerminated"
    failed = await hand.wait_for("WorkflowTaskFailed")
    assert failed.cause == WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW
    assert (failed.base_run_id, failed.new_run_id) == (handle.result_run_id, new_run)


async def test_a_closed_run_is_reset_and_ends_differently(client, hand):
    old_run = await hand.begin(finish("wrong"))
    await hand.reset(FIRST_TASK_COMPLETED)
    await hand.decide(finish("right"))
    assert await client.get_workflow_handle(hand.id).result() == "right"
    assert await client.get_workflow_handle(hand.id, run_id=old_run).result() == "wrong"


@pytest.mark.outlast_only("it resets again")
@pytest.mark.parametrize("name_the_run", [True, False])
async def test_a_repeated_request_id_resets_once(hand, name_the_run):
    old_run = await hand.begin()
    base = old_run if name_the_run else ""
    first, again = [await hand.reset(FIRST_TASK_COMPLETED, base, request_id="r1") for _ in range(2)]
    assert first == again and await is_open(hand, first)
    other = await hand.reset(FIRST_TASK_COMPLETED, base, request_id="r2")
    assert other not in (old_run, first) and await is_open(hand, other)


@pytest.mark.parametrize(
    ("event_id", "request_id"), [(FIRST_TASK_COMPLETED, ""), (0, "r1"), (1, "r1"), (99, "r1")]
)
async def test_a_bad_reset_leaves_the_run_open(hand, event_id, request_id):
    run_id = await hand.begin()
    with refused("INVALID_ARGUMENT"):
        await hand.reset(event_id, request_id=request_id)
    assert await is_open(hand, run_id)


@pytest.mark.parametrize(
    "child_ends",
    [
        "before the parent",
        pytest.param("after the parent", marks=pytest.mark.outlast_only("the new run waits for ever")),
        "after the reset",
    ],
)
@pytest.mark.parametrize("outcome", ["Completed", "Failed"])
async def test_a_reset_parent_hears_how_its_child_ended(client, hand, child_ends, outcome):
    child = Hand(client, f"{hand.id}-child")
    fail = command("fail_workflow_execution", failure=failure("no"))
    await hand.begin(child.as_child(parent_close_policy="PARENT_CLOSE_POLICY_ABANDON"))
    child_task = await child.poll()
    after_child_started = await hand.poll()
    await hand.complete(after_child_started)

    async def end_child_if(moment):
        if moment == child_ends:
            await child.complete(child_task, finish("done") if outcome == "Completed" else fail)

    await end_child_if("before the parent")
    if child_ends == "before the parent":
        await hand.event(f"ChildWorkflowExecution{outcome}")
    await hand.signal("wake")
    await hand.decide(fail)
    await end_child_if("after the parent")
    new_run = await hand.reset(after_child_started.started_event_id + 1)
    await end_child_if("after the reset")
    ended = await hand.wait_for(f"ChildWorkflowExecution{outcome}", new_run)
    assert values(ended.result) == ["done"] if outcome == "Completed" else ended.failure.message == "no"
