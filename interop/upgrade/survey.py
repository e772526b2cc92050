"""All that the API shows of a server, and how two such surveys are compared."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from temporalio.api.history.v1 import History
from temporalio.api.operatorservice.v1 import ListNexusEndpointsRequest, ListSearchAttributesRequest
from temporalio.api.workflowservice.v1 import ListNamespacesRequest
from temporalio.client import Client

from helpers.by_hand import Hand

# A Nexus operation that no worker polls for makes a new attempt every few seconds.
MOVING = {"pending_nexus_operations", "state_transition_count"}
# These are worked out at each call, from the time of day or from who has polled lately.
MOVING |= {"execution_duration", "last_checked_time", "state_size_bytes"}


async def survey(client: Client) -> dict[str, Message]:
    found = {"endpoints": await client.operator_service.list_nexus_endpoints(ListNexusEndpointsRequest())}
    for described in (await client.workflow_service.list_namespaces(ListNamespacesRequest())).namespaces:
        name = described.namespace_info.name
        found[name] = described
        found |= {f"{name}: {what}": it for what, it in (await survey_namespace(client, name)).items()}
    return found


async def survey_namespace(client: Client, namespace: str) -> dict[str, Message]:
    call, request = Hand(client, "", namespace).call, ListSearchAttributesRequest(namespace=namespace)
    found = {"search attributes": await client.operator_service.list_search_attributes(request)}

    for listed in (await call("list_workflow_executions", page_size=1000)).executions:
        hand, run_id = Hand(client, listed.execution.workflow_id, namespace), listed.execution.run_id
        found[f"list entry of {hand.id} {run_id}"] = listed
        found[f"workflow {hand.id} {run_id}"] = await hand.describe(run_id)
        found[f"history of {hand.id} {run_id}"] = History(events=await hand.history(run_id))
    for it in (await call("list_schedules")).schedules:
        found[f"schedule {it.schedule_id}"] = await call("describe_schedule", schedule_id=it.schedule_id)
    for it in (await call("list_batch_operations")).operation_info:
        found[f"batch {it.job_id}"] = await call("describe_batch_operation", job_id=it.job_id)
    for it in (await call("list_worker_deployments")).worker_deployments:
        found[f"deployment {it.name}"] = await call("describe_worker_deployment", deployment_name=it.name)
    for it in (await call("list_activity_executions")).executions:
        fields = {"activity_id": it.activity_id, "include_input": True, "include_outcome": True}
        found[f"activity {it.activity_id}"] = await call("describe_activity_execution", **fields)
    return found


def compare(encoded: dict[str, bytes], found: dict[str, Message]) -> None:
    """A history must be just as it was. Any other answer may have gained fields."""
    assert sorted(found) == sorted(encoded)
    changes = []
    for name, actual in found.items():
        expected = type(actual).FromString(encoded[name])
        if isinstance(actual, History):
            assert actual == expected, name
        else:
            old, new = (MessageToDict(it, preserving_proto_field_name=True) for it in (expected, actual))
            changes += differences(name, old, new)
    assert not changes, "\n".join(changes)


def differences(path: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old.keys() - MOVING:
            yield from differences(f"{path}.{key}", old[key], new.get(key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(f"{path}[{index}]", *pair)
    elif old != new:
        yield f"{path} was {old!r}, and is {new!r}"
