"""Two clusters, when a copy of one is served or a forced failover loses a run."""

import pytest
from temporalio.client import Client

from helpers import servers
from helpers.by_hand import Hand
from helpers.replication import Pair, count
from helpers.support import eventually

pytestmark = pytest.mark.outlast_only("it replicates in another way")


@pytest.fixture
def pair(tmp_path_factory):
    east, west = (
        servers.outlast(tmp_path_factory.mktemp(name), {"cluster_name": name}) for name in ("east", "west")
    )
    with east, west:
        yield Pair(east, west)


async def copy_of(server, name, folder):
    """A server with the same settings, at another address."""
    copy = servers.outlast(folder, {"cluster_name": name})
    await servers.run_outlast("copy", "--from", server.store, "--to", copy.store)
    return copy


async def shows(server, words):
    await eventually(lambda: server.fetch("/ui/default/overview"), lambda answer: words in answer[1])


async def test_a_served_copy_of_the_standby_takes_nothing_from_it(pair, tmp_path):
    east, west = await pair.join()
    with await copy_of(pair.west, "west", tmp_path) as copy:
        await shows(copy, "serves another store")
        pair.west.kill()
        await Hand(east, "meanwhile").start()
        await shows(copy, "cannot be asked")
        pair.west.start()
        await pair.east.cli("operator namespace update --active-cluster west")
        await count(west, "WorkflowId = 'meanwhile'", 1)
        assert await pair.active(copy) == "east"


async def test_a_standby_gets_what_a_copy_took_in_its_place(pair, tmp_path):
    east, west = await pair.join()
    with await copy_of(pair.west, "west", tmp_path) as copy:
        pair.west.kill()
        await Pair(pair.east, copy).introduce()
        moved = await Client.connect(copy.address)
        # The copy has said that it is done with the first by the time that it gets the last.
        for number in range(3):
            await Hand(east, f"meanwhile-{number}").start()
            await count(moved, None, number + 1)
    pair.west.start()
    await pair.introduce()
    await count(west, None, 3)
    await pair.caught_up()
    await pair.east.cli("operator namespace update --active-cluster west")
    assert await pair.active(pair.west) == "west"
    assert "diverged" not in await pair.west.cli("operator namespace list")


async def test_a_served_copy_of_the_active_cluster_cannot_control_the_standby(pair, tmp_path):
    await pair.join()
    copy = await copy_of(pair.east, "east", tmp_path)
    await pair.east.cli("operator search-attribute create --name Since --type Keyword")
    await eventually(lambda: pair.west.cli("operator search-attribute list"), lambda shown: "Since" in shown)
    with copy:
        refusal = await copy.cli("operator namespace update --active-cluster west", status=1)
        assert "takes the caller for a copy" in refusal
        # From here on, nothing would put the standby's settings right again.
        pair.east.kill()
        await copy.cli("operator namespace update --replication-state normal")
        await shows(copy, "cannot be asked")
        assert "Since" in await pair.west.cli("operator search-attribute list")
        assert await pair.active(pair.west) == "east"


async def test_both_clusters_move_at_once(pair, tmp_path_factory):
    east, _ = await pair.join()
    await Hand(east, "before").start()
    copies = [await copy_of(getattr(pair, it), it, tmp_path_factory.mktemp(it)) for it in ("east", "west")]
    pair.east.kill()
    pair.west.kill()
    with copies[0], copies[1]:
        moved = Pair(*copies)
        await moved.introduce()
        await moved.east.cli("operator namespace update --replication-state normal")
        await Hand(await Client.connect(moved.east.address), "after").start()
        await count(await Client.connect(moved.west.address), None, 2)


@pytest.mark.parametrize("home", ["east", "west"])
async def test_a_parent_in_another_namespace_hears_that_force_lost_its_child(pair, home):
    east, west = await pair.join()
    parent = await Hand({"east": east, "west": west}[home], "parent", "neighbour").register()
    kept, lost = Hand(east, "kept"), Hand(east, "lost")
    await parent.begin(kept.as_child())
    await count(west, "WorkflowId = 'kept'", 1)
    if home == "east":
        await pair.link(False)
    else:
        # It ends replication, and leaves the link up for the parent's messages.
        await pair.east.cli("operator namespace update --cluster east")
    await parent.decide(lost.as_child())
    # A child gets its first task once the parent has recorded its start.
    await lost.poll()
    await pair.force()
    await pair.link(True)
    ended = await parent.wait_for("ChildWorkflowExecutionTerminated")
    assert ended.workflow_execution.workflow_id == "lost"
    assert [it.workflow_id for it in (await parent.describe()).pending_children] == ["kept"]
