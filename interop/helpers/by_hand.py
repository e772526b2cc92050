"""Drives one workflow id with raw gRPC calls, in place of a worker.

Fields go to protobuf constructors, which take dicts for messages and names for enum values.
"""

import json
from collections.abc import Sequence
from typing import Any, Self
from uuid import uuid4

from temporalio.api.command.v1 import Command
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.enums.v1 import CommandType, EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.protocol.v1 import Message
from temporalio.api.update import v1 as updates
from temporalio.api.workflowservice import v1 as service
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from helpers.support import PATIENCE_S, eventually, seconds


def pascal_case(words: str) -> str:
    return words.title().replace("_", "")


def payloads(*values: object) -> Payloads:
    metadata = {"encoding": b"json/plain"}
    return Payloads(payloads=[Payload(metadata=metadata, data=json.dumps(each).encode()) for each in values])


def values(encoded: Payloads) -> list[Any]:
    return [json.loads(payload.data) for payload in encoded.payloads]


def failure(message: str, **info: Any) -> dict[str, Any]:
    return {"message": message, "application_failure_info": {"type": "Trouble", **info}}


def command(kind: str, **fields: Any) -> Command:
    body: dict[str, Any] = {f"{kind}_command_attributes": fields}
    return Command(command_type=CommandType.Value(f"COMMAND_TYPE_{kind.upper()}"), **body)


def finish(*result: object) -> Command:
    return command("complete_workflow_execution", result=payloads(*result))


def accept(request: Message) -> Message:
    """The worker's acceptance of an update that arrived in a task."""
    original = updates.Request()
    request.body.Unpack(original)
    acceptance = updates.Acceptance(
        accepted_request_message_id=request.id,
        accepted_request_sequencing_event_id=request.event_id,
        accepted_request=original,
    )
    return _reply(request, "accept", acceptance)


def answer(request: Message, result: object) -> Message:
    meta = updates.Meta(update_id=request.protocol_instance_id)
    outcome = updates.Outcome(success=payloads(result))
    return _reply(request, "complete", updates.Response(meta=meta, outcome=outcome))


def reject(request: Message) -> Message:
    return _reply(request, "reject", updates.Rejection(failure={"message": "no"}))


def _reply(request: Message, step: str, body: Any) -> Message:
    update_id = request.protocol_instance_id
    reply = Message(id=f"{update_id}/{step}", protocol_instance_id=update_id)
    reply.body.Pack(body)
    return reply


def kind(event: HistoryEvent) -> str:
    return pascal_case(EventType.Name(event.event_type).removeprefix("EVENT_TYPE_"))


def attributes(event: HistoryEvent) -> Any:
    return getattr(event, str(event.WhichOneof("attributes")))


def seconds_between(earlier: HistoryEvent, later: HistoryEvent) -> float:
    return (later.event_time.ToNanoseconds() - earlier.event_time.ToNanoseconds()) / 1e9


class Hand:
    """Unless told otherwise, a workflow's task queue is named after its id."""

    def __init__(self, client: Client, workflow_id: str, namespace: str = "default", queue: str = "") -> None:
        self.client, self.id, self.namespace = client, workflow_id, namespace
        self.execution, self.queue = {"workflow_id": workflow_id}, {"name": queue or workflow_id}

    async def call(self, method: str, **fields: Any) -> Any:
        request = getattr(service, f"{pascal_case(method)}Request")(namespace=self.namespace, **fields)
        return await getattr(self.client.workflow_service, method)(request, timeout=seconds(PATIENCE_S))

    async def register(self, retention_s: int = 3600, **fields: Any) -> Self:
        """Registers its namespace."""
        retention = seconds(retention_s)
        await self.call("register_namespace", workflow_execution_retention_period=retention, **fields)
        return self

    def _start_fields(self) -> dict[str, Any]:
        return {"workflow_id": self.id, "workflow_type": {"name": "ByHand"}, "task_queue": self.queue}

    async def start(self, method: str = "start_workflow_execution", **fields: Any) -> Any:
        return await self.call(method, **self._start_fields() | {"request_id": str(uuid4())} | fields)

    async def signal_with_start(self, signal: str, **fields: Any) -> Any:
        return await self.start("signal_with_start_workflow_execution", signal_name=signal, **fields)

    async def signal(self, signal: str, **fields: Any) -> None:
        fields |= {"workflow_execution": self.execution, "signal_name": signal}
        await self.call("signal_workflow_execution", **fields)

    async def update(self, update_id: str, stage: str = "COMPLETED") -> Any:
        return await self.call(
            "update_workflow_execution",
            workflow_execution=self.execution,
            request={"meta": {"update_id": update_id}, "input": {"name": "change"}},
            wait_policy={"lifecycle_stage": f"UPDATE_WORKFLOW_EXECUTION_LIFECYCLE_STAGE_{stage}"},
        )

    async def terminate(self) -> None:
        await self.call("terminate_workflow_execution", workflow_execution=self.execution)

    async def reset(self, event_id: int, run_id: str = "", **fields: Any) -> str:
        fields = {"request_id": str(uuid4()), "workflow_task_finish_event_id": event_id} | fields
        execution = self.execution | {"run_id": run_id}
        return str(
            (await self.call("reset_workflow_execution", workflow_execution=execution, **fields)).run_id
        )

    async def describe(self, run_id: str = "") -> Any:
        return await self.call("describe_workflow_execution", execution=self.execution | {"run_id": run_id})

    async def is_gone(self, run_id: str = "") -> bool:
        try:
            await self.describe(run_id)
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                return True
            raise
        return False

    async def poll(self, method: str = "poll_workflow_task_queue") -> Any:
        task = await self.call(method, task_queue=self.queue, identity="hand")
        assert task.task_token, f"{method} came back empty"
        return task

    async def complete(
        self, task: Any, *commands: Command, messages: Sequence[Message] = (), **fields: Any
    ) -> Any:
        """Completes a workflow task. Its messages take effect before its commands."""
        ordered = [command("protocol_message", message_id=message.id) for message in messages] + [*commands]
        fields |= {"task_token": task.task_token, "commands": ordered, "messages": messages}
        return await self.call("respond_workflow_task_completed", **fields)

    async def decide(self, *commands: Command, **fields: Any) -> Any:
        """Takes the next workflow task and completes it."""
        return await self.complete(await self.poll(), *commands, **fields)

    async def begin(self, *commands: Command, **fields: Any) -> str:
        """Starts a run, completes its first task, and returns its id."""
        started = await self.start(**fields)
        await self.decide(*commands)
        return str(started.run_id)

    def activity(self, **fields: Any) -> Command:
        """The command that schedules activity `a` on this workflow's queue."""
        usual = {"activity_id": "a", "activity_type": {"name": "Work"}, "start_to_close_timeout": seconds(60)}
        return command("schedule_activity_task", task_queue=self.queue, **usual | fields)

    async def poll_activity(self) -> Any:
        return await self.poll("poll_activity_task_queue")

    async def heartbeat(self, task: Any, *details: object) -> Any:
        fields = {"task_token": task.task_token, "details": payloads(*details)}
        return await self.call("record_activity_task_heartbeat", **fields)

    async def fail_activity(self, task: Any, **info: Any) -> None:
        fields = {"task_token": task.task_token, "failure": failure(f"attempt {task.attempt}", **info)}
        await self.call("respond_activity_task_failed", **fields)

    def as_child(self, **fields: Any) -> Command:
        """The command with which a parent starts this workflow."""
        fields |= self._start_fields()
        return command("start_child_workflow_execution", namespace=self.namespace, **fields)

    async def history(self, run_id: str = "") -> list[HistoryEvent]:
        events, token, execution = [], b"", self.execution | {"run_id": run_id}
        while True:
            page = await self.call(
                "get_workflow_execution_history", execution=execution, next_page_token=token
            )
            events += page.history.events
            if not (token := page.next_page_token):
                return events

    async def kinds(self, run_id: str = "") -> list[str]:
        return [kind(event) for event in await self.history(run_id)]

    async def events(self, wanted: str, run_id: str = "") -> list[HistoryEvent]:
        return [event for event in await self.history(run_id) if kind(event) == wanted]

    async def event(self, wanted: str, run_id: str = "") -> HistoryEvent:
        """Waits for the first event of a kind."""
        return (await eventually(lambda: self.events(wanted, run_id)))[0]

    async def wait_for(self, wanted: str, run_id: str = "") -> Any:
        """Waits for the first event of a kind, and returns its attributes."""
        return attributes(await self.event(wanted, run_id))
