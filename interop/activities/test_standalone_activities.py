"""Activities that a client starts with no workflow."""

import asyncio
import json
import subprocess

import pytest
from temporalio import activity
from temporalio.api.enums.v1 import PendingActivityState, TimeoutType
from temporalio.client import Client
from temporalio.exceptions import ApplicationError

from helpers.by_hand import payloads, values
from helpers.servers import OUTLAST
from helpers.standalone_activities import Job
from helpers.support import eventually, refused, seconds, worker

QUICKLY = {"initial_interval": seconds(0.01)}


@pytest.fixture
def job(client, name):
    return Job(client, name)


@activity.defn
async def double(number: int) -> int:
    if number < 0:
        raise ApplicationError("negative", non_retryable=True)
    return 2 * number


@pytest.mark.parametrize("poller_is_first", [False, True])
async def test_a_worker_gets_the_input_and_a_waiting_client_the_result(job, poller_is_first):
    poll = asyncio.create_task(job.poll_activity()) if poller_is_first else job.poll_activity()
    await asyncio.sleep(0.1)
    started = await job.start(input=payloads(1, 2), header={"fields": {"trace": payloads("t").payloads[0]}})
    outcome, task = asyncio.create_task(job.outcome()), await poll
    assert (task.activity_id, task.activity_run_id, task.attempt) == (job.id, started.run_id, 1)
    assert (values(task.input), list(task.header.fields)) == ([1, 2], ["trace"])
    assert not task.workflow_execution.workflow_id

    await job.finish(task, 3)
    assert values((await outcome).result) == [3]
    described = await job.ask("describe", include_input=True, include_outcome=True)
    assert (values(described.input), values(described.outcome.result)) == ([1, 2], [3])
    assert await job.status() == "COMPLETED"
    with refused("NOT_FOUND"):
        await job.finish(task, 4)


async def test_a_retry_gets_the_last_heartbeat_and_ends_the_old_token(job):
    await job.start(retry_policy=QUICKLY | {"maximum_attempts": 2})
    first = await job.poll_activity()
    await job.heartbeat(first, "half")
    await job.fail_activity(first)
    second = await job.poll_activity()
    assert (second.attempt, values(second.heartbeat_details)) == (2, ["half"])
    assert (await job.info()).last_failure.message == "attempt 1"
    with refused("NOT_FOUND"):
        await job.heartbeat(first)
    await job.fail_activity(second)
    assert (await job.outcome()).failure.message == (await job.info()).last_failure.message == "attempt 2"
    assert await job.status() == "FAILED"


@pytest.mark.parametrize("kind", ["schedule_to_start", "schedule_to_close", "start_to_close", "heartbeat"])
async def test_each_timeout_ends_it(job, kind):
    await job.start(retry_policy={"maximum_attempts": 1}, **{f"{kind}_timeout": seconds(0.3)})
    if not kind.startswith("schedule"):
        await job.poll_activity()
    fired = TimeoutType.Name((await job.outcome()).failure.timeout_failure_info.timeout_type)
    # Where the two are equal, either may be named.
    assert fired in {
        f"TIMEOUT_TYPE_{kind.upper()}",
        f"TIMEOUT_TYPE_{kind.replace('e_to_close', 'e_to_start').upper()}",
    }
    assert await job.status() == "TIMED_OUT"


async def test_cancelling_ends_a_queued_one_and_asks_a_running_one(job):
    await job.start()
    await job.ask("request_cancel", reason="not needed")
    assert values((await job.outcome()).failure.canceled_failure_info.details) == ["not needed"]
    assert (await job.info()).canceled_reason == "not needed"

    run_id = (await job.start()).run_id
    task = await job.poll_activity()
    assert task.activity_run_id == run_id
    for _ in range(2):
        await job.ask("request_cancel", request_id="once")
    with refused("FAILED_PRECONDITION"):
        await job.ask("request_cancel", request_id="again")
    assert (await job.info()).run_state == PendingActivityState.PENDING_ACTIVITY_STATE_CANCEL_REQUESTED
    assert (await job.heartbeat(task)).cancel_requested
    await job.fail_activity(task)
    assert await job.status() == "FAILED"


async def test_terminating_takes_effect_once(job):
    await job.start()
    task = await job.poll_activity()
    for _ in range(2):
        await job.ask("terminate", reason="enough", request_id="once")
    assert (await job.outcome()).failure.message == "enough"
    for verb in ("terminate", "request_cancel"):
        with refused("FAILED_PRECONDITION"):
            await job.ask(verb, request_id="again")
    with refused("NOT_FOUND"):
        await job.finish(task)


async def test_an_id_is_reused_as_the_policies_say(job):
    def reuse(policy):
        return job.start(id_reuse_policy=f"ACTIVITY_ID_REUSE_POLICY_{policy}")

    first = await job.start(request_id="first")
    assert (await job.start(request_id="first")).run_id == first.run_id
    existing = await job.start(id_conflict_policy="ACTIVITY_ID_CONFLICT_POLICY_USE_EXISTING")
    assert (first.started, existing.started, existing.run_id) == (True, False, first.run_id)
    with refused("ALREADY_EXISTS"):
        await job.start()

    await job.ask("terminate")
    with refused("ALREADY_EXISTS"):
        await reuse("REJECT_DUPLICATE")
    await reuse("ALLOW_DUPLICATE_FAILED_ONLY")
    await job.finish(await job.poll_activity())
    with refused("ALREADY_EXISTS"):
        await reuse("ALLOW_DUPLICATE_FAILED_ONLY")
    await reuse("ALLOW_DUPLICATE")
    assert [await job.status(run_id=first.run_id), await job.status()] == ["TERMINATED", "RUNNING"]


@pytest.mark.outlast_only("it forgets a request id when the next run starts")
async def test_a_resent_start_finds_its_run_after_another_has_started(job):
    first = await job.start(request_id="first")
    await job.ask("terminate")
    await job.start()
    await job.ask("terminate")
    assert (await job.start(request_id="first")).run_id == first.run_id


async def test_a_description_waits_for_a_change(job):
    run_id = (await job.start()).run_id
    token = (await job.ask("describe")).long_poll_token
    later = asyncio.create_task(job.info(run_id=run_id, long_poll_token=token))
    await asyncio.sleep(0.2)
    assert not later.done()
    await job.poll_activity()
    assert (await later).run_state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED
    for fields in ({"long_poll_token": token}, {"long_poll_token": b"bogus", "run_id": run_id}):
        with refused("INVALID_ARGUMENT"):
            await job.info(**fields)


async def test_a_description_of_a_closed_activity_waits_too(job):
    """Temporal's UI asks again as soon as it is answered."""
    run_id = (await job.start()).run_id
    token = (await job.ask("describe")).long_poll_token
    await job.ask("terminate")
    closed = await job.ask("describe", run_id=run_id, long_poll_token=token)
    assert closed.info.HasField("close_time") and closed.long_poll_token
    waits = []
    for _ in range(2):
        waits.append(asyncio.create_task(job.info(run_id=run_id, long_poll_token=closed.long_poll_token)))
        await asyncio.sleep(0.1)
        await job.start()
        await job.ask("terminate")
    assert [wait.cancel() for wait in waits] == [True, True]


@pytest.mark.outlast_only("the settings are Outlast's")
async def test_callers_that_wait_keep_no_other_call_waiting(make_server, tmp_path, name):
    with make_server(tmp_path, {"limits.namespace_calls_at_once": 1}) as server:
        job = Job(await Client.connect(server.address), name)
        run_id, task = (await job.start()).run_id, await job.poll_activity()
        seen = {"run_id": run_id, "long_poll_token": (await job.ask("describe")).long_poll_token}
        # More polls than a request class has admission permits. One that misses the end comes back empty.
        waits = asyncio.gather(*(job.ask("poll") for _ in range(9)), job.ask("describe", **seen))
        await asyncio.sleep(0.3)
        await job.start(activity_id="other")
        await job.finish(task)
        assert [answer.run_id for answer in await waits] == [run_id] * 10


@pytest.mark.outlast_only("it deletes and lists with a delay")
async def test_deleting_withdraws_the_task_and_the_visibility_record(job):
    await job.start()
    waiter = asyncio.create_task(job.outcome())
    await asyncio.sleep(0.1)
    await job.ask("delete")
    for call in (waiter, job.info(), job.ask("delete")):
        with refused("NOT_FOUND"):
            await call
    assert (await job.call("count_activity_executions", query=f"ActivityId = '{job.id}'")).count == 0
    assert (await job.start()).run_id == (await job.poll_activity()).activity_run_id


async def test_lists_keep_activities_and_workflows_apart(job, hand):
    await hand.start()
    for suffix, kind in ("aA", "bA", "cB"):
        await job.start(activity_id=job.id + suffix, activity_type={"name": kind})
    await job.ask("terminate", activity_id=job.id + "a")
    here = f"TaskQueue = '{job.id}'"

    async def check(condition, suffixes):
        async def listed():
            found = job.client.list_activities(f"{here} AND {condition}", page_size=1)
            return "".join([each.activity_id[-1] async for each in found])

        await eventually(listed, lambda found: found == suffixes)

    await check("ExecutionStatus = 'Terminated'", "a")
    await check("ActivityType = 'A'", "ba")
    await check(f"ActivityId = '{job.id}c'", "c")
    groups = (await job.client.count_activities(f"{here} GROUP BY ExecutionStatus")).groups
    assert {group.group_values[0]: group.count for group in groups} == {"Running": 2, "Terminated": 1}
    await eventually(lambda: job.client.count_workflows(here), lambda counted: counted.count == 1)


async def test_a_queue_serves_both_kinds_of_activity_under_one_id(job, hand):
    await hand.begin(hand.activity(activity_id=job.id))
    await job.start()
    for task in [await job.poll_activity(), await job.poll_activity()]:
        await job.finish(task, "alone" if task.activity_run_id else "scheduled")
    assert values((await job.outcome()).result) == ["alone"]
    assert values((await hand.wait_for("ActivityTaskCompleted")).result) == ["scheduled"]


@pytest.mark.parametrize(
    "fields",
    [
        {"activity_id": ""},
        {"activity_id": "a" * 1001},
        {"activity_type": {}},
        {"task_queue": {}},
        {"start_to_close_timeout": None},
        {"heartbeat_timeout": seconds(-1)},
        {"id_reuse_policy": 9},
        {"input": payloads("x" * (2 << 20))},
        pytest.param(
            {"header": {"fields": {"trace": payloads("x" * (2 << 20)).payloads[0]}}},
            marks=pytest.mark.outlast_only("it bounds only the input"),
        ),
        {"search_attributes": {"indexed_fields": {"Unknown": payloads(1).payloads[0]}}},
    ],
    ids=lambda fields: next(iter(fields)),
)
async def test_a_bad_start_leaves_nothing(job, fields):
    with refused("INVALID_ARGUMENT"):
        await job.start(**fields)
    with refused("NOT_FOUND"):
        await job.info()


@pytest.mark.outlast_only("it has no caps")
async def test_a_cap_counts_them_until_they_end(job, server):
    argv = [OUTLAST, "queue", "set", job.id, "--total-activities", "1", "--address", server.address]
    subprocess.run(argv, check=True, capture_output=True)
    for suffix in "abc":
        await job.start(activity_id=job.id + suffix)
    running = await job.poll_activity()
    for verb in ("terminate", "delete"):
        following = asyncio.create_task(job.poll_activity())
        await asyncio.sleep(0.2)
        assert not following.done()
        await job.ask(verb, activity_id=running.activity_id)
        running = await following


async def test_they_outlive_a_crash(own_server, name):
    client = await Client.connect(own_server.address)
    running, queued = Job(client, name), Job(client, name + "-queued")
    await running.start()
    await queued.start(input=payloads("kept"))
    task = await running.poll_activity()
    own_server.restart()
    await running.finish(task, "done")
    assert values((await running.outcome()).result) == ["done"]
    assert values((await queued.poll_activity()).input) == ["kept"]
    # Left for the check of the store, beside the one that runs.
    await running.start()


async def test_the_cli_drives_them(server, client, name):
    def cli(verb, suffix, *more, **options):
        return server.cli(f"activity {verb} --activity-id {name}{suffix}", *more, **options)

    job = f"--type double --task-queue {name} --start-to-close-timeout 1m --input".split()
    for suffix in "abcd":
        await cli("start", suffix, *job, "4")
    await cli("cancel", "a", "--reason", "not needed")
    await cli("terminate", "b", "--reason", "enough")
    assert "enough" in await cli("result", "b", status=1)
    assert "Canceled" in await cli("describe", "a")

    task = await Job(client, name).poll_activity()
    by_hand, by_worker = task.activity_id[-1], ({"c", "d"} - {task.activity_id[-1]}).pop()
    await cli("complete", by_hand, "--run-id", task.activity_run_id, "--result", "7")
    async with worker(client, name, double):
        assert json.loads(await cli("result", by_hand, "-o", "json"))["result"] == 7
        assert json.loads(await cli("result", by_worker, "-o", "json"))["result"] == 8
        assert json.loads(await cli("execute", "e", *job, "21", "-o", "json"))["result"] == 42
        assert "negative" in await cli("execute", "f", *job[:-1], "--input=-1", status=1)

    query = f"TaskQueue = '{name}' AND ExecutionStatus = 'Completed'"
    await eventually(lambda: server.cli("activity count --query", query), lambda out: "Total: 3" in out)
    listed = json.loads(await server.cli("activity list -o json --query", query))
    assert sorted(each["activityId"][-1] for each in listed) == ["c", "d", "e"]
