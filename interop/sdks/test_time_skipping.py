"""The Python SDK's time-skipping environment, with Outlast as its test server."""

import asyncio
import time
from datetime import timedelta
from functools import partial

import pytest
from google.protobuf.empty_pb2 import Empty
from temporalio import activity, workflow
from temporalio.api.testservice import v1 as clock
from temporalio.client import (
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleIntervalSpec,
    ScheduleSpec,
    WorkflowExecutionStatus,
)
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, TimeoutType
from temporalio.testing import WorkflowEnvironment

from helpers.by_hand import Hand
from helpers.nexus_by_hand import Nexus
from helpers.servers import OUTLAST
from helpers.support import PATIENCE_S, eventually, failure_of, refused, seconds, worker

pytestmark = pytest.mark.outlast_only("its test server is another program")

DAY = timedelta(days=1)
launch = partial(WorkflowEnvironment.start_time_skipping, test_server_existing_path=OUTLAST)


@pytest.fixture
async def env():
    async with await launch() as env:
        yield env


@pytest.fixture
def start(env, name):
    return partial(env.client.start_workflow, id=name, task_queue=name)


@workflow.defn
class Nap:
    @workflow.run
    async def run(self, days: int) -> int:
        return await self.nap(days)

    @workflow.update
    async def nap(self, days: int) -> int:
        began = workflow.now()
        if days:
            await workflow.sleep(days * DAY)
        return (workflow.now() - began) // DAY


@workflow.defn
class Call:
    @workflow.run
    async def run(self, name: str, attempts: int) -> int:
        policy = RetryPolicy(initial_interval=DAY, maximum_attempts=attempts)
        return await workflow.execute_activity(name, start_to_close_timeout=DAY, retry_policy=policy)


@activity.defn
async def flaky() -> int:
    # Time that skipped now would time it out.
    await asyncio.sleep(0.1)
    if activity.info().attempt < 4:
        raise ApplicationError("not yet")
    return activity.info().attempt


async def daily(env, name):
    """Starts a workflow every day, half a day from now, so that no count depends on the test's own speed."""
    offset = seconds(((await env.get_current_time()) + DAY / 2).timestamp() // 1 % DAY.total_seconds())
    action = ScheduleActionStartWorkflow(Nap.run, 0, id=f"{name}-daily", task_queue=name)
    spec = ScheduleSpec(intervals=[ScheduleIntervalSpec(every=DAY, offset=offset)])
    return await env.client.create_schedule(name, Schedule(action=action, spec=spec))


async def days_since(env, began):
    return (await env.get_current_time() - began) // DAY


async def test_a_month_passes_with_a_daily_schedule(name):
    """With `-s`, it prints how long it took."""
    began = time.monotonic()
    async with await launch() as env, worker(env.client, name, Nap):
        schedule = await daily(env, name)
        assert await env.client.execute_workflow(Nap.run, 30, id=name, task_queue=name) == 30
        assert (await schedule.describe()).info.num_actions == 30
        assert (await env.client.count_workflows("ExecutionStatus = 'Completed'")).count == 31
    print(f"\n30 days took {time.monotonic() - began:.2f} s, from the server's start to its end")


async def test_retries_wait_no_time_and_attempts_keep_theirs(env, start, name):
    began = await env.get_current_time()
    async with worker(env.client, name, Call, flaky):
        assert await (await start(Call.run, args=["flaky", 9])).result() == 4
    assert await days_since(env, began) == 1 + 2 + 4


async def test_an_update_sleeps_while_the_test_does(env, start, name):
    async with worker(env.client, name, Nap):
        handle = await start(Nap.run, 10)
        update = await handle.start_update(Nap.nap, 3, wait_for_stage=2)
        await env.sleep(4 * DAY)
        assert await update.result() == 3
        assert (await handle.describe()).status == WorkflowExecutionStatus.RUNNING


async def test_a_reset_run_sleeps_again_and_old_runs_are_kept(env, start, name):
    async with worker(env.client, name, Nap):
        handle = await start(Nap.run, 400)
        assert await handle.result() == 400
        began = await env.get_current_time()
        again = env.client.get_workflow_handle(name, run_id=await Hand(env.client, name).reset(4))
        await env.sleep(399 * DAY)
        assert (await again.describe()).status == WorkflowExecutionStatus.RUNNING
        await env.sleep(2 * DAY)
        assert (await again.result(), await days_since(env, began)) == (400, 401)
        assert await env.client.get_workflow_handle(name, run_id=handle.result_run_id).result() == 400


async def test_a_standalone_activity_retries_and_then_expires(env, name):
    hand = await Hand(env.client, name, namespace=name).register(retention_s=10 * 86_400)
    options = {"activity_type": {"name": "Work"}, "task_queue": hand.queue, "start_to_close_timeout": DAY}
    policy = {"initial_interval": DAY, "maximum_attempts": 2}
    await hand.call("start_activity_execution", activity_id=name, retry_policy=policy, **options)
    await hand.fail_activity(await hand.poll_activity())
    await env.sleep(DAY)
    await hand.fail_activity(await hand.poll_activity())
    await env.sleep(9 * DAY)
    assert (await hand.call("describe_activity_execution", activity_id=name)).info.attempt == 2
    await env.sleep(2 * DAY)
    await eventually(lambda: hand.call("count_activity_executions"), lambda counted: counted.count == 0)


async def test_time_stands_while_it_is_locked_or_a_task_is_ready(env, start, name):
    began, handle = await env.get_current_time(), await start(Nap.run, 1)
    await daily(env, name)
    result = asyncio.create_task(handle.result())
    await asyncio.sleep(0.3)
    assert await env.get_current_time() - began < DAY / 4
    async with worker(env.client, name, Nap):
        await result
        await asyncio.sleep(0.3)
    assert DAY <= await env.get_current_time() - began < 1.25 * DAY


async def test_time_stands_while_a_nexus_task_is_ready_or_running(env):
    nexus, began = await Nexus(env.client).open(), await env.get_current_time()
    await nexus.caller.begin(nexus.operation(schedule_to_close_timeout=DAY))
    await env.client.test_service.unlock_time_skipping(clock.UnlockTimeSkippingRequest())
    sleep = asyncio.create_task(env.client.test_service.sleep(clock.SleepRequest(duration=2 * DAY)))
    await asyncio.sleep(0.3)
    task = await nexus.take()
    await asyncio.sleep(0.3)
    assert await env.get_current_time() - began < seconds(10)
    await nexus.answer(task, async_success={"operation_token": "ticket"})
    await nexus.caller.decide()
    await nexus.caller.event("NexusOperationTimedOut")
    await nexus.caller.decide()
    await sleep
    assert await days_since(env, began) == 2


async def test_an_activity_can_play_at_being_slow(env, start, name):
    @activity.defn
    async def slow() -> int:
        await env.sleep(2 * DAY)
        return 0

    async with worker(env.client, name, Call, slow):
        failure = await failure_of(await start(Call.run, args=["slow", 1]))
    assert failure.cause.type == TimeoutType.START_TO_CLOSE


async def test_results_can_be_awaited_together(env, start, name):
    async with worker(env.client, name, Nap, Call, flaky):
        handles = [await start(Nap.run, 5, id="nap"), await start(Call.run, args=["flaky", 4])]
        assert await asyncio.gather(*(handle.result() for handle in handles)) == [5, 4]


async def test_a_plain_sleep_skips_only_once_every_lock_is_lifted(env):
    service, began = env.client.test_service, await env.get_current_time()
    await service.lock_time_skipping(clock.LockTimeSkippingRequest())
    sleeps = asyncio.gather(
        # More than a namespace has admission permits for, so they must take none.
        *(service.sleep(clock.SleepRequest(duration=DAY)) for _ in range(40)),
        service.sleep_until(clock.SleepUntilRequest(timestamp=began + 3 * DAY)),
    )
    for _ in range(2):
        await asyncio.sleep(0.2)
        assert await days_since(env, began) == 0
        await service.unlock_time_skipping(clock.UnlockTimeSkippingRequest())
    await asyncio.wait_for(sleeps, PATIENCE_S)
    assert await days_since(env, began) == 3
    with refused("INVALID_ARGUMENT", "duration is negative"):
        await env.sleep(-1)


async def test_a_server_with_a_store_refuses_to_skip(client):
    with refused("UNIMPLEMENTED", "outlast PORT"):
        await client.test_service.unlock_time_skipping(clock.UnlockTimeSkippingRequest())
    with refused("UNIMPLEMENTED", "outlast PORT"):
        await client.test_service.get_current_time(Empty())


async def test_no_variable_leads_a_test_server_to_a_store(monkeypatch, tmp_path):
    monkeypatch.setenv("OUTLAST_STORE", str(tmp_path / "real.db"))
    monkeypatch.chdir(tmp_path)
    async with await launch() as env:
        await env.sleep(DAY)
    assert list(tmp_path.iterdir()) == []
