"""A failover must not make two clusters active unasked, part namespaces, or leave the old one behind."""

import asyncio
import re
from contextlib import suppress
from uuid import uuid4

import pytest
from temporalio.api.enums.v1 import CallbackState
from temporalio.api.enums.v1 import SignalExternalWorkflowExecutionFailedCause as SignalCause
from temporalio.client import Client

from helpers import servers
from helpers.by_hand import Hand, command, finish, values
from helpers.nexus_by_hand import Nexus, payload
from helpers.nexus_outside import JSON, allowing, call_back
from helpers.ports import free_port
from helpers.replication import Pair, count
from helpers.support import eventually, refused

pytestmark = pytest.mark.outlast_only("it replicates in another way")

TO_WEST = "operator namespace update --active-cluster west"


class Wire:
    """A way to a server that can break, while the server and its clients go on."""

    def __init__(self, server):
        self.target, self.port, self.writers = server.address.split(":"), free_port(), []
        self.address = f"127.0.0.1:{self.port}"

    async def mend(self):
        self.listener = await asyncio.start_server(self._carry, "127.0.0.1", self.port)

    def cut(self):
        self.listener.close()
        for writer in self.writers:
            writer.transport.abort()

    async def _carry(self, reader, writer):
        async def copy(source, sink):
            while data := await source.read(1 << 16):
                sink.write(data)
            sink.close()

        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(*self.target)
            self.writers += [writer, far_writer]
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))


def signal_to(hand, name, **fields):
    fields |= {"namespace": hand.namespace, "execution": hand.execution, "signal_name": name}
    return command("signal_external_workflow_execution", **fields)


async def signal_names(hand):
    events = await hand.events("WorkflowExecutionSignaled")
    return [event.workflow_execution_signaled_event_attributes.signal_name for event in events]


async def replicate(pair, namespace):
    await pair.east.cli("operator namespace update --cluster east --cluster west", namespace=namespace)
    overview = f"/ui/{namespace}/overview"
    await eventually(lambda: pair.east.fetch(overview), lambda page: "Replication lag" in page[1])


async def test_a_failover_of_a_namespace_that_is_not_replicated_is_refused(make_pair):
    flags = f"--force --active-cluster west --address {make_pair().west.address}"
    assert '"default" is not replicated' in await servers.run_outlast("failover", *flags.split(), status=1)


async def test_a_standby_that_is_cut_off_takes_over_only_by_force(make_pair):
    pair = make_pair()
    east, west = await pair.join()
    wires = {pair.east: Wire(pair.west), pair.west: Wire(pair.east)}
    for server, wire in wires.items():
        await wire.mend()
        await server.cli(f"operator cluster upsert --enable-connection --frontend-address {wire.address}")
    await Hand(east, "before").start()
    await count(west, None, 1)
    for wire in wires.values():
        wire.cut()

    refusal = await pair.west.cli(TO_WEST, status=1)
    assert int(re.search(r"lag is at least (\d+) s", refusal)[1]) >= 1
    assert "outlast failover --force" in refusal
    assert "run `outlast failover --force` on the standby" in await pair.east.cli(TO_WEST, status=1)
    assert [await pair.active(it) for it in (pair.east, pair.west)] == ["east", "east"]
    await Hand(east, "order").start()
    with refused("UNAVAILABLE", "the active cluster cannot be reached"):
        await Hand(west, "order").start()

    # With the link up, force loses nothing.
    for wire in wires.values():
        await wire.mend()
    await pair.caught_up()
    await pair.force()
    assert [await pair.active(it) for it in (pair.east, pair.west)] == ["west", "west"]
    await count(west, None, 2)
    assert "diverged" not in await pair.east.cli("operator namespace list")
    for wire in wires.values():
        wire.cut()


async def test_a_standby_that_lags_gives_the_active_clusters_account_of_a_run(make_pair):
    """The CLI takes the point of a reset from the history, so an old one would undo finished work."""
    pair = make_pair()
    east, west = await pair.join()
    order, seen = Hand(east, "order"), Hand(west, "order")
    await order.begin()
    await count(west, None, 1)
    for number in range(20):
        await order.signal(f"step {number}")
        await order.decide()
        newest = await seen.call("get_workflow_execution_history_reverse", execution=seen.execution)
        length = (await seen.describe()).workflow_execution_info.history_length
        assert (newest.history.events[0].event_id, length) == (8 + 4 * number,) * 2


@pytest.mark.parametrize("on_west", ["nothing", "its standby", "another of its name"])
async def test_messages_reach_a_namespace_that_stays_behind(make_pair, on_west):
    pair = make_pair()
    east, west = await pair.join()
    ledger = await Hand(east, "ledger", "books").register()
    if on_west == "its standby":
        await replicate(pair, "books")
    elif on_west == "another of its name":
        await Hand(west, "ledger", "books").register()
    await pair.east.cli(TO_WEST)

    order, entry = Hand(west, "order"), Hand(east, "entry", "books")
    await order.start()
    await ledger.begin(signal_to(order, "from the books"))
    await ledger.event("ExternalWorkflowExecutionSignaled")
    await order.decide(
        signal_to(ledger, "paid"), entry.as_child(), signal_to(Hand(west, "x", "nowhere"), "lost")
    )
    await entry.decide(finish("entered"))
    assert values((await order.wait_for("ChildWorkflowExecutionCompleted")).result) == ["entered"]
    await order.event("ExternalWorkflowExecutionSignaled")
    assert (await signal_names(order), await signal_names(ledger)) == (["from the books"], ["paid"])
    failed = await order.wait_for("SignalExternalWorkflowExecutionFailed")
    assert SignalCause.Name(failed.cause).endswith("_NAMESPACE_NOT_FOUND")

    # And the other way round, with a parent that the child's cluster may not know.
    refund = Hand(west, "refund")
    await ledger.decide(refund.as_child())
    await ledger.event("ChildWorkflowExecutionStarted")
    await ledger.decide(signal_to(refund, "hurry", child_workflow_only=True))
    await eventually(lambda: signal_names(refund), lambda names: names == ["hurry"])
    await ledger.terminate()
    await refund.event("WorkflowExecutionTerminated")


@pytest.mark.parametrize("moved", [["default"], ["billing"], ["default", "billing"]], ids="-".join)
async def test_nexus_operations_cross_a_failover_of_either_end(make_pair, moved):
    pair = make_pair()
    await pair.introduce()
    east = await Client.connect(pair.east.address)
    await Hand(east, "none", "billing").register()
    for namespace in moved:
        await replicate(pair, namespace)
    nexus = await Nexus(east, "billing").open()
    await nexus.begin()
    for namespace in moved:
        await pair.east.cli(TO_WEST, namespace=namespace)
    if len(moved) == 2:
        # Only east was ever told of the endpoint.
        pair.east.kill()
        nexus.caller.client = nexus.handler.client = await Client.connect(pair.west.address)

    await nexus.handler.decide(finish("before"))
    assert (await nexus.caller.wait_for("NexusOperationCompleted")).result == payload("before")
    await nexus.caller.decide(nexus.operation())
    await nexus.back(task := await nexus.take())
    await nexus.answer(task, async_success={"operation_token": "ticket"})
    await nexus.handler.decide(finish("after"))
    ends = await eventually(lambda: nexus.caller.events("NexusOperationCompleted"), lambda all: len(all) == 2)
    assert ends[1].nexus_operation_completed_event_attributes.result == payload("after")
    succeeded = CallbackState.CALLBACK_STATE_SUCCEEDED
    await eventually(nexus.handler.describe, lambda it: it.callbacks[0].state == succeeded)


async def test_an_outside_handler_is_called_and_heard_through_the_old_active_cluster(tmp_path_factory, web):
    east = allowing(tmp_path_factory.mktemp("east"), f"{web.url}/nexus")
    east.argv += ["--set", "cluster_name=east"]
    with east, servers.outlast(tmp_path_factory.mktemp("west"), {"cluster_name": "west"}) as west:
        client, _ = await Pair(east, west).join()
        nexus = await Nexus(client).open(f"{web.url}/nexus/")
        await east.cli(TO_WEST)
        web.answers += [(201, JSON, '{"token": "ticket", "state": "running"}')]
        await nexus.caller.begin(nexus.operation())
        token = (await web.next()).headers["nexus-callback-temporal-callback-token"]
        assert call_back(east, token, "succeeded", '"paid"') == 200
        assert (await nexus.caller.wait_for("NexusOperationCompleted")).result == payload("paid")


async def test_messages_wait_for_the_link_and_arrive_once_in_order(make_pair):
    pair = make_pair()
    east, west = await pair.join()
    sender, beside = await Hand(east, "sender", "books").register(), Hand(east, "beside", "books")
    await pair.east.cli(TO_WEST)
    order = Hand(west, "order")
    await order.start()
    await beside.start()
    await pair.link(False)
    await sender.begin(signal_to(order, "first"), signal_to(order, "second"))
    pair.east.restart()
    sender.client = beside.client = await Client.connect(pair.east.address)

    await sender.signal("go on")
    await sender.decide(signal_to(order, "third"), signal_to(beside, "not held up"))
    await eventually(lambda: signal_names(beside), lambda names: names == ["not held up"])
    assert await signal_names(order) == []
    await pair.link(True)
    await eventually(lambda: sender.events("ExternalWorkflowExecutionSignaled"), lambda all: len(all) == 4)
    assert await signal_names(order) == ["first", "second", "third"]


async def test_an_old_active_cluster_of_two_nodes_keeps_its_batch_aside_and_follows(make_pair):
    """What is kept aside is on the same node by chance half the time, so there are several namespaces."""
    pair = make_pair("postgres", "postgres")
    await pair.introduce()
    east = await Client.connect(pair.east.address)
    hands = [await Hand(east, "order", f"shop{number}").register() for number in range(6)]
    await asyncio.gather(*(replicate(pair, hand.namespace) for hand in hands))
    await pair.link(False)
    for hand in hands:
        await hand.start()
        targets = [hand.execution, {"workflow_id": "later"}]
        fields = {"job_id": str(uuid4()), "reason": "a test", "max_operations_per_second": 0.001}
        await hand.call(
            "start_batch_operation", executions=targets, signal_operation={"signal": "hi"}, **fields
        )
        await pair.force(hand.namespace)
    await pair.link(True)

    for hand in hands:
        await Hand(await Client.connect(pair.west.address), "new", hand.namespace).start()
        await count(
            await Client.connect(pair.east.address, namespace=hand.namespace), "WorkflowId = 'new'", 1
        )
    listed = await pair.east.cli("operator namespace list")
    for hand in hands:
        kept = Hand(east, "order", re.search(rf"{hand.namespace}\.diverged-[\d-]+", listed)[0])
        assert len((await kept.call("list_batch_operations")).operation_info) == 1
