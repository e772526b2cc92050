"""When an activity is retried, and when it times out."""

import asyncio
import time

import pytest
from temporalio.api.enums.v1 import RetryState, TimeoutType

from helpers.by_hand import attributes, seconds_between, values
from helpers.support import PATIENCE_S, refused, seconds

ONCE = {"maximum_attempts": 1}


def policy(first_s, coefficient=1, maximum_s=3600):
    intervals = {"initial_interval": seconds(first_s), "maximum_interval": seconds(maximum_s)}
    return intervals | {"backoff_coefficient": coefficient}


async def check_timeout(hand, timeout, state, after_s):
    event = await hand.event("ActivityTaskTimedOut")
    timed_out = attributes(event)
    assert TimeoutType.Name(timed_out.failure.timeout_failure_info.timeout_type) == f"TIMEOUT_TYPE_{timeout}"
    assert RetryState.Name(timed_out.retry_state) == f"RETRY_STATE_{state}"
    assert after_s - 0.01 <= seconds_between(await hand.event("ActivityTaskScheduled"), event) < PATIENCE_S
    return timed_out.failure


@pytest.mark.parametrize(
    ("retries", "asked_s", "waits_s"),
    [
        pytest.param(policy(0.2, 2), None, [0.2, 0.4], id="doubling"),
        pytest.param(policy(1, 1e18, 3), None, [1, 3, 3], id="huge coefficient"),
        pytest.param(policy(0.1, 1e308, 0.2), None, [0.1, 0.2, 0.2, 0.2], id="infinite product"),
        pytest.param(policy(0.01, 1, 0.01), 0.5, [0.5], id="next_retry_delay beats the maximum"),
    ],
)
async def test_the_waits_between_attempts(hand, retries, asked_s, waits_s):
    await hand.begin(hand.activity(retry_policy=retries))
    task = await hand.poll_activity()
    for attempt, wait_s in enumerate(waits_s, start=2):
        failed_at = time.monotonic()
        await hand.fail_activity(task, next_retry_delay=asked_s and seconds(asked_s))
        task = await hand.poll_activity()
        assert task.attempt == attempt
        assert wait_s - 0.01 <= time.monotonic() - failed_at < wait_s + 10


@pytest.mark.parametrize(("timeout", "wait_s"), [("SCHEDULE_TO_START", 0.3), ("SCHEDULE_TO_CLOSE", 2)])
async def test_an_activity_that_nobody_polls_times_out_without_a_retry(hand, timeout, wait_s):
    await hand.begin(hand.activity(**{f"{timeout.lower()}_timeout": seconds(wait_s)}))
    # Schedule-to-close fills in an unset schedule-to-start, which wins the tie.
    await check_timeout(hand, "SCHEDULE_TO_START", "TIMEOUT", wait_s)
    assert not await hand.events("ActivityTaskStarted")


async def test_start_to_close_is_retried_until_attempts_run_out(hand):
    retries = policy(0.01) | {"maximum_attempts": 2}
    await hand.begin(hand.activity(start_to_close_timeout=seconds(0.3), retry_policy=retries))
    first, second = await hand.poll_activity(), await hand.poll_activity()
    assert (first.attempt, second.attempt) == (1, 2)
    await check_timeout(hand, "START_TO_CLOSE", "MAXIMUM_ATTEMPTS_REACHED", 0.6)
    with refused("NOT_FOUND"):
        await hand.call("respond_activity_task_completed", task_token=second.task_token)


async def test_schedule_to_close_ends_an_attempt_that_leaves_no_room_for_a_retry(hand):
    timeouts = {"schedule_to_close_timeout": seconds(2), "start_to_close_timeout": seconds(1)}
    await hand.start()
    await hand.decide(hand.activity(**timeouts, retry_policy=policy(10), request_eager_execution=True))
    await check_timeout(hand, "SCHEDULE_TO_CLOSE", "TIMEOUT", 1)


async def test_schedule_to_close_spans_attempts(hand):
    await hand.begin(hand.activity(schedule_to_close_timeout=seconds(2), retry_policy=policy(0.01)))
    await hand.fail_activity(await hand.poll_activity())
    await hand.poll_activity()
    assert (await check_timeout(hand, "SCHEDULE_TO_CLOSE", "TIMEOUT", 2)).cause.message == "attempt 1"


async def test_a_failure_that_leaves_no_room_for_a_retry_stays_a_failure(hand):
    await hand.begin(hand.activity(schedule_to_close_timeout=seconds(60), retry_policy=policy(600)))
    await hand.fail_activity(await hand.poll_activity())
    assert (await hand.wait_for("ActivityTaskFailed")).retry_state == RetryState.RETRY_STATE_TIMEOUT


async def test_a_heartbeat_timeout_counts_from_the_last_heartbeat_and_carries_its_details(hand):
    await hand.begin(hand.activity(heartbeat_timeout=seconds(2), retry_policy=ONCE))
    task = await hand.poll_activity()
    await asyncio.sleep(0.5)
    await hand.heartbeat(task, "halfway")
    failure = await check_timeout(hand, "HEARTBEAT", "MAXIMUM_ATTEMPTS_REACHED", 2.5)
    assert values(failure.timeout_failure_info.last_heartbeat_details) == ["halfway"]


async def test_an_activity_that_never_heartbeats_times_out(hand):
    retries = {"non_retryable_error_types": ["TemporalTimeout:Heartbeat"]}
    await hand.begin(hand.activity(heartbeat_timeout=seconds(0.3), retry_policy=retries))
    await hand.poll_activity()
    await check_timeout(hand, "HEARTBEAT", "NON_RETRYABLE_FAILURE", 0.3)
