"""The official `temporal` CLI."""

import asyncio
import json

import pytest

from helpers.by_hand import Hand, finish, values
from helpers.support import eventually, seconds, worker
from helpers.workflows import Echo, Notebook


@pytest.fixture
def cli(server):
    return server.cli


@pytest.fixture
async def notebook(client, cli, name):
    """The flag that names a running Notebook."""
    async with worker(client, name, Notebook):
        assert name in await cli(f"workflow start --type Notebook -w {name} -t {name}")
        yield f"-w {name}"


async def test_execute_show_and_describe(client, cli, name):
    async with worker(client, name, Echo):
        printed = await cli(f'workflow execute --type Echo -w {name} -t {name} --input "hello"')
    assert "COMPLETED" in printed and '"hello"' in printed
    assert "WorkflowExecutionCompleted" in await cli(f"workflow show -w {name}")
    events = json.loads(await cli(f"workflow show -w {name} -o json"))["events"]
    assert [event["eventId"] for event in events] == ["1", "2", "3", "4", "5"]
    printed = await cli(f"workflow describe -w {name}")
    assert "COMPLETED" in printed and '"hello"' in printed


async def test_signal_update_query_stack_and_result(cli, notebook):
    await cli(f'workflow signal {notebook} --name note --input "a"')
    assert (
        json.loads(await cli(f'workflow update execute {notebook} --name add --input "b" -o json'))["result"]
        == 2
    )
    assert "the note is empty" in await cli(
        f'workflow update execute {notebook} --name add --input ""', status=1
    )
    assert json.loads(await cli(f"workflow query {notebook} --name read -o json"))["queryResult"] == [
        ["a", "b"]
    ]
    assert "workflow: Notebook" in await cli(f"workflow stack {notebook}")
    await cli(f"workflow signal {notebook} --name close")
    assert json.loads(await cli(f"workflow result {notebook} -o json"))["result"] == ["a", "b"]


@pytest.mark.parametrize(("verb", "status"), [("cancel", "CANCELED"), ("terminate", "TERMINATED")])
async def test_cancel_and_terminate(cli, notebook, verb, status):
    await cli(f"workflow {verb} {notebook}")
    assert status in await cli(f"workflow result {notebook} -o json", status=1)


@pytest.mark.parametrize("point", ["--event-id 4", "--type FirstWorkflowTask", "--type LastWorkflowTask"])
async def test_reset(cli, hand, point):
    old_run = await hand.begin()
    new_run = json.loads(await cli(f"workflow reset -w {hand.id} {point} --reason mended -o json"))["runId"]
    assert (await hand.wait_for("WorkflowTaskFailed", new_run)).base_run_id == old_run


async def test_delete(cli, hand):
    await hand.start()
    await cli(f"workflow delete -w {hand.id}")
    await eventually(hand.is_gone)
    assert "not found" in await cli(f"workflow describe -w {hand.id}", status=1)


async def test_describe_shows_a_pending_activity(cli, hand):
    await hand.begin(hand.activity())
    await hand.fail_activity(await hand.poll_activity())
    printed = await cli(f"workflow describe -w {hand.id}")
    assert "Pending Activities: 1" in printed and "attempt 1" in printed


async def test_signal_with_start(client, cli, name):
    flags = f"--type Notebook -w {name} -t {name} --signal-name note --signal-input"
    runs = [await cli(f'workflow signal-with-start {flags} "{text}" -o json') for text in "ab"]
    assert json.loads(runs[0])["runId"] == json.loads(runs[1])["runId"]
    async with worker(client, name, Notebook):
        assert await client.get_workflow_handle(name).query(Notebook.read) == ["a", "b"]


async def test_update_with_start(client, cli, name):
    flags = f"--type Notebook -w {name} -t {name} --id-conflict-policy UseExisting --update-name add -o json"
    async with worker(client, name, Notebook):
        started = await cli(
            f'workflow start-update-with-start {flags} --update-input "a" --update-wait-for-stage accepted'
        )
        assert json.loads(started)["updateName"] == "add"
        executed = await cli(f'workflow execute-update-with-start {flags} --update-input "b"')
        assert json.loads(executed)["updateResult"] == 2


async def test_update_start_result_and_describe(cli, notebook):
    update = f"{notebook} --update-id first -o json"
    await cli(f'workflow update start {update} --name add --input "a" --wait-for-stage accepted')
    assert json.loads(await cli(f"workflow update result {update}"))["result"] == 1
    described = json.loads(await cli(f"workflow update describe {update}"))
    assert (described["stage"], described["result"]) == ("Completed", 1)


async def test_metadata(cli, notebook):
    definition = json.loads(await cli(f"workflow metadata {notebook} -o json"))["queryResult"][0][
        "definition"
    ]
    assert [signal["name"] for signal in definition["signalDefinitions"]] == ["close", "note"]


async def test_pause_and_unpause(cli, hand):
    await hand.begin()
    await cli(f"workflow pause -w {hand.id} --reason incident")
    assert "incident" in await cli(f"workflow describe -w {hand.id} -o json")
    await cli(f"workflow unpause -w {hand.id} --reason over")
    assert (await hand.wait_for("WorkflowExecutionUnpaused")).reason == "over"


@pytest.mark.outlast_only("it takes a pause for the end")
async def test_result_waits_through_a_pause(cli, hand):
    await hand.begin()
    await cli(f"workflow pause -w {hand.id}")
    result = asyncio.create_task(cli(f"workflow result -w {hand.id} -o json"))
    await asyncio.wait([result], timeout=1)
    await cli(f"workflow unpause -w {hand.id}")
    await hand.decide(finish("paid"))
    assert json.loads(await result)["result"] == "paid"


async def test_trace_follows_a_child(client, cli, hand):
    child = Hand(client, f"{hand.id}-child")
    await hand.begin(child.as_child())
    await hand.decide()
    await child.decide(finish())
    await hand.decide(finish())
    assert child.id in await cli(f"workflow trace -w {hand.id} --no-fold")


async def test_fix_history_json_accepts_a_shown_history(cli, hand, tmp_path):
    await hand.begin(finish("done"))
    shown = await cli(f"workflow show -w {hand.id} -o json")
    (tmp_path / "history.json").write_text(shown)
    fixed = await cli(f"workflow fix-history-json --source {tmp_path}/history.json")
    assert json.loads(fixed) == json.loads(shown)


@pytest.fixture
async def activity(hand):
    """The flags that name a running activity."""
    await hand.begin(hand.activity())
    await hand.poll_activity()
    return f"-w {hand.id} --activity-id a"


async def test_activity_complete(cli, hand, activity):
    await cli(f'activity complete {activity} --result "paid"')
    assert values((await hand.wait_for("ActivityTaskCompleted")).result) == ["paid"]


async def test_activity_fail(cli, hand, activity):
    await cli(f'activity fail {activity} --reason declined --detail "why"')
    assert (await hand.wait_for("ActivityTaskFailed")).failure.message == "declined"


async def test_activity_pause_unpause_update_options_and_reset(cli, hand):
    await hand.begin(hand.activity(retry_policy={"initial_interval": seconds(3600)}))
    await hand.fail_activity(await hand.poll_activity())
    activity = f"-w {hand.id} --activity-id a"
    await cli(f"activity pause {activity} --reason incident")
    assert "1m30s" in await cli(f"activity update-options {activity} --start-to-close-timeout 90s")
    (pending,) = (await hand.describe()).pending_activities
    assert pending.paused and pending.activity_options.start_to_close_timeout.seconds == 90
    await cli(f"activity unpause {activity}")
    task = await hand.poll_activity()
    assert task.attempt == 2
    await hand.fail_activity(task)
    await cli(f"activity reset {activity}")
    assert (await hand.poll_activity()).attempt == 1


@pytest.fixture
async def schedule(cli, name):
    """The flag that names a paused schedule, which matches at noon in Tokyo."""
    action = f"--type ByHand -w {name} -t {name}"
    await cli(
        f'schedule create -s {name} {action} --calendar {{"hour":"12"}} --time-zone Asia/Tokyo --paused'
    )
    return f"-s {name}"


@pytest.fixture
def described(cli, schedule):
    async def describe(part):
        return json.loads(await cli(f"schedule describe {schedule} -o json"))[part]

    return describe


async def test_schedule_create_describe_toggle_update_and_delete(cli, name, schedule, described):
    assert "Asia/Tokyo" in await cli(f"schedule describe {schedule}")
    assert {time[11:] for time in (await described("info"))["futureActionTimes"]} == {"03:00:00Z"}
    await cli(f"schedule toggle {schedule} --unpause --reason ready")
    assert (await described("schedule"))["state"] == {"notes": "ready"}
    await cli(f"schedule toggle {schedule} --pause --reason audit")
    assert (await described("schedule"))["state"] == {"notes": "audit", "paused": True}
    await cli(f"schedule update {schedule} --type Other -w {name} -t {name} --interval 9000h/5m --jitter 1s")
    updated = await described("schedule")
    assert updated["spec"]["interval"] == [{"interval": "32400000s", "phase": "300s"}]
    assert updated["action"]["startWorkflow"]["workflowType"] == {"name": "Other"}
    await cli(f"schedule delete {schedule}")
    await cli(f"schedule trigger {schedule}", status=1)


async def test_schedule_list(cli, name, schedule):
    await eventually(lambda: cli("schedule list --long"), lambda printed: name in printed)
    listed = json.loads(await cli("schedule list --query TemporalSchedulePaused=true -o json"))
    (entry,) = [entry for entry in listed if entry["scheduleId"] == name]
    assert [time[11:] for time in entry["info"]["futureActionTimes"]] == ["03:00:00Z"] * 5
    assert name not in await cli("schedule list --query TemporalSchedulePaused=false")
    await cli(f"schedule delete {schedule}")


async def test_schedule_trigger_and_backfill(cli, hand, schedule):
    await cli(f"schedule trigger {schedule}")
    triggered = (await hand.poll()).workflow_execution.workflow_id
    assert triggered in await cli(f"schedule describe {schedule}")
    period = "--start-time 2020-01-01T03:00:00Z --end-time 2020-01-02T03:00:00Z"
    await cli(f"schedule backfill {schedule} {period} --overlap-policy AllowAll")
    started = {(await hand.poll()).workflow_execution.workflow_id for _ in range(2)}
    assert started == {f"{hand.id}-2020-01-0{day}T03:00:00Z" for day in (1, 2)}


@pytest.mark.parametrize("mode", ["", "--legacy-mode"])
async def test_task_queue_describe(client, cli, name, mode):
    async with worker(client, name, Echo, identity="worker-7"):
        await eventually(lambda: cli(f"task-queue describe -t {name} {mode}"), lambda out: "worker-7" in out)


async def test_operator_commands(cli):
    assert (await cli("operator cluster health")).strip() == "SERVING"
    assert json.loads(await cli("operator cluster system -o json"))["capabilities"]["sdkMetadata"]
    assert json.loads(await cli("operator cluster describe -o json"))["clusterName"]
    namespace = json.loads(await cli("operator namespace describe -o json"))["namespaceInfo"]
    assert (namespace["name"], namespace["state"]) == ("default", "NAMESPACE_STATE_REGISTERED")
