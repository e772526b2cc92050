"""A cut-over from Temporal carries each thing over, or stops."""

import asyncio
import time
from contextlib import asynccontextmanager

import grpc
import pytest
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest, WorkflowServiceStub
from temporalio.client import Client, Schedule, ScheduleActionStartWorkflow, ScheduleSpec, ScheduleState
from temporalio.service import RPCError, RPCStatusCode

from helpers import servers
from helpers.by_hand import Hand, command, finish, values
from helpers.imports import FORGETFUL, Move
from helpers.nexus_by_hand import Nexus
from helpers.standalone_activities import Job
from helpers.support import eventually, seconds, worker
from helpers.workflows import Echo

pytestmark = pytest.mark.outlast_only("nothing can be imported into it")

SLEEP = command("start_timer", timer_id="t", start_to_fire_timeout={"seconds": 3600})


@pytest.fixture(scope="module")
def ends(make_server, tmp_path_factory):
    @asynccontextmanager
    async def ends(source_settings=None):
        with (
            servers.temporal(tmp_path_factory.mktemp("source"), source_settings) as source,
            make_server(tmp_path_factory.mktemp("target"), {"limits.retention_seconds_min": 1}) as target,
        ):
            yield Move(source, target, *[await Client.connect(it.address) for it in (source, target)])

    return ends


async def start_many(client, count):
    for number in range(count):
        await client.start_workflow("Order", id=f"order-{number}", task_queue="q")


async def test_an_idle_worker_stops_the_cut_over(ends):
    async with ends() as move:
        await Hand(move.old, "q").begin(SLEEP)
        await move.listed(1)
        async with worker(move.old, "q", Echo, identity="idler"):
            await eventually(move.pollers, lambda names: "idler" in names)
            assert 'task queue "q": "idler" polled it' in await move.run("--cut-over", status=1)
        assert (await move.new.count_workflows("TemporalPauseInfo = 'Import:waiting'")).count == 1


async def test_a_list_that_lags_is_waited_for(ends):
    lagging = {"history.visibilityProcessorMaxPollRPS": 1, "history.visibilityTaskBatchSize": 1}
    async with ends(lagging) as move:
        await start_many(move.old, 10)
        assert "Cut over 10 open" in await move.run("--cut-over")
        assert "10 runs and 0 schedules of the source have moved" in await move.run("--verify")

        await Hand(move.old, "straggler").start()
        await move.listed(11)
        printed = await move.run("--verify", status=1)
        assert 'Fault: workflow "straggler"' in printed and "the target does not have it" in printed
        assert (await move.new.count_workflows()).count == 10


async def test_a_schedule_has_not_moved_before_its_cut_over(tmp_path_factory, own_server):
    with servers.outlast(tmp_path_factory.mktemp("source")) as source:
        move = Move(source, own_server, *[await Client.connect(it.address) for it in (source, own_server)])
        action = ScheduleActionStartWorkflow("ByHand", id="report", task_queue="q")
        paused = Schedule(action, ScheduleSpec(), state=ScheduleState(paused=True))
        await move.old.create_schedule("report", paused)
        await eventually(lambda: source.cli("schedule list"), lambda listed: "report" in listed)
        await move.run()
        # The second time shows that the first has left the copy alone.
        for _ in range(2):
            assert "still waits for the cut-over" in await move.run("--verify", status=1)

        await move.new.get_schedule_handle("report").delete()
        await move.new.create_schedule("report", paused)
        assert "another schedule of that id" in await move.run("--verify", status=1)


@pytest.fixture(scope="module")
async def moved(ends):
    """A closed run, an open one and a schedule, cut over into a namespace with a retention of 1 s."""
    async with ends(FORGETFUL) as move:
        await Hand(move.old, "closed", queue="q").begin(finish("paid"))
        await Hand(move.old, "open", queue="q").begin(SLEEP)
        action = ScheduleActionStartWorkflow("ByHand", id="report", task_queue="q")
        schedule = await move.old.create_schedule("report", Schedule(action, ScheduleSpec()))
        await schedule.trigger()
        await Hand(move.old, "q").decide(finish("page 7"))
        await eventually(schedule.describe, lambda it: it.info.num_actions and not it.info.running_actions)
        await eventually(lambda: move.source.cli("schedule list"), lambda listed: "report" in listed)
        await move.listed(3)

        await move.target.cli("operator namespace update --retention 1s")
        await Hand(move.new, "own").start()
        await move.cut_over()
        yield move


async def test_nothing_expires_sooner_than_at_the_source(moved):
    await asyncio.sleep(2)
    assert await moved.new.get_workflow_handle("closed").result() == "paid"
    kept = [await Hand(it, "").call("describe_namespace") for it in (moved.old, moved.new)]
    assert len({it.config.workflow_execution_retention_ttl.seconds for it in kept}) == 1


async def test_a_schedule_passes_on_its_last_result(moved):
    await moved.new.get_schedule_handle("report").trigger()
    started = (await Hand(moved.new, "q").poll()).history.events[0]
    assert values(started.workflow_execution_started_event_attributes.last_completion_result) == ["page 7"]


async def test_a_run_that_has_moved_and_gone_does_not_come_again(moved):
    hand = Hand(moved.new, "open", queue="q")
    await hand.call("delete_workflow_execution", workflow_execution=hand.execution)
    await eventually(hand.is_gone)
    moved.target.restart()
    assert "it would run a second time" in await moved.run(status=1)
    assert await hand.is_gone()
    await moved.run("--verify")

    await Hand(moved.old, "open").terminate()
    await moved.run()
    assert await hand.is_gone()
    # Another workflow of that id is welcome.
    run_id = (await Hand(moved.old, "open").start()).run_id
    await moved.listed(2, "WorkflowId = 'open'")
    await moved.run()
    assert not await hand.is_gone(run_id)


async def test_what_would_be_stranded_stops_the_cut_over_until_it_is_accepted(ends):
    async with ends({**FORGETFUL, "activity.enableStandalone": True}) as move:
        holder = Hand(move.old, "q")
        await holder.begin(holder.activity(start_to_close_timeout=seconds(3600)))
        await holder.poll_activity()
        await Job(move.old, "job").start()
        nexus = await Nexus(move.old).open()
        await nexus.caller.begin(nexus.operation())
        await nexus.answer(await nexus.take(), async_success={"operation_token": "ticket"})
        await nexus.caller.event("NexusOperationStarted")
        await move.source.cli("task-queue config set -t q --task-queue-type activity --queue-rps-limit 5")
        await move.listed(2)

        printed = await move.cut_over(status=1)
        assert "add --accept-loss activity-tokens,nexus,queue-limits,standalone" in printed
        assert (await move.new.count_workflows("TemporalPauseInfo = 'Import:waiting'")).count == 2

        await move.target.cli("task-queue config set -t q --task-queue-type activity --queue-rps-limit 5")
        assert "Cut over 2 open" in await move.cut_over("--accept-loss", "activity-tokens,nexus,standalone")


async def test_what_a_copy_would_leave_out_must_be_accepted(ends):
    async with ends() as move:
        newer = StartWorkflowExecutionRequest(
            namespace="default", workflow_id="newer", request_id="r", task_queue={"name": "q"}
        )
        # The name "Order", and a field with the number 111. The SDK's client would drop that.
        newer.workflow_type.MergeFromString(b"\x0a\x05Order\xf8\x06\x01")
        with grpc.insecure_channel(move.source.address, [("grpc.enable_http_proxy", 0)]) as channel:
            WorkflowServiceStub(channel).StartWorkflowExecution(newer)
        await Hand(move.old, "plain").start()
        await move.listed(2)
        assert "add --accept-loss unknown-fields" in await move.run(status=1)
        assert "Imported 2 open" in await move.run("--accept-loss", "unknown-fields")


async def test_a_child_in_another_namespace_must_be_copied_first(ends):
    async with ends() as move:
        child = await Hand(move.old, "child", "other").register(86400)

        async def is_known():
            return "NotFound" not in await move.source.cli("workflow count", namespace="other")

        await eventually(is_known)
        parent = Hand(move.old, "parent")
        await parent.begin(child.as_child())
        await parent.event("ChildWorkflowExecutionStarted")
        await move.listed(1)
        await eventually(lambda: child.call("count_workflow_executions"), lambda found: found.count)
        assert 'Loss: workflow "child" of the namespace "other"' in await move.run()
        await move.run("--namespace", "other")
        assert "Loss" not in await move.run()


async def test_the_source_keeps_room_for_its_own_clients(ends):
    async with ends({"frontend.namespaceRPS": 30}) as move:
        await start_many(move.old, 110)
        await move.listed(110)
        await asyncio.sleep(2)
        importing, refusals = asyncio.create_task(move.run()), []
        while not importing.done():
            try:
                # Unlike the SDK's own methods, this does not retry.
                await Hand(move.old, "order-0").describe()
                refusals.append(False)
            except RPCError as error:
                assert error.status == RPCStatusCode.RESOURCE_EXHAUSTED
                refusals.append(True)
            await asyncio.sleep(0.2)
        assert "Imported 110 open" in await importing
        assert sum(refusals) <= len(refusals) / 5

        # These 11 runs take two calls each, which the source's limit alone would let through at once.
        began = time.monotonic()
        await move.run("--rehearse", "--rps", "4", "--query", "WorkflowId STARTS_WITH 'order-10'")
        assert time.monotonic() - began > 22 / 4
