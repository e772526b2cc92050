"""One task queue that is busy on every node, with a worker of the Python SDK on each."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from uuid import uuid4

import pytest
from temporalio import activity, workflow
from temporalio.api.enums.v1 import EventType, TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowHandle

from helpers.clusters import ALL_ROLES, Cluster
from helpers.commands import queue
from helpers.databases import Postgres
from helpers.support import eventually, seconds, worker

pytestmark = pytest.mark.outlast_only("it is about Outlast's own nodes")

WORKFLOWS = 12


class Till:
    """Counts the activities that run."""

    def __init__(self) -> None:
        self.running = self.most_running = self.done = 0

    @activity.defn
    async def ring_up(self) -> None:
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        await asyncio.sleep(0.01)
        self.running -= 1
        self.done += 1

    async def wait_for(self, activities: int) -> None:
        async def done() -> int:
            return self.done

        goal = self.done + activities
        await eventually(done, lambda count: count >= goal)


@workflow.defn
class Checkout:
    def __init__(self) -> None:
        self.items, self.is_closed = 0, False

    @workflow.run
    async def run(self) -> int:
        while not self.is_closed:
            await workflow.execute_activity_method(Till.ring_up, start_to_close_timeout=seconds(600))
            self.items += 1
        return self.items

    @workflow.signal
    def close(self) -> None:
        self.is_closed = True

    @workflow.query
    def count(self) -> int:
        return self.items


class Shop:
    def __init__(self, clients: list[Client]) -> None:
        self.clients, self.queue, self.till = clients, str(uuid4()), Till()
        self.handles: list[WorkflowHandle[Checkout, int]] = []


@pytest.fixture(scope="module")
def cluster(postgres: Postgres, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    folder = tmp_path_factory.mktemp("busy")
    with Cluster(folder, postgres.fresh(), [ALL_ROLES] * 3, {"lease_seconds": 30}) as cluster:
        yield cluster


@pytest.fixture
async def shop(cluster: Cluster) -> AsyncIterator[Shop]:
    """Is busy during the test. Afterwards each activity must have run once, and no task have timed out."""
    shop = Shop([await Client.connect(node.address) for node in cluster.nodes])
    async with AsyncExitStack() as stack:
        for number, client in enumerate(shop.clients):
            options = {"identity": f"worker-{number}", "disable_eager_activity_execution": True}
            await stack.enter_async_context(
                worker(client, shop.queue, Checkout, shop.till.ring_up, **options)
            )
        for number in range(WORKFLOWS):
            start = shop.clients[0].start_workflow(
                Checkout.run, id=f"{shop.queue}-{number}", task_queue=shop.queue, task_timeout=seconds(120)
            )
            shop.handles.append(await start)
        await shop.till.wait_for(100)
        yield shop
        await asyncio.gather(*(handle.signal(Checkout.close) for handle in shop.handles))
        assert sum([await handle.result() for handle in shop.handles]) == shop.till.done
    for handle in shop.handles:
        kinds = {event.event_type async for event in handle.fetch_history_events()}
        assert EventType.EVENT_TYPE_WORKFLOW_TASK_TIMED_OUT not in kinds


async def test_every_workflow_goes_on_and_answers_queries(shop: Shop) -> None:
    async def see_progress(handle: WorkflowHandle[Checkout, int]) -> None:
        before = await handle.query(Checkout.count)
        await eventually(lambda: handle.query(Checkout.count), lambda items: items > before)

    await asyncio.gather(*map(see_progress, shop.handles))


async def test_the_workers_of_all_nodes_stay_in_the_list_of_pollers(shop: Shop) -> None:
    async def last_polls() -> dict[str, int]:
        request = DescribeTaskQueueRequest(
            namespace="default",
            task_queue=TaskQueue(name=shop.queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
        )
        pollers = (await shop.clients[0].workflow_service.describe_task_queue(request)).pollers
        return {poller.identity: poller.last_access_time.ToMicroseconds() for poller in pollers}

    before = await last_polls()
    assert sorted(before) == ["worker-0", "worker-1", "worker-2"]
    await eventually(last_polls, lambda now: all(now[identity] > at for identity, at in before.items()))


async def test_a_cap_that_is_set_meanwhile_holds(cluster: Cluster, shop: Shop) -> None:
    await asyncio.to_thread(queue, cluster, "set", shop.queue, "--total-activities", "1")
    # Each workflow may have had an activity under way.
    await shop.till.wait_for(2 * WORKFLOWS)
    shop.till.most_running = 0
    await shop.till.wait_for(2 * WORKFLOWS)
    assert shop.till.most_running == 1
