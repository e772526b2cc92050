"""Work goes on, and nothing happens twice, when a worker or the server gets SIGKILL."""

import asyncio
import os
import sys
from functools import partial
from time import monotonic

import pytest
from temporalio import activity, workflow
from temporalio.client import Client, WorkflowUpdateRPCTimeoutOrCancelledError
from temporalio.common import RetryPolicy
from temporalio.exceptions import CancelledError, ChildWorkflowError
from temporalio.service import RPCError

from helpers.by_hand import Hand, command, finish, payloads, seconds_between, values
from helpers.servers import ROOT
from helpers.support import PATIENCE_S, eventually, seconds, worker
from helpers.workflows import Echo, Notebook


@activity.defn
async def upload() -> str:
    if details := activity.info().heartbeat_details:
        return f"resumed at {details[0]}"
    while True:
        activity.heartbeat("part 7")
        await asyncio.sleep(0.1)


@workflow.defn
class Upload:
    @workflow.run
    async def run(self) -> str:
        timeouts = {"start_to_close_timeout": seconds(600), "heartbeat_timeout": seconds(2)}
        return await workflow.execute_activity(upload, **timeouts, retry_policy=RetryPolicy(seconds(0.01)))


async def run_worker_until_killed(address, queue):
    await worker(await Client.connect(address), queue, upload).run()


async def test_a_worker_is_killed_in_the_middle_of_an_activity(server, client, name, start, hand):
    env = os.environ | {"PYTHONPATH": str(ROOT / "interop")}
    process = await asyncio.create_subprocess_exec(sys.executable, __file__, server.address, name, env=env)
    try:
        async with worker(client, name, Upload):
            handle = await start(Upload.run)
            await eventually(
                hand.describe, lambda run: any(a.heartbeat_details.payloads for a in run.pending_activities)
            )
    finally:
        process.kill()
        await process.wait()
    async with worker(client, name, Upload, upload):
        assert await handle.result() == "resumed at part 7"
    assert (await hand.wait_for("ActivityTaskStarted")).last_failure.HasField("timeout_failure_info")


@pytest.fixture
async def own_client(own_server):
    return await Client.connect(own_server.address)


async def test_timers_span_a_restart(own_server, own_client, name):
    hand, waits = Hand(own_client, name), {"due while down": 1, "due afterwards": 4}
    await hand.begin(
        *(command("start_timer", timer_id=id, start_to_fire_timeout=seconds(waits[id])) for id in waits)
    )
    own_server.kill()
    await asyncio.sleep(1)
    own_server.start()
    fired = await eventually(lambda: hand.events("TimerFired"), lambda events: len(events) >= 2)
    started = await hand.events("TimerStarted")
    for wait_s, start, fire in zip(waits.values(), started, fired, strict=True):
        assert seconds_between(start, fire) >= wait_s - 0.01
    await hand.decide(finish())


async def test_backlogs_outlive_a_restart(own_server, own_client, name):
    texts = [str(number) for number in range(30)]
    handles = [
        await own_client.start_workflow(Echo.run, text, id=text, task_queue="echoes") for text in texts
    ]
    hand = Hand(own_client, name)
    await hand.begin(*(hand.activity(activity_id=text) for text in texts))
    own_server.restart()
    assert {(await hand.poll_activity()).activity_id for _ in texts} == set(texts)
    async with worker(own_client, "echoes", Echo):
        assert [await handle.result() for handle in handles] == texts


async def test_tokens_buffered_events_and_request_ids_outlive_a_restart(own_server, own_client, name):
    hand = Hand(own_client, name)
    run_id = await hand.begin(hand.activity(), request_id="start", workflow_task_timeout=seconds(120))
    attempt = await hand.poll_activity()
    await hand.signal("wake")
    task = await hand.poll()
    await hand.signal("buffered", request_id="signal")
    own_server.restart()
    assert (await hand.start(request_id="start")).run_id == run_id
    await hand.signal("buffered", request_id="signal")
    await hand.call("respond_activity_task_completed", task_token=attempt.task_token, result=payloads("done"))
    await hand.complete(task)
    assert len(await hand.events("WorkflowExecutionSignaled")) == 2
    assert values((await hand.wait_for("ActivityTaskCompleted")).result) == ["done"]


async def test_sigterm_ends_open_polls_and_exits_0(own_server, own_client, name):
    hand = Hand(own_client, name)
    await hand.begin()
    poll = asyncio.create_task(hand.poll())
    await asyncio.sleep(0.2)
    own_server.process.terminate()
    assert await asyncio.to_thread(own_server.process.wait, PATIENCE_S / 2) == 0
    poll.cancel()
    await asyncio.gather(poll, return_exceptions=True)
    own_server.start()
    assert (await hand.kinds())[-1] == "WorkflowTaskCompleted"


TASK_TIMEOUT = seconds(2)


@workflow.defn
class Clerk:
    @workflow.run
    async def run(self) -> str:
        await workflow.get_external_workflow_handle("ledger").signal("note", workflow.info().workflow_id)
        await workflow.sleep(0.02)
        return workflow.info().workflow_id


@workflow.defn
class Foreman:
    """In each run, has one child write to the ledger and cancels another."""

    @workflow.run
    async def run(self, written: list[str]) -> list[str]:
        shift = f"{workflow.info().workflow_id}/{len(written)}"
        idler = await workflow.start_child_workflow(
            Notebook.run, id=f"{shift}/idler", task_timeout=TASK_TIMEOUT
        )
        written.append(await workflow.execute_child_workflow(Clerk.run, id=shift, task_timeout=TASK_TIMEOUT))
        await workflow.get_external_workflow_handle(idler.id).cancel()
        try:
            await idler
        except ChildWorkflowError as error:
            if not isinstance(error.cause, CancelledError):
                raise
        retries = RetryPolicy(seconds(0.01))
        if await workflow.execute_activity(
            "more_to_do", start_to_close_timeout=seconds(2), retry_policy=retries
        ):
            workflow.continue_as_new(written)
        return written


async def despite_outages(call):
    # FAILED_PRECONDITION means that the run's task has timed out repeatedly, or that no worker is back yet.
    passing, deadline = (
        {"UNAVAILABLE", "UNKNOWN", "CANCELLED", "FAILED_PRECONDITION"},
        monotonic() + PATIENCE_S,
    )
    while True:
        try:
            return await call()
        except (RPCError, WorkflowUpdateRPCTimeoutOrCancelledError) as error:
            if monotonic() > deadline or isinstance(error, RPCError) and error.status.name not in passing:
                raise
        await asyncio.sleep(0.05)


async def test_each_effect_happens_once_while_the_server_is_killed_again_and_again(own_server, own_client):
    enough, places = asyncio.Event(), {}

    @activity.defn
    async def more_to_do() -> bool:
        return not enough.is_set()

    async def keep_updating():
        while not enough.is_set():
            text = f"update {len(places)}"
            places[text] = await despite_outages(partial(ledger.execute_update, Notebook.add, text, id=text))
            await asyncio.sleep(0.05)

    async def progress():
        notes = await despite_outages(lambda: ledger.query(Notebook.read))
        return len(notes) - len(places), len(places)

    definitions = (Notebook, Clerk, Foreman, more_to_do)
    start = partial(own_client.start_workflow, task_queue="office", task_timeout=TASK_TIMEOUT)
    async with worker(own_client, "office", *definitions, sticky_queue_schedule_to_start_timeout=seconds(1)):
        ledger = await start(Notebook.run, id="ledger")
        foremen = [await start(Foreman.run, [], id=f"foreman-{number}") for number in range(4)]
        updater = asyncio.create_task(keep_updating())
        try:
            for _ in range(4):
                signals, updates = await progress()
                await eventually(progress, lambda now, s=signals, u=updates: now[0] >= s + 3 and now[1] > u)
                # In a thread, so that the worker and the updater run into the outage.
                await asyncio.to_thread(own_server.restart)
        finally:
            enough.set()
            await updater
        written = [text for foreman in foremen for text in await despite_outages(foreman.result)]
        await ledger.signal(Notebook.close)
        notes = await ledger.result()

    assert sorted(notes) == sorted([*written, *places])
    assert {text: notes.index(text) + 1 for text in places} == places
    assert len(written) > len(foremen)
    for shift in written:
        assert len(await Hand(own_client, f"{shift}/idler").events("WorkflowExecutionCancelRequested")) == 1


if __name__ == "__main__":
    asyncio.run(run_worker_until_killed(*sys.argv[1:]))


@pytest.mark.outlast_only("it counts its own outage against a heartbeat timeout")
async def test_an_outage_of_the_server_does_not_time_out_a_live_worker(own_server, name):
    hand = Hand(await Client.connect(own_server.address), name)
    await hand.begin(hand.activity(heartbeat_timeout=seconds(4)))
    task = await hand.poll_activity()
    # The second outage comes before the worker has been heard from.
    for _ in range(2):
        own_server.kill()
        await asyncio.sleep(4.5)
        own_server.start()
        hand = Hand(await Client.connect(own_server.address), name)
        await asyncio.sleep(0.5)
    await hand.heartbeat(task, "alive")
    # A worker that stays silent is still given up.
    assert (await hand.poll_activity()).attempt == 2
