"""Starting a run: dedupe, id policies, delay and eager start."""

import asyncio
import re
import uuid

import pytest
from temporalio.common import WorkflowIDConflictPolicy as Conflict
from temporalio.common import WorkflowIDReusePolicy as Reuse
from temporalio.exceptions import WorkflowAlreadyStartedError

from helpers.by_hand import command, failure, finish, kind, seconds_between
from helpers.support import refused, seconds, worker
from helpers.workflows import Echo, Notebook


async def test_a_run_completes_and_is_described(client, name, start, hand):
    async with worker(client, name, Echo):
        handle = await start(Echo.run, "héllo ☃", memo={"owner": "ops"}, static_summary="an echo")
        assert await handle.result() == "héllo ☃"
    assert await hand.kinds() == [
        "WorkflowExecutionStarted",
        "WorkflowTaskScheduled",
        "WorkflowTaskStarted",
        "WorkflowTaskCompleted",
        "WorkflowExecutionCompleted",
    ]
    run = await handle.describe()
    assert (run.status.name, run.workflow_type, run.task_queue) == ("COMPLETED", "Echo", name)
    assert (run.run_id, run.history_length) == (handle.result_run_id, 5)
    assert run.start_time <= run.close_time
    assert uuid.UUID(run.run_id).version == 7
    assert (await run.memo(), await run.static_summary()) == ({"owner": "ops"}, "an echo")


async def test_a_repeated_request_id_returns_its_run_even_once_closed(hand):
    first = await hand.start(request_id="r1")
    again = await hand.start(request_id="r1")
    await hand.decide(finish())
    late = await hand.start(request_id="r1")
    assert [(each.run_id, each.started) for each in (again, late)] == [(first.run_id, True)] * 2


async def test_of_racing_starts_one_wins_and_the_others_are_told_its_run_id(start):
    results = await asyncio.gather(*(start(Notebook.run) for _ in range(8)), return_exceptions=True)
    losers = [each for each in results if isinstance(each, WorkflowAlreadyStartedError)]
    [winner] = [each for each in results if each not in losers]
    assert {loser.run_id for loser in losers} == {winner.result_run_id}


async def test_use_existing_returns_the_open_run(start):
    first = await start(Notebook.run)
    second = await start(Notebook.run, id_conflict_policy=Conflict.USE_EXISTING)
    assert second.result_run_id == first.result_run_id


async def test_terminate_existing_replaces_the_open_run(start, hand):
    first = await start(Notebook.run)
    second = await start(Notebook.run, id_conflict_policy=Conflict.TERMINATE_EXISTING)
    assert (await hand.kinds(first.result_run_id))[-1] == "WorkflowExecutionTerminated"
    current = await second.describe()
    assert (current.run_id, current.status.name) == (second.result_run_id, "RUNNING")


@pytest.mark.parametrize(
    ("policy", "failed", "allowed"),
    [
        (Reuse.ALLOW_DUPLICATE, False, True),
        (Reuse.ALLOW_DUPLICATE_FAILED_ONLY, False, False),
        (Reuse.ALLOW_DUPLICATE_FAILED_ONLY, True, True),
        (Reuse.REJECT_DUPLICATE, False, False),
        (Reuse.REJECT_DUPLICATE, True, False),
    ],
)
async def test_reusing_the_id_of_a_closed_run(start, hand, policy, failed, allowed):
    old = await hand.begin(command("fail_workflow_execution", failure=failure("no")) if failed else finish())
    if allowed:
        assert (await start(Notebook.run, id_reuse_policy=policy)).result_run_id != old
    else:
        with pytest.raises(WorkflowAlreadyStartedError):
            await start(Notebook.run, id_reuse_policy=policy)


async def test_a_delay_holds_back_the_first_task_despite_a_signal(client, name, start, hand):
    async with worker(client, name, Notebook):
        handle = await start(Notebook.run, start_delay=seconds(1))
        await handle.signal(Notebook.close)
        await handle.result()
    started, task = await hand.event("WorkflowExecutionStarted"), await hand.event("WorkflowTaskScheduled")
    assert seconds_between(started, task) >= 0.99


async def test_signal_with_start_ends_a_delay(client, name, start):
    async with worker(client, name, Notebook):
        handle = await start(Notebook.run, start_delay=seconds(3600))
        await start(Notebook.run, start_signal="close")
        assert await handle.result() == []


async def test_eager_start_hands_the_first_task_to_the_callers_worker(client, name, start):
    async with worker(client, name, Echo):
        handle = await start(Echo.run, "now", request_eager_start=True)
        assert await handle.result() == "now"
    assert getattr(handle, "__temporal_eagerly_started")


async def test_an_eager_task_arrives_started(hand):
    task = (await hand.start(request_eager_execution=True)).eager_workflow_task
    assert [kind(event) for event in task.history.events][1:] == [
        "WorkflowTaskScheduled",
        "WorkflowTaskStarted",
    ]
    await hand.complete(task, finish())
    assert (await hand.kinds())[-1] == "WorkflowExecutionCompleted"


async def test_a_delay_turns_eager_start_off(hand):
    started = await hand.start(request_eager_execution=True, workflow_start_delay=seconds(60))
    assert not started.HasField("eager_workflow_task")


@pytest.mark.parametrize(
    "fields",
    [
        {"workflow_type": {"name": ""}},
        {"task_queue": {"name": ""}},
        {"workflow_run_timeout": seconds(-1)},
        {"workflow_start_delay": seconds(1), "cron_schedule": "* * * * *"},
        {"cron_schedule": "0 0 31 2 *"},
        {"retry_policy": {"backoff_coefficient": 0.5}},
        {"input": {"payloads": [{"data": bytes(3 << 20)}]}},
    ],
    ids="+".join,
)
async def test_a_bad_start_is_refused_and_creates_nothing(hand, fields):
    with refused("INVALID_ARGUMENT"):
        await hand.start(**fields)
    with refused("NOT_FOUND"):
        await hand.describe()


async def test_an_oversized_request_gets_the_message_that_stops_sdks_retrying(hand):
    with refused("RESOURCE_EXHAUSTED") as raised:
        await hand.start(input={"payloads": [{"data": bytes(5 << 20)}]})
    assert re.match("grpc: received message (after decompression )?larger than max", raised.value.message)
