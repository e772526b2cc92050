"""Namespaces: the CLI's commands, isolation, deletion, retention and limits."""

import asyncio
import json
import sqlite3
import subprocess
from contextlib import closing
from functools import partial

import pytest
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest, DeleteNamespaceRequest
from temporalio.client import Client

from helpers import servers
from helpers.by_hand import Hand, command, finish, payloads
from helpers.namespaces import refusal_of, set_data
from helpers.support import eventually, refused, seconds

pytestmark = pytest.mark.outlast_only("a change to a namespace takes seconds to be seen")


@pytest.fixture
async def tenant(client, name):
    """A hand in a namespace of its own."""
    return await Hand(client, name, namespace=name).register()


async def delete(hand):
    await hand.client.operator_service.delete_namespace(DeleteNamespaceRequest(namespace=hand.namespace))


async def test_create_update_describe_list_and_delete(server, name):
    cli = partial(server.cli, namespace=name)
    await cli("operator namespace create --retention 48h --description first --data a=1 --data b=2")
    assert "already exists" in await cli("operator namespace create", status=1)
    await cli("operator namespace update --retention 2h --email me@example.com --data b=3")
    described = json.loads(await cli("operator namespace describe -o json"))
    info = described["namespaceInfo"]
    assert (info["description"], info["ownerEmail"]) == ("first", "me@example.com")
    assert info["supportsSchedules"]
    assert info["data"] == {"a": "1", "b": "3"}
    assert described["config"]["workflowExecutionRetentionTtl"] == "7200s"
    assert name in await cli(f"operator namespace describe --namespace-id {info['id']}", namespace="")
    assert name in await cli("operator namespace list")
    await cli("operator namespace delete --yes")
    assert "not found" in await cli("operator namespace describe", status=1)
    assert name not in await cli("operator namespace list")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--retention 1m", "retention must be at least"),
        ("--data outlast.polls=many", "outlast.polls must be a whole number"),
        ("--data outlast.poll=1", "the settings in data are"),
        ("--cluster active --cluster east", "does not know east"),
        ("--active-cluster east", "does not know east"),
        ("--history-archival-state enabled", "archive_roots"),
        ("--history-uri file:///tmp", "archive_roots"),
    ],
)
async def test_a_bad_update_changes_nothing(server, tenant, flags, cause):
    before = await tenant.call("describe_namespace")
    cli = partial(server.cli, namespace=tenant.namespace)
    assert cause in await cli(f"operator namespace update --description new {flags}", status=1)
    assert await tenant.call("describe_namespace") == before


async def test_the_cluster_keeps_its_id(own_server):
    cli = own_server.cli
    cluster_id = json.loads(await cli("operator cluster describe -o json"))["clusterId"]
    await cli("operator namespace delete --yes")
    own_server.restart()
    [listed] = json.loads(await cli("operator cluster list -o json"))
    assert (listed["clusterName"], listed["clusterId"]) == ("active", cluster_id)
    assert "no other cluster is named east" in await cli("operator cluster remove --name east", status=1)
    upsert = f"operator cluster upsert --frontend-address {own_server.address}"
    assert "this very cluster" in await cli(upsert, status=1)


async def test_ids_queues_attributes_and_tokens_stay_in_their_namespace(client, hand, tenant):
    added = AddSearchAttributesRequest(namespace=tenant.namespace, search_attributes={"Tenant": 2})
    await client.operator_service.add_search_attributes(added)
    attributes = {"indexed_fields": {"Tenant": payloads("a").payloads[0]}}
    with refused("INVALID_ARGUMENT"):
        await hand.start(search_attributes=attributes)
    own, other = await tenant.start(search_attributes=attributes), await hand.start()
    assert (await hand.poll()).workflow_execution.run_id == other.run_id
    task = await tenant.poll()
    assert task.workflow_execution.run_id == own.run_id
    with refused("INVALID_ARGUMENT"):
        await hand.complete(task, finish())
    with refused("NOT_FOUND"):
        await hand.describe(own.run_id)


async def test_a_deprecated_namespace_finishes_work_and_starts_none(tenant):
    await tenant.start()
    await tenant.call("deprecate_namespace")
    await tenant.decide(finish())
    with refused("FAILED_PRECONDITION"):
        await tenant.start()
    await tenant.call("update_namespace", update_info={"state": "NAMESPACE_STATE_REGISTERED"})
    await tenant.start()


async def test_a_parent_hears_that_its_childs_namespace_was_deleted(hand, tenant):
    await hand.begin(tenant.as_child())
    await hand.wait_for("ChildWorkflowExecutionStarted")
    await delete(tenant)
    await hand.wait_for("ChildWorkflowExecutionTerminated")


def rows(server):
    with closing(sqlite3.connect(f"file:{server.store}?mode=ro", uri=True)) as db:
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {table: db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables}


@pytest.mark.reads_the_file
async def test_deletion_frees_the_name_at_once_and_every_row_in_spite_of_a_crash(own_server):
    client = await Client.connect(own_server.address)
    hand = await Hand(client, "order", namespace="doomed").register()
    empty = rows(own_server)
    cap = ["queue", "set", hand.id, "--activities", "5", "--workflows", "5", "--namespace", hand.namespace]
    subprocess.run([servers.OUTLAST, *cap, "--address", own_server.address], check=True, capture_output=True)
    await hand.begin(command("continue_as_new_workflow_execution"))
    await hand.decide(hand.activity(), Hand(client, "child", "doomed").as_child())
    task = await hand.poll_activity()
    action = {"workflow_id": "tick", "workflow_type": {"name": "ByHand"}, "task_queue": hand.queue}
    schedule = {"spec": {"interval": [{"interval": seconds(1)}]}, "action": {"start_workflow": action}}
    await hand.call("create_schedule", schedule_id="ticks", schedule=schedule, request_id="first")
    batch = {"visibility_query": "WorkflowId != ''", "signal_operation": {"signal": "go"}, "reason": "why"}
    await hand.call("start_batch_operation", job_id="slow", max_operations_per_second=0.001, **batch)
    await asyncio.gather(*(Hand(client, f"queued-{number}", "doomed").start() for number in range(150)))
    busy = {"backfill_request": [{"start_time": {}, "end_time": {"seconds": 10**9}}]}
    action = {"workflow_id": "job", "workflow_type": {"name": "ByHand"}, "task_queue": hand.queue}
    schedule = {"spec": {"cron_string": ["@every 1s"]}, "action": {"start_workflow": action}}
    await hand.call("create_schedule", schedule_id="busy", schedule=schedule, initial_patch=busy)

    await delete(hand)
    await hand.register()
    assert await hand.is_gone()
    with refused("INVALID_ARGUMENT"):
        await hand.heartbeat(task)
    own_server.restart()
    await eventually(lambda: asyncio.to_thread(rows, own_server), lambda now: now == empty)
    await hand.begin(finish())


async def test_retention_deletes_closed_runs_and_shrinks_the_file(tmp_path):
    async def megabytes():
        return server.store.stat().st_size >> 20

    with servers.outlast(tmp_path, {"limits.retention_seconds_min": 1}) as server:
        client = await Client.connect(server.address)
        brief = await Hand(client, "open", namespace="brief").register(retention_s=1)
        kept, *hands = Hand(client, "kept"), *(Hand(client, f"big-{n}", "brief") for n in range(100))
        await brief.start()
        await kept.begin(finish())
        for hand in hands:
            await hand.start(input=payloads("x" * 400_000))
        assert await megabytes() > 20
        await asyncio.gather(*(hand.terminate() for hand in hands))
        await eventually(megabytes, lambda size: size < 3)
        for hand in hands:
            await eventually(hand.is_gone)
        assert not await brief.is_gone() and not await kept.is_gone()


async def test_a_longer_retention_covers_runs_that_are_closed_already(tmp_path):
    with servers.outlast(tmp_path, {"limits.retention_seconds_min": 1}) as server:
        client = await Client.connect(server.address)
        spared, witness = [await Hand(client, "order", name).register(retention_s=3) for name in "ab"]
        await spared.begin(finish())
        await spared.call("update_namespace", config={"workflow_execution_retention_ttl": seconds(3600)})
        await asyncio.sleep(0.5)
        await witness.begin(finish())
        await eventually(witness.is_gone)
        assert not await spared.is_gone()


async def test_a_rate_limit_refuses_starts_and_lets_work_finish(client, hand, tenant):
    def flood():
        hands = [Hand(client, f"flood-{next(numbers)}", tenant.namespace) for _ in range(30)]
        return asyncio.gather(*(refusal_of(each.start()) for each in hands))

    numbers = iter(range(1000))
    await tenant.begin(*(tenant.activity(activity_id=str(number)) for number in range(5)))
    tasks = [await tenant.poll_activity() for _ in range(5)]
    await set_data(tenant, calls_per_second=1)
    assert set(await flood()) == {None, "RESOURCE_EXHAUSTED_CAUSE_RPS_LIMIT"}
    for task in tasks:
        await tenant.call("respond_activity_task_completed", task_token=task.task_token)
    await hand.start()
    await set_data(tenant, calls_per_second="")
    assert set(await flood()) == {None}


async def test_a_poller_quota_counts_the_polls_that_are_open(hand, tenant):
    await set_data(tenant, polls=2)
    polls = [asyncio.create_task(refusal_of(tenant.poll_activity())) for _ in range(3)]
    assert await next(asyncio.as_completed(polls)) == "RESOURCE_EXHAUSTED_CAUSE_CONCURRENT_LIMIT"
    await hand.begin()
    await set_data(tenant, polls=3)
    await tenant.begin(*(tenant.activity(activity_id=name) for name in "abc"))
    assert (await asyncio.gather(*polls)).count(None) == 2
    await set_data(tenant, polls=1)
    await tenant.poll_activity()
