"""What a reset does to the children of the run that it replaces."""

import pytest
from temporalio.api.enums.v1 import WorkflowExecutionStatus

from helpers.by_hand import Hand, command

pytestmark = pytest.mark.outlast_only("it leaves the children running")

FIRST_TASK_COMPLETED = 4


def child_of(hand, policy):
    child = Hand(hand.client, f"{hand.id}-{policy}")
    return child, child.as_child(parent_close_policy=f"PARENT_CLOSE_POLICY_{policy}")


async def is_untouched(child):
    info = (await child.describe()).workflow_execution_info
    is_running = info.status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING
    return is_running and not await child.events("WorkflowExecutionCancelRequested")


@pytest.mark.parametrize("continues_first", [False, True])
async def test_children_that_the_new_run_lacks_get_their_close_policy(hand, continues_first):
    children, starts = zip(
        *(child_of(hand, it) for it in ["TERMINATE", "REQUEST_CANCEL", "ABANDON"]), strict=True
    )
    base = await hand.begin(*([command("continue_as_new_workflow_execution")] if continues_first else starts))
    if continues_first:
        await hand.decide(*starts)
    for child in children:
        await child.decide()

    await hand.reset(FIRST_TASK_COMPLETED, base)
    assert (await children[0].wait_for("WorkflowExecutionTerminated")).reason == "by parent close policy"
    await children[1].event("WorkflowExecutionCancelRequested")
    assert await is_untouched(children[2])


async def test_the_new_run_can_start_a_child_of_the_same_id_at_once(hand):
    child, start = child_of(hand, "TERMINATE")
    await hand.begin(start)
    first_run = (await hand.wait_for("ChildWorkflowExecutionStarted")).workflow_execution.run_id
    await hand.reset(FIRST_TASK_COMPLETED)
    await hand.decide(start)
    assert (await hand.wait_for("ChildWorkflowExecutionStarted")).workflow_execution.run_id != first_run
    await child.event("WorkflowExecutionTerminated", first_run)


async def test_a_child_that_the_new_run_has_runs_on(hand):
    (kept, start_kept), (left, _) = child_of(hand, "REQUEST_CANCEL"), child_of(hand, "TERMINATE")
    await hand.begin(start_kept)
    await hand.event("ChildWorkflowExecutionStarted")
    await hand.decide(left.as_child())
    await left.decide()
    await hand.reset((await hand.events("WorkflowTaskCompleted"))[1].event_id)
    await left.event("WorkflowExecutionTerminated")
    assert await is_untouched(kept)
    assert [it.workflow_id for it in (await hand.describe()).pending_children] == [kept.id]
