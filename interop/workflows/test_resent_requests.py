"""A request that is sent again takes effect once, whatever has become of the run that took it."""

import asyncio
from uuid import uuid4

import pytest
from temporalio.client import Client
from temporalio.testing import WorkflowEnvironment

from helpers.by_hand import Hand, accept, answer, command, finish, payloads, values
from helpers.servers import OUTLAST
from helpers.support import eventually, refused, seconds

pytestmark = pytest.mark.outlast_only("it knows a request id only in the run that took it")

FIRST_TASK_COMPLETED = 4
CONTINUE = command("continue_as_new_workflow_execution")


async def delete(hand, run_id):
    await hand.call("delete_workflow_execution", workflow_execution=hand.execution | {"run_id": run_id})
    await eventually(lambda: hand.is_gone(run_id))


async def take_update(hand, sending, result, *commands):
    """Has the worker accept and answer the update that `sending` brings, and gives the caller's response."""
    sending = asyncio.ensure_future(sending)
    while not (task := await hand.poll()).messages:
        await hand.complete(task)
    [request] = task.messages
    await hand.complete(task, *commands, messages=[accept(request), answer(request, result)])
    return await sending


async def update_with_start(hand, request_id, update_id):
    start = {
        "workflow_id": hand.id,
        "workflow_type": {"name": "ByHand"},
        "task_queue": hand.queue,
        "request_id": request_id,
        "workflow_id_conflict_policy": "WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING",
    }
    update = {
        "workflow_execution": hand.execution,
        "request": {"meta": {"update_id": update_id}, "input": {"name": "change"}},
    }
    operations = [{"start_workflow": start}, {"update_workflow": update}]
    return (await hand.call("execute_multi_operation", operations=operations)).responses[1].update_workflow


async def test_a_start_is_not_repeated_after_its_run_is_deleted_and_the_server_restarts(own_server, name):
    hand = Hand(await Client.connect(own_server.address), name)
    first = await hand.start(request_id="start")
    await delete(hand, first.run_id)
    own_server.restart()
    again = await hand.start(request_id="start")
    assert (again.run_id, again.started) == (first.run_id, True)
    assert await hand.is_gone()
    assert not (await hand.call("list_workflow_executions", query=f"WorkflowId = '{name}'")).executions


async def test_the_id_of_a_deleted_run_is_free_under_any_policy(hand):
    first = await hand.start(request_id="start")
    await delete(hand, first.run_id)
    second = await hand.start(workflow_id_reuse_policy="WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE")
    assert second.started and second.run_id != first.run_id
    assert (await hand.start(request_id="start")).run_id == first.run_id


@pytest.mark.parametrize("deleted", [[0], [1], [0, 1], [1, 0]])
async def test_signals_are_not_repeated_whichever_runs_are_deleted(hand, deleted):
    runs = []
    for number in range(2):
        runs.append((await hand.signal_with_start("pay", request_id=f"joined-{number}")).run_id)
        await hand.signal("pay", request_id=f"plain-{number}")
        await hand.terminate()
    for index in deleted:
        await delete(hand, runs[index])

    for has_new_run in [False, True]:
        if has_new_run:
            await hand.start()
        for number in range(2):
            await hand.signal("pay", request_id=f"plain-{number}")
            again = await hand.signal_with_start("pay", request_id=f"joined-{number}")
            assert again.run_id == runs[number]
    assert not await hand.events("WorkflowExecutionSignaled")


async def test_a_reset_is_not_repeated_after_its_run_is_deleted(hand):
    base = await hand.begin()
    made = await hand.reset(FIRST_TASK_COMPLETED, base, request_id="reset")
    await delete(hand, made)
    assert await hand.reset(FIRST_TASK_COMPLETED, base, request_id="reset") == made
    assert await hand.is_gone()


async def test_a_standalone_activity_is_not_started_again_after_it_is_deleted(hand):
    start = {
        "activity_id": hand.id,
        "activity_type": {"name": "Work"},
        "task_queue": hand.queue,
        "start_to_close_timeout": seconds(60),
        "input": payloads("charge"),
    }
    first = await hand.call("start_activity_execution", request_id="start", **start)
    await hand.call("delete_activity_execution", activity_id=hand.id)
    assert (await hand.call("start_activity_execution", request_id="start", **start)).run_id == first.run_id
    with refused("NOT_FOUND"):
        await hand.call("describe_activity_execution", activity_id=hand.id)
    assert (await hand.call("start_activity_execution", request_id="other", **start)).started
    assert (await hand.call("start_activity_execution", request_id="start", **start)).run_id == first.run_id


@pytest.mark.parametrize("with_start", [False, True])
async def test_an_update_is_not_repeated_after_a_continue_as_new(hand, with_start):
    def send():
        return update_with_start(hand, "joins", "pay") if with_start else hand.update("pay")

    first_run = await hand.begin()
    await take_update(hand, send(), "paid", CONTINUE)
    await hand.decide(CONTINUE)
    await hand.decide()
    again = await asyncio.wait_for(send(), 10)
    assert values(again.outcome.success) == ["paid"]
    assert again.update_ref.workflow_execution.run_id == first_run
    reference = {"workflow_execution": hand.execution, "update_id": "pay"}
    assert (await hand.call("poll_workflow_execution_update", update_ref=reference)).outcome == again.outcome

    await delete(hand, first_run)
    with refused("NOT_FOUND"):
        await send()
    assert not await hand.events("WorkflowExecutionUpdateAccepted")


async def test_an_update_id_is_new_to_a_later_use_of_the_workflow_id(hand):
    await hand.begin()
    await take_update(hand, hand.update("pay"), "first", CONTINUE)
    await hand.decide(finish())
    await take_update(hand, update_with_start(hand, str(uuid4()), "other"), "started")
    assert values((await take_update(hand, hand.update("pay"), "second")).outcome.success) == ["second"]


@pytest.mark.parametrize("taker", ["base", "successor", "deleted successor"])
async def test_an_update_that_a_reset_left_out_can_be_sent_again(hand, taker):
    base = await hand.begin()
    if taker != "base":
        await hand.signal("go")
        await hand.decide(CONTINUE)
    first = await take_update(hand, hand.update("pay"), "first", CONTINUE)
    if taker == "deleted successor":
        await delete(hand, first.update_ref.workflow_execution.run_id)
    await hand.reset(
        FIRST_TASK_COMPLETED, base, reset_reapply_exclude_types=["RESET_REAPPLY_EXCLUDE_TYPE_UPDATE"]
    )
    assert values((await take_update(hand, hand.update("pay"), "second")).outcome.success) == ["second"]


async def test_an_update_that_a_continue_as_new_cut_short_can_be_sent_again(hand):
    await hand.begin()
    sending = asyncio.ensure_future(hand.update("pay"))
    task = await hand.poll()
    await hand.complete(task, CONTINUE, messages=[accept(task.messages[0])])
    assert (await sending).outcome.HasField("failure")
    assert values((await take_update(hand, hand.update("pay"), "paid")).outcome.success) == ["paid"]


async def test_a_cancel_request_does_not_reach_the_next_workflow_of_its_id(hand):
    async def cancel(request_id):
        fields = {"workflow_execution": hand.execution, "request_id": request_id}
        await hand.call("request_cancel_workflow_execution", **fields)
        return await hand.events("WorkflowExecutionCancelRequested")

    await hand.start()
    assert await cancel("first")
    await hand.terminate()
    await hand.start()
    assert not await cancel("first")
    assert await cancel("second")


async def test_a_pause_and_an_unpause_are_not_repeated(hand):
    await hand.start()
    for method, request_id in [
        ("pause", "1"),
        ("unpause", "2"),
        ("pause", "1"),
        ("pause", "3"),
        ("unpause", "2"),
    ]:
        await hand.call(f"{method}_workflow_execution", workflow_id=hand.id, request_id=request_id)
    kinds = [kind.removeprefix("WorkflowExecution") for kind in await hand.kinds() if "aused" in kind]
    assert kinds == ["Paused", "Unpaused", "Paused"]


async def test_the_ids_of_a_deleted_run_are_kept_for_a_day_and_no_longer(name):
    async with await WorkflowEnvironment.start_time_skipping(test_server_existing_path=OUTLAST) as env:
        hand = Hand(env.client, name)
        first = await hand.start(request_id="start")
        await delete(hand, first.run_id)
        await env.sleep(seconds(23 * 3600))
        assert (await hand.start(request_id="start")).run_id == first.run_id
        await env.sleep(seconds(2 * 3600))
        await eventually(lambda: hand.start(request_id="start"), lambda it: it.run_id != first.run_id)


async def test_the_ids_of_a_deleted_run_follow_a_failover(make_pair, name):  # noqa: F811
    pair = make_pair()
    east, west = (Hand(client, name) for client in await pair.join())
    runs = []
    for number in range(3):
        runs.append((await east.start(request_id=f"start-{number}")).run_id)
        await east.terminate()
    await pair.caught_up()
    for index in [0, 2, 1]:
        await delete(east, runs[index])
    await pair.east.cli("operator namespace update --active-cluster west")
    await eventually(lambda: pair.active(pair.west), lambda active: active == "west")
    assert [(await west.start(request_id=f"start-{number}")).run_id for number in range(3)] == runs
    assert all([await west.is_gone(run_id) for run_id in ["", *runs]])


async def test_a_patch_is_not_repeated_after_many_others(hand):
    action = {"workflow_id": hand.id, "workflow_type": {"name": "W"}, "task_queue": hand.queue}
    schedule = {"spec": {}, "action": {"start_workflow": action}}
    await hand.call("create_schedule", schedule_id=hand.id, schedule=schedule, request_id="create")
    for number in [*range(300), 0]:
        patch = {"pause": f"pause {number}"}
        await hand.call("patch_schedule", schedule_id=hand.id, patch=patch, request_id=str(number))
    assert (await hand.call("describe_schedule", schedule_id=hand.id)).schedule.state.notes == "pause 299"
