"""Nexus between namespaces: the registry, operations and completion callbacks."""

import asyncio
import json
import subprocess
from urllib.parse import quote, urlencode

import pytest
from temporalio.api.enums.v1 import CallbackState, TimeoutType
from temporalio.api.operatorservice import v1 as operator
from temporalio.client import Client

from helpers.by_hand import Hand, attributes, command, failure, finish
from helpers.nexus_by_hand import FIRST, Nexus, chain, payload
from helpers.servers import OUTLAST
from helpers.support import eventually, refused, seconds

WRAPPER = ("nexus_operation_execution", "nexus operation completed unsuccessfully")
JOIN = {
    "workflow_id_conflict_policy": "WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING",
    "on_conflict_options": {"attach_request_id": True, "attach_completion_callbacks": True},
}


@pytest.fixture(scope="module")
async def payments(client):
    hand = await Hand(client, "none", "payments").register()

    async def is_usable():
        return await asyncio.gather(hand.is_gone(), return_exceptions=True) == [True]

    await eventually(is_usable)
    return hand.namespace


@pytest.fixture
async def nexus(client, payments):
    return await Nexus(client, payments).open()


async def test_the_cli_manages_endpoints(server, name, payments):
    async def cli(line, status=0):
        return await server.cli(f"operator nexus endpoint {line}", namespace="", status=status)

    create = f"create --name {name} --target-namespace {payments} --target-task-queue till --description Pays"
    await cli(create)
    assert "already registered" in await cli(create, status=1)
    await cli(f"update --name {name} --target-task-queue counter")
    endpoint = json.loads(await cli(f"get --name {name} -o json"))
    assert endpoint["version"] == "2"
    assert endpoint["spec"]["target"] == {"worker": {"namespace": payments, "taskQueue": "counter"}}
    assert "Pays" in await cli(f"get --name {name}")
    assert name in await cli("list")
    await cli(f"delete --name {name}")
    assert "not found" in await cli(f"get --name {name}", status=1)


async def test_the_registry_refuses_what_is_wrong_or_stale(client, nexus):
    service, endpoint = client.operator_service, nexus.endpoint
    for name in ["", "a", "1st", "ends-", "under_score", "é" * 2, "a" * 201]:
        with refused("INVALID_ARGUMENT", "name"):
            spec = {"name": name, "target": endpoint.spec.target}
            await service.create_nexus_endpoint(operator.CreateNexusEndpointRequest(spec=spec))
    with refused("FAILED_PRECONDITION"):
        await Nexus(client, "nowhere").open()
    with refused("FAILED_PRECONDITION", "version"):
        stale = operator.UpdateNexusEndpointRequest(id=endpoint.id, version=2, spec=endpoint.spec)
        await service.update_nexus_endpoint(stale)
    with refused("FAILED_PRECONDITION", "Nexus endpoint"):
        await service.delete_namespace(operator.DeleteNamespaceRequest(namespace=nexus.handler.namespace))
    get = operator.GetNexusEndpointRequest(id=endpoint.id)
    assert (await service.get_nexus_endpoint(get)).endpoint.spec == endpoint.spec

    names, request = [], operator.ListNexusEndpointsRequest(page_size=1)
    other = await Nexus(client).open()
    while not names or request.next_page_token:
        page = await service.list_nexus_endpoints(request)
        names += [each.spec.name for each in page.endpoints]
        request.next_page_token = page.next_page_token
    assert names.count(nexus.name) == names.count(other.name) == 1
    await nexus.close()
    with refused("NOT_FOUND"):
        await service.get_nexus_endpoint(get)


async def test_a_synchronous_operation_carries_its_input_headers_and_links(nexus):
    run_id = await nexus.caller.begin(nexus.operation(nexus_header={"Trace-Id": "7"}))
    task = await nexus.take()
    request, start = task.request, task.request.start_operation
    assert (start.service, start.operation, start.payload) == ("till", "charge", payload(7))
    assert (request.header["trace-id"], start.callback) == ("7", "temporal://system")
    assert start.links[0].url == (
        f"temporal:///namespaces/default/workflows/{quote(nexus.caller.id, safe='')}/{run_id}/history"
        "?eventID=5&eventType=NexusOperationScheduled&referenceType=EventReference"
    )
    await nexus.answer(task, sync_success={"payload": payload("paid"), "links": start.links})
    completed = await nexus.caller.event("NexusOperationCompleted")
    assert attributes(completed).result == payload("paid")
    assert [link.workflow_event.workflow_id for link in completed.links] == [nexus.caller.id]
    with refused("NOT_FOUND"):
        await nexus.answer(task, sync_success={})


async def test_a_passing_error_is_retried_under_one_request_id_and_a_final_one_is_not(nexus):
    await nexus.caller.begin(nexus.operation())
    await nexus.refuse(first := await nexus.take(), "UNAVAILABLE")
    pending = await eventually(nexus.pending, lambda it: it.attempt == 1)
    assert chain(pending.last_attempt_failure) == [("nexus_handler", "no")]
    second = await nexus.take()
    assert second.request.start_operation.request_id == first.request.start_operation.request_id
    await nexus.refuse(second, "BAD_REQUEST")
    failed = await nexus.caller.wait_for("NexusOperationFailed")
    assert chain(failed.failure) == [WRAPPER, ("nexus_handler", "no")]


@pytest.mark.outlast_only("it has no explain")
async def test_explain_and_the_timeline_show_the_operation_that_a_run_waits_for(server, nexus):
    def finding():
        argv = [OUTLAST, "explain", "--json", "--address", server.address, nexus.caller.id]
        [only] = json.loads(subprocess.run(argv, check=True, capture_output=True).stdout)["findings"]
        assert (only["endpoint"], only["operation"]) == (nexus.name, "charge")
        assert nexus.name in only["title"]
        return only

    async def timeline():
        _, page = await server.fetch(f"/ui/default/workflow?{urlencode({'id': nexus.caller.id})}")
        return page.split("<h2>Timeline</h2>")[1].split("</section>")[0]

    await nexus.caller.begin(nexus.operation())
    assert finding()["cause"] == "nexus_operation"
    # The second pause is long enough to be seen.
    for _ in range(2):
        await nexus.refuse(await nexus.take(), "UNAVAILABLE")
    await eventually(nexus.pending, lambda it: it.attempt == 2)
    failing = finding()
    assert (failing["cause"], failing["attempt"], failing["error"]) == ("nexus_operation_failing", 3, "no")
    assert failing["next_attempt_time"] > failing["since"]
    row = await timeline()
    assert f"{nexus.name}/till/charge" in row and "Attempt 3" in row

    await nexus.back(task := await nexus.take())
    await nexus.answer(task, async_success={"operation_token": "ticket"})
    await nexus.caller.decide()
    assert finding()["details"][0] == "Its handler has started it, and will report its end."
    await nexus.handler.decide(finish("paid"))
    await nexus.caller.event("NexusOperationCompleted")
    assert "Completed NexusOperation" in await timeline()


async def test_an_older_sdk_is_understood(nexus):
    await nexus.caller.begin(nexus.operation())
    details = json.dumps({"applicationFailureInfo": {"type": "Declined"}}).encode()
    old = {"message": "no funds", "metadata": {"type": "temporal.api.failure.v1.Failure"}, "details": details}
    await nexus.answer(await nexus.take(), operation_error={"operation_state": "failed", "failure": old})
    failed = await nexus.caller.wait_for("NexusOperationFailed")
    assert chain(failed.failure) == [WRAPPER, ("application", "no funds")]
    assert failed.failure.cause.application_failure_info.type == "Declined"


@pytest.mark.parametrize(
    ("ending", "event", "cause"),
    [
        (command("fail_workflow_execution", failure=failure("no")), "Failed", ("application", "no")),
        (command("cancel_workflow_execution"), "Canceled", ("canceled", "operation canceled")),
        ("terminate", "Failed", ("terminated", "operation terminated")),
        ("time out", "Failed", ("timeout", "operation exceeded internal timeout")),
    ],
)
async def test_the_end_of_the_workflow_is_the_end_of_the_operation(nexus, ending, event, cause):
    await nexus.begin(workflow_run_timeout=seconds(2 if ending == "time out" else 0))
    if ending == "terminate":
        await nexus.handler.terminate()
    elif ending != "time out":
        await nexus.handler.decide(ending)
    ended = await nexus.caller.wait_for(f"NexusOperation{event}")
    assert chain(ended.failure) == [WRAPPER, cause]
    assert ended.failure.nexus_operation_execution_failure_info.operation_token == "ticket"


async def test_a_callback_waits_for_the_last_run_of_the_chain(nexus):
    retry = {"initial_interval": seconds(0.01)}
    await nexus.begin(retry_policy=retry)
    await nexus.handler.decide(command("fail_workflow_execution", failure=failure("once")))
    await nexus.handler.decide(command("continue_as_new_workflow_execution"))
    await nexus.handler.decide(finish("paid"))
    assert (await nexus.caller.wait_for("NexusOperationCompleted")).result == payload("paid")
    await eventually(
        nexus.handler.describe, lambda it: it.callbacks[0].state == CallbackState.CALLBACK_STATE_SUCCEEDED
    )


async def test_a_callback_may_overtake_the_answer_to_the_start(nexus):
    await nexus.caller.begin(nexus.operation())
    started = await nexus.back(await nexus.take())
    await nexus.handler.decide(finish("paid"))
    await nexus.caller.event("NexusOperationCompleted")
    assert await nexus.operation_events() == ["Scheduled", "Started", "Completed"]
    event = await nexus.caller.event("NexusOperationStarted")
    assert attributes(event).operation_token == "ticket"
    assert [link.workflow_event.run_id for link in event.links] == [started.run_id]


async def test_a_cancellation_waits_for_the_start_and_is_retried(nexus):
    await nexus.caller.begin(nexus.operation(), nexus.cancellation())
    await nexus.answer(await nexus.take(), async_success={"operation_token": "ticket"})
    await nexus.refuse(await nexus.take(), "INTERNAL")
    task = await nexus.take()
    assert task.request.cancel_operation.operation_token == "ticket"
    await nexus.answer(task)
    await nexus.caller.event("NexusOperationCancelRequestCompleted")
    assert await nexus.operation_events() == [
        "Scheduled",
        "CancelRequested",
        "Started",
        "CancelRequestCompleted",
    ]


async def test_a_workflow_may_cancel_an_operation_whose_end_it_has_not_seen(nexus):
    await nexus.begin()
    task = await nexus.caller.poll()
    await nexus.handler.decide(finish("paid"))
    await eventually(nexus.caller.describe, lambda it: not it.pending_nexus_operations)
    await nexus.caller.complete(task, nexus.cancellation())
    assert await nexus.operation_events() == ["Scheduled", "Started", "CancelRequested", "Completed"]
    with refused("INVALID_ARGUMENT", "BadRequestCancelNexusOperationAttributes"):
        await nexus.caller.decide(nexus.cancellation())


@pytest.mark.parametrize("timeout", ["schedule_to_close", "schedule_to_start", "start_to_close"])
async def test_each_timeout_ends_the_operation(nexus, timeout):
    await nexus.caller.begin(nexus.operation(**{f"{timeout}_timeout": seconds(0.3)}))
    if timeout == "start_to_close":
        await nexus.answer(await nexus.take(), async_success={"operation_token": "ticket"})
    cause = (await nexus.caller.wait_for("NexusOperationTimedOut")).failure.cause
    assert cause.timeout_failure_info.timeout_type == TimeoutType.Value(f"TIMEOUT_TYPE_{timeout.upper()}")


@pytest.mark.parametrize(
    "fields",
    [
        {"endpoint": "unknown"},
        {"service": "s" * 1001},
        {"nexus_header": {"Request-Timeout": "1s"}},
        {"nexus_header": {"big": "x" * 8192}},
        {"start_to_close_timeout": seconds(-1)},
    ],
)
async def test_a_bad_command_fails_its_task(nexus, fields):
    with refused("INVALID_ARGUMENT", "BadScheduleNexusOperationAttributes"):
        await nexus.caller.begin(nexus.operation(**fields))
    assert await nexus.operation_events() == []


async def test_an_operation_survives_a_reset_of_its_caller_or_its_handler(nexus):
    await nexus.begin()
    await nexus.caller.decide()
    await nexus.caller.reset((await nexus.caller.events("WorkflowTaskCompleted"))[-1].event_id)
    await nexus.handler.decide()
    await nexus.handler.reset(FIRST - 1)
    await nexus.handler.decide(finish("paid"))
    assert (await nexus.caller.wait_for("NexusOperationCompleted")).result == payload("paid")
    # The outcome came after this point, and is put back.
    await nexus.caller.reset((await nexus.caller.events("WorkflowTaskFailed"))[0].event_id)
    assert await nexus.operation_events() == ["Scheduled", "Started", "Completed"]


@pytest.mark.outlast_only("it loses an outcome that comes while the caller is closed")
@pytest.mark.parametrize("closed_by", ["terminate", "an earlier reset"])
async def test_a_reset_gets_an_outcome_that_its_base_missed(nexus, closed_by):
    await nexus.begin()
    base, point = await base_and_point(nexus)
    await (nexus.caller.terminate() if closed_by == "terminate" else nexus.caller.reset(point))
    await pay(nexus)
    for _ in range(2):
        await nexus.caller.reset(point, base)
        assert await nexus.operation_events() == ["Scheduled", "Started", "Completed"]
        assert (await nexus.caller.wait_for("NexusOperationCompleted")).result == payload("paid")


async def base_and_point(nexus):
    await nexus.caller.decide()
    base = (await nexus.caller.describe()).workflow_execution_info.execution.run_id
    return base, (await nexus.caller.events("WorkflowTaskCompleted"))[-1].event_id


async def pay(nexus):
    await nexus.handler.decide(finish("paid"))
    await eventually(nexus.handler.describe, lambda it: it.callbacks[0].attempt)


@pytest.mark.outlast_only("the new run waits for ever")
async def test_a_reset_gets_an_outcome_that_came_after_its_base_was_replaced(nexus):
    await nexus.begin()
    base, point = await base_and_point(nexus)
    await nexus.caller.terminate()
    await nexus.caller.begin()
    await pay(nexus)
    await nexus.caller.reset(point, base)
    assert await nexus.operation_events() == ["Scheduled", "Started", "Completed"]


@pytest.mark.outlast_only("the new run waits for ever")
async def test_a_reset_gets_an_outcome_that_went_to_any_earlier_reset(nexus):
    await nexus.begin()
    base, point = await base_and_point(nexus)
    await nexus.caller.reset(point)
    await pay(nexus)
    await nexus.caller.terminate()
    await nexus.caller.reset(FIRST - 1, base)
    await nexus.caller.reset(point, base)
    assert await nexus.operation_events() == ["Scheduled", "Started", "Completed"]


@pytest.mark.outlast_only("the operation times out")
async def test_an_outcome_that_came_in_time_outranks_a_timeout_that_a_reset_finds_due(nexus):
    await nexus.caller.begin(nexus.operation(schedule_to_close_timeout=seconds(4)))
    await nexus.back(task := await nexus.take())
    await nexus.answer(task, async_success={"operation_token": "ticket"})
    await nexus.caller.event("NexusOperationStarted")
    base, point = await base_and_point(nexus)
    await nexus.caller.terminate()
    await pay(nexus)
    await asyncio.sleep(4)
    await nexus.caller.reset(point, base)
    assert await nexus.operation_events() == ["Scheduled", "Started", "Completed"]


async def test_an_old_callback_does_not_end_the_operation_that_a_reset_put_in_its_place(nexus):
    await nexus.begin()
    await nexus.caller.reset(FIRST - 1)
    await nexus.caller.decide(nexus.operation())
    await nexus.handler.decide(finish("stale"))
    await eventually(
        nexus.handler.describe, lambda it: it.callbacks[0].state == CallbackState.CALLBACK_STATE_FAILED
    )
    assert await nexus.operation_events() == ["Scheduled"]


@pytest.mark.outlast_only("it loses a callback that was attached to a retry")
async def test_a_reset_keeps_the_callers_of_the_run_that_it_ends(nexus):
    failing = command("fail_workflow_execution", failure=failure("once"))
    first = await nexus.handler.begin(failing, retry_policy={"initial_interval": seconds(0.01)})
    await nexus.begin(**JOIN)
    await nexus.handler.reset(FIRST - 1, first)
    await nexus.handler.decide(finish("paid"))
    assert (await nexus.caller.wait_for("NexusOperationCompleted")).result == payload("paid")


@pytest.mark.outlast_only("it may delete a workflow before its callback")
async def test_a_deleted_workflow_tells_its_caller_first(nexus):
    await nexus.begin()
    await nexus.handler.call("delete_workflow_execution", workflow_execution=nexus.handler.execution)
    failed = await nexus.caller.wait_for("NexusOperationFailed")
    assert chain(failed.failure)[1] == ("terminated", "operation terminated")
    await eventually(nexus.handler.is_gone)


@pytest.mark.outlast_only("its tokens are not signed")
async def test_a_changed_token_ends_nothing(nexus):
    await nexus.caller.begin(nexus.operation())
    task = await nexus.take()
    header = task.request.start_operation.callback_header
    token = header["temporal-callback-token"]
    header["temporal-callback-token"] = ("B" if token[0] == "A" else "A") + token[1:]
    await nexus.back(task)
    await nexus.handler.decide(finish("forged"))
    described = await eventually(nexus.handler.describe, lambda it: it.callbacks[0].attempt)
    assert described.callbacks[0].state == CallbackState.CALLBACK_STATE_FAILED
    assert "callback token" in described.callbacks[0].last_attempt_failure.message
    assert await nexus.operation_events() == ["Scheduled"]


@pytest.mark.outlast_only("the settings are Outlast's")
async def test_a_receiver_that_is_down_holds_up_no_other(make_server, tmp_path):
    with make_server(tmp_path, {"limits.nexus_calls_bytes": 1}) as server:
        client = await Client.connect(server.address)
        down, up = await Nexus(client).open(), await Nexus(client).open()
        await down.caller.begin(down.operation(), down.operation())
        waiting = (await down.caller.describe()).pending_nexus_operations[1]
        assert waiting.last_attempt_failure.nexus_handler_failure_info.type == "RESOURCE_EXHAUSTED"
        await up.begin()
        for _ in range(2):
            await down.answer(await down.take(), sync_success={})
        await eventually(down.operation_events, lambda events: events.count("Completed") == 2)


@pytest.mark.outlast_only("the settings are Outlast's")
async def test_calls_and_tokens_outlive_a_crash(make_server, tmp_path):
    with make_server(tmp_path, {"limits.nexus_attempt_ms": 2000}) as server:
        nexus = await Nexus(await Client.connect(server.address)).open()
        await nexus.caller.begin(nexus.operation())
        await nexus.back(lost := await nexus.take())
        server.restart()
        nexus.caller.client = nexus.handler.client = await Client.connect(server.address)
        assert (await nexus.take()).request.start_operation == lost.request.start_operation
        await nexus.handler.decide(finish("paid"))
        server.restart()
        nexus.caller.client = await Client.connect(server.address)
        assert (await nexus.caller.wait_for("NexusOperationCompleted")).result == payload("paid")
