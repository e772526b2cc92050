"""The official `temporal` CLI."""

import json

import pytest

from support import eventually, worker
from workflows import Echo, Notebook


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
