"""Turns messages into lines that are the same on every right server, and compares transcripts."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from google.protobuf.message import Message
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.update import v1 as update

# Every field left out of the comparison, as `Message.field`, `field` or a map's key.
# Times are compared by presence only, and run ids by order of first appearance.
IGNORED = {
    "opaque": "task_token next_page_token task_id version",
    "made up by the server": """WorkflowTaskStartedEventAttributes.request_id
        ActivityTaskStartedEventAttributes.request_id""",
    "sizes and counts of the store": "history_size_bytes state_transition_count",
    "depend on speed": """execution_duration backlog_count_hint poller_scaling_decision
        current_retry_interval next_attempt_schedule_time PollWorkflowTaskQueueResponse.queries""",
    "worker versions": """BuildIds auto_reset_points prev_auto_reset_points fork_event_version
        most_recent_worker_version_stamp""",
}
# Intended differences in single fields, as patterns of whole lines. docs/compatibility.md lists them.
INTENDED = {
    "newer than Temporal 1.31": [r".*([Ss]tart_?[Ww]orkflow(Execution)?)\.first_execution_run_id="],
    "filled in where Temporal leaves them empty": [
        r"WorkflowTaskStarted\.identity=",
        r"WorkflowExecutionContinuedAsNew\.initiator=",
        r"\w+ExternalWorkflowExecutionInitiated\.namespace=",
        r"\w+(External|Child)WorkflowExecutionFailed\.workflow_task_completed_event_id=",
        r"RequestCancelExternalWorkflowExecutionFailed\.control=",
        r".*start_workflow\.link\.workflow_event\.namespace=",
        r".*pending_activities\S*\.(priority\.|non_retryable_error_types)",
    ],
    "left out where Temporal gives a zero time, a deleted key or a request id of its own": [
        r".*request_id_infos\[<uuid>",
        r".*\.run_expiration_time=",
        r"DescribeWorkflowExecution\S*fields\S*=null\(",
    ],
}
# Intended difference: Temporal delays the successor of a run shorter than 1 s. Waits under a
# minute are left out of these fields. The other intended differences are never provoked.
BACKOFFS = {"first_workflow_task_backoff", "backoff_start_interval"}
SHORT_S = 60

OUR_FAILURE = "it broke"
_IGNORED = {name for names in IGNORED.values() for name in names.split()}
_INTENDED = re.compile("|".join(pattern for patterns in INTENDED.values() for pattern in patterns))
_EVENT_NAMES = {n: name[len("EVENT_TYPE_") :].title().replace("_", "") for name, n in EventType.items()}
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def event_name(event: HistoryEvent) -> str:
    return _EVENT_NAMES[event.event_type]


class Transcript:
    """Requests, one a line after `>`, each followed by its reply and events, one field a line."""

    def __init__(self, prefix: str) -> None:
        self.lines: list[str] = []
        self._prefix = prefix
        self._runs: dict[str, str] = {}

    def note(self, line: str) -> None:
        line = _UUID.sub("<uuid>", line.replace(self._prefix, ""))
        if not _INTENDED.match(line):
            self.lines.append(line)

    def request(self, method: str, request: Message) -> None:
        fields = (line[1:] for line in self._flatten("", request))
        telling = (f for f in fields if not re.match(r"(namespace|identity)=|.*header\.", f))
        brief = re.sub(r"\S+\.command_type=\S+ |_command_attributes|\(json/plain\)", "", " ".join(telling))
        self.note(f"> {method} {brief}")

    def message(self, title: str, message: Message) -> None:
        for line in self._flatten(title, message):
            self.note(line)

    def event(self, workflow_id: str, event: HistoryEvent) -> None:
        self.note(f"event {event.event_id} of {workflow_id}: {event_name(event)}")
        for line in self._flatten(event_name(event), event):
            if not re.match(r"\w+\.event_(id|type)=", line):
                self.note(re.sub(r"\.\w+_event_attributes", "", line, count=1))

    def _flatten(self, path: str, message: Any) -> Iterator[str]:
        kind = message.DESCRIPTOR.name
        if kind == "Timestamp":
            yield f"{path}=<time>"
        elif kind == "Duration":
            if path.rpartition(".")[2] not in BACKOFFS or message.seconds >= SHORT_S:
                yield f"{path}={message.ToJsonString()}"
        elif kind == "Payload":
            metadata = ",".join(value.decode() for _, value in sorted(message.metadata.items()))
            yield f"{path}={message.data.decode(errors='replace')}({metadata})"
        elif kind == "History":
            yield f"{path}=[{' '.join(f'{e.event_id}:{event_name(e)}' for e in message.events)}]"
        elif kind == "Any":
            body = getattr(update, message.TypeName().rpartition(".")[2]).FromString(message.value)
            yield from self._flatten(f"{path}.{body.DESCRIPTOR.name}", body)
        else:
            for field, value in message.ListFields():
                if not {field.name, f"{kind}.{field.name}"} & _IGNORED:
                    lines = list(self._field(f"{path}.{field.name}", field, value))
                    # An empty message reads like an absent one, unless it picks a oneof's case.
                    empty = [f"{path}.{field.name}={{}}"] if field.containing_oneof else []
                    yield from lines or empty

    def _field(self, path: str, field: Any, value: Any) -> Iterator[str]:
        if isinstance(value, Message):
            yield from self._flatten(path, value)
        elif hasattr(value, "items"):
            entries = ((key, item) for key, item in value.items() if key not in _IGNORED)
            for key, item in sorted(entries, key=lambda e: _UUID.sub("", e[0])):
                yield from self._field(f"{path}[{key}]", field, item)
        elif hasattr(value, "append"):
            # Describe lists pending work in no particular order.
            if field.name in ("pending_activities", "pending_children"):
                value = sorted(value, key=lambda item: item.ListFields()[0][1])
            for index, item in enumerate(value):
                yield from self._field(f"{path}[{index}]", field, item)
        elif field.enum_type:
            yield f"{path}={field.enum_type.values_by_number[value].name}"
        elif field.name.endswith("run_id"):
            yield f"{path}={self._runs.setdefault(value, f'run{len(self._runs) + 1}')}"
        elif field.name == "message" and value != OUR_FAILURE:
            yield f"{path}=<text>"
        else:
            yield f"{path}={value}"


@dataclass
class Difference:
    seed: int
    kind: str
    """The first differing line with its numbers blanked, for grouping."""
    report: str


def compare(seed: int, expected: list[str], actual: list[str]) -> Difference | None:
    """A stuck transcript never passes, even if both servers are stuck alike."""
    pairs = enumerate(zip_longest(expected, actual, fillvalue="(the end)"))
    found = next(((i, a, b) for i, (a, b) in pairs if a != b or a.startswith("stuck")), None)
    if found is None:
        return None
    at, ours, theirs = found
    start = max(0, at - 4)
    end = next((i for i in range(at + 1, len(expected)) if expected[i][0] == ">"), len(expected))
    diff = list(
        difflib.unified_diff(expected[start:end], actual[start:], "reference", "candidate", n=4, lineterm="")
    )
    # Name the line that was lost or gained, not the neighbour that slid into its place.
    changed = next((line for line in diff[2:] if line[0] in "+-"), ours)
    if changed[0] == "-" and ours.partition("=")[0] == theirs.partition("=")[0]:
        changed += f" (got {theirs.partition('=')[2]})"
    steps = [line for line in expected[:at] if line[0] == ">"]
    steps[:-1] = [line[:160] for line in steps[:-1]]
    report = "\n".join([f"seed {seed}, after:", *steps, *(diff[:40] or [ours])])
    return Difference(seed, re.sub(r"\d+", "N", changed)[:200], report)
