"""Schedules, through the Python SDK and through raw calls."""

import asyncio
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from temporalio import workflow
from temporalio.api.common.v1 import RetryPolicy
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleBackfill,
    ScheduleIntervalSpec,
    SchedulePolicy,
    ScheduleSpec,
    ScheduleState,
)
from temporalio.client import ScheduleOverlapPolicy as Overlap
from temporalio.common import SearchAttributeKey

from helpers.by_hand import Hand, command, failure, finish, payloads, values
from helpers.support import eventually, refused, seconds, worker

EVERY_SECOND = ScheduleSpec(intervals=[ScheduleIntervalSpec(seconds(1))])
PAST = datetime(2020, 1, 1, tzinfo=UTC)
NOMINAL_TIME = SearchAttributeKey.for_datetime("TemporalScheduledStartTime")
SCHEDULE_ID = SearchAttributeKey.for_keyword("TemporalScheduledById")
WHOLE_DAY = {"second": [{"end": 59}], "minute": [{"end": 59}], "hour": [{"end": 23}]}
ANY_DATE = {"day_of_month": [{"start": 1, "end": 31}], "month": [{"start": 1, "end": 12}]}


def excluding(first_weekday, last_weekday):
    weekdays = {"day_of_week": [{"start": first_weekday, "end": last_weekday}]}
    return {"exclude_structured_calendar": [WHOLE_DAY | ANY_DATE | weekdays]}


@pytest.fixture
async def call(hand):
    """Calls a method on the schedule that has the test's name, and deletes that in the end."""
    created = []

    async def call(method, **fields):
        if method in ("create_schedule", "update_schedule"):
            action = {"workflow_id": hand.id, "workflow_type": {"name": "ByHand"}, "task_queue": hand.queue}
            schedule = {part: fields.pop(part, {}) for part in ("spec", "policies", "state")}
            fields["schedule"] = schedule | {"action": {"start_workflow": action}}
        if method == "create_schedule":
            fields.setdefault("request_id", "first")
        response = await hand.call(method, schedule_id=hand.id, **fields)
        created.append(method)
        return response

    yield call
    if created and "delete_schedule" not in created:
        await call("delete_schedule")


async def info_of(call):
    return (await call("describe_schedule")).info


def backfill(count, policy):
    """Of a schedule that matches every second."""
    period = {"start_time": PAST, "end_time": PAST + seconds(count - 1)}
    return {"backfill_request": [period | {"overlap_policy": f"SCHEDULE_OVERLAP_POLICY_{policy}"}]}


PAUSED = {"spec": {"cron_string": ["@every 1s"]}, "state": {"paused": True}}


@pytest.mark.parametrize(
    ("zone", "cron", "start", "times"),
    [
        ("Africa/Cairo", "59 9 * * *", "04-28", ["04-28 07:59", "04-29 07:59", "04-30 06:59", "05-01 06:59"]),
        (
            "America/New_York",
            "30 3 * * *",
            "03-13",
            ["03-13 08:30", "03-14 07:30", "03-15 07:30", "03-16 07:30"],
        ),
        ("Australia/Lord_Howe", "0 12 2,3 * *", "10-01", ["10-02 01:30", "10-03 01:00"]),
    ],
)
async def test_matching_times_follow_daylight_saving(call, zone, cron, start, times):
    await call("create_schedule", spec={"cron_string": [cron], "timezone_name": zone}, state={"paused": True})
    start_time = datetime.fromisoformat(f"2027-{start}T00:00Z")
    period = {"start_time": start_time, "end_time": start_time + timedelta(days=4)}
    listed = await call("list_schedule_matching_times", **period)
    assert [f"{time.ToDatetime():%m-%d %H:%M}" for time in listed.start_time] == times


slow_on_temporal = partial(pytest.param, marks=pytest.mark.outlast_only("it searches second by second"))


@pytest.mark.parametrize(
    "spec",
    [
        {"interval": [{"interval": timedelta(days=7)}]} | excluding(4, 4),
        {"cron_string": ["0 0 31 2 *"]},
        {"cron_string": ["* * * * *"], "end_time": PAST},
        slow_on_temporal({"cron_string": ["* * * * * * *"]} | excluding(0, 6)),
        slow_on_temporal({"interval": [{"interval": seconds(1)}], "jitter": seconds(9)} | excluding(0, 6)),
    ],
)
async def test_a_spec_that_never_matches_has_no_times(call, spec):
    await call("create_schedule", spec=spec)
    assert not (await info_of(call)).future_action_times
    period = {"start_time": PAST, "end_time": datetime(9999, 1, 1)}
    assert not (await call("list_schedule_matching_times", **period)).start_time


@pytest.mark.outlast_only("it drops the update and reports success")
async def test_a_second_update_with_the_same_conflict_token_is_refused(call):
    token = (await call("create_schedule")).conflict_token
    first = partial(call, "update_schedule", conflict_token=token, request_id="1", state={"notes": "first"})
    await first()
    before = await call("describe_schedule")
    with refused("FAILED_PRECONDITION"):
        await call("update_schedule", conflict_token=token, request_id="2", state={"notes": "second"})
    # The first one, resent, is no conflict.
    await first()
    assert await call("describe_schedule") == before
    assert before.schedule.state.notes == "first"


@pytest.mark.outlast_only("it accepts these")
@pytest.mark.parametrize("method", ["create_schedule", "update_schedule"])
@pytest.mark.parametrize(
    "fields",
    [
        {"state": {"limited_actions": True, "remaining_actions": -1}},
        {"policies": {"catchup_window": seconds(-1)}},
        {"policies": {"overlap_policy": 99}},
        {"spec": {"jitter": seconds(-1)}},
    ],
)
async def test_numbers_out_of_range_are_refused(call, method, fields):
    if method == "update_schedule":
        await call("create_schedule")
    with refused("INVALID_ARGUMENT"):
        await call(method, **fields)


async def test_an_id_is_taken_until_it_is_deleted(call):
    await call("create_schedule")
    await call("create_schedule")
    with refused("ALREADY_EXISTS"):
        await call("create_schedule", request_id="another")
    await call("delete_schedule")
    with refused("NOT_FOUND"):
        await call("patch_schedule", patch={"pause": "now"})


async def test_each_run_waits_for_the_last_and_is_told_its_result(call, hand):
    await call("create_schedule", **PAUSED, initial_patch=backfill(2, "BUFFER_ALL"))
    first = await hand.poll()
    assert first.workflow_execution.workflow_id == f"{hand.id}-2020-01-01T00:00:00Z"
    await hand.complete(first, command("continue_as_new_workflow_execution"))
    assert (await info_of(call)).buffer_size == 1
    await hand.decide(finish("paid"))
    second = await hand.poll()
    assert second.workflow_execution.workflow_id == f"{hand.id}-2020-01-01T00:00:01Z"
    started = second.history.events[0].workflow_execution_started_event_attributes
    assert values(started.last_completion_result) == ["paid"]


@pytest.mark.parametrize(
    ("policy", "event"),
    [
        ("CANCEL_OTHER", "WorkflowExecutionCancelRequested"),
        ("TERMINATE_OTHER", "WorkflowExecutionTerminated"),
    ],
)
async def test_a_trigger_stops_the_running_workflow(client, call, hand, policy, event):
    await call("create_schedule", **PAUSED, initial_patch=backfill(1, "SKIP"))
    await hand.decide()
    trigger = {"overlap_policy": f"SCHEDULE_OVERLAP_POLICY_{policy}"}
    await call("patch_schedule", patch={"trigger_immediately": trigger})
    await Hand(client, f"{hand.id}-2020-01-01T00:00:00Z").event(event)
    if policy == "CANCEL_OTHER":
        assert (await info_of(call)).action_count == 1
        await hand.decide(command("cancel_workflow_execution"))
    await eventually(lambda: info_of(call), lambda info: info.action_count == 2)


@pytest.mark.outlast_only("it starts one workflow for each second")
async def test_each_trigger_starts_a_workflow(call, hand):
    await call("create_schedule", policies={"overlap_policy": "SCHEDULE_OVERLAP_POLICY_ALLOW_ALL"})
    patch = {"trigger_immediately": {}}
    await asyncio.gather(*(call("patch_schedule", patch=patch, request_id=str(n)) for n in range(8)))
    info = await eventually(lambda: info_of(call), lambda it: it.action_count + it.overlap_skipped == 8)
    assert info.action_count == 8
    assert len({(await hand.poll()).workflow_execution.workflow_id for _ in range(8)}) == 8


@pytest.mark.outlast_only("it starts one workflow for each second")
async def test_a_trigger_and_the_clock_share_a_second(call):
    policies = {"overlap_policy": "SCHEDULE_OVERLAP_POLICY_ALLOW_ALL"}
    await call("create_schedule", spec=PAUSED["spec"], policies=policies)
    await eventually(lambda: info_of(call), lambda info: info.action_count)
    await call("patch_schedule", patch={"trigger_immediately": {}})
    count = (await info_of(call)).action_count
    info = await eventually(lambda: info_of(call), lambda info: info.action_count > count)
    assert info.overlap_skipped == 0


async def test_a_retry_policy_comes_back_as_it_was_sent(hand):
    action = {"workflow_id": hand.id, "workflow_type": {"name": "ByHand"}, "task_queue": hand.queue}
    policy = RetryPolicy(initial_interval=seconds(1), maximum_attempts=3)
    schedule = {"action": {"start_workflow": action | {"retry_policy": policy}}}
    fields = {"schedule_id": hand.id, "request_id": "first", "initial_patch": {"trigger_immediately": {}}}
    await hand.call("create_schedule", schedule=schedule, **fields)
    described = await hand.call("describe_schedule", schedule_id=hand.id)
    assert described.schedule.action.start_workflow.retry_policy == policy
    started = (await hand.poll()).history.events[0].workflow_execution_started_event_attributes
    assert started.retry_policy.maximum_interval.seconds == 100


async def test_a_failure_pauses(call, hand):
    await call("create_schedule", spec=PAUSED["spec"], policies={"pause_on_failure": True})
    await hand.decide(command("fail_workflow_execution", failure=failure("declined")))
    described = await eventually(lambda: call("describe_schedule"), lambda it: it.schedule.state.paused)
    assert described.schedule.state.notes.endswith(": declined")
    assert described.info.action_count == 1


@pytest.fixture
async def shops(client, name):
    """A namespace with five schedules. The odd ones are in the north, and the first two are paused."""
    hand = await Hand(client, name, namespace=name).register()
    request = AddSearchAttributesRequest(namespace=name, search_attributes={"Region": 2})
    await client.operator_service.add_search_attributes(request)
    for number in range(5):
        action = {"workflow_id": "job", "workflow_type": {"name": f"Job{number}"}, "task_queue": hand.queue}
        spec, state = {"cron_string": ["0 0 29 2 *"]}, {"paused": number < 2}
        await hand.call(
            "create_schedule",
            schedule_id=f"shop-{number}",
            schedule={"spec": spec, "state": state, "action": {"start_workflow": action}},
            memo={"fields": {"number": payloads(number).payloads[0]}},
            search_attributes=region("north") if number % 2 else None,
        )
    return hand


def region(name):
    return {"indexed_fields": {"Region": payloads(name).payloads[0]}}


async def listed(hand, query=""):
    """The numbers of the shops, read two at a time. The count must agree."""
    numbers, token = [], b""
    while True:
        page = await hand.call("list_schedules", query=query, maximum_page_size=2, next_page_token=token)
        numbers += [int(entry.schedule_id.removeprefix("shop-")) for entry in page.schedules]
        if not (token := page.next_page_token):
            break
    assert (await hand.call("count_schedules", query=query)).count == len(numbers)
    return numbers


lists_at_once = pytest.mark.outlast_only("its lists lag, and filter on less")


@lists_at_once
async def test_lists_and_counts_filter_order_and_group(shops):
    for query, numbers in [
        ("", [4, 3, 2, 1, 0]),
        ("TemporalSchedulePaused = true", [1, 0]),
        ("Region = 'north' AND TemporalSchedulePaused = false", [3]),
        ("ScheduleId = 'shop-2' OR WorkflowType = 'Job4'", [4, 2]),
        ("ScheduleId STARTS_WITH 'shop' ORDER BY ScheduleId", [0, 1, 2, 3, 4]),
    ]:
        assert await listed(shops, query) == numbers, query
    groups = (await shops.call("count_schedules", query="GROUP BY TemporalSchedulePaused")).groups
    assert [(group.group_values[0].data, group.count) for group in groups] == [(b"false", 3), (b"true", 2)]
    with refused("INVALID_ARGUMENT") as raised:
        await listed(shops, "ScheduleID = 'shop-2'")
    assert "the nearest is ScheduleId" in raised.value.message


@lists_at_once
async def test_a_list_sees_each_change_at_once(shops):
    await shops.call("patch_schedule", schedule_id="shop-0", patch={"unpause": "open"})
    assert await listed(shops, "TemporalSchedulePaused = true") == [1]
    schedule = (await shops.call("describe_schedule", schedule_id="shop-3")).schedule
    await shops.call(
        "update_schedule", schedule_id="shop-3", schedule=schedule, search_attributes=region("x")
    )
    assert await listed(shops, "Region = 'north'") == [1]
    await shops.call("delete_schedule", schedule_id="shop-1")
    assert await listed(shops) == [4, 3, 2, 0]

    await shops.call("patch_schedule", schedule_id="shop-3", patch={"trigger_immediately": {}})
    await shops.poll()
    describe = partial(shops.call, "describe_schedule", schedule_id="shop-3")
    described = await eventually(describe, lambda it: it.info.recent_actions)
    (entry,) = (await shops.call("list_schedules", query="Region = 'x'")).schedules
    assert (entry.memo, entry.search_attributes) == (described.memo, described.search_attributes)
    assert (entry.info.spec, entry.info.workflow_type.name) == (described.schedule.spec, "Job3")
    assert entry.info.recent_actions == described.info.recent_actions
    assert entry.info.future_action_times == described.info.future_action_times[:5]
    # Its workflow is the only one, since schedules are not workflows.
    for query in ("", "TemporalScheduledById = 'shop-3'"):
        assert (await shops.call("count_workflow_executions", query=query)).count == 1


@pytest.mark.outlast_only("its limits are not a namespace's data")
@pytest.mark.parametrize(("data", "rate"), [({}, 100), ({"outlast.calls_per_second": "30"}, 30)])
async def test_the_backfills_of_a_namespace_share_one_rate(client, name, data, rate):
    hand = await Hand(client, "", name).register(data=data)
    for each in "ab":
        action = {"workflow_id": each, "workflow_type": {"name": "ByHand"}, "task_queue": {"name": each}}
        schedule = PAUSED | {"action": {"start_workflow": action}}
        patch = backfill(rate, "ALLOW_ALL")
        await hand.call(
            "create_schedule", schedule_id=each, request_id=each, schedule=schedule, initial_patch=patch
        )
    listed = partial(hand.call, "list_workflow_executions")
    runs = (await eventually(listed, lambda page: len(page.executions) == 2 * rate)).executions
    times = [run.start_time.ToNanoseconds() / 1e9 for run in runs]
    # Load can delay the first round, so the time is counted from before it.
    created = (await hand.call("describe_schedule", schedule_id="a")).info.create_time
    assert max(times) - created.ToNanoseconds() / 1e9 >= 1.8


SEEN = set()


@workflow.defn
class Witness:
    @workflow.run
    async def run(self) -> None:
        info = workflow.info()
        attributes = info.typed_search_attributes
        SEEN.add((attributes[SCHEDULE_ID], attributes[NOMINAL_TIME], info.run_id))


@pytest.mark.outlast_only("it limits the rate of starts")
async def test_each_action_happens_once_while_the_server_is_killed_again_and_again(own_server):
    client, kills, ticks, share = await Client.connect(own_server.address), 6, 8, 40
    action = partial(ScheduleActionStartWorkflow, Witness.run, task_queue="witness", task_timeout=seconds(2))
    limited = ScheduleState(limited_actions=True, remaining_actions=ticks)
    handles = {}
    for overlap in (Overlap.ALLOW_ALL, Overlap.BUFFER_ALL):
        for name, state in [
            (f"clock {overlap}", limited),
            (f"backfill {overlap}", ScheduleState(paused=True)),
        ]:
            schedule = Schedule(action(id=name), EVERY_SECOND, SchedulePolicy(overlap), state)
            handles[name] = await client.create_schedule(name, schedule)
    backfilled = [handle for name, handle in handles.items() if name.startswith("backfill")]

    async with worker(client, "witness", Witness, max_cached_workflows=0):
        for kill in range(kills):
            period = ScheduleBackfill(PAST + seconds(kill * share), PAST + seconds((kill + 1) * share - 1))
            await asyncio.gather(*(handle.backfill(period) for handle in backfilled))
            # The first kills come between a decision and its start, or a start and its record.
            await asyncio.sleep(0.005 * (3**kill - 1))
            await asyncio.to_thread(own_server.restart)
            await eventually(
                lambda: asyncio.gather(backfilled[0].describe(), return_exceptions=True), answered
            )

        for name, handle in handles.items():
            count = kills * share if handle in backfilled else ticks

            async def times(name=name):
                return sorted(time for schedule, time, _ in SEEN if schedule == name)

            # In stages, so that each has its own patience.
            for stage in [*range(share, count, share), count]:
                seen = await eventually(times, lambda times, stage=stage: len(times) >= stage)
            first = PAST if handle in backfilled else seen[0]
            assert seen == [first + seconds(second) for second in range(count)]
            info = (await eventually(handle.describe, lambda it, n=count: it.info.num_actions >= n)).info
            assert (info.num_actions, info.num_actions_skipped_overlap) == (count, 0)


def answered(results):
    return not isinstance(results[0], Exception)
