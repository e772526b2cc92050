"""Every read of a closed run still works when the run is only in the archive."""

import asyncio

import pytest
from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.client import Client, WorkflowQueryRejectedError, WorkflowUpdateFailedError
from temporalio.common import QueryRejectCondition

from helpers.by_hand import Hand, accept, answer, command, finish, payloads
from helpers.servers import run_outlast
from helpers.support import eventually, refused, worker
from helpers.workflows import Notebook

pytestmark = pytest.mark.outlast_only("its development server has no archive")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("archiving")


@pytest.fixture(scope="module")
async def server(make_server, folder):
    with make_server(folder, {"archive_roots": f"file://{folder}/archive"}) as server:
        await server.cli("operator namespace update --history-archival-state enabled")
        yield server


@pytest.fixture(scope="module")
async def client(server):
    return await Client.connect(server.address)


@pytest.fixture
def delete_once_archived(folder):
    async def delete(hand, run_id):
        async def objects():
            return list(folder.glob(f"archive/*/history/*/{run_id}_*.pb"))

        await eventually(objects)
        await hand.call("delete_workflow_execution", workflow_execution=hand.execution)
        await eventually(hand.is_gone)

    return delete


async def test_an_archived_run_is_described_as_it_was(server, hand, delete_once_archived):
    memo = {"fields": {"why": payloads("later").payloads[0]}}
    run_id = await hand.begin(command("modify_workflow_properties", upserted_memo=memo), finish("paid"))
    before = await hand.describe()
    await delete_once_archived(hand, run_id)

    after = await hand.describe(run_id)
    for description in before, after:
        description.workflow_execution_info.ClearField("state_transition_count")
    assert after.workflow_execution_info == before.workflow_execution_info
    assert after.execution_config == before.execution_config
    assert '"paid"' in await server.cli(f"workflow describe -w {hand.id} -r {run_id}")
    explained = await run_outlast("explain", "--address", server.address, "--run-id", run_id, hand.id)
    assert "Completed" in explained
    status, page = await server.fetch(f"/ui/default/workflow?id={hand.id}&run={run_id}")
    assert status == 200 and "paid" in page
    assert await Hand(hand.client, "another").is_gone(run_id)


@pytest.mark.parametrize("page_size", [0, 7, 250])
async def test_an_archived_history_is_read_backwards(hand, delete_once_archived, page_size):
    markers = [command("record_marker", marker_name="m", details={"d": payloads("x" * 50_000)})] * 60
    run_id = await hand.begin(*markers, finish())
    history = await hand.history()
    await delete_once_archived(hand, run_id)

    pages, fields = [], {"execution": hand.execution | {"run_id": run_id}, "maximum_page_size": page_size}
    while not pages or pages[-1].next_page_token:
        token = pages[-1].next_page_token if pages else b""
        pages.append(
            await hand.call("get_workflow_execution_history_reverse", **fields, next_page_token=token)
        )
    assert [event for page in pages for event in page.history.events] == history[::-1]
    assert (len(pages) == 1) == (page_size == 250)


async def test_an_archived_run_answers_queries(client, hand, name, start, delete_once_archived):
    # The worker needs more than one page of history.
    notes = [letter * 400_000 for letter in "abc"] + ["d"]
    async with worker(client, name, Notebook):
        notebook = await start(Notebook.run)
        for note in notes:
            await notebook.signal(Notebook.note, note)
        await notebook.signal(Notebook.close)
        await notebook.result()
    await delete_once_archived(hand, notebook.result_run_id)

    archived = client.get_workflow_handle(name, run_id=notebook.result_run_id)
    async with worker(client, name, Notebook):
        assert await archived.query(Notebook.read) == notes
    with pytest.raises(WorkflowQueryRejectedError) as raised:
        await archived.query(Notebook.read, reject_condition=QueryRejectCondition.NOT_OPEN)
    assert raised.value.status == WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_COMPLETED


async def test_an_archived_run_gives_the_outcomes_of_its_updates(client, hand, delete_once_archived):
    run_id = await hand.begin()
    for update_id in "answered", "unanswered":
        sending = asyncio.create_task(hand.update(update_id, "ACCEPTED"))
        task = await hand.poll()
        [request] = task.messages
        if update_id == "answered":
            await hand.complete(task, messages=[accept(request), answer(request, 7)])
        else:
            await hand.complete(task, finish(), messages=[accept(request)])
        await sending
    await delete_once_archived(hand, run_id)

    archived = client.get_workflow_handle(hand.id, run_id=run_id)
    assert await archived.get_update_handle("answered").result() == 7
    with pytest.raises(WorkflowUpdateFailedError) as raised:
        await archived.get_update_handle("unanswered").result()
    assert raised.value.cause.type == "AcceptedUpdateCompletedWorkflow"
    with refused("NOT_FOUND"):
        await archived.get_update_handle("never-sent").result()
