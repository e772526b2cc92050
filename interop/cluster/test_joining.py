"""How nodes come to serve, and when they must not."""

import asyncio
import socket
import subprocess
from contextlib import ExitStack

import pytest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from helpers.by_hand import Hand
from helpers.clusters import ALL_ROLES, Cluster, Node
from helpers.support import PATIENCE_S

pytestmark = pytest.mark.outlast_only("it is about Outlast's own nodes")


@pytest.fixture
def dead_end():
    """An address of ours that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def run_until_it_gives_up(node):
    done = subprocess.run(node.argv, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 1 and "is ready" not in done.stdout
    return done.stderr


async def test_a_node_that_the_others_cannot_reach_takes_no_shards(postgres, tmp_path, dead_end):
    url, settings = postgres.fresh(), {"lease_seconds": 2}
    with Cluster(tmp_path, url, [ALL_ROLES], settings) as cluster:
        stray = Node(tmp_path, url, ALL_ROLES, settings | {"cluster_advertise": dead_end})
        joining = asyncio.create_task(asyncio.to_thread(run_until_it_gives_up, stray))
        client, number = await Client.connect(cluster.address), 0
        while not joining.done():
            await Hand(client, f"order-{(number := number + 1)}").start()
            await asyncio.sleep(0.2)
        assert f'cannot reach this one at "{dead_end}"' in await joining
        assert [row[0] for row in cluster.status()[0]] == [cluster.nodes[0].peer]


def test_a_node_that_cannot_reach_the_others_names_them(postgres, tmp_path, dead_end):
    url, settings = postgres.fresh(), {"lease_seconds": 2}
    with Node(tmp_path, url, ALL_ROLES, settings | {"cluster_advertise": dead_end}):
        printed = run_until_it_gives_up(Node(tmp_path, url, ALL_ROLES, settings))
    assert f'none of the nodes at ["{dead_end}"] answers' in printed


def test_a_node_waits_out_a_dead_lease_that_is_longer_than_its_patience(postgres, tmp_path):
    url = postgres.fresh()
    with Node(tmp_path, url, ALL_ROLES, {"lease_seconds": 6}):
        pass
    with Node(tmp_path, url, ALL_ROLES, {"lease_seconds": 1}) as node:
        log = node.log.read_text()
    assert "waiting for the leases" in log and "--cluster-advertise" not in log


async def test_a_frontend_that_starts_first_does_not_deny_the_default_namespace(postgres, tmp_path, name):
    url = postgres.fresh()
    with ExitStack() as stack:
        frontend = stack.enter_context(Node(tmp_path, url, "frontend", {}))

        async def describe():
            while True:
                try:
                    return await Hand(await Client.connect(frontend.address, lazy=True), name).call(
                        "describe_namespace"
                    )
                except RPCError as error:
                    assert error.status == RPCStatusCode.UNAVAILABLE, error.message

        described = asyncio.create_task(describe())
        await asyncio.sleep(1)
        await asyncio.to_thread(stack.enter_context, Node(tmp_path, url, "history,matching,worker", {}))
        assert (await described).namespace_info.name == "default"


@pytest.mark.parametrize(
    ("loop", "damage"),
    [
        (
            "the timer loop",
            "ALTER TABLE outlast_machines ALTER name DROP NOT NULL;"
            "INSERT INTO outlast_machines VALUES (-1, 7, 1, 1, 1, 4096, NULL, '')",
        ),
        (
            "the lease loop",
            "ALTER TABLE outlast_store ALTER roster_version DROP NOT NULL;"
            "UPDATE outlast_store SET roster_version = NULL",
        ),
    ],
    ids=["timers", "lease"],
)
def test_a_panic_in_a_vital_loop_ends_the_process(postgres, tmp_path, loop, damage):
    """A null where the schema allows none is a fault that the server does not expect."""
    url = postgres.fresh()
    node = Node(tmp_path, url, ALL_ROLES, {})
    node.start()
    try:
        postgres.sql(damage, url.rsplit("/", 1)[1])
        assert node.process.wait(PATIENCE_S) == 1
    finally:
        node.kill()
    assert f"Error: the engine has stopped, because {loop} panicked" in node.log.read_text()
