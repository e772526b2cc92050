"""Durable timers."""

import asyncio

from helpers.by_hand import attributes, command, finish, seconds_between
from helpers.support import eventually, seconds

YEAR_S = 365 * 24 * 3600


def timer(timer_id, wait_s):
    return command("start_timer", timer_id=timer_id, start_to_fire_timeout=seconds(wait_s))


async def test_a_timer_never_fires_early(hand):
    waits = {"long": 0.5, "zero": 0, "short": 0.001}
    await hand.begin(*(timer(*each) for each in waits.items()))
    fired = await eventually(lambda: hand.events("TimerFired"), lambda events: len(events) == 3)
    history = await hand.history()
    for event in fired:
        fire = attributes(event)
        assert seconds_between(history[fire.started_event_id - 1], event) >= waits[fire.timer_id] - 0.001
    assert attributes(fired[-1]).timer_id == "long"


async def test_waits_of_centuries_do_not_overflow(hand):
    # In nanoseconds, 250 years overflow a 64-bit date and 300 years a 64-bit duration.
    waits = [timer(f"{years} years", years * YEAR_S) for years in (250, 300, 1000)]
    ages = seconds(300 * YEAR_S)
    await hand.begin(*waits, hand.activity(schedule_to_close_timeout=ages), workflow_execution_timeout=ages)
    await asyncio.sleep(3)
    await hand.signal("still there")
    commands = ["TimerStarted"] * 3 + ["ActivityTaskScheduled"]
    assert (await hand.kinds())[4:] == [*commands, "WorkflowExecutionSignaled", "WorkflowTaskScheduled"]


async def test_a_cancelled_timer_does_not_fire(hand):
    await hand.start()
    await hand.decide(
        timer("cancelled", 0.1), command("cancel_timer", timer_id="cancelled"), timer("kept", 0.3)
    )
    assert (await hand.wait_for("TimerFired")).timer_id == "kept"


async def test_cancelling_a_timer_whose_fire_is_buffered_erases_the_fire(hand):
    await hand.start()
    reply = await hand.decide(
        timer("t", 0.5), force_create_new_workflow_task=True, return_new_workflow_task=True
    )
    await asyncio.sleep(1)
    await hand.complete(reply.workflow_task, command("cancel_timer", timer_id="t"), finish())
    assert (await hand.kinds())[-3:] == [
        "WorkflowTaskCompleted",
        "TimerCanceled",
        "WorkflowExecutionCompleted",
    ]
