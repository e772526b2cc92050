"""Details of Temporal's behaviour that its SDKs and tools rely on."""

import asyncio
from uuid import uuid4

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import IndexedValueType, RetryState, TimeoutType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.client import WorkflowUpdateRPCTimeoutOrCancelledError, WorkflowUpdateStage

from helpers.by_hand import Hand, accept, attributes, command, finish, kind, payloads
from helpers.support import PATIENCE_S, eventually, refused, seconds, worker
from helpers.workflows import Notebook

NULL = Payload(metadata={"encoding": b"binary/null"})
CLOSE_EVENT = "HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT"


async def is_waiting(call, for_s=0.5):
    done, _ = await asyncio.wait([call], timeout=for_s)
    return not done


@pytest.mark.parametrize("is_eager", [False, True], ids=["waiting poller", "eager"])
@pytest.mark.parametrize(
    "policy", [{"maximum_attempts": 1}, {"non_retryable_error_types": ["TemporalTimeout:StartToClose"]}]
)
async def test_schedule_to_close_wins_a_tie_with_the_attempts_timeouts(hand, is_eager, policy):
    await hand.start()
    if not is_eager:
        poll = asyncio.create_task(hand.poll_activity())
        queue = {"task_queue": hand.queue, "task_queue_type": "TASK_QUEUE_TYPE_ACTIVITY"}
        await eventually(lambda: hand.call("describe_task_queue", **queue), lambda it: it.pollers)
    timeouts = {"schedule_to_close_timeout": seconds(1), "start_to_close_timeout": None}
    await hand.decide(hand.activity(**timeouts, retry_policy=policy, request_eager_execution=is_eager))
    if not is_eager:
        await poll
    timed_out = await hand.wait_for("ActivityTaskTimedOut")
    assert timed_out.failure.timeout_failure_info.timeout_type == TimeoutType.TIMEOUT_TYPE_SCHEDULE_TO_CLOSE
    assert timed_out.retry_state == RetryState.RETRY_STATE_TIMEOUT


@pytest.mark.parametrize("stage", ["acceptance", "result"])
async def test_a_wait_for_an_update_ends_at_the_callers_timeout(client, hand, stage):
    await hand.begin()
    handle = client.get_workflow_handle(hand.id)
    if stage == "acceptance":
        wait = handle.start_update("u", wait_for_stage=WorkflowUpdateStage.ACCEPTED, rpc_timeout=seconds(1))
    else:
        sending = asyncio.create_task(hand.update("u", "ACCEPTED"))
        task = await hand.poll()
        await hand.complete(task, messages=[accept(task.messages[0])])
        await sending
        wait = handle.get_update_handle("u").result(rpc_timeout=seconds(1))
    waiting = asyncio.create_task(wait)
    try:
        assert not await is_waiting(waiting, PATIENCE_S)
        assert isinstance(waiting.exception(), WorkflowUpdateRPCTimeoutOrCancelledError)
    finally:
        waiting.cancel()


@pytest.mark.parametrize(
    ("method", "event"),
    [("terminate", "WorkflowExecutionTerminated"), ("request_cancel", "WorkflowExecutionCancelRequested")],
)
async def test_a_first_run_id_reaches_the_latest_run_of_its_chain_and_no_other(hand, method, event):
    def send():
        named = hand.execution | {"run_id": first}
        return hand.call(
            f"{method}_workflow_execution", workflow_execution=named, first_execution_run_id=first
        )

    first = await hand.begin(command("continue_as_new_workflow_execution"))
    await send()
    assert event in await hand.kinds()

    await hand.start(workflow_id_conflict_policy="WORKFLOW_ID_CONFLICT_POLICY_TERMINATE_EXISTING")
    with refused("NOT_FOUND"):
        await send()
    assert event not in await hand.kinds()


async def test_a_read_of_the_close_event_waits_unasked(hand):
    await hand.start()
    fields = {"execution": hand.execution, "history_event_filter_type": CLOSE_EVENT}
    reading = asyncio.create_task(hand.call("get_workflow_execution_history", **fields))
    assert await is_waiting(reading)
    await hand.decide(finish())
    page = await reading
    assert [kind(event) for event in page.history.events] == ["WorkflowExecutionCompleted"]
    assert not page.next_page_token


async def test_a_query_waits_for_a_worker_that_is_slow_to_start(client, name, start):
    notebook = await start(Notebook.run)
    asking = asyncio.create_task(notebook.query(Notebook.read, rpc_timeout=seconds(PATIENCE_S)))
    assert await is_waiting(asking, 6)
    async with worker(client, name, Notebook):
        assert await asking == []


@pytest.mark.outlast_only("it lets the deadline pass if the query waits for a workflow task")
async def test_a_query_with_no_worker_says_so_at_its_deadline(client, hand):
    await hand.start()
    with refused("FAILED_PRECONDITION", "no poller seen for task queue recently"):
        await client.get_workflow_handle(hand.id).query("read", rpc_timeout=seconds(5))


@pytest.fixture(scope="module")
async def remark(client, pytestconfig):
    """The name of a Text attribute."""
    kinds = {"Remark": IndexedValueType.INDEXED_VALUE_TYPE_TEXT}
    request = AddSearchAttributesRequest(namespace="default", search_attributes=kinds)
    await client.operator_service.add_search_attributes(request)
    if pytestconfig.getoption("server") == "temporal":
        await asyncio.sleep(3)
    return "Remark"


async def test_nulls_are_left_out_of_every_kind_of_start(client, hand, remark):
    fields = {
        "memo": {"fields": {"null": NULL, "kept": payloads(1).payloads[0]}},
        "search_attributes": {"indexed_fields": {remark: NULL}},
    }

    def check(event):
        assert [*attributes(event).memo.fields] == ["kept"]
        assert not attributes(event).search_attributes.indexed_fields

    child, signalled = Hand(client, f"{hand.id}-child"), Hand(client, f"{hand.id}-signalled")
    await signalled.signal_with_start("s", **fields)
    await hand.begin(child.as_child(**fields), **fields)
    check(await hand.event("StartChildWorkflowExecutionInitiated"))
    await hand.event("ChildWorkflowExecutionStarted")
    check(await child.event("WorkflowExecutionStarted"))
    await child.decide(command("continue_as_new_workflow_execution", **fields))
    for each in hand, child, signalled:
        check(await each.event("WorkflowExecutionStarted"))
        assert [*(await each.describe()).workflow_execution_info.memo.fields] == ["kept"]


def as_keyword(name, text):
    metadata = {"encoding": b"json/plain", "type": b"Keyword"}
    return {"indexed_fields": {name: Payload(metadata=metadata, data=f'"{text}"'.encode())}}


async def test_an_attribute_keeps_its_label_and_is_searched_as_its_registered_type(hand, remark):
    async def check(event, text, word):
        sent = as_keyword(remark, text)["indexed_fields"][remark]
        assert (await hand.wait_for(event)).search_attributes.indexed_fields[remark] == sent
        assert (await hand.describe()).workflow_execution_info.search_attributes.indexed_fields[
            remark
        ] == sent
        query = f"WorkflowId = '{hand.id}' AND {remark} = '{word}'"
        found = await eventually(
            lambda: hand.call("list_workflow_executions", query=query), lambda it: it.executions
        )
        assert found.executions[0].search_attributes.indexed_fields[remark].metadata["type"] == b"Text"

    def upsert(search_attributes):
        return command("upsert_workflow_search_attributes", search_attributes=search_attributes)

    await hand.start(search_attributes=as_keyword(remark, "red fox"))
    await check("WorkflowExecutionStarted", "red fox", "fox")
    await hand.decide(upsert(as_keyword(remark, "grey wolf")))
    await check("UpsertWorkflowSearchAttributes", "grey wolf", "wolf")

    await hand.signal("s")
    await hand.decide(upsert({"indexed_fields": {remark: NULL}}))
    query = f"WorkflowId = '{hand.id}' AND {remark} IS NULL"
    await eventually(lambda: hand.call("count_workflow_executions", query=query), lambda it: it.count == 1)


async def test_schedules_and_standalone_activities_keep_labels_too(hand, remark):
    word = f"w{uuid4().hex}"
    sent = as_keyword(remark, f"red {word}")
    action = {"workflow_id": hand.id, "workflow_type": {"name": "W"}, "task_queue": hand.queue}
    fields = {"search_attributes": sent, "request_id": str(uuid4())}
    schedule = {"spec": {}, "action": {"start_workflow": action}}
    await hand.call("create_schedule", schedule_id=hand.id, schedule=schedule, **fields)
    activity = {
        "activity_type": {"name": "A"},
        "task_queue": hand.queue,
        "start_to_close_timeout": seconds(60),
    }
    await hand.call("start_activity_execution", activity_id=hand.id, **activity, **fields)

    for described in (
        await hand.call("describe_schedule", schedule_id=hand.id),
        (await hand.call("describe_activity_execution", activity_id=hand.id)).info,
    ):
        assert described.search_attributes.indexed_fields[remark] == sent["indexed_fields"][remark]
    query = f"{remark} = '{word}'"
    await eventually(lambda: hand.call("list_schedules", query=query), lambda it: it.schedules)
    await eventually(lambda: hand.call("list_activity_executions", query=query), lambda it: it.executions)


async def test_a_malformed_run_id_is_named_in_temporals_words(hand):
    named = hand.execution | {"run_id": "not-a-uuid"}
    for method, fields in [
        ("describe", {"execution": named}),
        ("signal", {"workflow_execution": named, "signal_name": "s"}),
        ("terminate", {"workflow_execution": named, "first_execution_run_id": str(uuid4())}),
    ]:
        with refused("INVALID_ARGUMENT", "Invalid RunId"):
            await hand.call(f"{method}_workflow_execution", **fields)
    with refused("INVALID_ARGUMENT", "Invalid RunId"):
        await hand.history("not-a-uuid")


async def test_a_missing_run_is_named_in_temporals_words(hand):
    """The TypeScript SDK's `waitOnNamespace` looks for the run id."""
    run_id = str(uuid4())
    for read in hand.history, hand.describe:
        with refused("NOT_FOUND", run_id):
            await read(run_id)
        with refused("NOT_FOUND", f"workflow not found for ID: {hand.id}"):
            await read()


async def test_a_bad_schedule_spec_is_named_in_temporals_words(hand):
    """The TypeScript SDK throws a `TypeError` for a message that starts so."""
    action = {"workflow_id": hand.id, "workflow_type": {"name": "W"}, "task_queue": hand.queue}
    schedule = {"spec": {"cron_string": ["61 * * * *"]}, "action": {"start_workflow": action}}
    with refused("INVALID_ARGUMENT") as raised:
        await hand.call("create_schedule", schedule_id=hand.id, schedule=schedule, request_id=str(uuid4()))
    assert raised.value.message.startswith("Invalid schedule spec: ")


@pytest.mark.outlast_only("it runs an activity that is unpaused while its workflow is paused")
async def test_an_unpaused_activity_waits_for_its_paused_workflow(hand):
    await hand.begin(hand.activity())
    await hand.call("pause_workflow_execution", workflow_id=hand.id)
    for method in "pause_activity", "unpause_activity":
        await hand.call(method, execution=hand.execution, id="a")
    poll = asyncio.create_task(hand.poll_activity())
    assert await is_waiting(poll)
    await hand.call("unpause_workflow_execution", workflow_id=hand.id)
    assert (await poll).activity_id == "a"


@pytest.mark.parametrize("extends", [False, True])
async def test_a_paused_activity_times_out_only_once_it_is_unpaused(hand, extends):
    await hand.begin(hand.activity(schedule_to_close_timeout=seconds(2)))
    activity = {"execution": hand.execution, "id": "a"}
    await hand.call("pause_activity", **activity)
    await asyncio.sleep(3)
    assert not await hand.events("ActivityTaskTimedOut")
    if extends:
        options = {"schedule_to_close_timeout": seconds(60), "schedule_to_start_timeout": seconds(60)}
        mask = {"paths": list(options)}
        await hand.call("update_activity_options", activity_options=options, update_mask=mask, **activity)
    await hand.call("unpause_activity", **activity)
    if extends:
        assert (await hand.poll_activity()).attempt == 1
    else:
        failure = (await hand.wait_for("ActivityTaskTimedOut")).failure
        assert failure.timeout_failure_info.timeout_type == TimeoutType.TIMEOUT_TYPE_SCHEDULE_TO_CLOSE


async def test_a_final_failure_with_very_many_causes_ends_its_activity(hand):
    await hand.begin(hand.activity())
    failure = {"message": "root"}
    for _ in range(85):
        failure = {"message": "no", "application_failure_info": {"non_retryable": True}, "cause": failure}
    task = await hand.poll_activity()
    await hand.call("respond_activity_task_failed", task_token=task.task_token, failure=failure)
    assert (await hand.wait_for("ActivityTaskFailed")).failure.message == "no"


@pytest.mark.parametrize(
    ("condition", "count"),
    [("&& ExecutionStatus = 'Running'", 1), ("AND ExecutionStatus = 'Unspecified'", 0)],
)
async def test_rarer_spellings_of_a_query_are_taken(hand, condition, count):
    await hand.start()
    own = f"WorkflowId = '{hand.id}'"
    await eventually(lambda: hand.call("count_workflow_executions", query=own), lambda it: it.count)
    assert (await hand.call("count_workflow_executions", query=f"{own} {condition}")).count == count
