"""Makes calls, and watches each workflow until a call's asynchronous effects have all landed.

Nothing here is random. What the steps learn of a server, they learn from `Workflow`.
"""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.message import Message
from temporalio.api.common.v1 import GrpcStatus
from temporalio.api.enums.v1 import UpdateWorkflowExecutionLifecycleStage as Stage
from temporalio.api.enums.v1 import workflow_pb2 as enums
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice import v1 as api

from .transcript import SHORT_S, Transcript, event_name

NAMESPACE = "default"
PATIENCE_S = 30
ACCEPTED = Stage.UPDATE_WORKFLOW_EXECUTION_LIFECYCLE_STAGE_ACCEPTED
COMPLETED = Stage.UPDATE_WORKFLOW_EXECUTION_LIFECYCLE_STAGE_COMPLETED
Fields = dict[str, Any]


class Stuck(Exception):
    """The server did not do something that it owes."""


@dataclass
class Refusal:
    """An error status. It is falsy, so that `if reply` asks whether a call succeeded."""

    code: str
    details: list[Any]

    def __bool__(self) -> bool:
        return False


@dataclass
class Update:
    """An update whose caller is still waiting."""

    id: str
    stage: int
    call: "asyncio.Task[Any]"
    run_id: str
    with_start: bool
    accepted: bool = False


@dataclass(eq=False)
class Workflow:
    """A workflow id, its task queue of the same name, and its current run as last seen."""

    id: str
    history: list[HistoryEvent] = field(default_factory=list)
    seen: Any = field(default_factory=api.DescribeWorkflowExecutionResponse)
    task: Any = None
    stale_tokens: list[bytes] = field(default_factory=list)
    activities: list[Any] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    sent: list[tuple[str, str, Fields]] = field(default_factory=list)
    undisturbed: bool = False
    """Whether nothing can have been buffered since the task was polled."""
    sticky: bool = False
    hasty: bool = False
    """Whether a task on the sticky queue times out at once."""
    sticky_polled_at: float = float("-inf")
    parent: "Workflow | None" = None
    parent_run_id: str = ""
    close_policy: int = 0

    @property
    def run_id(self) -> str:
        return str(self.seen.workflow_execution_info.execution.run_id)

    @property
    def open(self) -> bool:
        status: int = self.seen.workflow_execution_info.status
        return status == enums.WORKFLOW_EXECUTION_STATUS_RUNNING

    @property
    def scheduled(self) -> bool:
        state = self.seen.pending_workflow_task.state
        return self.open and state == enums.PENDING_WORKFLOW_TASK_STATE_SCHEDULED

    @property
    def delayed(self) -> bool:
        started = self.history[0].workflow_execution_started_event_attributes
        return started.first_workflow_task_backoff.seconds >= SHORT_S

    @property
    def target(self) -> Fields:
        return {"workflow_id": self.id}

    def queue(self, sticky: bool = False) -> Fields:
        if sticky:
            kind = "TASK_QUEUE_KIND_STICKY"
            return {"name": f"{self.id}-sticky", "kind": kind, "normal_name": self.id}
        return {"name": self.id, "kind": "TASK_QUEUE_KIND_NORMAL"}

    def events(self, *names: str) -> dict[int, Any]:
        """The attributes of the events of these types, by event id."""
        chosen = (event for event in self.history if event_name(event) in names)
        return {e.event_id: getattr(e, e.WhichOneof("attributes") or "") for e in chosen}

    def hold(self, task: Any) -> None:
        if self.task and not (task and task.started_time == self.task.started_time):
            self.stale_tokens.append(self.task.task_token)
        self.task = task

    def owed(self) -> str | None:
        """What the server has yet to do to this workflow without being asked again."""
        if not self.open:
            return None
        if not self.delayed and not self.events("WorkflowTaskScheduled"):
            return "the first task"
        *_, task = None, *self.events("WorkflowTaskScheduled").values()
        if self.hasty and task and task.task_queue.name.endswith("-sticky"):
            return "a sticky task's timeout"
        for asked, answers in _ANSWERS.items():
            if len(self.events(asked)) > len(self.events(*answers)):
                return f"the answer to {asked}"
        fired = {timer.started_event_id for timer in self.events("TimerFired").values()}
        for event_id, timer in self.events("TimerStarted").items():
            if timer.start_to_fire_timeout.seconds < SHORT_S and event_id not in fired:
                return "a short timer"
        for activity in self.seen.pending_activities:
            started = activity.state != enums.PENDING_ACTIVITY_STATE_SCHEDULED
            kind = activity.activity_type.name
            if kind == "unclaimed" or (started and kind in ("overdue", "silent")):
                return "an activity's timeout"
        if self.parent and not (self.parent.open and self.parent.run_id == self.parent_run_id):
            cancelled = self.seen.workflow_extended_info.cancel_requested
            if self.close_policy == enums.PARENT_CLOSE_POLICY_REQUEST_CANCEL and cancelled:
                self.parent = None
            elif self.close_policy != enums.PARENT_CLOSE_POLICY_ABANDON:
                return "the parent close policy"
        return None


_ANSWERS = {
    "StartChildWorkflowExecutionInitiated": (
        "ChildWorkflowExecutionStarted",
        "StartChildWorkflowExecutionFailed",
    ),
    "SignalExternalWorkflowExecutionInitiated": (
        "ExternalWorkflowExecutionSignaled",
        "SignalExternalWorkflowExecutionFailed",
    ),
    "RequestCancelExternalWorkflowExecutionInitiated": (
        "ExternalWorkflowExecutionCancelRequested",
        "RequestCancelExternalWorkflowExecutionFailed",
    ),
}


class Patience:
    """Paces a loop that looks for something, and ends it if that never comes."""

    def __init__(self) -> None:
        self._since = time.monotonic()

    async def wait_for(self, what: str) -> None:
        waited = time.monotonic() - self._since
        if waited > PATIENCE_S:
            raise Stuck(what)
        await asyncio.sleep(min(0.02 + waited / 2, 0.5))


class Driver:
    def __init__(self, channel: grpc.aio.Channel, prefix: str) -> None:
        self.transcript = Transcript(prefix)
        self.workflows = [Workflow(prefix + "a"), Workflow(prefix + "b")]
        self._stub = api.WorkflowServiceStub(channel)

    def build(self, method: str, fields: Fields) -> Message:
        kind = getattr(api, f"{method}Request")
        identity = {"identity": "driver"} if "identity" in kind.DESCRIPTOR.fields_by_name else {}
        request: Message = kind(namespace=NAMESPACE, **identity, **fields)
        return request

    async def ask(self, method: str, deadline_s: float = PATIENCE_S, /, **fields: Any) -> Any:
        """Makes a call that leaves no trace in the transcript."""
        try:
            return await getattr(self._stub, method)(self.build(method, fields), timeout=deadline_s)
        except grpc.aio.AioRpcError as error:
            status = (error.trailing_metadata() or {}).get("grpc-status-details-bin") or b""
            return Refusal(error.code().name, list(GrpcStatus.FromString(status).details))

    async def call(self, method: str, **fields: Any) -> Any:
        self.transcript.request(method, self.build(method, fields))
        return self.record(method, await self.ask(method, **fields))

    def record(self, method: str, reply: Any) -> Any:
        if reply:
            self.transcript.note(f"{method}: OK")
            self.transcript.message(method, reply)
        else:
            details = [detail.TypeName().rpartition(".")[2] for detail in reply.details]
            self.transcript.note(f"{method}: {reply.code} {' '.join(details)}".strip())
        return reply

    async def poll(self, method: str, queue: Fields, quietly: bool = False) -> Any:
        """Takes a task that is known to be due."""
        task = await (self.ask if quietly else self.call)(method, task_queue=queue)
        if not task or not task.task_token:
            raise Stuck(f"a task from {method}")
        return task

    async def keep_sticky_queue_alive(self, workflow: Workflow) -> None:
        """Servers skip a sticky queue unpolled for 10 s, which would make slowness visible."""
        patience = Patience()
        while not workflow.scheduled and time.monotonic() - workflow.sticky_polled_at > 4:
            queue = workflow.queue(sticky=True)
            task = await self.ask("PollWorkflowTaskQueue", 2.5, task_queue=queue)
            if task and not task.task_token:
                workflow.sticky_polled_at = time.monotonic()
            else:
                await patience.wait_for("an empty poll of the sticky queue")

    async def peek(self, workflow: Workflow, update_id: str, run_id: str = "") -> int | None:
        """The stage that an update has reached, if the server knows it."""
        execution = {**workflow.target, "run_id": run_id}
        ref = {"workflow_execution": execution, "update_id": update_id}
        reply = await self.ask("PollWorkflowExecutionUpdate", update_ref=ref)
        return reply.stage if reply else None

    async def settle(self, workflow: Workflow, *others: Workflow) -> None:
        """Records what a step did to a workflow, then what that did to its relatives and `others`."""
        await self._watch(workflow)
        children = (child for child in self.workflows if child.parent is workflow)
        for other in dict.fromkeys([*children, *others]):
            if other is not workflow and (other in others or not other.run_id or other.open):
                await self._watch(other)
        if workflow.parent and not workflow.open:
            await self._watch(workflow.parent, closed_child=workflow)
            workflow.parent = None

    async def _watch(self, workflow: Workflow, closed_child: Workflow | None = None) -> None:
        run_id, before, patience = workflow.run_id, workflow.history, Patience()
        while owed := await self._look(workflow, closed_child):
            await patience.wait_for(owed)
        if workflow.run_id != run_id and run_id:
            self._record_events(workflow, before, await self._read(workflow, run_id))
            before, workflow.sticky = [], False
        self._record_events(workflow, before, workflow.history)

        started = workflow.seen.pending_workflow_task.state
        if not (
            workflow.open
            and started == enums.PENDING_WORKFLOW_TASK_STATE_STARTED
            and workflow.task
            and workflow.task.workflow_execution.run_id == workflow.run_id
        ):
            workflow.hold(None)
        ends = workflow.events("WorkflowTaskFailed", "WorkflowTaskTimedOut")
        last_completed = max(workflow.events("WorkflowTaskCompleted"), default=0)
        workflow.sticky &= workflow.open and max(ends, default=0) < last_completed
        await self._collect_updates(workflow)

    async def _look(self, workflow: Workflow, closed_child: Workflow | None) -> str | None:
        history = await self._read(workflow, "")
        if not history:
            return None
        seen = await self.ask("DescribeWorkflowExecution", execution=workflow.target)
        if not seen:
            raise Stuck(f"a description, not {seen.code}")
        if seen.workflow_execution_info.history_length > len(history):
            return "a history as long as Describe says"
        workflow.history, workflow.seen = history, seen
        pending = [child.workflow_id for child in seen.pending_children]
        if closed_child and workflow.open and closed_child.id in pending:
            return "a child's outcome"
        return workflow.owed()

    async def _read(self, workflow: Workflow, run_id: str) -> list[HistoryEvent]:
        events: list[HistoryEvent] = []
        execution, token = {**workflow.target, "run_id": run_id}, b""
        while True:
            method = "GetWorkflowExecutionHistory"
            page = await self.ask(method, execution=execution, next_page_token=token)
            if not page:
                if page.code == "NOT_FOUND" and not workflow.run_id:
                    return []
                raise Stuck(f"a history, not {page.code}")
            events += page.history.events
            if not (token := page.next_page_token):
                return events

    def _record_events(self, workflow: Workflow, before: list[HistoryEvent], now: list[HistoryEvent]) -> None:
        # The events of a transient or speculative task may vanish, or give way to others.
        def key(event: HistoryEvent) -> tuple[int, int]:
            return event.event_type, event.workflow_task_scheduled_event_attributes.attempt

        same = [key(old) == key(new) for old, new in zip(before, now, strict=False)]
        kept = [*same, False].index(False)
        if kept < len(before):
            self.transcript.note(f"history of {workflow.id} is cut back to event {kept}")
        for event in now[kept:]:
            self.transcript.event(workflow.id, event)

    async def _collect_updates(self, workflow: Workflow) -> None:
        for update in list(workflow.updates):
            live = workflow.open and workflow.run_id == update.run_id
            stage = await self.peek(workflow, update.id, update.run_id) if live else None
            update.accepted = stage == ACCEPTED
            if stage is None or stage >= update.stage:
                workflow.updates.remove(update)
                done, _ = await asyncio.wait([update.call], timeout=PATIENCE_S)
                if not done:
                    update.call.cancel()
                    raise Stuck("the reply to an update")
                self.transcript.note(f"the caller of {update.id} hears")
                self.record("Update", update.call.result())
