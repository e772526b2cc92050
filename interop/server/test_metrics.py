"""What /metrics counts, and that the alert rules and the guide speak of series that exist."""

import asyncio
import json
import re

import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from helpers import servers
from helpers.by_hand import Hand
from helpers.replication import Pair
from helpers.support import eventually, seconds, worker

pytestmark = pytest.mark.outlast_only("its series have other names")


@activity.defn
async def stumble() -> None:
    if activity.info().attempt < 3:
        raise ApplicationError("not yet")


@workflow.defn
class Stumbler:
    @workflow.run
    async def run(self) -> None:
        retry = RetryPolicy(initial_interval=seconds(0.01))
        await workflow.execute_activity(stumble, start_to_close_timeout=seconds(60), retry_policy=retry)


async def scrape(server):
    lines = (await server.fetch("/metrics"))[1].splitlines()
    pairs = (line.removeprefix("outlast_").rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return {series.replace('namespace="default"', "*"): float(value) for series, value in pairs}


async def test_each_series_counts_what_happened(own_server, tmp_path_factory):
    client = await Client.connect(own_server.address)
    async with worker(client, "work", Stumbler, stumble):
        await client.execute_workflow(Stumbler.run, id="a", task_queue="work")
    stuck = Hand(client, "b", queue='no "worker"')
    await stuck.start()
    task = await stuck.call("poll_workflow_task_queue", task_queue=stuck.queue)
    cause = "WORKFLOW_TASK_FAILED_CAUSE_NON_DETERMINISTIC_ERROR"
    await stuck.call("respond_workflow_task_failed", task_token=task.task_token, cause=cause)
    slow = await Hand(client, "c", "slow").register(data={"outlast.calls_per_second": "1"})
    burst = [slow.call("describe_task_queue", task_queue=slow.queue) for _ in range(20)]
    refusals = sum(isinstance(it, RPCError) for it in await asyncio.gather(*burst, return_exceptions=True))

    backlog = r'{*,kind="Workflow",task_queue="no \"worker\""}'
    seen = await eventually(lambda: scrape(own_server), lambda seen: f"backlog_tasks{backlog}" in seen)
    expected = {
        'requests_total{method="StartWorkflowExecution",code="Ok"}': 2,
        'request_seconds_count{method="RespondActivityTaskFailed"}': 2,
        'throttled_total{namespace="slow",cause="RpsLimit"}': refusals,
        "workflows_started_total{*}": 2,
        'workflows_closed_total{*,status="Completed"}': 1,
        "history_events_sum{*}": 11,
        "history_bytes_count{*}": 1,
        'activity_attempts_total{*,outcome="Retried"}': 2,
        'activity_attempts_total{*,outcome="Completed"}': 1,
        'schedule_to_start_seconds_count{*,kind="Activity"}': 3,
        'schedule_to_start_seconds_count{*,kind="Workflow"}': 3,
        'workflow_task_failures_total{*,cause="NonDeterministicError"}': 1,
        "commit_failures_total": 0,
        f"backlog_tasks{backlog}": 1,
    }
    assert {series: seen.get(series) for series in expected} == expected
    assert sum(count for series, count in seen.items() if series.startswith("sticky_tasks_total{*")) == 1
    assert seen["commit_writes_sum"] >= seen["commit_seconds_count"] > 10
    assert seen["timer_lag_seconds_count"] >= 2 and seen[f"backlog_age_seconds{backlog}"] > 0

    # Only a namespace with a standby has a lag.
    with servers.outlast(tmp_path_factory.mktemp("west"), {"cluster_name": "west"}) as west:
        await Pair(own_server, west).introduce()
        here = json.loads(await own_server.cli("operator cluster describe -o json"))["clusterName"]
        await own_server.cli(f"operator namespace update --cluster {here} --cluster west")
        seen |= await eventually(
            lambda: scrape(own_server), lambda seen: "replication_lag_seconds{*}" in seen
        )

    names = {series.partition("{")[0] for series in seen}
    assert set(re.findall(r"outlast_(\w+)", (servers.ROOT / "deploy/alerts.yml").read_text())) <= names
    guide = (servers.ROOT / "docs/monitoring.md").read_text()
    assert not [name for name in names if re.sub("_(bucket|sum|count)$", "", name) + "`" not in guide]


async def test_users_names_do_not_grow_the_series(own_server):
    client = await Client.connect(own_server.address)
    await asyncio.gather(*(Hand(client, f"queue-{number}").start() for number in range(130)))
    await own_server.fetch("/api/v1/namespaces/nope/workflows/nope")
    seen = await scrape(own_server)
    queues = [count for series, count in seen.items() if series.startswith('backlog_tasks{*,kind="Workflow"')]
    assert sorted(queues) == [1] * 100 + [30] and "nope" not in str(seen)
