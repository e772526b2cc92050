"""Signals, queries and updates."""

import asyncio

import pytest
from temporalio.client import (
    WithStartWorkflowOperation,
    WorkflowQueryFailedError,
    WorkflowQueryRejectedError,
    WorkflowUpdateFailedError,
)
from temporalio.common import QueryRejectCondition, WorkflowIDConflictPolicy

from helpers.by_hand import accept, answer, attributes, command, finish, values
from helpers.support import refused, worker
from helpers.workflows import Notebook


@pytest.fixture
async def notebook(client, name, start):
    async with worker(client, name, Notebook):
        yield await start(Notebook.run)


async def test_a_query_sees_every_signal_sent_before_it(notebook):
    sent = []
    for text in "abcdefghij":
        await notebook.signal(Notebook.note, text)
        sent.append(text)
        assert await notebook.query(Notebook.read) == sent


async def test_racing_signals_each_arrive_once(notebook):
    texts = [f"{number:02}" for number in range(50)]
    await asyncio.gather(*(notebook.signal(Notebook.note, text) for text in texts))
    await notebook.signal(Notebook.close)
    assert sorted(await notebook.result()) == texts


async def test_a_closed_run_answers_queries_and_refuses_signals(notebook, hand):
    await notebook.signal(Notebook.note, "kept")
    await notebook.signal(Notebook.close)
    await notebook.result()
    history = await hand.history()
    assert await notebook.query(Notebook.read) == ["kept"]
    with pytest.raises(WorkflowQueryRejectedError):
        await notebook.query(Notebook.read, reject_condition=QueryRejectCondition.NOT_OPEN)
    with refused("NOT_FOUND"):
        await notebook.signal(Notebook.note, "late")
    assert await hand.history() == history


async def test_a_failed_query_carries_the_workers_message(notebook):
    with pytest.raises(WorkflowQueryFailedError, match="no_such_query"):
        await notebook.query("no_such_query")


async def test_signal_with_start_starts_once_and_signals_each_time(client, name, start, hand):
    first = await start(Notebook.run, start_signal="note", start_signal_args=["a"])
    assert (await hand.kinds())[1:] == ["WorkflowExecutionSignaled", "WorkflowTaskScheduled"]
    second = await start(Notebook.run, start_signal="note", start_signal_args=["b"])
    assert second.result_run_id == first.result_run_id
    async with worker(client, name, Notebook):
        assert await first.query(Notebook.read) == ["a", "b"]


@pytest.mark.parametrize("method", ["signal", "signal_with_start"])
async def test_a_repeated_request_id_signals_once(hand, method):
    if method == "signal":
        await hand.start()
    replies = [await getattr(hand, method)("pay", request_id="r1") for _ in range(2)]
    assert method == "signal" or replies[0].run_id == replies[1].run_id
    assert len(await hand.events("WorkflowExecutionSignaled")) == 1


@pytest.mark.outlast_only("it remembers request ids for one run only")
@pytest.mark.parametrize("method", ["signal", "signal_with_start"])
async def test_a_signal_resent_after_continue_as_new_is_not_delivered_again(hand, method):
    await hand.start()
    await getattr(hand, method)("pay", request_id="r1")
    await hand.decide(command("continue_as_new_workflow_execution"))
    await getattr(hand, method)("pay", request_id="r1")
    assert await hand.events("WorkflowExecutionSignaled") == []


async def test_an_update_id_takes_effect_once(notebook):
    assert await notebook.execute_update(Notebook.add, "a", id="u1") == 1
    assert await notebook.execute_update(Notebook.add, "a", id="u1") == 1
    assert await notebook.execute_update(Notebook.add, "b", id="u2") == 2
    assert await notebook.get_update_handle("u1").result() == 1


async def test_a_rejected_update_leaves_no_history(notebook, hand):
    await notebook.execute_update(Notebook.add, "a")
    history = await hand.history()
    with pytest.raises(WorkflowUpdateFailedError) as raised:
        await notebook.execute_update(Notebook.add, "")
    assert raised.value.cause.message == "the note is empty"
    assert await hand.history() == history
    assert await notebook.execute_update(Notebook.add, "b") == 2


async def test_update_with_start_starts_a_run_or_joins_it(client, name):
    policy = WorkflowIDConflictPolicy.USE_EXISTING
    async with worker(client, name, Notebook):
        for count in (1, 2):
            start = WithStartWorkflowOperation(
                Notebook.run, id=name, task_queue=name, id_conflict_policy=policy
            )
            added = client.execute_update_with_start_workflow(
                Notebook.add, "a", start_workflow_operation=start
            )
            assert await added == count


async def send_update(hand, stage="COMPLETED"):
    """Returns the waiting caller, the task that delivers update u1, and the update's message."""
    await hand.begin()
    caller = asyncio.create_task(hand.update("u1", stage))
    task = await hand.poll()
    [request] = task.messages
    return caller, task, request


async def test_an_update_resent_to_a_closed_run_gets_its_stored_outcome(hand):
    caller, task, request = await send_update(hand)
    await hand.complete(task, finish(), messages=[accept(request), answer(request, 42)])
    assert values((await caller).outcome.success) == [42]
    assert values((await hand.update("u1")).outcome.success) == [42]
    with refused("NOT_FOUND"):
        await hand.update("u2")


async def test_an_update_is_accepted_in_one_task_and_answered_in_a_later_one(client, hand):
    caller, task, request = await send_update(hand, "ACCEPTED")
    await hand.complete(task, messages=[accept(request)])
    assert not (await caller).HasField("outcome")
    result = asyncio.create_task(client.get_workflow_handle(hand.id).get_update_handle("u1").result())
    await hand.signal("wake")
    await hand.decide(messages=[answer(request, 42)])
    assert await result == 42
    [accepted] = await hand.events("WorkflowExecutionUpdateAccepted")
    [completed] = await hand.events("WorkflowExecutionUpdateCompleted")
    assert attributes(completed).accepted_event_id == accepted.event_id


@pytest.mark.parametrize("ending", ["complete", "continue_as_new", "terminate"])
async def test_an_accepted_update_fails_when_its_run_ends_without_answering(hand, ending):
    caller, task, request = await send_update(hand)
    await hand.complete(task, messages=[accept(request)])
    if ending == "terminate":
        await hand.terminate()
    else:
        await hand.signal("wake")
        await hand.decide(command(f"{ending}_workflow_execution"))
    assert (await caller).outcome.failure.application_failure_info.type == "AcceptedUpdateCompletedWorkflow"


async def test_an_update_accepted_by_the_closing_task_fails(hand):
    caller, task, request = await send_update(hand)
    await hand.complete(task, finish(), messages=[accept(request)])
    assert (await caller).outcome.failure.application_failure_info.type == "AcceptedUpdateCompletedWorkflow"


async def test_a_resent_update_with_start_reaches_the_run_that_took_over(hand):
    start = {"workflow_id": hand.id, "workflow_type": {"name": "ByHand"}, "task_queue": hand.queue}
    start |= {"request_id": "r1", "workflow_id_conflict_policy": "WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING"}
    request = {"meta": {"update_id": "u1"}, "input": {"name": "change"}}
    update = {"workflow_execution": hand.execution, "request": request}
    home = {"namespace": hand.namespace}
    operations = [{"start_workflow": home | start}, {"update_workflow": home | update}]
    both = asyncio.create_task(hand.call("execute_multi_operation", operations=operations))
    await hand.decide(command("continue_as_new_workflow_execution"))
    with refused("RESOURCE_EXHAUSTED"):
        await both
    both = asyncio.create_task(hand.call("execute_multi_operation", operations=operations))
    while not (task := await hand.poll()).messages:
        await hand.complete(task)
    await hand.complete(task, messages=[accept(task.messages[0]), answer(task.messages[0], "done")])
    started, updated = (await both).responses
    assert started.start_workflow.run_id == task.workflow_execution.run_id
    assert values(updated.update_workflow.outcome.success) == ["done"]
