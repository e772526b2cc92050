"""`outlast queue`, and its caps across SIGKILL."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from itertools import accumulate

import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import Priority, RetryPolicy
from temporalio.service import RPCError

from helpers.by_hand import Hand, attributes, kind
from helpers.commands import queue
from helpers.ports import free_address
from helpers.support import eventually, seconds, worker

pytestmark = pytest.mark.outlast_only("it has no caps")


async def test_the_command_sets_shows_and_removes_caps(server, hand):
    await hand.begin(hand.activity(), priority={"fairness_key": "a\nb"})
    await hand.poll_activity()
    queue(server, "set", hand.id, "--activities", "5", "--workflows", "2", "--total-activities", "50")
    queue(server, "set", hand.id, "--key", "a\nb", "--activities", "unlimited")
    assert queue(server, "show", hand.id) == {
        "Activities": ["Workflows"],
        "Whole queue": ["1 running, at most 50"],
        "Each key": ["at most 5", "at most 2"],
        '"a\\nb"': ["1 running, no cap", "1 running, at most 2"],
    }
    shown = queue(server, "set", hand.id, "--key", "a\nb", "--activities", "unset")
    assert shown['"a\\nb"'][0] == "1 running, at most 5"
    shown = queue(server, "set", hand.id, "--activities", "unset", "--total-activities", "unset")
    assert (shown["Whole queue"], shown["Each key"]) == (["1 running, no cap"], ["no cap", "at most 2"])


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["set", "q"], 2, "--activities"),
        (["set", "q", "--activities", "1.5"], 2, "whole number"),
        (["set", "q", "--activities", "-1"], 2, "whole number"),
        (["set", "q", "--workflows", "99999999999"], 2, "whole number"),
        (["set", "q", "--key", "", "--workflows", "1"], 2, "--key"),
        (["set", "q", "--key", "a", "--total-activities", "1"], 2, "cannot be used with"),
        (["set", "q", "--key", "k" * 65, "--workflows", "1"], 1, "longer than 64 bytes"),
        (["show", "q", "--namespace", "nowhere"], 1, "nowhere is not found"),
        (["show", ""], 1, "task_queue.name is not set"),
    ],
)
def test_bad_input_names_its_cause(server, words, status, cause):
    assert cause in queue(server, *words, status=status)


def test_a_server_that_is_down_is_named():
    address = free_address()
    assert f'cannot connect to "{address}"' in queue(address, "show", "q", status=1)


async def test_what_ran_before_a_kill_still_counts(own_server, name):
    hand = Hand(await Client.connect(own_server.address), name)
    queue(own_server, "set", name, "--activities", "2")
    capped = (hand.activity(activity_id=id, priority={"fairness_key": "a"}) for id in "abcd")
    # These go only when nothing else can.
    markers = (hand.activity(activity_id=id, priority={"priority_key": 5}) for id in "xyz")
    await hand.begin(*capped, *markers)

    async def next_ids(count):
        tasks = [await hand.poll_activity() for _ in range(count)]
        return "".join(task.activity_id for task in tasks)

    assert await next_ids(3) == "abx"
    own_server.restart()
    assert await next_ids(1) == "y"
    await hand.call("respond_activity_task_completed_by_id", workflow_id=name, activity_id="a")
    own_server.restart()
    assert await next_ids(2) == "cz"


MAY_FINISH = asyncio.Event()


@activity.defn
async def charge() -> None:
    await MAY_FINISH.wait()
    await asyncio.sleep(0.05)


@workflow.defn
class Invoice:
    @workflow.run
    async def run(self) -> None:
        options = {"start_to_close_timeout": seconds(2), "retry_policy": RetryPolicy(seconds(0.01))}
        await asyncio.gather(*(workflow.execute_activity(charge, **options) for _ in range(4)))


def most_at_once(spans):
    """Spans that only touch do not overlap."""
    steps = sorted((at, step) for span in spans for at, step in zip(span, (1, -1), strict=True))
    return max(accumulate(step for _, step in steps))


async def test_caps_are_reached_and_never_passed_through_kills_under_load(own_server, name):
    client, keys = await Client.connect(own_server.address), ["a", "b", "c"]
    queue(own_server, "set", name, "--activities", "3", "--workflows", "2", "--total-activities", "7")
    queue(own_server, "set", name, "--key", "c", "--activities", "2", "--workflows", "1")
    ids, chance = {f"{key}-{number}": key for key in keys for number in range(15)}, random.Random(4)

    async def result(id):
        while True:
            with suppress(RPCError):
                return await client.get_workflow_handle(id).result()

    async with worker(client, name, Invoice, charge):
        for id, key in ids.items():
            options = {"priority": Priority(fairness_key=key), "task_timeout": seconds(2)}
            await client.start_workflow(
                Invoice.run, id=id, task_queue=name, request_eager_start=True, **options
            )
        await eventually(
            lambda: asyncio.to_thread(queue, own_server, "show", name),
            lambda shown: shown["Whole queue"] == ["7 running, at most 7"],
        )
        MAY_FINISH.set()
        for id in ["c-0", "c-2", "c-4", "c-7", "c-10"]:
            await result(id)
            await asyncio.sleep(chance.uniform(0, 0.1))
            await asyncio.to_thread(own_server.restart)
        for id in ids:
            await result(id)

    spans, completed = {(what, key): [] for what in ("workflows", "activities") for key in keys}, Counter()
    for id, key in ids.items():
        events = await Hand(client, id).history()
        times = {event.event_id: event.event_time.ToNanoseconds() for event in events}
        first = next(event.event_id for event in events if kind(event) == "WorkflowTaskStarted")
        spans["workflows", key].append((times[first], times[events[-1].event_id]))
        for event in (event for event in events if kind(event) == "ActivityTaskCompleted"):
            spans["activities", key].append(
                (times[attributes(event).started_event_id], times[event.event_id])
            )
            completed[id] += 1
    assert completed == dict.fromkeys(ids, 4)
    assert [most_at_once(spans["workflows", key]) for key in keys] == [2, 2, 1]
    for key, cap in zip(keys, [3, 3, 2], strict=True):
        assert most_at_once(spans["activities", key]) <= cap
    assert most_at_once(span for key in keys for span in spans["activities", key]) <= 7
    shown = queue(own_server, "show", name)
    assert (shown["Whole queue"], shown['"c"'][1]) == (["0 running, at most 7"], "0 running, at most 1")
