"""Activities as the SDK runs them: retries, heartbeats, cancellation and completion from elsewhere."""

import asyncio

import pytest
from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, CancelledError, RetryState

from helpers.by_hand import payloads, values
from helpers.support import failure_of, refused, seconds, worker


@workflow.defn
class Call:
    """Runs the activity named `work`."""

    @workflow.run
    async def run(self, limits: dict):
        return await workflow.execute_activity(
            "work",
            activity_id="a",
            start_to_close_timeout=seconds(60),
            heartbeat_timeout=seconds(30),
            retry_policy=RetryPolicy(seconds(0.05), **limits),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )


@activity.defn(name="work")
async def third_time_lucky() -> list[int]:
    info = activity.info()
    if info.attempt < 3:
        activity.heartbeat(*info.heartbeat_details, info.attempt)
        raise ApplicationError(f"attempt {info.attempt}", type="Unlucky")
    return list(info.heartbeat_details)


async def test_retries_inherit_heartbeat_details_and_write_no_events(client, name, start, hand):
    async with worker(client, name, Call, third_time_lucky):
        assert await (await start(Call.run, {})).result() == [1, 2]
    assert (await hand.kinds())[4:7] == [
        "ActivityTaskScheduled",
        "ActivityTaskStarted",
        "ActivityTaskCompleted",
    ]
    started = await hand.wait_for("ActivityTaskStarted")
    assert (started.attempt, started.last_failure.message) == (3, "attempt 2")


@pytest.mark.parametrize(
    ("limits", "state", "message"),
    [
        ({"maximum_attempts": 2}, RetryState.MAXIMUM_ATTEMPTS_REACHED, "attempt 2"),
        ({"non_retryable_error_types": ["Unlucky"]}, RetryState.NON_RETRYABLE_FAILURE, "attempt 1"),
    ],
)
async def test_retries_stop_where_the_policy_says(client, name, start, limits, state, message):
    async with worker(client, name, Call, third_time_lucky):
        error = await failure_of(await start(Call.run, limits))
    assert (error.retry_state, error.cause.message) == (state, message)


async def test_a_running_activity_learns_of_cancellation_from_a_heartbeat(client, name, start, hand):
    running = asyncio.Event()

    @activity.defn
    async def work() -> None:
        running.set()
        while True:
            activity.heartbeat()
            await asyncio.sleep(0.02)

    async with worker(client, name, Call, work, max_heartbeat_throttle_interval=seconds(0.05)):
        handle = await start(Call.run, {})
        await running.wait()
        await handle.cancel()
        assert isinstance(await failure_of(handle), CancelledError)
    steps = [kind.removeprefix("ActivityTask") for kind in await hand.kinds() if kind.startswith("Activity")]
    assert steps == ["Scheduled", "CancelRequested", "Started", "Canceled"]


async def test_an_activity_that_nobody_took_is_cancelled_at_once(client, name, start, hand):
    async with worker(client, name, Call):
        handle = await start(Call.run, {})
        await hand.event("ActivityTaskScheduled")
        await handle.cancel()
        assert isinstance(await failure_of(handle), CancelledError)
    assert await hand.events("ActivityTaskCanceled") and not await hand.events("ActivityTaskStarted")


@pytest.mark.parametrize("by", ["token", "id"])
async def test_an_activity_is_heartbeated_failed_and_completed_from_elsewhere(client, name, start, by):
    attempts = asyncio.Queue()

    @activity.defn
    async def work() -> None:
        attempts.put_nowait(activity.info())
        activity.raise_complete_async()

    def handle_of(info):
        address = (
            {"task_token": info.task_token} if by == "token" else {"workflow_id": name, "activity_id": "a"}
        )
        return client.get_async_activity_handle(**address)

    async with worker(client, name, Call, work):
        handle = await start(Call.run, {})
        first = await attempts.get()
        await handle_of(first).heartbeat("halfway")
        await handle_of(first).fail(ApplicationError("try again"))
        second = await attempts.get()
        assert (second.attempt, second.heartbeat_details) == (2, ["halfway"])
        with refused("NOT_FOUND"):
            await client.get_async_activity_handle(task_token=first.task_token).complete("stale")
        await handle_of(second).complete("approved")
        assert await handle.result() == "approved"
        with refused("NOT_FOUND"):
            await handle_of(second).complete("twice")


async def test_completion_by_id_needs_no_attempt(client, name, start, hand):
    async with worker(client, name, Call):
        handle = await start(Call.run, {})
        await hand.event("ActivityTaskScheduled")
        await client.get_async_activity_handle(workflow_id=name, activity_id="a").complete("approved")
        assert await handle.result() == "approved"


async def test_an_eager_activity_comes_back_with_the_completion(hand):
    await hand.start()
    [task] = (await hand.decide(hand.activity(request_eager_execution=True))).activity_tasks
    await hand.call("respond_activity_task_completed", task_token=task.task_token, result=payloads("done"))
    assert values((await hand.wait_for("ActivityTaskCompleted")).result) == ["done"]


async def test_describe_shows_a_retry_in_progress(hand):
    await hand.begin(hand.activity(retry_policy={"initial_interval": seconds(30)}))
    task = await hand.poll_activity()
    await hand.heartbeat(task, "halfway")
    await hand.fail_activity(task)
    [pending] = (await hand.describe()).pending_activities
    assert (pending.attempt, pending.last_failure.message) == (2, "attempt 1")
    assert values(pending.heartbeat_details) == ["halfway"]
    assert pending.HasField("next_attempt_schedule_time")


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("respond_activity_task_completed", {}),
        ("respond_activity_task_failed", {"failure": {"application_failure_info": {}}}),
        ("respond_activity_task_canceled", {}),
        ("record_activity_task_heartbeat", {}),
        ("respond_workflow_task_completed", {}),
        ("respond_workflow_task_failed", {}),
        ("respond_query_task_completed", {}),
    ],
)
async def test_a_bogus_token_is_an_invalid_argument(hand, method, fields):
    with refused("INVALID_ARGUMENT"):
        await hand.call(method, task_token=b"bogus", **fields)
