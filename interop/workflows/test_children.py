"""Child workflows, and signals and cancels between workflows, also across namespaces."""

import pytest
from temporalio import workflow
from temporalio.api.enums.v1 import (
    SignalExternalWorkflowExecutionFailedCause,
    StartChildWorkflowExecutionFailedCause,
    WorkflowTaskFailedCause,
)
from temporalio.service import RPCError

from helpers.by_hand import Hand, command, failure, finish, payloads, values
from helpers.support import eventually, refused, seconds, worker
from helpers.workflows import Notebook


@pytest.fixture(scope="session")
async def second_namespace(client):
    probe = Hand(client, "probe", namespace="second")
    await probe.call("register_namespace", workflow_execution_retention_period=seconds(24 * 3600))

    async def usable():
        try:
            return await probe.start()
        except RPCError:
            return None

    await eventually(usable)
    return probe.namespace


@pytest.fixture(params=["same namespace", "across namespaces"])
def other(request, client, name):
    if request.param == "same namespace":
        return Hand(client, f"{name}-other")
    return Hand(client, f"{name}-other", request.getfixturevalue("second_namespace"))


@workflow.defn
class Dictation:
    @workflow.run
    async def run(self) -> list[str]:
        child = await workflow.start_child_workflow(Notebook.run)
        await child.signal(Notebook.note, "from the parent")
        await child.signal(Notebook.close)
        return await child


async def test_a_parent_signals_its_child_and_gets_its_result(client, name, start):
    async with worker(client, name, Dictation, Notebook):
        assert await (await start(Dictation.run)).result() == ["from the parent"]


async def test_a_parent_hears_only_the_end_of_its_childs_chain(hand, other):
    parent_run = await hand.begin(other.as_child())
    await other.decide(command("continue_as_new_workflow_execution"))
    await other.decide(finish("done"))
    completed = await hand.wait_for("ChildWorkflowExecutionCompleted")
    assert (values(completed.result), completed.namespace) == (["done"], other.namespace)
    started = await other.wait_for("WorkflowExecutionStarted")
    assert (started.parent_workflow_execution.run_id, started.parent_workflow_namespace) == (
        parent_run,
        "default",
    )


async def test_a_parent_hears_of_each_bad_end(client, hand, name):
    failing, terminated, slow = (Hand(client, f"{name}-{number}") for number in range(3))
    await hand.begin(
        failing.as_child(), terminated.as_child(), slow.as_child(workflow_run_timeout=seconds(0.5))
    )
    await failing.decide(command("fail_workflow_execution", failure=failure("no stock")))
    await terminated.decide()
    await terminated.terminate()
    assert (await hand.wait_for("ChildWorkflowExecutionFailed")).failure.message == "no stock"
    assert (
        await hand.wait_for("ChildWorkflowExecutionTerminated")
    ).workflow_execution.workflow_id == terminated.id
    assert (await hand.wait_for("ChildWorkflowExecutionTimedOut")).workflow_execution.workflow_id == slow.id


async def test_a_child_cannot_take_the_id_of_an_open_run(hand, other):
    await other.start()
    await hand.begin(other.as_child())
    cause = (await hand.wait_for("StartChildWorkflowExecutionFailed")).cause
    assert StartChildWorkflowExecutionFailedCause.Name(cause).endswith("WORKFLOW_ALREADY_EXISTS")


async def test_each_parent_close_policy(client, hand, other):
    policies = ("ABANDON", "REQUEST_CANCEL", "TERMINATE")
    children = {policy: Hand(client, f"{other.id}-{policy}", other.namespace) for policy in policies}
    await hand.begin(
        *(children[each].as_child(parent_close_policy=f"PARENT_CLOSE_POLICY_{each}") for each in policies)
    )
    for child in children.values():
        await child.decide()
    await hand.decide(finish())
    assert (
        await children["TERMINATE"].wait_for("WorkflowExecutionTerminated")
    ).reason == "by parent close policy"
    await children["REQUEST_CANCEL"].event("WorkflowExecutionCancelRequested")
    assert (await children["ABANDON"].kinds())[-1] == "WorkflowTaskCompleted"


def signal_to(target):
    fields = {"namespace": target.namespace, "execution": target.execution, "input": payloads("hello")}
    return command("signal_external_workflow_execution", signal_name="greet", **fields)


def cancel_of(target):
    return command(
        "request_cancel_external_workflow_execution", namespace=target.namespace, workflow_id=target.id
    )


async def test_one_workflow_signals_and_cancels_another(hand, other):
    await other.start()
    await hand.begin(signal_to(other), cancel_of(other))
    await hand.event("ExternalWorkflowExecutionSignaled")
    await hand.event("ExternalWorkflowExecutionCancelRequested")
    signal = await other.wait_for("WorkflowExecutionSignaled")
    assert (values(signal.input), signal.external_workflow_execution.workflow_id) == (["hello"], hand.id)
    cancel = await other.wait_for("WorkflowExecutionCancelRequested")
    assert cancel.external_workflow_execution.workflow_id == hand.id


async def test_the_sender_hears_that_its_target_is_missing(hand, other):
    await hand.begin(signal_to(other), cancel_of(other))
    await hand.event("RequestCancelExternalWorkflowExecutionFailed")
    cause = (await hand.wait_for("SignalExternalWorkflowExecutionFailed")).cause
    assert SignalExternalWorkflowExecutionFailedCause.Name(cause).endswith("EXECUTION_NOT_FOUND")


def with_id_of(client, name, size, filler="x"):
    room = size - len(name)
    width = len(filler.encode())
    return Hand(client, name + filler * (room // width) + "x" * (room % width), queue=name)


@pytest.mark.parametrize(("size", "filler"), [(256, "x"), (1000, "x"), (1000, "☃")])
async def test_long_ids_work_for_parent_and_child(client, name, size, filler):
    parent, child = (with_id_of(client, f"{name}-{role}", size, filler) for role in ("parent", "child"))
    await parent.begin(child.as_child())
    await child.decide(finish())
    assert (
        await parent.wait_for("ChildWorkflowExecutionCompleted")
    ).workflow_execution.workflow_id == child.id


@pytest.mark.parametrize("filler", ["x", "☃"])
async def test_an_id_of_1001_bytes_is_refused(client, name, hand, filler):
    overlong = with_id_of(client, name, 1001, filler)
    with refused("INVALID_ARGUMENT"):
        await overlong.start()
    with refused("INVALID_ARGUMENT"):
        await overlong.signal_with_start("s")
    with refused("INVALID_ARGUMENT"):
        await hand.begin(overlong.as_child())
    cause = (await hand.wait_for("WorkflowTaskFailed")).cause
    assert cause == WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_BAD_START_CHILD_EXECUTION_ATTRIBUTES
