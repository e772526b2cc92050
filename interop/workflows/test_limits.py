"""Each limit on a workflow is a setting, and going past it does what the manual says."""

import asyncio

import pytest
from temporalio.client import Client

from helpers import servers
from helpers.by_hand import Hand, accept, answer, attributes, command, failure, finish, payloads
from helpers.support import refused

pytestmark = pytest.mark.outlast_only("its limits have other names")

LIMITS = {
    "payload_bytes": 1000,
    "memo_bytes": 1000,
    "history_events": 40,
    "history_events_suggest": 20,
    "history_bytes": 20_000,
    "buffered_events": 2,
    "buffered_bytes": 1500,
    "pending_activities": 2,
    "pending_children": 2,
    "pending_signals": 2,
    "pending_cancels": 2,
    "signals": 25,
    "updates": 2,
    "updates_in_flight": 1,
    "retry_failure_bytes": 100,
    "id_bytes": 100,
}
FITS, TOO_LARGE = payloads("x" * 900), payloads("x" * 1000)
LARGE_FIELDS = {"fields": {"m": TOO_LARGE.payloads[0]}}


@pytest.fixture(scope="module")
async def client(tmp_path_factory):
    settings = {f"limits.{name}": value for name, value in LIMITS.items()}
    with servers.outlast(tmp_path_factory.mktemp("limits"), settings) as server:
        yield await Client.connect(server.address)


def markers(count, details=None):
    return [command("record_marker", marker_name="m", details={"d": details or {}})] * count


async def test_a_large_payload_from_a_client_is_refused(hand):
    for fields in [{"input": TOO_LARGE}, {"memo": LARGE_FIELDS}, {"header": LARGE_FIELDS}]:
        with refused("INVALID_ARGUMENT"):
            await hand.start(**fields)
    await hand.start(input=FITS)
    with refused("INVALID_ARGUMENT"):
        await hand.signal("s", input=TOO_LARGE)
    with refused("INVALID_ARGUMENT", "header"):
        await hand.signal("s", header=LARGE_FIELDS)


async def test_a_large_result_fails_its_query(hand):
    await hand.begin()
    asking = asyncio.create_task(
        hand.call("query_workflow", execution=hand.execution, query={"query_type": "q"})
    )
    answer = {"task_token": (await hand.poll()).task_token, "completed_type": 1, "query_result": TOO_LARGE}
    await hand.call("respond_query_task_completed", **answer)
    with refused("INVALID_ARGUMENT", "result exceeds size limit"):
        await asking


@pytest.mark.parametrize(
    "kind", ["activity", "child", "header", "marker", "memo", "result", "successor", "summary"]
)
async def test_a_large_payload_in_a_command_ends_the_run(hand, kind):
    commands = {
        "activity": hand.activity(input=TOO_LARGE),
        "child": hand.as_child(input=TOO_LARGE),
        "header": hand.activity(header=LARGE_FIELDS),
        "marker": markers(1, TOO_LARGE)[0],
        "memo": command("modify_workflow_properties", upserted_memo={"fields": {"m": TOO_LARGE.payloads[0]}}),
        "result": finish("x" * 1000),
        "successor": command("continue_as_new_workflow_execution", input=TOO_LARGE),
        "summary": hand.activity(),
    }
    commands["summary"].user_metadata.summary.CopyFrom(TOO_LARGE.payloads[0])
    with refused("INVALID_ARGUMENT"):
        await hand.begin(commands[kind])
    assert (await hand.kinds())[3:] == ["WorkflowTaskFailed", "WorkflowExecutionTerminated"]


async def test_a_large_failure_is_cut_and_a_large_heartbeat_fails_its_activity(hand):
    await hand.begin(hand.activity(retry_policy={"initial_interval": {"nanos": 1}}))
    token = (await hand.poll_activity()).task_token
    await hand.call("respond_activity_task_failed", task_token=token, failure=failure("x" * 900))
    assert (await hand.describe()).pending_activities[0].last_failure.ByteSize() < 200
    await hand.heartbeat(await hand.poll_activity(), "x" * 1000)
    assert (await hand.wait_for("ActivityTaskFailed")).failure.server_failure_info.non_retryable


@pytest.mark.parametrize(("commands", "word"), [(markers(37), "count"), (markers(22, FITS), "size")])
async def test_a_long_history_ends_the_run(hand, commands, word):
    await hand.begin(*commands)
    assert word in (await hand.wait_for("WorkflowExecutionTerminated")).reason


async def test_continuing_as_new_is_suggested(hand):
    await hand.start()
    await hand.decide(*markers(16), force_create_new_workflow_task=True)
    await hand.poll()
    started = await hand.events("WorkflowTaskStarted")
    assert [attributes(event).suggest_continue_as_new for event in started] == [False, True]


@pytest.mark.parametrize("inputs", [[None] * 3, [FITS] * 2])
async def test_a_full_buffer_fails_the_task(hand, inputs):
    await hand.start()
    await hand.poll()
    for each in inputs:
        assert not await hand.events("WorkflowTaskFailed")
        await hand.signal("s", input=each)
    assert len(await hand.events("WorkflowExecutionSignaled")) == len(inputs)


@pytest.mark.parametrize("kind", ["Activities", "ChildWorkflows", "Signals", "RequestCancel"])
async def test_too_much_pending_fails_the_task(client, hand, kind):
    def pending(name):
        return {
            "Activities": hand.activity(activity_id=name),
            "ChildWorkflows": Hand(client, name).as_child(),
            "Signals": command(
                "signal_external_workflow_execution", execution=hand.execution, signal_name=name
            ),
            "RequestCancel": command("request_cancel_external_workflow_execution", workflow_id=name),
        }[kind]

    commands = [pending(f"{hand.id}-{number}") for number in range(3)]
    with refused("INVALID_ARGUMENT", f"Pending{kind}LimitExceeded"):
        await hand.begin(*commands)
    await hand.decide(*commands[:2])


async def test_signals_are_counted(hand):
    await hand.start()
    for _ in range(25):
        await hand.signal("s")
    with refused("INVALID_ARGUMENT"):
        await hand.signal("s")


async def test_updates_are_counted(hand):
    await hand.begin()
    for update_id in ["u1", "u2"]:
        update = asyncio.create_task(hand.update(update_id))
        task = await hand.poll()
        if update_id == "u1":
            with refused("RESOURCE_EXHAUSTED"):
                await hand.update("beside")
        await hand.complete(task, messages=[accept(task.messages[0]), answer(task.messages[0], 1)])
        await update
    with refused("FAILED_PRECONDITION"):
        await hand.update("u3")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"binary_checksum": "x" * 101}, "binary_checksum"),
        ({"worker_version_stamp": {"build_id": "x" * 101}}, "build_id"),
        ({"deployment_options": {"build_id": "x" * 101}}, "build_id"),
    ],
)
async def test_a_long_build_id_is_refused(hand, fields, named):
    await hand.start()
    task = await hand.poll()
    with refused("INVALID_ARGUMENT", named):
        await hand.complete(task, **fields)
    await hand.complete(task)


@pytest.mark.parametrize(("signals", "each"), [(13, None), (8, FITS)])
async def test_a_reset_that_would_be_too_long_leaves_the_workflow_running(hand, signals, each):
    first_run = await hand.begin()
    for _ in range(3):
        for _ in range(signals):
            await hand.signal("s", input=each)
        await hand.decide(command("continue_as_new_workflow_execution"))
    with refused("FAILED_PRECONDITION", "limit"):
        await hand.reset(4, first_run)
    await hand.decide()
    await hand.reset(4, first_run, reset_reapply_exclude_types=["RESET_REAPPLY_EXCLUDE_TYPE_SIGNAL"])
