"""`temporal workflow reset --type` finds its point by paging through history, and must find the right one."""

import pytest
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest

from helpers.by_hand import attributes, command, finish, kind, payloads

PAST_A_PAGE = pytest.mark.outlast_only("the CLI goes too far back once a history has several pages")


async def run_steps(hand, count, result_bytes=1):
    """Completes activities one after another, and gives the task that sees the last result."""
    await hand.start()
    for _ in range(count):
        eager = await hand.decide(hand.activity(request_eager_execution=True))
        [task], result = eager.activity_tasks, payloads("x" * result_bytes)
        await hand.call("respond_activity_task_completed", task_token=task.task_token, result=result)
    return await hand.poll()


async def reset(server, hand, point):
    """Gives the id of the event that the new run has in place of a task's completion."""
    await server.cli(f"workflow reset --type {point} --reason test -w {hand.id}")
    [failed] = await hand.events("WorkflowTaskFailed")
    return failed.event_id


@pytest.mark.parametrize(
    ("steps", "result_bytes"),
    [(45, 1), (6, 400_000), pytest.param(130, 1, marks=PAST_A_PAGE), (6, 1_500_000)],
)
async def test_a_reset_to_the_last_task_keeps_every_finished_activity(server, hand, steps, result_bytes):
    await hand.complete(await run_steps(hand, steps, result_bytes), finish())
    last = (await hand.events("WorkflowTaskCompleted"))[-1]
    assert await reset(server, hand, "LastWorkflowTask") == last.event_id
    assert len(await hand.events("ActivityTaskCompleted")) == steps


async def test_a_reset_to_the_first_task_or_the_last_continuation(server, hand):
    await hand.complete(await run_steps(hand, 45), command("continue_as_new_workflow_execution"))
    first_run_id = attributes((await hand.history())[0]).continued_execution_run_id
    last = (await hand.events("WorkflowTaskCompleted", first_run_id))[-1]
    assert await reset(server, hand, "LastContinuedAsNew") == last.event_id
    assert await reset(server, hand, "FirstWorkflowTask") == 4


@pytest.mark.outlast_only("its pages count batches of events")
@pytest.mark.parametrize(
    ("page_size", "caller"), [(0, "temporal-cli"), (100, "a-tool"), (1000, "temporal-ui")]
)
async def test_other_reverse_reads_are_still_paged(server, hand, page_size, caller):
    await hand.begin(*[command("record_marker", marker_name="m")] * 300, finish())
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace="default", execution=hand.execution, maximum_page_size=page_size
    )
    page = await hand.client.workflow_service.get_workflow_execution_history_reverse(
        request, metadata={"client-name": caller}
    )
    assert kind(page.history.events[0]) == "WorkflowExecutionCompleted"
    assert len(page.history.events) == min(page_size or 256, 256) and page.next_page_token
