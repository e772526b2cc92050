"""What a batch does to runs that change after it has listed them, and before it reaches them.

The clock is the test's, so that the batch reaches its next run when the test says.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.service import RPCError
from temporalio.testing import WorkflowEnvironment

from helpers.batches import SIGNAL, Tenant, status_of
from helpers.by_hand import attributes, command, payloads
from helpers.servers import OUTLAST
from helpers.support import eventually

pytestmark = pytest.mark.outlast_only("it acts on whatever it has listed")

BETWEEN_RUNS = timedelta(hours=1)
UNPAID = "Stage = 'unpaid'"


def stage(value):
    return {"search_attributes": {"indexed_fields": {"Stage": payloads(value).payloads[0]}}}


class Shop(Tenant):
    """Each batch reaches the workflow `a` first."""

    async def open(self, env):
        self.env = env
        request = AddSearchAttributesRequest(namespace=self.namespace, search_attributes={"Stage": 2})
        await self.client.operator_service.add_search_attributes(request)

    async def begin_batch(self, **fields):
        [first] = self.hands("a")
        await first.begin(**stage("unpaid"))
        await self.order(max_operations_per_second=1 / BETWEEN_RUNS.total_seconds(), **fields)
        await eventually(self.job, lambda job: job.complete_operation_count)
        # A task that it has gained would hold the clock still.
        with suppress(RPCError):
            await first.terminate()

    async def end_batch(self):
        sleep = asyncio.create_task(self.env.sleep(10 * BETWEEN_RUNS))
        outcome = await self.outcome()
        sleep.cancel()
        return outcome

    async def count(self, query=""):
        return (await self.call("count_workflow_executions", query=query)).count


@pytest.fixture
async def shop():
    async with await WorkflowEnvironment.start_time_skipping(test_server_existing_path=OUTLAST) as env:
        shop = Shop(env.client, "")
        await shop.open(env)
        yield shop


async def move_on(hand, value):
    """Has the workflow continue as new, in this stage."""
    await hand.signal("next")
    await hand.decide(command("continue_as_new_workflow_execution", **stage(value)))
    await hand.decide()


@pytest.mark.parametrize(
    "operation",
    [
        {"termination_operation": {}},
        {"cancellation_operation": {}},
        {"signal_operation": SIGNAL},
        {"deletion_operation": {}},
        {"reset_operation": {"reset_type": 1}},
    ],
    ids=lambda operation: next(iter(operation)),
)
async def test_a_run_that_no_longer_matches_is_left_alone(shop, operation):
    [paid] = shop.hands("b")
    await paid.begin(**stage("unpaid"))
    await shop.begin_batch(visibility_query=UNPAID, **operation)
    await paid.signal("pay")
    await paid.decide(command("upsert_workflow_search_attributes", **stage("paid")))
    before = await paid.history()
    assert await shop.end_batch() == (2, 0)
    assert await paid.history() == before


@pytest.mark.parametrize(
    "operation",
    [{"termination_operation": {}}, {"deletion_operation": {}}, {"reset_operation": {"reset_type": 1}}],
    ids=lambda operation: next(iter(operation)),
)
async def test_a_successor_that_does_not_match_is_left_alone(shop, operation):
    [paid] = shop.hands("b")
    await paid.begin(**stage("unpaid"))
    await shop.begin_batch(visibility_query=UNPAID, **operation)
    await move_on(paid, "paid")
    before = await paid.history()
    assert await shop.end_batch() == (2, 0)
    assert await status_of(paid) == "RUNNING" and await paid.history() == before
    assert await shop.count(f"WorkflowId = 'b' AND {UNPAID}") == ("deletion_operation" not in operation)


@pytest.mark.parametrize(("query", "left"), [(UNPAID, 0), ("ExecutionStatus = 'Running'", 6)])
async def test_a_delete_follows_the_chain(shop, query, left):
    movers, [late] = shop.hands("b", "c", "d"), shop.hands("e")
    for hand in movers:
        await hand.begin(**stage("unpaid"))
    await shop.begin_batch(visibility_query=query, deletion_operation={})
    await late.begin(**stage("unpaid"))
    for hand in 2 * [hand for hand in movers if not await hand.is_gone()]:
        await move_on(hand, "unpaid")
    assert await shop.end_batch() == (4, 0)
    assert [await hand.is_gone() for hand in [*movers, late]] == [True, True, True, False]
    assert await shop.count("WorkflowId != 'e'") == left


async def test_a_reset_follows_the_chain(shop):
    [mover] = shop.hands("b")
    await mover.begin()
    await shop.begin_batch(visibility_query="ExecutionStatus = 'Running'", reset_operation={"reset_type": 1})
    await move_on(mover, "unpaid")
    newest = (await mover.describe()).workflow_execution_info.execution.run_id
    assert await shop.end_batch() == (2, 0)
    assert attributes(await mover.event("WorkflowTaskFailed")).base_run_id == newest


async def test_an_activity_that_comes_up_twice_is_reset_once(shop):
    [hand] = shop.hands("b")
    await hand.begin(hand.activity(retry_policy={"initial_interval": 1000 * BETWEEN_RUNS}))
    await shop.begin_batch(executions=[hand.execution] * 2, reset_activities_operation={"match_all": True})
    await hand.fail_activity(await hand.poll_activity())
    assert await shop.end_batch() == (2, 0)
    assert [it.attempt for it in (await hand.describe()).pending_activities] == [2]
