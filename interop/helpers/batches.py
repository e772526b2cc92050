"""Starts batches in a namespace of the test's own, and waits for their outcomes."""

import asyncio

from temporalio.api.enums.v1 import BatchOperationState, WorkflowExecutionStatus

from helpers.by_hand import Hand, payloads
from helpers.support import eventually

EVERY = "WorkflowType = 'ByHand'"
SIGNAL = {"signal": "go", "input": payloads(7)}


class Tenant(Hand):
    """A namespace, and the batches in it."""

    def hands(self, *ids):
        return [Hand(self.client, each, self.namespace) for each in ids]

    async def started(self, count):
        hands = self.hands(*(f"chosen-{number}" for number in range(count)))
        await asyncio.gather(*(hand.start() for hand in hands))
        return hands

    async def order(self, job_id="job", **fields):
        usual = {"reason": "why"} | ({} if "executions" in fields else {"visibility_query": EVERY})
        await self.call("start_batch_operation", job_id=job_id, **usual | fields)

    async def job(self, job_id="job"):
        return await self.call("describe_batch_operation", job_id=job_id)

    async def outcome(self, job_id="job"):
        """Waits for the batch to complete, and gives the runs that it completed and that failed."""
        job = await eventually(lambda: self.job(job_id), lambda job: job.HasField("close_time"))
        assert job.state == BatchOperationState.BATCH_OPERATION_STATE_COMPLETED, job
        assert job.total_operation_count == job.complete_operation_count + job.failure_operation_count
        return job.complete_operation_count, job.failure_operation_count


async def status_of(hand, run_id=""):
    status = (await hand.describe(run_id)).workflow_execution_info.status
    return WorkflowExecutionStatus.Name(status).removeprefix("WORKFLOW_EXECUTION_STATUS_")
