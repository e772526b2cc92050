"""PostgreSQL fails over to its standby beneath two nodes, a busy client and an SDK worker."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from itertools import count

import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from helpers.by_hand import Hand, attributes, payloads, values
from helpers.clusters import ALL_ROLES, Cluster
from helpers.databases import Missing, Postgres
from helpers.replicas import Standby
from helpers.support import eventually, seconds, worker

pytestmark = pytest.mark.outlast_only("it is not run on this database")

QUEUE, STATEMENT_TIMEOUT_S = "sums", 2
BUSY, QUIET = ([f"{kind}-{number}" for number in range(3)] for kind in ("busy", "quiet"))


@activity.defn
async def double(number: int) -> int:
    return 2 * number


async def doubled(number: int) -> int:
    retry = RetryPolicy(seconds(0.1), backoff_coefficient=1)
    return await workflow.execute_activity(
        double, number, start_to_close_timeout=seconds(5), retry_policy=retry
    )


@workflow.defn
class Sum:
    """Adds up its signals, each doubled. A cached copy that has seen a lost signal gives another result."""

    def __init__(self) -> None:
        self.pending: list[int] = []
        self.total, self.is_closed = 0, False

    @workflow.run
    async def run(self, doubles_each: bool) -> int:
        while self.pending or not self.is_closed:
            await workflow.wait_condition(lambda: self.is_closed or (doubles_each and bool(self.pending)))
            taken, self.pending = sum(self.pending), []
            self.total += await doubled(taken)
        return self.total

    @workflow.signal
    def add(self, number: int) -> None:
        self.pending.append(number)

    @workflow.signal
    def close(self) -> None:
        self.is_closed = True


@workflow.defn
class Order:
    @workflow.run
    async def run(self, number: int) -> int:
        return await doubled(number)


async def until_answered(call):
    while True:
        with suppress(RPCError):
            return await call()
        await asyncio.sleep(0.1)


class Load:
    """Repeats each call until it is acknowledged. No two signals or orders have the same number."""

    def __init__(self, client):
        self.client, self.numbers, self.is_running = client, count(1), True
        # By workflow id, the numbers that were acknowledged.
        self.acknowledged = defaultdict(list)

    async def add(self, id):
        number = next(self.numbers)
        fields = {"input": payloads(number), "request_id": str(number)}
        await until_answered(lambda: Hand(self.client, id).signal("add", **fields))
        self.acknowledged[id].append(number)

    async def start(self, run, argument, id):
        options = {"id": id, "task_queue": QUEUE, "task_timeout": seconds(5)}
        with suppress(WorkflowAlreadyStartedError):
            await until_answered(lambda: self.client.start_workflow(run, argument, **options))

    async def order(self, _):
        number = next(self.numbers)
        await self.start(Order.run, number, f"order-{number}")
        self.acknowledged["orders"].append(number)

    async def keep_up(self, action, id):
        while self.is_running:
            await action(id)
            await asyncio.sleep(0.2)

    def so_far(self):
        return {number for numbers in self.acknowledged.values() for number in numbers}

    async def goes_on(self):
        """Waits until each sender has had several more calls acknowledged."""
        goals = {id: len(self.acknowledged[id]) + 5 for id in [*BUSY, "orders"]}
        while any(len(self.acknowledged[id]) < goal for id, goal in goals.items()):
            await asyncio.sleep(0.05)

    async def add_to_quiet(self):
        """Returns once the worker has each signal in its cache."""
        for id in QUIET:
            await self.add(id)
            await eventually(
                lambda id=id: until_answered(Hand(self.client, id).kinds),
                lambda kinds: kinds[-1] == "WorkflowTaskCompleted",
            )


@pytest.fixture
def primary():
    try:
        database = Postgres()
    except Missing as missing:
        pytest.skip(str(missing))
    with database:
        yield database


@pytest.mark.timeout(300)
@pytest.mark.parametrize("synchronous", [True, False], ids=["synchronous", "asynchronous"])
async def test_a_failover_under_load_gives_no_wrong_result(primary, tmp_path, synchronous):
    url = primary.fresh()
    # As managed databases often have. It also cancels a commit's wait for the standby.
    primary.sql(f"ALTER DATABASE {url.rpartition('/')[2]} SET statement_timeout = '{STATEMENT_TIMEOUT_S}s'")
    with (
        Standby(primary, synchronous=synchronous) as standby,
        Cluster(tmp_path, url, [ALL_ROLES] * 2) as cluster,
    ):
        client = await Client.connect(cluster.address)
        async with worker(client, QUEUE, Sum, Order, double):
            load = Load(client)
            may_be_lost = await fail_over(load, standby)
            stored = await end_sums(client) | await end_orders(client)

    lost = load.so_far() - stored
    assert stored <= load.so_far()
    if synchronous:
        assert lost == set()
    else:
        assert {load.acknowledged[id][1] for id in QUIET} <= lost <= may_be_lost


async def fail_over(load, standby):
    """Gives the numbers that an asynchronous standby may lack."""
    for id in BUSY + QUIET:
        await load.start(Sum.run, id in BUSY, id)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(load.keep_up(load.order, "orders"))
        for id in BUSY:
            tasks.create_task(load.keep_up(load.add, id))
        await load.add_to_quiet()
        await load.goes_on()
        replicated = load.so_far()
        await asyncio.to_thread(standby.catch_up)

        await asyncio.to_thread(standby.cut_off)
        unreplicated = tasks.create_task(load.add_to_quiet())
        if standby.synchronous:
            await asyncio.sleep(3 * STATEMENT_TIMEOUT_S)
        else:
            await asyncio.gather(unreplicated, load.goes_on())
        await asyncio.to_thread(standby.take_over)
        sent_before = set(range(next(load.numbers)))

        # Each quiet workflow now gets the very event ids that its lost signal had.
        await unreplicated
        await load.goes_on()
        await load.add_to_quiet()
        load.is_running = False
    return sent_before - replicated


async def end_sums(client):
    """Checks each result against its history, and gives the numbers in the histories."""
    stored, replayer = [], Replayer(workflows=[Sum], workflow_runner=UnsandboxedWorkflowRunner())
    for id in QUIET + BUSY:
        handle = client.get_workflow_handle(id)
        await handle.signal(Sum.close)
        result = await handle.result()
        signals = map(attributes, await Hand(client, id).events("WorkflowExecutionSignaled"))
        numbers = [number for signal in signals for number in values(signal.input)]
        assert result == 2 * sum(numbers), id
        await replayer.replay_workflow(await handle.fetch_history())
        stored += numbers
    assert len(stored) == len(set(stored))
    return set(stored)


async def end_orders(client):
    numbers = {
        int(run.id.removeprefix("order-")) async for run in client.list_workflows("WorkflowType = 'Order'")
    }
    for number in numbers:
        assert await client.get_workflow_handle(f"order-{number}").result() == 2 * number
    return numbers
