"""Batches, through the CLI's `--query` forms and its `batch` commands."""

import asyncio
import json
import time
from functools import partial

import pytest
from temporalio.client import Client

from helpers import servers
from helpers.batches import EVERY, SIGNAL, Tenant, status_of
from helpers.by_hand import Hand, attributes, command, finish, values
from helpers.support import eventually, refused, seconds

pytestmark = pytest.mark.outlast_only("its lists lag, and it runs one batch at a time")

CHOSEN = "WorkflowId STARTS_WITH 'chosen'"
BAD_MASK = {"match_all": True, "update_mask": {"paths": ["size"]}}


async def tenant_on(server, name="tenant", **options):
    return await Tenant(await Client.connect(server.address), "", name).register(**options)


@pytest.fixture
async def tenant(server, name):
    return await tenant_on(server, name)


@pytest.fixture
def cli(server, tenant):
    return partial(server.cli, namespace=tenant.namespace)


@pytest.fixture
def batch(cli, tenant):
    async def run(line, query=CHOSEN):
        """Starts a batch with the CLI, and gives its outcome."""
        await cli(f"{line} --reason why --yes --query", query)
        return await tenant.outcome((await tenant.call("list_batch_operations")).operation_info[0].job_id)

    return run


@pytest.mark.parametrize(
    ("line", "kind", "field", "value"),
    [
        ("workflow signal --name go --input 7", "WorkflowExecutionSignaled", "signal_name", "go"),
        ("workflow cancel", "WorkflowExecutionCancelRequested", "cause", "why"),
        ("workflow terminate", "WorkflowExecutionTerminated", "reason", "why"),
    ],
)
async def test_only_the_open_runs_that_match_are_reached(tenant, hand, batch, line, kind, field, value):
    running, paused, closed, other = tenant.hands("chosen-a", "chosen-b", "chosen-c", "other")
    abroad = Hand(tenant.client, f"chosen-{hand.id}")
    await asyncio.gather(*(each.start() for each in (running, paused, other, abroad)), closed.begin(finish()))
    await paused.call("pause_workflow_execution", workflow_id=paused.id)
    assert await batch(line, f"{CHOSEN} OR WorkflowId = 'none'") == (2, 0)
    for each in running, paused:
        assert [getattr(attributes(event), field) for event in await each.events(kind)] == [value]
    for each in closed, other, abroad:
        assert kind not in await each.kinds()


async def test_delete_takes_every_run_that_matches(tenant, batch):
    chain, other = tenant.hands("chosen", "other")
    first_run = await chain.begin(command("continue_as_new_workflow_execution"))
    for _ in range(10):
        await chain.decide(command("continue_as_new_workflow_execution"))
    await other.start()
    assert await batch("workflow delete") == (12, 0)
    assert (await tenant.call("count_workflow_executions")).count == 1
    assert await chain.is_gone() and not await other.is_gone()
    with refused("NOT_FOUND"):
        await chain.describe(first_run)


@pytest.mark.parametrize(("point", "event_id"), [("FirstWorkflowTask", 4), ("LastWorkflowTask", 8)])
async def test_reset_makes_one_run_for_each_workflow_id(tenant, batch, point, event_id):
    [hand] = tenant.hands("chosen")
    await hand.begin(finish())
    newest = await hand.begin()
    await hand.signal("kept")
    await hand.decide()
    assert await batch(f"workflow reset --type {point}") == (2, 0)
    failed = await hand.event("WorkflowTaskFailed")
    assert (failed.event_id, attributes(failed).base_run_id) == (event_id, newest)
    assert len(await hand.events("WorkflowExecutionSignaled")) == 1
    assert (await tenant.call("count_workflow_executions")).count == 3


async def test_reset_to_where_a_build_first_worked_even_in_an_earlier_run(tenant, batch):
    hand, untouched = tenant.hands("chosen-a", "chosen-b")
    await untouched.begin()
    first_run = (await hand.start()).run_id
    await hand.decide(worker_version_stamp={"build_id": "good"})
    await hand.signal("next")
    await hand.decide(command("continue_as_new_workflow_execution"), worker_version_stamp={"build_id": "bad"})
    running = f"{CHOSEN} AND ExecutionStatus = 'Running'"

    within = {"options": {"build_id": "bad", "current_run_only": True}}
    await tenant.order(visibility_query=running, reset_operation=within)
    assert await tenant.outcome() == (0, 2)
    assert await batch("workflow reset --type BuildId --build-id bad", running) == (1, 1)
    failed = await hand.event("WorkflowTaskFailed")
    assert (failed.event_id, attributes(failed).base_run_id) == (8, first_run)
    assert "WorkflowTaskFailed" not in await untouched.kinds()


async def test_activities_are_changed_unpaused_and_reset(tenant, batch):
    async def pending(hand):
        [it] = (await hand.describe()).pending_activities
        return it.paused, it.attempt, it.activity_options.start_to_close_timeout.seconds

    hand, other, idle = tenant.hands("chosen", "other", "chosen-idle")
    await idle.start()
    for each in hand, other:
        await each.begin(each.activity(retry_policy={"initial_interval": seconds(3600)}))
        await each.fail_activity(await each.poll_activity())
        await each.call("pause_activity", execution=each.execution, id="a")
    change = {"match_all": True, "activity_options": {"start_to_close_timeout": seconds(90)}}
    change["update_mask"] = {"paths": ["start_to_close_timeout"]}
    await tenant.order("longer", visibility_query=CHOSEN, update_activity_options_operation=change)
    assert await tenant.outcome("longer") == (2, 0)
    assert await pending(hand) == (True, 2, 90)
    assert await batch("activity unpause") == (2, 0)
    assert await pending(hand) == (False, 2, 90)
    assert await batch("activity reset") == (2, 0)
    assert await pending(hand) == (False, 1, 90)
    assert await batch("activity update-options --restore-original-options") == (2, 0)
    assert await pending(hand) == (False, 1, 60)

    await tenant.order("others", unpause_activities_operation={"type": "Other"})
    assert await tenant.outcome("others") == (3, 0)
    assert await pending(other) == (True, 2, 60)
    await tenant.order("works", unpause_activities_operation={"type": "Work"})
    await tenant.outcome("works")
    assert await pending(other) == (False, 2, 60)


async def test_priority_is_set(tenant):
    first, second = await tenant.started(2)
    options = {"priority": {"priority_key": 1}}
    change = {"workflow_execution_options": options, "update_mask": {"paths": ["priority"]}}
    await tenant.order(executions=[first.execution], update_workflow_options_operation=change)
    assert await tenant.outcome() == (1, 0)
    infos = [(await hand.describe()).workflow_execution_info for hand in (first, second)]
    assert [info.priority.priority_key for info in infos] == [1, 0]


async def test_list_describe_and_terminate(tenant, cli):
    hands = await tenant.started(3)
    await cli("workflow terminate --rps 0.001 --reason why --yes --query", EVERY)
    [listed] = json.loads(await cli("batch list -o json"))
    assert listed["state"] == "BATCH_OPERATION_STATE_RUNNING"
    job = f"--job-id {listed['jobId']}"
    await eventually(lambda: cli(f"batch describe {job}"), lambda out: "1/3" in out)
    await cli(f"batch terminate {job} --reason enough")
    described = json.loads(await cli(f"batch describe {job} -o json"))
    assert described["state"] == "BATCH_OPERATION_STATE_FAILED"
    assert described["operationType"] == "BATCH_OPERATION_TYPE_TERMINATE"
    assert described["reason"] == "why (stopped: enough)"
    assert "Failed" in await cli("batch list")
    assert "could not find" in await cli(f"batch terminate {job} --reason again", status=1)
    assert sorted([await status_of(hand) for hand in hands]) == ["RUNNING", "RUNNING", "TERMINATED"]


async def test_a_stopped_batch_reaches_no_more_runs(tenant):
    hands = await tenant.started(60)
    await tenant.order(signal_operation=SIGNAL, max_operations_per_second=5)
    await eventually(tenant.job, lambda job: job.complete_operation_count)
    await tenant.call("stop_batch_operation", job_id="job", reason="enough")
    before = (await tenant.job()).complete_operation_count
    await asyncio.sleep(1)
    reached = sum([len(await hand.events("WorkflowExecutionSignaled")) for hand in hands])
    # A round is one run at this rate, and one may have been under way.
    assert before <= reached <= before + 1


async def test_a_signal_reaches_each_run_once_at_its_rate_through_crashes(tmp_path):
    with servers.outlast(tmp_path, {"limits.list_page_rows": 25}) as server:
        tenant = await tenant_on(server)
        hands = await tenant.started(120)
        await tenant.order(signal_operation=SIGNAL, max_operations_per_second=30)
        [latecomer] = tenant.hands("chosen-late")
        await latecomer.start()
        killed_at_ns = []
        for count in 10, 50:
            await eventually(tenant.job, lambda job, count=count: job.complete_operation_count >= count)
            server.kill()
            killed_at_ns.append(time.time_ns())
            server.start()
        assert await tenant.outcome() == (120, 0)
        for hand in hands:
            signals = await hand.events("WorkflowExecutionSignaled")
            assert [values(attributes(signal).input) for signal in signals] == [[7]]
        assert not await latecomer.events("WorkflowExecutionSignaled")
        job = await tenant.job()
        assert job.close_time.ToNanoseconds() - job.start_time.ToNanoseconds() >= 3.9e9
        assert job.close_time.ToNanoseconds() > killed_at_ns[0]


@pytest.mark.parametrize(
    "operation",
    [{"termination_operation": {}}, {"deletion_operation": {}}, {"reset_operation": {"reset_type": 1}}],
)
async def test_no_run_is_met_twice_or_missed_across_pages(tmp_path, operation):
    with servers.outlast(tmp_path, {"limits.list_page_rows": 4}) as server:
        tenant = await tenant_on(server)
        hands = await tenant.started(15)
        await asyncio.gather(*(hand.decide() for hand in hands))
        await tenant.order(max_operations_per_second=1000, **operation)
        assert await tenant.outcome() == (15, 0)
        terminated = await tenant.call("count_workflow_executions", query="ExecutionStatus = 'Terminated'")
        assert terminated.count == (0 if "deletion_operation" in operation else 15)


async def test_a_run_that_comes_up_twice_is_signalled_and_reset_once(tenant):
    [hand] = tenant.hands("twice")
    first_run = await hand.begin()
    await tenant.order("signal", executions=[hand.execution] * 2, signal_operation=SIGNAL)
    assert await tenant.outcome("signal") == (2, 0)
    await tenant.order("reset", executions=[hand.execution] * 2, reset_operation={"reset_type": 1})
    assert await tenant.outcome("reset") == (2, 0)
    assert (await hand.wait_for("WorkflowTaskFailed")).base_run_id == first_run
    assert len(await hand.events("WorkflowExecutionSignaled")) == 1


async def test_a_run_that_continues_as_new_after_it_was_listed_is_followed(tenant):
    older, newer = tenant.hands("older", "newer")
    await older.start()
    await newer.start()
    task = await older.poll()
    await tenant.order(termination_operation={}, max_operations_per_second=0.5)
    await newer.wait_for("WorkflowExecutionTerminated")
    await older.complete(task, command("continue_as_new_workflow_execution"))
    assert await tenant.outcome() == (2, 0)
    assert await status_of(older) == "TERMINATED"


@pytest.mark.parametrize(
    ("operation", "kind"),
    [
        ({"termination_operation": {}}, "WorkflowExecutionTerminated"),
        ({"signal_operation": SIGNAL}, "WorkflowExecutionSignaled"),
        ({"reset_operation": {"reset_type": 1}}, "WorkflowTaskFailed"),
    ],
)
async def test_a_chain_that_moves_on_before_it_is_listed_is_reached_once(tmp_path, operation, kind):
    again = command("continue_as_new_workflow_execution")
    with servers.outlast(tmp_path, {"limits.list_page_rows": 1}) as server:
        tenant = await tenant_on(server)
        first, mover, late = tenant.hands("a", "b", "c")
        await mover.start()
        await first.begin()
        running = "ExecutionStatus = 'Running'"
        await tenant.order(visibility_query=running, max_operations_per_second=0.4, **operation)
        await first.event(kind)
        await mover.decide(again)
        await mover.decide()
        await late.begin(again)
        assert await tenant.outcome() == (2, 0)
        assert [len(await hand.events(kind)) for hand in (first, mover, late)] == [1, 1, 0]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"visibility_query": " "}, "exactly one of"),
        ({"visibility_query": EVERY, "executions": [{"workflow_id": "a"}]}, "exactly one of"),
        ({"visibility_query": "WorkflowTyp = 'a'"}, "WorkflowType"),
        ({"visibility_query": "WorkflowId = 'a') OR (WorkflowId != 'a'"}, "invalid query"),
        ({"visibility_query": "ORDER BY StartTime"}, "no ORDER BY"),
        ({"executions": [{"workflow_id": "a", "run_id": "b"}]}, "run_id"),
        ({"reason": ""}, "reason"),
        ({"max_operations_per_second": float("nan")}, "max_operations_per_second"),
        ({"signal_operation": {}}, "signal_name"),
        ({"signal_operation": None}, "operation is not set"),
        ({"signal_operation": None, "reset_operation": {}}, "target"),
        ({"signal_operation": None, "reset_activities_operation": {"match_all": False}}, "match_all"),
        ({"signal_operation": None, "update_activity_options_operation": BAD_MASK}, "activity_options"),
        (
            {
                "signal_operation": None,
                "update_activity_options_operation": BAD_MASK | {"activity_options": {}},
            },
            "size",
        ),
    ],
)
async def test_a_bad_order_is_refused_at_once(tenant, fields, cause):
    with refused("INVALID_ARGUMENT") as raised:
        await tenant.order(**{"signal_operation": SIGNAL} | fields)
    assert cause in raised.value.message
    assert not (await tenant.call("list_batch_operations")).operation_info


async def test_job_ids_and_running_batches_are_limited_and_old_ones_expire(tmp_path):
    with servers.outlast(tmp_path, {"limits.batches": 1, "limits.retention_seconds_min": 1}) as server:
        tenant = await tenant_on(server, retention_s=1)
        await tenant.started(2)
        order = partial(tenant.order, signal_operation=SIGNAL, max_operations_per_second=0.001)
        await order()
        with refused("ALREADY_EXISTS"):
            await order()
        with refused("RESOURCE_EXHAUSTED"):
            await order("second")
        await tenant.call("stop_batch_operation", job_id="job", reason="enough")
        await order("second")
        listed = partial(tenant.call, "list_batch_operations")
        await eventually(listed, lambda it: [job.job_id for job in it.operation_info] == ["second"])
