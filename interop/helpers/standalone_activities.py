"""Drives one standalone activity with raw gRPC calls."""

from uuid import uuid4

from temporalio.api.enums.v1 import ActivityExecutionStatus

from helpers.by_hand import Hand, payloads
from helpers.support import eventually, seconds


class Job(Hand):
    """Drives one activity id, whose task queue is named after it."""

    async def start(self, **fields):
        usual = {"activity_type": {"name": "Work"}, "start_to_close_timeout": seconds(60)}
        usual |= {"task_queue": self.queue, "request_id": str(uuid4())}
        return await self.ask("start", **usual | fields)

    async def ask(self, verb, **fields):
        return await self.call(f"{verb}_activity_execution", **{"activity_id": self.id} | fields)

    async def info(self, **fields):
        return (await self.ask("describe", **fields)).info

    async def status(self, **fields):
        name = ActivityExecutionStatus.Name((await self.info(**fields)).status)
        return name.removeprefix("ACTIVITY_EXECUTION_STATUS_")

    async def outcome(self, **fields):
        return (await eventually(lambda: self.ask("poll", **fields), lambda it: it.run_id)).outcome

    async def finish(self, task, *result):
        await self.call(
            "respond_activity_task_completed", task_token=task.task_token, result=payloads(*result)
        )
