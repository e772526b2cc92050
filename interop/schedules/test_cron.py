"""Cron strings, which mean the same to a workflow and to a schedule."""

import json
from datetime import UTC, date, datetime, timedelta

import pytest
from temporalio.testing import WorkflowEnvironment

from helpers.by_hand import Hand, attributes, command, finish
from helpers.servers import OUTLAST, run_outlast
from helpers.support import eventually, refused

pytestmark = pytest.mark.outlast_only("it has two dialects, and drops or doubles a time at daylight saving")

HOUR, DAY = timedelta(hours=1), timedelta(days=1)


@pytest.fixture
async def env():
    async with await WorkflowEnvironment.start_time_skipping(test_server_existing_path=OUTLAST) as env:
        yield env


async def create(hand, cron):
    action = {"workflow_id": hand.id, "workflow_type": {"name": "ByHand"}, "task_queue": hand.queue}
    schedule = {"spec": {"cron_string": [cron]}, "action": {"start_workflow": action}}
    await hand.call("create_schedule", schedule_id=hand.id, schedule=schedule | {"state": {"paused": True}})


async def times_of_schedule(hand, start_time, end_time):
    period = {"start_time": start_time, "end_time": end_time}
    listed = await hand.call("list_schedule_matching_times", schedule_id=hand.id, **period)
    return [time.ToDatetime(UTC) for time in listed.start_time]


async def time_of_run(hand):
    return (await hand.describe()).workflow_execution_info.execution_time.ToDatetime(UTC)


async def sleep_until(env, time):
    await env.sleep(time - await env.get_current_time())


def last_sunday(year, month):
    last = date(year, month, 31)
    return datetime(year, month, 31 - last.isoweekday() % 7, tzinfo=UTC)


@pytest.mark.parametrize(("month", "hours"), [(3, [-22.5, 1, 24.5]), (10, [-23.5, 0.5, 25.5])])
async def test_a_time_of_day_occurs_once_when_the_clocks_change(env, name, month, hours):
    hand, cron = Hand(env.client, name), "CRON_TZ=Europe/Berlin 30 2 * * *"
    sunday = last_sunday(date.today().year + 1, month)
    expected = [sunday + count * HOUR for count in hours]
    await create(hand, cron)
    assert await times_of_schedule(hand, sunday - DAY, sunday + 2 * DAY) == expected

    await sleep_until(env, sunday - DAY)
    await hand.start(cron_schedule=cron)
    for time in expected:
        assert await time_of_run(hand) == time
        await sleep_until(env, time)
        await hand.decide(finish())


@pytest.mark.parametrize(("month", "count"), [(3, 23), (10, 25)])
async def test_an_hourly_cron_follows_the_clocks(hand, month, count):
    await create(hand, f"CRON_TZ=Europe/Berlin 30 * {last_sunday(2027, month).day} {month} *")
    times = await times_of_schedule(hand, datetime(2027, 1, 1), datetime(2028, 1, 1))
    assert times == [times[0] + hours * HOUR for hours in range(count)]


@pytest.mark.parametrize(
    ("cron", "week"),
    [
        ("0 9 * * 7", ["Sun 09:00:00"]),
        ("0 9 * * sat-sun", ["Sat 09:00:00", "Sun 09:00:00"]),
        ("0 9 * * 1-6/2", ["Mon 09:00:00", "Wed 09:00:00", "Fri 09:00:00"]),
        ("0 9,17, * * MON", ["Mon 09:00:00", "Mon 17:00:00"]),
        ("0 9 * * 1 # 5", ["Mon 09:00:00"]),
        ("5 9 * * 1#5 9 * * 1", ["Mon 09:05:00"]),
        ("0 9 * * mon 2020-2099", ["Mon 09:00:00"]),
        ("0 9 * * mon *", ["Mon 09:00:00"]),
        ("30 0 9 ? * TUE *", ["Tue 09:00:30"]),
        ("CRON_TZ=Local @weekly", ["Sun 00:00:00"]),
        ("@every 7d/1h", ["Thu 01:00:00"]),
    ],
)
async def test_a_string_means_the_same_to_both(hand, cron, week):
    await create(hand, cron)
    monday = datetime(2027, 1, 4)
    assert [f"{time:%a %T}" for time in await times_of_schedule(hand, monday, monday + 7 * DAY)] == week
    await hand.start(cron_schedule=cron)
    started_at = (await hand.describe()).workflow_execution_info.start_time.ToDatetime(UTC)
    assert await time_of_run(hand) == (await times_of_schedule(hand, started_at, started_at + 8 * DAY))[0]
    await hand.terminate()


@pytest.mark.parametrize(
    ("cron", "reason"),
    [
        ("0 */5 * * * ?", '"0 */5 * * * ? *" for seconds first'),
        ("0 */5 * * * *", '"0 0 */5 * * * *" for the year last'),
        ("0 0 9 * * MON-FRI", "Quartz and Spring"),
        ("0 0 9 ? * 2 *", "Sunday as 1"),
        ("0 0 9 ? * 2", "add a year of * and mend this: day_of_week: Quartz counts Sunday as 1"),
        ("0 0 12 L * ?", "Quartz's L and W"),
        ("0 0 12 ? * 6L *", "Quartz's L and W"),
        ("0 9 ? * 2-6 2030", "Sunday as 1"),
        ("0 9 * * fri#3", "third Friday"),
    ],
)
async def test_a_string_that_other_crons_read_otherwise_is_refused(hand, cron, reason):
    with refused("INVALID_ARGUMENT", reason):
        await create(hand, cron)
    with refused("INVALID_ARGUMENT", reason):
        await hand.start(cron_schedule=cron)


async def test_the_advice_on_six_fields_offers_no_spelling_that_is_refused(hand):
    with refused("INVALID_ARGUMENT", '"0 30 9 * * mon-fri *" for seconds first') as raised:
        await create(hand, "0 30 9 * * mon-fri")
    assert "for the year last" not in raised.value.message


async def test_a_schedule_must_say_whether_both_day_fields_count(hand):
    with refused("INVALID_ARGUMENT", "two cron strings"):
        await create(hand, "0 9 1-7 * mon")
    await create(hand, "0 0 9 1-7 * mon *")
    times = await times_of_schedule(hand, datetime(2027, 1, 1), datetime(2027, 3, 1))
    assert [f"{time:%m-%d}" for time in times] == ["01-04", "02-01"]


async def test_an_interval_keeps_its_beat_after_a_long_run(env, name):
    hand = Hand(env.client, name)
    await hand.start(cron_schedule="@every 4h")
    first = await time_of_run(hand)
    await sleep_until(env, first)
    await hand.decide(command("start_timer", timer_id="work", start_to_fire_timeout=6 * HOUR))
    await env.sleep(6 * HOUR)
    await hand.decide(finish())
    assert await time_of_run(hand) == first + 8 * HOUR


async def test_a_run_that_is_brought_forward_uses_up_no_time(hand):
    await hand.start(cron_schedule="@every 4h")
    first = await time_of_run(hand)
    await hand.signal_with_start("now")
    await hand.decide(finish())
    assert await time_of_run(hand) == first


@pytest.mark.parametrize("cron", ["0 9,17, * * *", "CRON_TZ=Local 0 9,17 * * *"])
async def test_an_imported_cron_goes_on(server, client, name, tmp_path, cron):
    started = {"workflowId": name, "workflowType": {"name": "ByHand"}, "taskQueue": {"name": name}}
    started |= {"cronSchedule": cron, "attempt": 1, "workflowTaskTimeout": "60s"}
    started |= dict.fromkeys(["originalExecutionRunId", "firstExecutionRunId"], name.removeprefix("test-"))
    kinds = {
        "WorkflowExecutionStarted": {"workflowExecutionStartedEventAttributes": started},
        "WorkflowTaskScheduled": {
            "workflowTaskScheduledEventAttributes": {"taskQueue": {"name": name}, "attempt": 1}
        },
    }
    events = [
        {"eventId": number, "eventTime": "2024-01-01T09:00:00Z", "eventType": kind} | body
        for number, (kind, body) in enumerate(kinds.items(), 1)
    ]
    (path := tmp_path / "history.json").write_text(json.dumps({"events": events}))
    await run_outlast("import", path, "--to", server.address, "-n", name, "--cut-over")
    hand = Hand(client, name, namespace=name)
    await hand.decide(finish())
    [successor] = await eventually(hand.history, lambda events: len(events) == 1)
    assert attributes(successor).continued_execution_run_id == started["firstExecutionRunId"]
    assert f"{await time_of_run(hand):%T}" in ("09:00:00", "17:00:00")
