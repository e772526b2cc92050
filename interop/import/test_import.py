"""`outlast import`, from Temporal and from another Outlast."""

import asyncio
import json
from datetime import UTC, datetime

import pytest
from temporalio.api.enums.v1 import EventType
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleIntervalSpec,
    ScheduleSpec,
    WorkflowUpdateStage,
)
from temporalio.common import RetryPolicy, SearchAttributeKey, SearchAttributePair, TypedSearchAttributes

from helpers import servers
from helpers.by_hand import Hand, command, values
from helpers.imports import FORGETFUL, SLEEP_S, Move, Staged
from helpers.security import secured
from helpers.support import eventually, refused, seconds, worker
from helpers.workflows import Echo, Notebook

pytestmark = pytest.mark.outlast_only("nothing can be imported into it")

SHOP = SearchAttributeKey.for_keyword("Shop")


@pytest.fixture(params=["temporal", "outlast"])
async def move(request, tmp_path_factory, own_server):
    settings = FORGETFUL if request.param == "temporal" else {}
    with getattr(servers, request.param)(tmp_path_factory.mktemp("source"), settings) as source:
        yield Move(source, own_server, *[await Client.connect(it.address) for it in (source, own_server)])


async def histories(client):
    found = {}
    async for run in client.list_workflows():
        handle = client.get_workflow_handle(run.id, run_id=run.run_id)
        length = (await handle.describe()).history_length
        found[run.id, run.run_id] = (await handle.fetch_history()).events[:length]
    return found


async def has_event(handle, kind):
    async def kinds():
        return [event.event_type for event in (await handle.fetch_history()).events]

    await eventually(kinds, lambda found: EventType.Value(f"EVENT_TYPE_{kind}") in found)


async def pending(handle, holds):
    async def activities():
        return [each for each in (await handle.describe()).raw_description.pending_activities if holds(each)]

    return (await eventually(activities))[0]


async def test_workflows_in_every_state_finish_on_the_target(move):
    old, new, at = move.old, move.new, move.new.get_workflow_handle
    await move.source.cli("operator search-attribute create --name Shop --type Keyword")
    await move.source.cli("operator namespace update --retention 96h --description payments")
    shop = TypedSearchAttributes([SearchAttributePair(SHOP, "north")])
    async with move.worker(old):
        for text in ("first", "second"):
            await old.execute_workflow(Echo.run, text, id="reused", task_queue="q")
        asleep, retrying, beating, updating, _ = [
            await move.start(way) for way in ("asleep", "retrying", "heartbeating", "updating", "parent")
        ]
        await move.start("signal", search_attributes=shop, memo={"order": 7})
        await move.start("cron", cron_schedule="@every 2s")
        action = ScheduleActionStartWorkflow(Staged.run, "signal", id="nightly", task_queue="q")
        spec = ScheduleSpec(intervals=[ScheduleIntervalSpec(seconds(1))])
        schedule = await old.create_schedule("nightly", Schedule(action, spec))
        await updating.start_update(Staged.echo, id="u", wait_for_stage=WorkflowUpdateStage.ACCEPTED)
        await has_event(asleep, "TIMER_STARTED")
        await pending(retrying, lambda it: it.attempt >= 3)
        await pending(beating, lambda it: it.HasField("heartbeat_details"))
        await move.listed(2, "WorkflowId = 'cron' AND ExecutionStatus = 'Completed'")
        await move.listed(2, "WorkflowId = 'parent/child'")

        assert "Nothing was kept" in await move.run("--rehearse")
        assert (await new.count_workflows()).count == 0
        assert "Nothing new runs" in await move.run()
        refusal = await move.run("--cut-over", status=1)
        assert 'schedule "nightly": it is not paused' in refusal
        await schedule.pause()
        assert "still moving" in await move.run("--cut-over", status=1)

    # It is all there to be read, but nothing moves it.
    before = await histories(new)
    async with move.worker(new):
        with refused("FAILED_PRECONDITION", "waits for the cut-over"):
            await at("signal").signal(Staged.say, "early")
        move.target.restart()
        await asyncio.sleep(2)
    assert await histories(new) == before
    assert "waits for the cut-over" in await servers.run_outlast(
        "explain", "signal", "--address", move.target.address
    )

    attempt = (await pending(retrying, bool)).attempt
    assert 'running activity "2"' in await move.cut_over("--accept-loss", "activity-tokens")
    released_at, copies, originals = datetime.now(UTC), await histories(new), await histories(old)
    assert copies.keys() == originals.keys()
    for run, events in originals.items():
        # Both servers go on by time alone.
        assert len(before.get(run, [])) <= len(copies[run])
        shared = [event for event in events if event.event_time.ToDatetime(UTC) < released_at - seconds(3)]
        assert copies[run][: len(shared)] == shared
    move.source.kill()

    move.work.has_moved = True
    running = (await new.get_schedule_handle("nightly").describe()).info.running_actions[0].workflow_id
    async with move.worker(new):
        for id in ("signal", "updating", "parent/child", running):
            await at(id).signal(Staged.say, "go")
        assert [await at(id).result() for id in ("signal", "updating", "parent")] == ["go"] * 3
        assert await at("updating").get_update_handle("u").result() == "gogo"
        assert await at("retrying").result() >= attempt
        assert await at("heartbeating").result() == ["page 7"]
        assert await at("reused").result() == "second"
        await at("asleep").result()

        crons = sum(id == "cron" for id, _ in originals)
        done = "WorkflowId = 'cron' AND ExecutionStatus = 'Completed'"
        await eventually(lambda: new.count_workflows(done), lambda found: found.count > crons)
        await at("cron").terminate()
        runs = [run async for run in new.list_workflows(done)]
        ends = [(await at("cron", run_id=run.run_id).fetch_history()).events[-1] for run in runs]
        results = [values(end.workflow_execution_completed_event_attributes.result)[0] for end in ends]
        assert sorted(results) == list(range(1, len(runs) + 1))

        nightly = new.get_schedule_handle("nightly")
        assert (await nightly.describe()).info.num_actions == 1
        await nightly.unpause()
        await eventually(nightly.describe, lambda it: it.info.num_actions == 2)

    assert set(move.work.charges.values()) == {1}
    times = {
        it.event_type: it.event_time.ToDatetime(UTC) for it in (await at("asleep").fetch_history()).events
    }
    due = times[EventType.EVENT_TYPE_TIMER_STARTED] + seconds(SLEEP_S)
    assert due <= times[EventType.EVENT_TYPE_TIMER_FIRED] < max(due, released_at) + seconds(SLEEP_S / 2)
    [found] = [run async for run in new.list_workflows("Shop = 'north'")]
    assert (found.id, await found.memo_value("order")) == ("signal", 7)
    described = json.loads(await move.target.cli("operator namespace describe -o json"))
    assert described["config"]["workflowExecutionRetentionTtl"] == "345600s"
    assert described["namespaceInfo"]["description"] == "payments"


@pytest.mark.parametrize("is_retry", [False, True])
async def test_a_signal_behind_a_running_task_is_waited_for(move, is_retry):
    hand = Hand(move.old, "q")
    handle = await move.old.start_workflow(Notebook.run, id="q", task_queue="q", task_timeout=seconds(6))
    task = await hand.poll()
    if is_retry:
        await hand.call("respond_workflow_task_failed", task_token=task.task_token)
        await hand.poll()
    await handle.signal(Notebook.note, "hidden")
    await move.listed(1)
    await move.cut_over()
    async with move.worker(move.new):
        handle = move.new.get_workflow_handle("q")
        await handle.signal(Notebook.close)
        assert await handle.result() == ["hidden"]


async def test_time_alone_does_not_stop_a_cut_over(move):
    hand = Hand(move.old, "q")
    await move.old.start_workflow("Ticking", id="q", task_queue="q")
    timers = [
        command("start_timer", timer_id=str(n), start_to_fire_timeout={"seconds": n}) for n in range(1, 12)
    ]
    await hand.complete(await hand.poll(), *timers)
    retry = RetryPolicy(initial_interval=seconds(0.1), backoff_coefficient=1)
    await move.start("signal", run_timeout=seconds(1), retry_policy=retry)
    await move.listed(2)
    await move.cut_over()

    async def fired():
        events = (await move.new.get_workflow_handle("q").fetch_history()).events
        return [int(id) for it in events if (id := it.timer_fired_event_attributes.timer_id)]

    assert await eventually(fired, lambda ids: len(ids) >= 11) == list(range(1, 12))
    assert (await move.new.count_workflows("WorkflowId = 'signal' AND CloseTime IS NULL")).count == 1

    # The source goes on with that chain too, under other run ids.
    await move.new.get_workflow_handle("signal").terminate()
    await move.run("--cut-over")
    assert (await move.new.count_workflows("WorkflowId = 'signal' AND CloseTime IS NULL")).count == 0


async def test_a_query_moves_a_parent_and_its_child_into_a_namespace_that_is_in_use(move):
    async with move.worker(move.old):
        for id in ("one", "other", "ends"):
            await move.start("parent", id)
        await move.listed(9)
        query = "WorkflowId IN ('one/child', 'ends') AND ExecutionStatus = 'Running'"
        await move.run("--query", query)
        await move.old.get_workflow_handle("ends/child").signal(Staged.say, "done")
        await move.old.get_workflow_handle("ends").result()
    mine = await move.new.start_workflow(Notebook.run, id="other", task_queue="q")
    assert "Cut over 2 open and 4 closed runs" in await move.cut_over("--query", query)

    refusal = await move.run("--cut-over", status=1)
    assert "its workflow id is in use here" in refusal and "nothing was cut over" in refusal
    async with move.worker(move.new):
        await move.new.get_workflow_handle("one/child").signal(Staged.say, "go")
        assert await move.new.get_workflow_handle("one").result() == "go"
        assert await move.new.get_workflow_handle("ends").result() == "done"
        await mine.signal(Notebook.close)
        assert await mine.result() == []


async def test_a_long_history_and_a_reset_come_whole(move):
    async with move.worker(move.old):
        handle = await move.old.start_workflow(Notebook.run, id="long", task_queue="q")
        for number in range(120):
            await handle.signal(Notebook.note, f"{number:03}" * 4000)
        await handle.query(Notebook.read)
        await move.run()
        await move.source.cli("workflow reset -w long --event-id 4 --reason drill")
        await move.old.get_workflow_handle("long").query(Notebook.read)
    gone = await move.start("signal")
    action = ScheduleActionStartWorkflow(Echo.run, "tick", id="tick", task_queue="q")
    schedule = await move.old.create_schedule("gone", Schedule(action, ScheduleSpec()))
    await eventually(lambda: move.source.cli("schedule list"), lambda listed: "gone" in listed)
    await move.listed(3)
    await move.run()
    await move.source.cli(f"workflow delete -w signal -r {gone.result_run_id}")
    await eventually(move.old.count_workflows, lambda found: found.count == 2)
    await schedule.delete()
    await eventually(lambda: move.source.cli("schedule list"), lambda listed: "gone" not in listed)
    assert (await move.cut_over()).count("its copy is deleted") == 2
    assert await histories(move.new) == await histories(move.old)
    async with move.worker(move.new):
        notes = await move.new.get_workflow_handle("long").query(Notebook.read)
    assert [note[:3] for note in notes] == [f"{number:03}" for number in range(120)]


async def test_both_ends_take_tls_and_keys(tmp_path_factory):
    with secured(tmp_path_factory.mktemp("a")) as source, secured(tmp_path_factory.mktemp("b")) as target:
        old = await source.client(source.admin)
        await old.start_workflow(Echo.run, "card", id="a", task_queue="q")

        def flags(from_key, to_key):
            ends = [("from", source, from_key), ("to", target, to_key)]
            return [
                word
                for end, it, key in ends
                for word in (
                    *(f"--{end}", it.server.address, f"--{end}-api-key", key),
                    *(f"--{end}-tls-ca-path", it.folder / "ca.pem"),
                )
            ]

        reader, owner = (
            source.outlast("access add r default:read"),
            target.outlast("access add o default:admin"),
        )
        assert "temporal-system:admin" in await servers.run_outlast("import", *flags(reader, owner), status=1)
        await servers.run_outlast("import", *flags(reader, target.admin), "--cut-over")
        new = await target.client(target.admin)
        async with worker(new, "q", Echo):
            assert await new.get_workflow_handle("a").result() == "card"
