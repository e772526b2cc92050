"""Workflow tasks: buffering, failure, markers, stickiness and replay."""

import asyncio

import pytest
from temporalio import activity, workflow
from temporalio.api.enums.v1 import TimeoutType, WorkflowTaskFailedCause
from temporalio.common import RetryPolicy
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from helpers.by_hand import finish, kind, payloads, seconds_between
from helpers.support import refused, seconds, worker
from helpers.workflows import Notebook


async def test_a_signal_during_a_task_follows_its_commands(hand):
    await hand.start()
    task = await hand.poll()
    await hand.signal("meanwhile")
    await hand.complete(task, hand.activity())
    after = ["ActivityTaskScheduled", "WorkflowExecutionSignaled", "WorkflowTaskScheduled"]
    assert (await hand.kinds())[4:] == after


async def test_a_run_cannot_close_past_a_signal_it_has_not_seen(hand):
    await hand.start()
    task = await hand.poll()
    await hand.signal("meanwhile")
    with refused("INVALID_ARGUMENT") as raised:
        await hand.complete(task, finish())
    assert raised.value.message == "UnhandledCommand"
    cause = (await hand.wait_for("WorkflowTaskFailed")).cause
    assert cause == WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_UNHANDLED_COMMAND
    assert "WorkflowExecutionSignaled" in map(kind, (await hand.poll()).history.events)


async def test_a_command_with_an_oversized_payload_terminates_the_run(hand):
    await hand.start()
    with refused("INVALID_ARGUMENT"):
        await hand.decide(hand.activity(input=payloads("x" * 2_200_000)))
    reason = "BadScheduleActivityAttributes: ScheduleActivityTaskCommandAttributes.Input exceeds size limit."
    assert (await hand.wait_for("WorkflowExecutionTerminated")).reason == reason


async def test_an_abandoned_task_times_out_and_is_offered_again(hand):
    await hand.start(workflow_task_timeout=seconds(1))
    abandoned, retried = await hand.poll(), await hand.poll()
    with refused("NOT_FOUND"):
        await hand.complete(abandoned, finish())
    await hand.complete(retried, finish())
    assert retried.attempt == 2
    assert (
        seconds_between(await hand.event("WorkflowTaskStarted"), await hand.event("WorkflowTaskTimedOut"))
        >= 0.99
    )


async def test_a_task_that_keeps_failing_writes_one_failure(hand):
    await hand.start()
    for attempt in (1, 2):
        task = await hand.poll()
        assert task.attempt == attempt
        await hand.call(
            "respond_workflow_task_failed", task_token=task.task_token, failure={"message": "bug"}
        )
    await hand.decide(finish())
    steps = [each.removeprefix("WorkflowTask") for each in (await hand.kinds())[1:-1]]
    assert steps == ["Scheduled", "Started", "Failed", "Scheduled", "Started", "Completed"]


@activity.defn
async def slow_lookup(wait_s: float) -> int:
    if activity.info().attempt == 1:
        raise RuntimeError("try again")
    await asyncio.sleep(wait_s)
    return activity.info().attempt


@workflow.defn
class Local:
    @workflow.run
    async def run(self, wait_s: float) -> int:
        options = {"start_to_close_timeout": seconds(60), "retry_policy": RetryPolicy(seconds(0.01))}
        return await workflow.execute_local_activity(slow_lookup, wait_s, **options)


@pytest.mark.parametrize("wait_s", [0, 2.5], ids=["within one task", "outlasting the task timeout"])
async def test_a_local_activity_leaves_a_marker_that_replays(client, name, start, hand, wait_s):
    async with worker(client, name, Local, slow_lookup):
        handle = await start(Local.run, wait_s, task_timeout=seconds(2))
        assert await handle.result() == 2
    assert len(await hand.events("MarkerRecorded")) == 1
    assert not wait_s or len(await hand.events("WorkflowTaskCompleted")) > 1
    replayer = Replayer(workflows=[Local], workflow_runner=UnsandboxedWorkflowRunner())
    await replayer.replay_workflow(await handle.fetch_history())


@workflow.defn(name="Notebook")
class PatchedNotebook(Notebook):
    @workflow.run
    async def run(self) -> list[str]:
        self.notes.append("new code" if workflow.patched("greeting") else "old code")
        return await super().run()


@pytest.mark.parametrize(("first", "branch"), [(Notebook, "old code"), (PatchedNotebook, "new code")])
async def test_a_run_keeps_the_side_of_a_patch_that_it_began_on(client, name, start, hand, first, branch):
    async with worker(client, name, first, max_cached_workflows=0):
        handle = await start(Notebook.run)
        await hand.event("WorkflowTaskCompleted")
    async with worker(client, name, PatchedNotebook):
        await handle.signal(Notebook.close)
        assert await handle.result() == [branch]


async def test_a_sticky_task_has_only_new_events_and_falls_back_with_all(hand, name):
    sticky = {"name": f"{name}-sticky", "kind": "TASK_QUEUE_KIND_STICKY", "normal_name": name}
    stick = {"worker_task_queue": sticky, "schedule_to_start_timeout": seconds(2)}
    await hand.start()
    polled = asyncio.create_task(hand.call("poll_workflow_task_queue", task_queue=sticky, identity="hand"))
    await hand.decide(sticky_attributes=stick)
    # A sticky queue counts only once its poll has arrived, and no call says when that is.
    await asyncio.sleep(0.5)
    await hand.signal("taken")
    task = await polled
    assert (task.previous_started_event_id, task.history.events[0].event_id) == (3, 4)

    await hand.complete(task, sticky_attributes=stick)
    await hand.signal("not taken")
    events = (await hand.poll()).history.events
    assert [event.event_id for event in events] == list(range(1, len(events) + 1))
    timeout = (await hand.wait_for("WorkflowTaskTimedOut")).timeout_type
    assert timeout == TimeoutType.TIMEOUT_TYPE_SCHEDULE_TO_START


async def test_a_new_worker_replays_a_history_of_many_pages(client, name, start, hand):
    texts = [str(number) for number in range(600)]
    async with worker(client, name, Notebook, sticky_queue_schedule_to_start_timeout=seconds(1)):
        handle = await start(Notebook.run)
        assert await handle.query(Notebook.read) == []
    for text in texts:
        await handle.signal(Notebook.note, text)
    assert (await hand.call("get_workflow_execution_history", execution=hand.execution)).next_page_token
    async with worker(client, name, Notebook):
        await handle.signal(Notebook.close)
        assert await handle.result() == texts
    async with worker(client, name, Notebook):
        assert await handle.query(Notebook.read) == texts
