"""Workers' heartbeats, and lists of workers."""

import asyncio
import json

import pytest
from temporalio.client import Client
from temporalio.runtime import Runtime, TelemetryConfig

from helpers.support import eventually, refused, seconds, worker
from helpers.workflows import Echo


async def beat(hand, key, **fields):
    usual = {"worker_instance_key": key, "task_queue": hand.id, "status": "WORKER_STATUS_RUNNING"}
    await hand.call("record_worker_heartbeat", worker_heartbeat=[usual | fields])


async def test_the_cli_lists_and_describes_an_sdks_worker_until_it_shuts_down(server, name, hand):
    runtime = Runtime(telemetry=TelemetryConfig(), worker_heartbeat_interval=seconds(1))
    client = await Client.connect(server.address, runtime=runtime)

    async def listed():
        return json.loads(await server.cli("worker list -o json -q", f'TaskQueue="{name}"'))

    async with worker(client, name, Echo, identity="worker-7"):
        [found] = await eventually(listed)
        key = found["workerHeartbeat"]["workerInstanceKey"]
        assert "worker-7" in await server.cli("worker list")
        described = await server.cli(f"worker describe --worker-instance-key {key}")
        assert "worker-7" in described and "temporal-python" in described
    await eventually(listed, lambda workers: "SHUTTING_DOWN" in workers[0]["workerHeartbeat"]["status"])
    await beat(hand, key, status="WORKER_STATUS_SHUTDOWN")
    assert not await listed()
    await server.cli(f"worker describe --worker-instance-key {key}", status=1)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("WorkerIdentity = 'one'", "a"),
        ("HostName STARTS_WITH 'eu-' AND SdkName != 'go'", "b"),
        ("WorkerStatus = 'ShuttingDown' OR BuildId = '7'", "bc"),
        ("Status = 'Running'", "ab"),
        ("DeploymentName IS NULL", "ac"),
        ("StartTime < '2001-01-01T00:00:00Z' AND HeartbeatTime > '2001-01-01T00:00:00Z'", "a"),
    ],
)
async def test_queries_and_paging(hand, query, expected):
    old, new = {"seconds": 1}, {"seconds": 1_700_000_000}
    workers = {
        "a": {
            "worker_identity": "one",
            "host_info": {"host_name": "eu-1"},
            "sdk_name": "go",
            "start_time": old,
        },
        "b": {
            "host_info": {"host_name": "eu-2"},
            "deployment_version": {"deployment_name": "d", "build_id": "7"},
        },
        "c": {"status": "WORKER_STATUS_SHUTTING_DOWN"},
    }
    for key, fields in workers.items():
        await beat(
            hand, hand.id + key, **{"sdk_name": "java", "start_time": new, "heartbeat_time": new} | fields
        )
    found, token, query = "", b"", f"TaskQueue = '{hand.id}' AND ({query})"
    while True:
        page = await hand.call("list_workers", query=query, page_size=1, next_page_token=token)
        [each] = page.workers
        found += each.worker_instance_key[-1]
        if not (token := page.next_page_token):
            break
    assert found == expected


@pytest.mark.outlast_only("it takes any heartbeat, and lists nothing for a wrong name")
async def test_bad_input_is_refused(hand):
    nearest = {"Hostname": "HostName", "BuildIds": "BuildId", "RunId": "", "WorkflowId": "", "PauseInfo": ""}
    for name, suggestion in nearest.items():
        with refused("INVALID_ARGUMENT") as raised:
            await hand.call("list_workers", query=f"{name} = 'a'")
        assert f"no search attribute {name}; the nearest is {suggestion}" in raised.value.message
    for key, fields in [("", {}), ("big", {"sdk_name": "x" * 100_000})]:
        with refused("INVALID_ARGUMENT"):
            await beat(hand, key, **fields)
    with refused("NOT_FOUND"):
        await hand.call("describe_worker", worker_instance_key="big")


@pytest.mark.outlast_only("it ends a stopping worker's polls only behind a switch")
async def test_a_nexus_poll_waits_until_its_worker_shuts_down(hand):
    fields = {"task_queue": hand.queue, "worker_instance_key": hand.id}
    poll = asyncio.create_task(hand.call("poll_nexus_task_queue", **fields))
    kind = "TASK_QUEUE_TYPE_NEXUS"
    await eventually(
        lambda: hand.call("describe_task_queue", task_queue=hand.queue, task_queue_type=kind),
        lambda queue: queue.pollers,
    )
    assert not poll.done()
    await hand.call("shutdown_worker", worker_instance_key=hand.id)
    assert not (await poll).task_token
