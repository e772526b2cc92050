"""A Nexus endpoint with a caller and a handler, both driven by raw gRPC calls."""

from typing import Any
from uuid import uuid4

from temporalio.api.command.v1 import Command
from temporalio.api.operatorservice.v1 import CreateNexusEndpointRequest, DeleteNexusEndpointRequest
from temporalio.client import Client

from helpers.by_hand import Hand, command, payloads

# The id of the first event that a workflow's first task causes.
FIRST = 5


def payload(value: object) -> Any:
    return payloads(value).payloads[0]


def chain(failure: Any) -> list[tuple[str, str]]:
    """The kind and message of a failure, and of each of its causes."""
    kind = str(failure.WhichOneof("failure_info")).removesuffix("_failure_info")
    return [(kind, failure.message), *(chain(failure.cause) if failure.HasField("cause") else [])]


class Nexus:
    def __init__(self, client: Client, namespace: str = "default") -> None:
        self.client, self.name = client, f"shop-{uuid4()}"
        # The slash and the space have to survive links.
        self.caller = Hand(client, f"caller/{self.name} 1", queue=f"caller-{self.name}")
        self.handler = Hand(client, f"handler/{self.name} 1", namespace, queue=self.name)

    async def open(self, url: str = "") -> "Nexus":
        worker = {"namespace": self.handler.namespace, "task_queue": self.name}
        spec: Any = {"name": self.name, "target": {"external": {"url": url}} if url else {"worker": worker}}
        created = await self.client.operator_service.create_nexus_endpoint(
            CreateNexusEndpointRequest(spec=spec)
        )
        self.endpoint = created.endpoint
        return self

    async def close(self) -> None:
        request = DeleteNexusEndpointRequest(id=self.endpoint.id, version=self.endpoint.version)
        await self.client.operator_service.delete_nexus_endpoint(request)

    def operation(self, **fields: Any) -> Command:
        usual = {"endpoint": self.name, "service": "till", "operation": "charge", "input": payload(7)}
        return command("schedule_nexus_operation", **usual | fields)

    def cancellation(self) -> Command:
        return command("request_cancel_nexus_operation", scheduled_event_id=FIRST)

    async def take(self) -> Any:
        return await self.handler.poll("poll_nexus_task_queue")

    async def answer(self, task: Any, **outcome: Any) -> None:
        """With no outcome, it answers a cancellation."""
        response = {"start_operation": outcome} if outcome else {"cancel_operation": {}}
        await self.handler.call("respond_nexus_task_completed", task_token=task.task_token, response=response)

    async def refuse(self, task: Any, kind: str, **info: Any) -> None:
        failure = {"message": "no", "nexus_handler_failure_info": {"type": kind, **info}}
        await self.handler.call("respond_nexus_task_failed", task_token=task.task_token, failure=failure)

    async def back(self, task: Any, **fields: Any) -> Any:
        """Starts the workflow that backs an operation, as an SDK does."""
        start = task.request.start_operation
        header = {**start.callback_header, "nexus-operation-token": "ticket"}
        callback = {"nexus": {"url": start.callback, "header": header}}
        return await self.handler.start(completion_callbacks=[callback], **fields)

    async def begin(self, **fields: Any) -> Any:
        """Leaves an operation running, with a workflow behind it that has these fields."""
        await self.caller.begin(self.operation())
        await self.back(task := await self.take(), **fields)
        await self.answer(task, async_success={"operation_token": "ticket"})
        await self.caller.event("NexusOperationStarted")
        return task

    async def pending(self) -> Any:
        return (await self.caller.describe()).pending_nexus_operations[0]

    async def operation_events(self) -> list[str]:
        """The kinds of the caller's Nexus events, such as `Scheduled`."""
        kinds = await self.caller.kinds()
        return [kind.removeprefix("NexusOperation") for kind in kinds if kind.startswith("Nexus")]
