"""How a run ends, and what follows it: cancel, terminate, timeouts, retries, cron and continue-as-new."""

from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from temporalio import workflow
from temporalio.api.enums.v1 import RetryState
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, CancelledError, TerminatedError, TimeoutError

from helpers.by_hand import command, failure, finish, seconds_between, values
from helpers.support import PATIENCE_S, failure_of, refused, seconds, worker
from helpers.workflows import Notebook


async def test_cancel_reaches_the_workflow_once(client, name, start, hand):
    handle = await start(Notebook.run)
    await handle.cancel()
    await handle.cancel()
    async with worker(client, name, Notebook):
        assert isinstance(await failure_of(handle), CancelledError)
    await handle.cancel()
    assert len(await hand.events("WorkflowExecutionCancelRequested")) == 1


async def test_terminate_needs_no_worker(start):
    handle = await start(Notebook.run)
    await handle.terminate(reason="fraud")
    error = await failure_of(handle)
    assert (type(error), error.message) == (TerminatedError, "fraud")
    with refused("NOT_FOUND"):
        await handle.terminate()


async def test_terminate_fails_the_started_task_and_keeps_buffered_events(hand):
    await hand.start()
    task = await hand.poll()
    await hand.signal("buffered")
    await hand.terminate()
    ending = ["WorkflowTaskFailed", "WorkflowExecutionSignaled", "WorkflowExecutionTerminated"]
    assert (await hand.kinds())[3:] == ending
    with refused("NOT_FOUND"):
        await hand.complete(task, finish())


@pytest.mark.parametrize("timeout", ["run_timeout", "execution_timeout"])
async def test_a_run_times_out(start, hand, timeout):
    handle = await start(Notebook.run, **{timeout: seconds(0.5)})
    assert isinstance(await failure_of(handle), TimeoutError)
    history = await hand.history()
    assert 0.49 <= seconds_between(history[0], history[-1]) < PATIENCE_S


async def test_run_timeouts_are_retried_until_the_execution_timeout(start, hand):
    retries = RetryPolicy(initial_interval=seconds(0.01), backoff_coefficient=1)
    handle = await start(
        Notebook.run, run_timeout=seconds(0.2), execution_timeout=seconds(2), retry_policy=retries
    )
    assert isinstance(await failure_of(handle), TimeoutError)
    assert (await hand.wait_for("WorkflowExecutionStarted")).attempt > 1
    assert (await hand.wait_for("WorkflowExecutionTimedOut")).retry_state == RetryState.RETRY_STATE_TIMEOUT


@workflow.defn
class ThirdTimeLucky:
    @workflow.run
    async def run(self) -> str:
        if (attempt := workflow.info().attempt) < 3:
            raise ApplicationError(f"attempt {attempt}", type="Unlucky")
        return f"after {workflow.get_last_failure().message}"


@pytest.mark.parametrize(
    ("limits", "last_failure"),
    [
        ({}, None),
        ({"maximum_attempts": 2}, "attempt 2"),
        ({"non_retryable_error_types": ["Unlucky"]}, "attempt 1"),
    ],
)
async def test_a_failed_run_is_retried_within_its_policy(client, name, start, limits, last_failure):
    async with worker(client, name, ThirdTimeLucky):
        handle = await start(ThirdTimeLucky.run, retry_policy=RetryPolicy(seconds(0.05), **limits))
        if last_failure:
            assert (await failure_of(handle)).message == last_failure
        else:
            assert await handle.result() == "after attempt 2"


async def test_a_huge_coefficient_gives_a_retried_run_the_maximum_interval(hand):
    policy = {"initial_interval": seconds(0.1), "backoff_coefficient": 1e18, "maximum_interval": seconds(0.3)}
    await hand.start(retry_policy=policy)
    waits = []
    for _ in range(3):
        await hand.decide(command("fail_workflow_execution", failure=failure("no")))
        waits.append((await hand.wait_for("WorkflowExecutionStarted")).first_workflow_task_backoff)
    assert [wait.ToMilliseconds() for wait in waits] == [100, 300, 300]


@workflow.defn
class Relay:
    @workflow.run
    async def run(self, run_ids: list[str]) -> list[str]:
        run_ids = [*run_ids, workflow.info().run_id]
        if len(run_ids) < 3:
            workflow.continue_as_new(run_ids)
        return run_ids


async def test_continue_as_new_links_its_runs(client, name, start, hand):
    async with worker(client, name, Relay):
        run_ids = await (await start(Relay.run, [])).result()
    assert len(set(run_ids)) == 3
    for old, new in pairwise(run_ids):
        assert (await hand.wait_for("WorkflowExecutionContinuedAsNew", old)).new_execution_run_id == new
        started = await hand.wait_for("WorkflowExecutionStarted", new)
        assert (started.continued_execution_run_id, started.first_execution_run_id) == (old, run_ids[0])


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kathmandu", "America/New_York"])
async def test_cron_waits_for_the_next_match_in_its_time_zone(start, zone):
    handle = await start(Notebook.run, cron_schedule=f"CRON_TZ={zone} 30 9 * * *")
    run = await handle.describe()
    # The wait is rounded up to whole seconds.
    first = run.execution_time.astimezone(ZoneInfo(zone))
    assert (first.hour, first.minute) == (9, 30) and first.second <= 1
    assert seconds(0) < run.execution_time - run.start_time <= seconds(25 * 3600)
    await handle.terminate()


@workflow.defn
class Tally:
    @workflow.run
    async def run(self) -> int:
        if workflow.get_last_completion_result(int) == 1 and not workflow.get_last_failure():
            raise ApplicationError("the second run fails")
        return (workflow.get_last_completion_result(int) or 0) + 1


async def test_cron_hands_on_the_last_result_even_past_a_failure(client, name, start, hand):
    async with worker(client, name, Tally):
        handle = await start(Tally.run, cron_schedule="@every 1s")
        first = await hand.wait_for("WorkflowExecutionCompleted", handle.result_run_id)
        second = await hand.wait_for("WorkflowExecutionFailed", first.new_execution_run_id)
        third = await hand.wait_for("WorkflowExecutionCompleted", second.new_execution_run_id)
    assert values(first.result) + values(third.result) == [1, 2]
    await handle.terminate()
    assert (await handle.describe()).status.name == "TERMINATED"
