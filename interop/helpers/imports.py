"""A source and a target for `outlast import`, with workflows that wait in each possible way."""

import asyncio
from collections import Counter

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from helpers import servers
from helpers.by_hand import Hand
from helpers.support import eventually, seconds, worker
from helpers.workflows import Echo, Notebook

SLEEP_S = 25
# Temporal then lists a worker for a moment only, so a cut-over need not wait.
FORGETFUL = {"matching.PollerHistoryTTL": "2s"}


class Work:
    """Activities that do not finish until they are told that they have moved."""

    def __init__(self):
        self.has_moved, self.charges = False, Counter()

    @activity.defn
    async def charge(self) -> None:
        self.charges[activity.info().workflow_run_id, activity.info().activity_id] += 1

    @activity.defn
    async def flaky(self) -> int:
        if not self.has_moved:
            raise ApplicationError("not yet")
        return activity.info().attempt

    @activity.defn
    async def beating(self) -> list[str]:
        if self.has_moved:
            return list(activity.info().heartbeat_details)
        activity.heartbeat("page 7")
        await asyncio.sleep(0.2)
        # The attempt stays running, as if its worker had died.
        activity.raise_complete_async()


@workflow.defn
class Staged:
    """Charges, waits in the way that it is told to, and charges again."""

    def __init__(self):
        self.word = None

    @workflow.run
    async def run(self, way: str):
        await workflow.execute_activity("charge", start_to_close_timeout=seconds(10))
        options = {"start_to_close_timeout": seconds(60), "retry_policy": RetryPolicy(backoff_coefficient=1)}
        match way:
            case "asleep":
                result = await workflow.sleep(SLEEP_S)
            case "retrying":
                result = await workflow.execute_activity("flaky", **options)
            case "heartbeating":
                result = await workflow.execute_activity("beating", heartbeat_timeout=seconds(35), **options)
            case "parent":
                child_id = f"{workflow.info().workflow_id}/child"
                result = await workflow.execute_child_workflow(Staged.run, "again", id=child_id)
            case "again":
                workflow.continue_as_new("signal")
            case "cron":
                result = (workflow.get_last_completion_result() or 0) + 1
            case _:
                await workflow.wait_condition(lambda: self.word and workflow.all_handlers_finished())
                result = self.word
        await workflow.execute_activity("charge", start_to_close_timeout=seconds(10))
        return result

    @workflow.signal
    def say(self, word: str):
        self.word = word

    @workflow.update
    async def echo(self) -> str:
        await workflow.wait_condition(lambda: self.word)
        return self.word * 2


class Move:
    def __init__(self, source, target, old, new):
        self.source, self.target, self.old, self.new, self.work = source, target, old, new, Work()

    def worker(self, client):
        work = self.work
        return worker(client, "q", Staged, Echo, Notebook, work.charge, work.flaky, work.beating)

    async def run(self, *flags, status=0):
        ends = ["--from", self.source.address, "--to", self.target.address]
        return await servers.run_outlast("import", *ends, *flags, status=status)

    async def pollers(self):
        hand = Hand(self.old, "q")
        queues = [
            await hand.call("describe_task_queue", task_queue=hand.queue, task_queue_type=it) for it in (1, 2)
        ]
        return [poller.identity for queue in queues for poller in queue.pollers]

    async def cut_over(self, *flags, status=0):
        """Once the source has forgotten its workers, as it would have after 70 s."""
        if self.source.argv[0] == "temporal":
            await asyncio.sleep(2.5)
        else:
            self.source.restart()
        return await self.run("--cut-over", *flags, status=status)

    async def start(self, way, id=None, **options):
        return await self.old.start_workflow(Staged.run, way, id=id or way, task_queue="q", **options)

    async def listed(self, count, query=None):
        await eventually(lambda: self.old.count_workflows(query), lambda found: found.count >= count)
