"""Priority, fairness, rate limits and a queue's figures, through an SDK and the `temporal` CLI."""

import asyncio
import json
from time import monotonic

import pytest
from temporalio import activity, workflow
from temporalio.api.enums.v1 import RateLimitSource

from helpers.support import eventually, refused, seconds, worker

ACTIVITIES = "TASK_QUEUE_TYPE_ACTIVITY"


def scheduling(hand, priorities):
    return [hand.activity(activity_id=str(id), priority=priority) for id, priority in enumerate(priorities)]


async def take(hand, count):
    return [(await hand.poll_activity()).priority for _ in range(count)]


async def describe(hand):
    fields = {"task_queue_type": ACTIVITIES, "report_stats": True, "report_config": True}
    return await hand.call("describe_task_queue", task_queue=hand.queue, **fields)


async def configure(hand, **fields):
    fields = {"task_queue": hand.id, "task_queue_type": ACTIVITIES} | fields
    return await hand.call("update_task_queue_config", **fields)


def rate(per_second):
    return {"rate_limit": {"requests_per_second": per_second}}


@pytest.mark.outlast_only("its order is approximate, and fairness is off by default")
async def test_priority_goes_first_and_then_keys_share_by_weight(hand):
    bulk, paying = {"fairness_key": "bulk"}, {"fairness_key": "paying", "fairness_weight": 3}
    await hand.begin(*scheduling(hand, [bulk] * 500 + [paying] * 20 + [{"priority_key": 1}]))
    urgent, *rest = await take(hand, 17)
    assert urgent.priority_key == 1
    assert [priority.fairness_key for priority in rest].count("paying") == 12


@activity.defn
async def tick() -> None:
    pass


@workflow.defn
class Ticks:
    @workflow.run
    async def run(self, count: int) -> None:
        for _ in range(count):
            await workflow.execute_activity(tick, start_to_close_timeout=seconds(60))


@pytest.mark.parametrize(
    "source", ["WORKER", pytest.param("API", marks=pytest.mark.outlast_only("eager activities slip past"))]
)
async def test_a_rate_limit_holds_back_even_eager_activities(client, name, start, hand, source):
    options = {"max_task_queue_activities_per_second": 4} if source == "WORKER" else {}
    if source == "API":
        await configure(hand, update_queue_rate_limit=rate(4))
    async with worker(client, name, Ticks, tick, **options):
        began = monotonic()
        await (await start(Ticks.run, 9)).result()
        assert monotonic() - began >= 1
        limit = (await describe(hand)).effective_rate_limit
    assert limit.requests_per_second == 4
    assert RateLimitSource.Name(limit.rate_limit_source) == f"RATE_LIMIT_SOURCE_{source}"


@pytest.mark.parametrize("rate", [None, 100_000])
async def test_a_worker_with_no_rate_limit_gets_eager_activities(hand, rate):
    """The Go SDK sends 100,000 for no limit."""
    metadata = {"max_tasks_per_second": {"value": rate}} if rate else None
    await hand.begin(hand.activity())
    await hand.call(
        "poll_activity_task_queue", task_queue=hand.queue, task_queue_metadata=metadata, identity="go"
    )
    await hand.signal("more")
    done = await hand.decide(hand.activity(activity_id="b", request_eager_execution=True))
    assert [task.activity_id for task in done.activity_tasks] == ["b"]
    assert [poller.rate_per_second for poller in (await describe(hand)).pollers] == [100_000]


@pytest.mark.parametrize(
    "fields",
    [
        {"update_queue_rate_limit": rate(-1)},
        {"update_queue_rate_limit": rate(1), "task_queue_type": "TASK_QUEUE_TYPE_WORKFLOW"},
        {"update_fairness_key_rate_limit_default": rate(-1)},
        {"set_fairness_weight_overrides": {"": 1}},
        {"set_fairness_weight_overrides": {"k" * 65: 1}},
        {"set_fairness_weight_overrides": {"a": 0}},
        {"set_fairness_weight_overrides": {"a": 1}, "unset_fairness_weight_overrides": ["a"]},
        pytest.param(
            {"update_queue_rate_limit": rate(float("nan"))}, marks=pytest.mark.outlast_only("takes it")
        ),
        {"set_fairness_weight_overrides": {f"{key:064}": 1 for key in range(20_000)}},
    ],
)
async def test_a_bad_setting_is_refused_and_changes_nothing(hand, fields):
    with refused("INVALID_ARGUMENT"):
        await configure(hand, **{"update_queue_rate_limit": rate(5)} | fields)
    assert not (await describe(hand)).config.HasField("queue_rate_limit")


@pytest.mark.outlast_only("its figures are approximate")
async def test_the_backlogs_size_age_and_rates(hand):
    began = monotonic()
    await hand.begin(*scheduling(hand, [{"priority_key": 1}] * 2 + [{}] * 3))
    assert (await describe(hand)).stats.tasks_add_rate > 0
    await take(hand, 1)
    found = await describe(hand)
    assert found.stats.approximate_backlog_count == 4 and found.stats.tasks_dispatch_rate > 0
    assert 0 < found.stats.approximate_backlog_age.ToTimedelta().total_seconds() < monotonic() - began
    counts = {key: stats.approximate_backlog_count for key, stats in found.stats_by_priority_key.items()}
    assert counts == {1: 1, 3: 3}
    await hand.terminate()
    stats = (await describe(hand)).stats
    assert (stats.approximate_backlog_count, stats.approximate_backlog_age.ToNanoseconds()) == (0, 0)


async def test_cli_sets_and_gets_the_configuration(server, name):
    queue = f"-t {name} --task-queue-type activity"

    async def config():
        return json.loads(await server.cli(f"task-queue config get {queue} -o json"))

    await server.cli(
        f"task-queue config set {queue} --queue-rps-limit 12.5 --queue-rps-limit-reason overload"
        " --fairness-key-rps-limit-default 2 --fairness-key-weight a=3 --fairness-key-weight b=0.5"
    )
    found = await config()
    assert found["queueRateLimit"]["rateLimit"] == {"requestsPerSecond": 12.5}
    assert found["queueRateLimit"]["metadata"]["reason"] == "overload"
    assert found["fairnessKeysRateLimitDefault"]["rateLimit"] == {"requestsPerSecond": 2}
    assert found["fairnessWeightOverrides"] == {"a": 3, "b": 0.5}
    assert "overload" in await server.cli(f"task-queue config get {queue}")
    assert "overload" in await server.cli(
        f"task-queue describe -t {name} --legacy-mode --task-queue-type-legacy activity --report-config"
    )

    await server.cli(
        f"task-queue config set {queue} --queue-rps-limit default --fairness-key-weight a=default"
    )
    found = await config()
    assert "rateLimit" not in found["queueRateLimit"] and found["fairnessWeightOverrides"] == {"b": 0.5}
    await server.cli(f"task-queue config set {queue} --fairness-key-weight-clear-all")
    assert not (await config()).get("fairnessWeightOverrides")


@pytest.mark.outlast_only("its figures are approximate")
async def test_cli_describes_the_backlog(server, hand):
    await hand.begin(*scheduling(hand, [{}] * 7))
    stats = json.loads(await server.cli(f"task-queue describe -t {hand.id} -o json"))["stats"]
    counts = {row["taskQueueType"]: row["approximateBacklogCount"] for row in stats}
    assert counts == {"workflow": 0, "activity": 7}


async def test_cli_describes_only_the_builds_that_are_selected(server, hand):
    async def described(flags):
        return json.loads(await server.cli(f"task-queue describe -t {hand.id} -o json {flags}"))

    async def backlogs(flags):
        rows = (await described(f"--task-queue-type activity {flags}"))["stats"]
        return {row["buildId"]: row["approximateBacklogCount"] for row in rows}

    await hand.begin(*scheduling(hand, [{}] * 7))
    both = "--select-build-id nope --select-unversioned"
    await eventually(lambda: backlogs(both), lambda counts: counts == {"nope": 0, "UNVERSIONED": 7})
    assert await backlogs("--select-build-id nope") == {"nope": 0}
    reachability = (await described("--report-reachability"))["reachability"]
    assert reachability == [{"buildId": "UNVERSIONED", "reachability": "reachable"}]


async def test_cli_describes_nexus_pollers(server, hand):
    poll = asyncio.create_task(hand.poll("poll_nexus_task_queue"))

    async def pollers():
        line = f"task-queue describe -t {hand.id} --task-queue-type nexus -o json"
        return json.loads(await server.cli(line))["pollers"]

    assert {(it["taskQueueType"], it["identity"]) for it in await eventually(pollers)} == {("nexus", "hand")}
    poll.cancel()


async def test_cli_lists_the_one_partition(server, name):
    assert (await server.cli(f"task-queue list-partition -t {name}")).count(name) == 2
