"""Plays one seed: picks each step from the seed and from what the server has shown so far.

Intended differences are never provoked: no request is repeated across runs, no reset is repeated
or crosses a child or message, no activity is eager, one query is sent at a time and always finds a
poller, and a third attempt of a task is polled before anything looks at it.
"""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.enums.v1 import workflow_pb2 as enums

from .driver import ACCEPTED, COMPLETED, NAMESPACE, Driver, Fields, Patience, Stuck, Update, Workflow
from .inputs import HOUR, SOON, Inputs, accepted, command, readmitted
from .transcript import event_name

STEPS = 50
UNHANDLED_COMMAND = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_UNHANDLED_COMMAND
Step = Callable[[Workflow], Awaitable[None]]


class Sequence(Driver):
    def __init__(self, channel: grpc.aio.Channel, seed: int) -> None:
        super().__init__(channel, prefix=f"seed{seed}-{uuid.uuid4().hex[:8]}-")
        self.pick = Inputs(seed)
        # Each seed leans its own way, which reaches deeper states than one even mix does.
        themes = ("start", "activity", "relatives", "update", "query", "reset", "trouble", "close")
        self.taste = {theme: self.pick.choice([0.2, 1, 3]) for theme in themes}
        self.uses_sticky = self.pick.chance(0.3)
        self.touched: list[Workflow] = []

    async def play(self, expected: list[str] | None = None) -> list[str]:
        """Stops early once the transcript has left `expected`."""
        lines = self.transcript.lines
        try:
            for _ in range(STEPS):
                await self.step()
                if expected and lines != expected[: len(lines)]:
                    return lines
            for workflow in self.workflows:
                await self.call("DescribeWorkflowExecution", execution=workflow.target)
        except Stuck as stuck:
            self.transcript.note(f"stuck waiting for {stuck}")
        finally:
            for workflow in self.workflows:
                for update in workflow.updates:
                    update.call.cancel()
                if workflow.open:
                    await self.ask("TerminateWorkflowExecution", workflow_execution=workflow.target)
        return lines

    async def step(self) -> None:
        await asyncio.gather(*(self.keep_sticky_queue_alive(w) for w in self.workflows if w.sticky))
        first, second = self.workflows[:2]
        weights = {w: 8 if w.open else 0.2 for w in self.workflows} | {first: 6, second: 0.7}
        urgent = (w for w in self.workflows if delivering(w) or closing(w))
        workflow = next(urgent, None) or self.pick.weighted(weights)
        self.touched = []
        step = self.pick.weighted(self.options(workflow))
        await step(workflow)
        for w in self.workflows:
            kept = w.undisturbed and step == self.update
            w.undisturbed = w is workflow and (kept or step == self.take_task)
        await self.settle(workflow, *self.touched)

    def options(self, w: Workflow) -> dict[Step, float]:
        taste, root = self.taste, w in self.workflows[:2]
        attempt = w.seen.pending_workflow_task.attempt if w.open else 0
        can_fail = bool(w.task) and attempt < 3
        if delivering(w):
            # Temporal keeps a speculative task and unaccepted updates in memory, drops them when
            # some other call fails, and gives the task 5 s to start. So see them through now.
            if not w.task:
                return {self.take_task: 6, self.signal: 1}
            steps: dict[Step, float] = {self.complete_task: 10, self.signal: 1, self.update: 1}
            return steps | {self.fail_task: attempt == 1, self.terminate: 0.3 * may_close(w)}
        if closing(w):
            # It keeps the memory of a refused close in the same way.
            return {self.complete_task if w.task else self.take_task: 2, self.signal: 1}
        busy = min(len(w.seen.pending_activities), 1)
        startable = root * (taste["start"] * 0.6 if w.open else 15)
        sent = ("StartChild", "SignalExternal", "RequestCancelExternal")
        solitary = root and not w.events(*(f"{kind}WorkflowExecutionInitiated" for kind in sent))
        resettable = solitary and bool(w.events("WorkflowTaskCompleted"))
        return {
            self.start: startable,
            self.signal_with_start: startable / 3,
            self.update_with_start: startable * taste["update"] / 6,
            self.repeat: 0.7 * bool(self.repeatable(w)),
            self.signal: 5 if running_activities(w) else 1.5,
            self.cancel: 0.3,
            self.terminate: 0.1 * taste["close"] if root else 0.7,
            self.read: 1.5,
            self.take_task: (25 if running_activities(w) else 10) * w.scheduled,
            self.complete_task: (30 if running_activities(w) else 8) * bool(w.task),
            self.fail_task: taste["trouble"] * can_fail,
            self.send_bad_commands: 1.5 * taste["trouble"] * can_fail,
            self.use_stale_token: 0.3 * taste["trouble"] * bool(w.stale_tokens),
            # Intended difference: Temporal forgets this call if the running task then fails.
            self.reset_sticky: 0.5 * (w.sticky and not w.scheduled and not w.task),
            self.take_activity: 8 * taste["activity"] * bool(due_activities(w)),
            self.report_activity: taste["activity"] * (12 * bool(running_activities(w)) + 0.1 + busy),
            self.update: taste["update"] * bool(w.events("WorkflowTaskScheduled")),
            self.query: 0.6 * taste["query"] * (attempt < 3),
            self.reset: 0.4 * taste["reset"] * resettable,
        }

    # Clients

    async def send(self, w: Workflow, method: str, request: Fields) -> None:
        """Sends a request that carries a request id, and keeps it for `repeat`."""
        self.transcript.request(method, self.build(method, request))
        reply = self.record(method, await self.ask_past_throttle(method, request, request))
        if reply and getattr(reply, "eager_workflow_task", None) and reply.eager_workflow_task.task_token:
            w.hold(reply.eager_workflow_task)
        # Intended difference: Temporal lets a repeated signal-with-start replace its own run.
        replaces = method.startswith("SignalWith") and "TERMINATE" in str(self.build(method, request))
        if reply and not replaces:
            w.sent.append((getattr(reply, "run_id", w.run_id), method, request))

    async def ask_past_throttle(self, method: str, request: Fields, start: Fields) -> Any:
        """Temporal refuses to replace a run in its first second."""
        policies = start.get("workflow_id_reuse_policy"), start.get("workflow_id_conflict_policy")
        replaces = (
            policies[0] == enums.WORKFLOW_ID_REUSE_POLICY_TERMINATE_IF_RUNNING
            or policies[1] == enums.WORKFLOW_ID_CONFLICT_POLICY_TERMINATE_EXISTING
        )
        patience = Patience()
        while True:
            reply = await self.ask(method, **request)
            if reply or not replaces or reply.code != "RESOURCE_EXHAUSTED":
                return reply
            await patience.wait_for("leave to replace a run")

    async def start(self, w: Workflow) -> None:
        request = self.pick.start(w) | self.pick.some(request_eager_execution=True)
        request |= self.pick.some(0.1, workflow_start_delay=HOUR)
        if request["workflow_id_conflict_policy"] == enums.WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING:
            attach = self.pick.some(0.7, attach_request_id=True, attach_links=True)
            request |= self.pick.some(0.7, on_conflict_options=attach)
        await self.send(w, "StartWorkflowExecution", request)

    async def signal_with_start(self, w: Workflow) -> None:
        request = self.pick.start(w) | self.pick.signal() | {"signal_input": self.pick.payloads()}
        request |= self.pick.some(0.1, workflow_start_delay=HOUR)
        await self.send(w, "SignalWithStartWorkflowExecution", request)

    def repeatable(self, w: Workflow) -> list[tuple[str, Fields]]:
        # Intended difference: Temporal starts a new run for a signal-with-start resent to a closed one.
        sent = [(method, request) for run_id, method, request in w.sent if run_id == w.run_id]
        return [(method, request) for method, request in sent if w.open or "SignalWith" not in method]

    async def repeat(self, w: Workflow) -> None:
        await self.send(w, *self.pick.choice(self.repeatable(w)))

    def addressed(self, w: Workflow) -> Fields:
        execution = w.target | self.pick.some(run_id=w.run_id)
        return {"workflow_execution": execution, **self.pick.some(0.2, links=self.pick.links())}

    async def signal(self, w: Workflow) -> None:
        request = self.addressed(w) | self.pick.signal() | {"input": self.pick.payloads()}
        await self.send(w, "SignalWorkflowExecution", request | {"request_id": self.pick.name("request")})

    async def cancel(self, w: Workflow) -> None:
        request = self.addressed(w) | {"reason": "enough", "request_id": self.pick.name("request")}
        await self.send(w, "RequestCancelWorkflowExecution", request)

    async def terminate(self, w: Workflow) -> None:
        request = self.addressed(w) | self.pick.some(reason="enough", details=self.pick.payloads())
        await self.call("TerminateWorkflowExecution", **request)

    async def read(self, w: Workflow) -> None:
        closing = {"history_event_filter_type": enums.HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT}
        first_run = {**w.target, "run_id": w.seen.workflow_execution_info.first_run_id}
        match self.pick.randrange(6):
            # Both servers would wait for an open run to close.
            case 0 if not (w.open and w.run_id == first_run["run_id"]):
                await self.call("GetWorkflowExecutionHistory", execution=first_run, **closing)
            case 1 if w.run_id:
                execution = {**w.target, "run_id": w.run_id}
                await self.call("GetWorkflowExecutionHistoryReverse", execution=execution)
            case _:
                await self.call("DescribeWorkflowExecution", execution=w.target)

    async def reset(self, w: Workflow) -> None:
        ends = w.events("WorkflowTaskCompleted", "WorkflowTaskFailed")
        # Intended difference: Temporal cannot reset into one write, which may hold a whole first task.
        began = w.history[0].workflow_execution_started_event_attributes
        is_one_write = began.eager_execution_accepted or began.first_workflow_task_backoff.seconds
        unstarted = min(ends) if is_one_write else min(ends) - 1
        await self.call(
            "ResetWorkflowExecution",
            workflow_execution={**w.target, "run_id": w.run_id},
            workflow_task_finish_event_id=self.pick.choice([*ends, *ends, unstarted, 1]),
            reason="again",
            request_id=self.pick.name("request"),
            reset_reapply_exclude_types=self.pick.choice([[], [], [], [1], [2]]),
        )

    # Workflow tasks

    async def take_task(self, w: Workflow) -> None:
        *_, scheduled = w.events("WorkflowTaskScheduled").values()
        sticky = scheduled.task_queue.name.endswith("-sticky")
        w.hold(await self.poll("PollWorkflowTaskQueue", w.queue(sticky)))
        new_events = [event_name(event) for event in w.task.history.events if event.event_id > len(w.history)]
        waiting = any(not update.accepted for update in w.updates)
        if waiting and (not w.task.messages or "WorkflowTaskTimedOut" in new_events):
            raise Stuck("a task that brings the admitted update within 5 s")

    async def complete_task(self, w: Workflow) -> None:
        pick, taste = self.pick, self.taste
        messages = pick.update_messages(w)
        commands = [] if w.task.messages and pick.chance(0.6) else pick.plain_commands(w)
        if pick.chance(0.7):
            placed = (m for m in messages if not m["id"].endswith("Rejection"))
            commands += [command("protocol_message", message_id=m["id"]) for m in placed]
        request: Fields = pick.some(
            0.15,
            sdk_metadata={"lang_used_flags": [1]},
            metering_metadata={"nonfirst_local_activity_execution_attempts": 2},
            force_create_new_workflow_task=True,
        )
        sticky_timeout = HOUR

        # At most one effect is left to land later, and no task starts meanwhile: two would race.
        root = w in self.workflows[:2]
        later = {"wait": 1, "external": 1.5 * taste["relatives"], "child": 2.5 * taste["relatives"] * root}
        later |= {"sticky timeout": 1 * self.uses_sticky}
        now = {"nothing": 8, "close": taste["close"] if root else 15}
        if delivering(w):
            later = {"close": now["close"] * (w.undisturbed and may_close(w))}
        ending = "close" if closing(w) else pick.weighted(now | later)
        match ending:
            case "nothing":
                request |= pick.some(0.5, return_new_workflow_task=True)
            case "close":
                request.pop("force_create_new_workflow_task", None)
                commands.append(pick.close(w))
            case "wait":
                commands.append(pick.quick_wait(w))
            case "external":
                self.touched.append(
                    pick.weighted({t: 1 + 5 * (t.open and t is not w) for t in self.workflows})
                )
                commands.append(pick.external(self.touched[0]))
            case "child":
                commands.append(pick.child(self.new_child(w)))
            case _:
                request["force_create_new_workflow_task"], sticky_timeout = True, SOON

        sticky = self.uses_sticky and (ending == "sticky timeout" or pick.chance(0.8))
        if sticky:
            await self.keep_sticky_queue_alive(w)
            request["sticky_attributes"] = {
                "worker_task_queue": w.queue(sticky=True),
                "schedule_to_start_timeout": sticky_timeout,
            }
        request |= {"task_token": w.task.task_token, "commands": commands, "messages": messages}
        if reply := await self.call("RespondWorkflowTaskCompleted", **request):
            w.sticky, w.hasty = sticky, sticky_timeout == SOON
            w.hold(reply.workflow_task if reply.workflow_task.task_token else None)

    def new_child(self, parent: Workflow) -> Workflow:
        if self.pick.chance(0.15):
            return self.pick.choice([w for w in self.workflows if w.open])
        child = Workflow(f"{parent.id}-{self.pick.name('child')}")
        child.parent, child.parent_run_id = parent, parent.run_id
        child.close_policy = self.pick.randrange(4)
        self.workflows.append(child)
        return child

    async def fail_task(self, w: Workflow) -> None:
        attempt = w.task.attempt
        cause = "WORKFLOW_TASK_FAILED_CAUSE_WORKFLOW_WORKER_UNHANDLED_FAILURE"
        if self.pick.chance(0.05) and may_close(w):
            cause = "WORKFLOW_TASK_FAILED_CAUSE_GRPC_MESSAGE_TOO_LARGE"
        request = {"task_token": w.task.task_token, "failure": self.pick.failure()}
        await self.call("RespondWorkflowTaskFailed", cause=cause, **request)
        if attempt > 1 and cause != "WORKFLOW_TASK_FAILED_CAUSE_GRPC_MESSAGE_TOO_LARGE":
            w.hold(await self.poll("PollWorkflowTaskQueue", w.queue()))

    async def send_bad_commands(self, w: Workflow) -> None:
        commands = self.pick.plain_commands(w) + self.pick.bad_commands(w)
        await self.call("RespondWorkflowTaskCompleted", task_token=w.task.task_token, commands=commands)

    async def use_stale_token(self, w: Workflow) -> None:
        method = self.pick.choice(["RespondWorkflowTaskCompleted", "RespondWorkflowTaskFailed"])
        await self.call(method, task_token=self.pick.choice(w.stale_tokens))

    async def reset_sticky(self, w: Workflow) -> None:
        await self.call("ResetStickyTaskQueue", execution={**w.target, "run_id": w.run_id})
        w.sticky = False

    # Activities

    async def take_activity(self, w: Workflow) -> None:
        queue = {"name": f"{w.id}-{self.pick.choice(due_activities(w))}"}
        w.activities.append(await self.poll("PollActivityTaskQueue", queue))

    async def report_activity(self, w: Workflow) -> None:
        pick, data = self.pick, self.pick.payloads()
        failed = {"failure": pick.failure(), **pick.some(last_heartbeat_details=data)}
        reports: dict[str, Fields] = {
            "RespondActivityTaskCompleted": {"result": data},
            "RespondActivityTaskFailed": failed,
            "RecordActivityTaskHeartbeat": {"details": data},
            "RespondActivityTaskCanceled": {"details": data},
        }
        running = running_activities(w)
        tasks = running if running and pick.chance(0.85) else w.activities
        cancelling = bool(w.events("ActivityTaskCancelRequested"))
        method = pick.choices(list(reports), [3, 5, 2, 10 if cancelling else 0.5])[0]
        if tasks and pick.chance(0.7):
            await self.call(method, task_token=pick.choice(tasks).task_token, **reports[method])
        else:
            ids = sorted(activity.activity_id for activity in w.seen.pending_activities)
            target = w.target | pick.some(run_id=w.run_id)
            target["activity_id"] = pick.choice(ids or ["unknown"])
            failed.pop("last_heartbeat_details", None)  # Intended difference: Temporal drops them here.
            await self.call(f"{method}ById", **target, **reports[method])

    # Updates and queries

    def update_request(self, w: Workflow) -> Fields:
        known = accepted(w)
        repeat = known and self.pick.chance(0.25)
        update_id = self.pick.choice(known) if repeat else self.pick.name("update")
        return {
            "workflow_execution": w.target,
            "wait_policy": {"lifecycle_stage": self.pick.choice([ACCEPTED, COMPLETED])},
            "request": {
                "meta": {"update_id": update_id, "identity": "driver"},
                "input": {"name": "change", "args": self.pick.payloads()},
            },
        }

    async def update(self, w: Workflow) -> None:
        method, request = "UpdateWorkflowExecution", self.update_request(w)
        request["workflow_execution"] |= {"run_id": w.run_id}
        self.transcript.request(method, self.build(method, request))
        await self.admit(w, request, self.ask(method, **request))

    async def update_with_start(self, w: Workflow) -> None:
        start, update = self.pick.start(w), self.update_request(w)
        update["request"]["meta"]["update_id"] = self.pick.name("update")
        operations = [{"start_workflow": start}, {"update_workflow": update}]
        start["namespace"] = update["namespace"] = NAMESPACE
        method, request = "ExecuteMultiOperation", {"operations": operations}
        update["wait_policy"]["lifecycle_stage"] = ACCEPTED
        self.transcript.request(method, self.build(method, request))
        await self.admit(w, update, self.ask_past_throttle(method, request, start), with_start=True)

    async def admit(
        self, w: Workflow, request: Fields, first: Awaitable[Any], with_start: bool = False
    ) -> None:
        """Leaves an update's caller waiting, once the server has admitted or refused it."""
        update_id = request["request"]["meta"]["update_id"]
        stage = request["wait_policy"]["lifecycle_stage"]

        async def wait() -> Any:
            reply = await first
            if reply:
                answer = reply.responses[1].update_workflow if with_start else reply
                while answer.stage < stage:
                    again = {"update_ref": answer.update_ref, "wait_policy": request["wait_policy"]}
                    if not (later := await self.ask("PollWorkflowExecutionUpdate", **again)):
                        return later
                    answer.stage = later.stage
                    answer.outcome.MergeFrom(later.outcome)
            return reply

        call, patience = asyncio.create_task(wait()), Patience()
        while not call.done() and await self.peek(w, update_id) is None:
            await patience.wait_for("an update's admission")
        current = await self.ask("DescribeWorkflowExecution", execution=w.target)
        run_id = current.workflow_execution_info.execution.run_id if current else ""
        w.updates.append(Update(update_id, stage, call, run_id, with_start))

    async def query(self, w: Workflow) -> None:
        query = {"query_type": "state", "query_args": self.pick.payloads()}
        request: Fields = {"execution": w.target, "query": query}
        request |= self.pick.some(query_reject_condition="QUERY_REJECT_CONDITION_NOT_OPEN")
        pending = w.scheduled or w.task
        rejected = "query_reject_condition" in request and not w.open
        if rejected or not (pending or w.events("WorkflowTaskCompleted")):
            await self.call("QueryWorkflow", **request)
            return
        self.transcript.request("QueryWorkflow", self.build("QueryWorkflow", request))
        call = asyncio.create_task(self.ask("QueryWorkflow", **request))
        result, error = self.pick.choice([(self.pick.payloads(), ""), (None, "no")])
        kind, answered = "QUERY_RESULT_TYPE_FAILED" if error else "QUERY_RESULT_TYPE_ANSWERED", False

        # Nothing shows whether a held query has arrived. So finish the pending tasks without
        # commands: the history is the same whether it rides on one of them or comes after.
        while w.scheduled or w.task:
            if not w.task:
                await self.take_task(w)
            answer = {"result_type": kind, "answer": result, "error_message": error}
            results = dict.fromkeys(w.task.queries, answer)
            answered |= bool(results)
            method, token = "RespondWorkflowTaskCompleted", w.task.task_token
            self.record(method, await self.ask(method, task_token=token, query_results=results))
            w.sticky = False
            await self.settle(w)
        if not answered:
            task = await self.poll("PollWorkflowTaskQueue", w.queue(w.sticky), bool(pending))
            reply = {"completed_type": kind, "query_result": result, "error_message": error}
            await self.ask("RespondQueryTaskCompleted", task_token=task.task_token, **reply)
        self.record("QueryWorkflow", await call)


def delivering(w: Workflow) -> bool:
    """Whether an update awaits a worker's verdict."""
    return w.open and (any(not update.accepted for update in w.updates) or bool(readmitted(w)))


def may_close(w: Workflow) -> bool:
    """Temporal starts another run, in its own time, if one closes under an update-with-start."""
    return not any(update.with_start for update in w.updates)


def closing(w: Workflow) -> bool:
    """Whether the last task tried to close the run and met buffered events."""
    failed = w.events("WorkflowTaskFailed")
    last = max(w.events("WorkflowTaskCompleted") | failed, default=0)
    return w.open and last in failed and failed[last].cause == UNHANDLED_COMMAND


def due_activities(w: Workflow) -> list[str]:
    return sorted(
        activity.activity_id
        for activity in w.seen.pending_activities
        if w.open
        and activity.state == enums.PENDING_ACTIVITY_STATE_SCHEDULED
        and (activity.attempt == 1 or activity.activity_type.name != "patient")
    )


def running_activities(w: Workflow) -> list[Any]:
    attempts = {(a.activity_id, a.attempt) for a in w.seen.pending_activities if w.open}
    return [task for task in w.activities if (task.activity_id, task.attempt) in attempts]
