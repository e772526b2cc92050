"""Random requests and commands that suit a workflow's present state. Makes no calls."""

import json
from itertools import count
from random import Random
from typing import Any, TypeVar

from google.protobuf import any_pb2
from temporalio.api.update import v1 as update

from .driver import NAMESPACE, Fields, Workflow
from .transcript import OUR_FAILURE, SHORT_S

T = TypeVar("T")
KEYWORD = "DifferentialKeyword"
# A wait either ends at once or outlasts the sequence, so no outcome depends on speed.
SOON = {"nanos": 10_000_000}
HOUR = {"seconds": 3600}
DAY = {"seconds": 86_400}
WEEK = {"seconds": 7 * 86_400}
ONCE = {"maximum_attempts": 1}
QUICK_RETRIES = {
    "initial_interval": SOON,
    "maximum_attempts": 3,
    "non_retryable_error_types": ["Fatal"],
}
# Activities by type. The driver waits for the last three to time out.
ACTIVITIES: dict[str, Fields] = {
    "plain": {"schedule_to_close_timeout": WEEK},
    "quick": {"retry_policy": QUICK_RETRIES, "heartbeat_timeout": DAY},
    "once": {"retry_policy": ONCE, "schedule_to_start_timeout": DAY},
    "patient": {"retry_policy": {"initial_interval": {"seconds": 1800}}},
    "hopeless": {"retry_policy": {"initial_interval": WEEK}, "schedule_to_close_timeout": DAY},
    "overdue": {"retry_policy": ONCE, "start_to_close_timeout": SOON},
    "silent": {"retry_policy": ONCE, "heartbeat_timeout": SOON},
    "unclaimed": {"schedule_to_start_timeout": SOON},
}


def payload(value: object) -> Fields:
    return {"metadata": {"encoding": b"json/plain"}, "data": json.dumps(value).encode()}


def command(name: str, **attributes: Any) -> Fields:
    return {"command_type": f"COMMAND_TYPE_{name.upper()}", f"{name}_command_attributes": attributes}


class Inputs(Random):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._numbers = count(1)

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def weighted(self, weights: dict[T, float]) -> T:
        return self.choices(list(weights), list(weights.values()))[0]

    def some(self, probability: float = 0.3, **fields: Any) -> Fields:
        return {name: value for name, value in fields.items() if self.chance(probability)}

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def payloads(self) -> Fields:
        return {"payloads": [payload(self.randrange(100))]}

    def fields(self) -> Fields:
        return {"fields": {self.choice("xy"): payload(self.randrange(100))}}

    def links(self) -> list[Fields]:
        return [{"batch_job": {"job_id": self.name("job")}}]

    def failure(self) -> Fields:
        info = {"type": self.choice(["Oops", "Oops", "Oops", "Fatal"])}
        info |= self.some(0.15, non_retryable=True, details=self.payloads())
        return {"message": OUR_FAILURE, "application_failure_info": info}

    def run_options(self) -> Fields:
        """What a start, a child and a continue-as-new have in common."""
        return self.some(
            input=self.payloads(),
            header=self.fields(),
            memo=self.fields(),
            search_attributes={"indexed_fields": {KEYWORD: payload(self.name("word"))}},
            retry_policy=QUICK_RETRIES,
            workflow_run_timeout=DAY,
        ) | {"workflow_task_timeout": {"seconds": self.choice([120, 600])}}

    def start(self, workflow: Workflow) -> Fields:
        return {
            "workflow_id": workflow.id,
            "workflow_type": {"name": "root"},
            "task_queue": workflow.queue(),
            "request_id": self.name("request"),
            "workflow_id_reuse_policy": self.choice([0, 0, 0, 1, 1, 2, 2, 3, 3, 4]),
            "workflow_id_conflict_policy": self.choice([0, 0, 1, 2, 2, 3]),
            **self.run_options(),
            **self.some(
                0.2,
                workflow_execution_timeout=WEEK,
                user_metadata={"summary": payload("a run")},
                links=self.links(),
                priority={"priority_key": 2},
            ),
        }

    def signal(self) -> Fields:
        return {"signal_name": self.name("signal"), **self.some(header=self.fields())}

    def activity(self, workflow: Workflow, kind: str) -> Fields:
        activity_id = self.name("activity")
        return command(
            "schedule_activity_task",
            activity_id=activity_id,
            activity_type={"name": kind},
            task_queue={"name": f"{workflow.id}-{activity_id}"},
            **{"start_to_close_timeout": HOUR} | ACTIVITIES[kind],
            **self.some(input=self.payloads(), header=self.fields()),
        )

    def plain_commands(self, workflow: Workflow) -> list[Fields]:
        """Commands whose effects are complete when the reply comes."""
        cancelled = workflow.events("ActivityTaskCancelRequested").values()
        pending = {a.activity_id: a.HasField("last_started_time") for a in workflow.seen.pending_activities}
        activities = [
            event_id
            for event_id, event in workflow.events("ActivityTaskScheduled").items()
            if event.activity_id in pending
            and all(event_id != cancel.scheduled_event_id for cancel in cancelled)
        ]
        gone = {timer.timer_id for timer in workflow.events("TimerCanceled").values()}
        timers = [
            timer.timer_id
            for timer in workflow.events("TimerStarted").values()
            if timer.timer_id not in gone and timer.start_to_fire_timeout.seconds > SHORT_S
        ]
        commands: list[Fields] = []
        for event_id, event in workflow.events("ActivityTaskScheduled").items():
            if event_id in activities and pending[event.activity_id] and self.chance(0.7):
                activities.remove(event_id)
                commands.append(command("request_cancel_activity_task", scheduled_event_id=event_id))
        for _ in range(self.choice([0, 1, 1, 2, 3])):
            weights: dict[str, float] = {"activity": 5, "timer": 2, "marker": 1, "upsert": 2}
            weights |= {"cancel activity": 2 * bool(activities), "cancel timer": 3 * bool(timers)}
            match self.weighted(weights):
                case "activity":
                    kind = self.choice([*list(ACTIVITIES)[:-1], *["quick"] * 4])
                    made = self.activity(workflow, kind)
                    if self.chance(0.2):
                        activities.append(workflow.task.started_event_id + 2 + len(commands))
                case "timer":
                    timers.append(self.name("timer"))
                    made = command("start_timer", timer_id=timers[-1], start_to_fire_timeout=HOUR)
                case "marker":
                    extras = self.some(header=self.fields(), failure=self.failure())
                    details = {"data": self.payloads()}
                    made = command("record_marker", marker_name="mark", details=details, **extras)
                case "upsert":
                    made = self._upsert(workflow)
                case "cancel activity":
                    event_id = activities.pop(self.randrange(len(activities)))
                    made = command("request_cancel_activity_task", scheduled_event_id=event_id)
                case _:
                    made = command("cancel_timer", timer_id=timers.pop(self.randrange(len(timers))))
            commands.append(made | self.some(0.2, user_metadata={"summary": payload("a command")}))
        return commands

    def _upsert(self, workflow: Workflow) -> Fields:
        # Only a present key is deleted: on a run that has none, Temporal stores the null.
        info, memo = workflow.seen.workflow_execution_info, self.chance(0.5)
        fields, key = (info.memo.fields, "x") if memo else (info.search_attributes.indexed_fields, KEYWORD)
        present = key in fields and fields[key].data != b"null"
        value = payload(self.choice(["one", None if present else "two"]))
        if memo:
            return command("modify_workflow_properties", upserted_memo={"fields": {"x": value}})
        attributes = {"indexed_fields": {KEYWORD: value}}
        return command("upsert_workflow_search_attributes", search_attributes=attributes)

    def quick_wait(self, workflow: Workflow) -> Fields:
        if self.chance(0.3):
            return self.activity(workflow, "unclaimed")
        return command("start_timer", timer_id=self.name("timer"), start_to_fire_timeout=SOON)

    def child(self, child: Workflow) -> Fields:
        return command(
            "start_child_workflow_execution",
            workflow_id=child.id,
            workflow_type={"name": "child"},
            task_queue=child.queue(),
            parent_close_policy=child.close_policy,
            **self.run_options(),
            **self.some(namespace=NAMESPACE, control="control", workflow_execution_timeout=WEEK),
        )

    def external(self, target: Workflow) -> Fields:
        extras = self.some(child_workflow_only=True, control="control", namespace=NAMESPACE)
        if self.chance(0.5):
            name = "request_cancel_external_workflow_execution"
            return command(name, workflow_id=target.id, reason="enough", **extras)
        extras |= self.signal() | self.some(input=self.payloads())
        return command("signal_external_workflow_execution", execution=target.target, **extras)

    def close(self, workflow: Workflow) -> Fields:
        # If a run's delay was cut short, Temporal makes its successor wait out the rest.
        if workflow.delayed:
            return command("complete_workflow_execution")
        carried = self.run_options() | self.some(0.15, backoff_start_interval=HOUR)
        return self.choice(
            [
                command("complete_workflow_execution", result=self.payloads()),
                command("cancel_workflow_execution", **self.some(details=self.payloads())),
                *[command("fail_workflow_execution", failure=self.failure())] * 2,
                *[command("continue_as_new_workflow_execution", **carried)] * 2,
            ]
        )

    def bad_commands(self, workflow: Workflow) -> list[Fields]:
        timer = command("start_timer", timer_id="twice", start_to_fire_timeout=HOUR)
        unknown = {"indexed_fields": {"Unregistered": payload(1)}}
        return self.choice(
            [
                [timer, timer],
                [self.activity(workflow, "plain")] * 2,
                [command("schedule_activity_task", activity_id="bare")],
                [command("start_timer", start_to_fire_timeout=HOUR)],
                [command("cancel_timer", timer_id="unknown")],
                [command("request_cancel_activity_task", scheduled_event_id=1)],
                [command("record_marker")],
                [command("fail_workflow_execution")],
                [command("signal_external_workflow_execution", signal_name="lost")],
                [command("request_cancel_external_workflow_execution")],
                [command("modify_workflow_properties")],
                [command("upsert_workflow_search_attributes", search_attributes=unknown)],
                [command("protocol_message", message_id="missing")],
                [command("complete_workflow_execution"), timer],
            ]
        )

    def update_messages(self, workflow: Workflow) -> list[Fields]:
        """Accepts, rejects or ignores each request in the task, and completes some updates."""
        messages: list[Fields] = []

        def send(update_id: str, body: Any) -> None:
            packed = any_pb2.Any()
            packed.Pack(body)
            message_id = f"{update_id}/{body.DESCRIPTOR.name}"
            messages.append({"id": message_id, "protocol_instance_id": update_id, "body": packed})

        def accept(update_id: str, event_id: int, **request: Any) -> None:
            running.append(update_id)
            request["accepted_request_message_id"] = f"{update_id}/request"
            send(update_id, update.Acceptance(accepted_request_sequencing_event_id=event_id, **request))

        done = [e.meta.update_id for e in workflow.events("WorkflowExecutionUpdateCompleted").values()]
        running = [update_id for update_id in accepted(workflow) if update_id not in done]
        for event_id, update_id in readmitted(workflow).items():
            accept(update_id, event_id)
        for message in workflow.task.messages:
            request = update.Request.FromString(message.body.value)
            verdict = self.weighted({"accept": 5, "reject": 3, "ignore": 1})
            if verdict == "accept":
                accept(request.meta.update_id, message.event_id, accepted_request=request)
            elif verdict == "reject":
                rejection: Fields = {
                    "rejected_request_message_id": message.id,
                    "rejected_request_sequencing_event_id": message.event_id,
                    "rejected_request": request,
                    "failure": self.failure(),
                }
                send(request.meta.update_id, update.Rejection(**rejection))
        for update_id in running:
            if self.chance(0.5):
                outcome = self.choice([{"success": self.payloads()}, {"failure": self.failure()}])
                response: Fields = {"meta": {"update_id": update_id}, "outcome": outcome}
                send(update_id, update.Response(**response))
        return messages


def accepted(workflow: Workflow) -> list[str]:
    events = workflow.events("WorkflowExecutionUpdateAccepted")
    return [event.protocol_instance_id for event in events.values()]


def readmitted(workflow: Workflow) -> dict[int, str]:
    """The updates that a reset put back and that await a worker, by event id."""
    events = workflow.events("WorkflowExecutionUpdateAdmitted")
    ids = {event_id: event.request.meta.update_id for event_id, event in events.items()}
    return {event_id: name for event_id, name in ids.items() if name not in accepted(workflow)}
