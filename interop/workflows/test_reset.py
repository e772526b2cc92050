"""Resetting a run to one of its workflow tasks."""

import asyncio

import pytest
from temporalio.api.enums.v1 import WorkflowExecutionStatus, WorkflowTaskFailedCause
from temporalio.api.protocol.v1 import Message

from helpers.by_hand import Hand, accept, answer, attributes, command, failure, finish, reject, values
from helpers.support import eventually, refused, worker
from helpers.workflows import Notebook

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


def signal_to(other):
    return command("signal_external_workflow_execution", execution=other.execution, signal_name="pay")


async def send_and_hold_task(hand, *commands):
    """Starts the next task in the same step, so that every answer comes after it."""
    reply = await hand.decide(*commands, force_create_new_workflow_task=True, return_new_workflow_task=True)
    return reply.workflow_task


@pytest.mark.outlast_only("it sends them again")
async def test_what_was_delivered_before_a_reset_is_not_sent_again(client, hand):
    other = Hand(client, f"{hand.id}-other")
    await other.start()
    await hand.start()
    cancel = command("request_cancel_external_workflow_execution", workflow_id=other.id)
    task = await send_and_hold_task(hand, signal_to(other), cancel)
    await other.event("WorkflowExecutionCancelRequested")
    await hand.complete(task)
    await hand.event("ExternalWorkflowExecutionCancelRequested")
    await other.start(workflow_id_conflict_policy="WORKFLOW_ID_CONFLICT_POLICY_TERMINATE_EXISTING")
    await hand.reset(task.started_event_id + 1)
    await hand.event("ExternalWorkflowExecutionSignaled")
    await hand.event("ExternalWorkflowExecutionCancelRequested")
    assert await other.kinds() == ["WorkflowExecutionStarted", "WorkflowTaskScheduled"]


async def test_a_signal_that_is_on_its_way_in_a_reset_arrives_once(client, hand):
    other = Hand(client, f"{hand.id}-other")
    await other.start()
    # A run that is trying to close again keeps signals waiting.
    refused_close = await other.poll()
    await other.signal("first")
    with refused("INVALID_ARGUMENT", "UnhandledCommand"):
        await other.complete(refused_close, finish())
    closing = await other.poll()
    base = (await hand.start()).run_id
    task = await send_and_hold_task(hand, signal_to(other))
    await hand.complete(task)
    await hand.reset(task.started_event_id + 1)
    await other.complete(closing)
    await hand.event("ExternalWorkflowExecutionSignaled")
    # A run is not deleted until its outbox is empty.
    await hand.call("delete_workflow_execution", workflow_execution=hand.execution | {"run_id": base})
    await eventually(lambda: hand.is_gone(base))
    signals = await other.events("WorkflowExecutionSignaled")
    assert [attributes(signal).signal_name for signal in signals] == ["first", "pay"]


@pytest.mark.outlast_only("it forgets a signal's request id with its run")
async def test_a_reapplied_signal_is_known_when_it_is_resent(hand):
    base = await hand.begin()
    await hand.signal("pay", request_id="s1")
    await hand.decide(command("continue_as_new_workflow_execution"))
    await hand.call("delete_workflow_execution", workflow_execution=hand.execution)
    await hand.reset(FIRST_TASK_COMPLETED, base)
    await hand.signal("pay", request_id="s1")
    assert len(await hand.events("WorkflowExecutionSignaled")) == 1


@pytest.mark.outlast_only("it gives the worker no task for it")
async def test_an_update_that_is_rejected_when_reapplied_may_be_sent_again(hand):
    async def update_and_answer(result):
        update = asyncio.create_task(hand.update("u1"))
        task = await hand.poll()
        [request] = task.messages
        await hand.complete(task, messages=[accept(request), answer(request, result)])
        assert values((await update).outcome.success) == [result]

    await hand.begin()
    await update_and_answer("first")
    await hand.reset(FIRST_TASK_COMPLETED)
    await hand.decide(messages=[reject(Message(protocol_instance_id="u1"))])
    await update_and_answer("second")
