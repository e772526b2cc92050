"""Several nodes on PostgreSQL. `--store postgres --nodes 3` runs the other tests on such a cluster too."""

import asyncio
import signal
import subprocess
import time
from collections import Counter

import grpc
import pytest
from temporalio import activity, workflow
from temporalio.api.workflowservice.v1 import GetClusterInfoRequest, GetSystemInfoRequest, WorkflowServiceStub
from temporalio.client import Client, Schedule, ScheduleActionStartWorkflow, ScheduleSpec
from temporalio.service import RPCError

from helpers.by_hand import Hand, accept, answer, finish, payloads, values
from helpers.clusters import ALL_ROLES, Cluster, Node
from helpers.commands import queue
from helpers.deployments import Deployment
from helpers.namespaces import refusal_of, set_data
from helpers.nexus_by_hand import Nexus, payload
from helpers.servers import OUTLAST, run_outlast
from helpers.support import eventually, refused, seconds, worker
from helpers.workflows import Echo, Notebook

pytestmark = pytest.mark.outlast_only("it is about Outlast's own nodes")

APART = ["frontend", "frontend", "history", "history", "matching", "matching", "worker"]


@pytest.fixture(scope="module")
def apart(postgres, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("apart"), postgres.fresh(), APART, {"lease_seconds": 30}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
async def frontends(apart):
    return [await Client.connect(node.address) for node in apart.nodes[:2]]


@activity.defn
async def shout(text: str) -> str:
    return text.upper()


@workflow.defn
class Chorus:
    @workflow.run
    async def run(self, words: list[str]) -> list[str]:
        async def sing(word):
            echo = await workflow.execute_child_workflow(Echo.run, word)
            return await workflow.execute_activity(shout, echo, start_to_close_timeout=seconds(60))

        return await asyncio.gather(*map(sing, words))


async def test_nexus_calls_and_callbacks_cross_nodes(frontends):
    for _ in range(4):
        nexus = await Nexus(frontends[0]).open()
        nexus.caller.client = frontends[1]
        await nexus.begin()
        await nexus.caller.decide(nexus.cancellation())
        await nexus.answer(await nexus.take())
        await nexus.caller.event("NexusOperationCancelRequestCompleted")
        await nexus.handler.decide(finish("paid"))
        assert (await nexus.caller.wait_for("NexusOperationCompleted")).result == payload("paid")


async def test_workflows_run_with_each_role_on_nodes_of_its_own(frontends, name):
    first, second = frontends
    async with worker(second, name, Chorus, Echo, Notebook, shout):
        assert await first.execute_workflow(Chorus.run, list("abcdefgh"), id=name, task_queue=name) == list(
            "ABCDEFGH"
        )
        for number in range(6):
            notebook = await first.start_workflow(Notebook.run, id=f"{name}-{number}", task_queue=name)
            await second.get_workflow_handle(notebook.id).signal(Notebook.note, "signalled")
            assert await notebook.execute_update(Notebook.add, "updated") == 2
            assert await notebook.query(Notebook.read) == ["signalled", "updated"]
        action = ScheduleActionStartWorkflow(Echo.run, "due", id=f"{name}-due", task_queue=name)
        schedule = await first.create_schedule(
            name, Schedule(action, ScheduleSpec()), trigger_immediately=True
        )
        (started,) = (
            await eventually(schedule.describe, lambda it: it.info.recent_actions)
        ).info.recent_actions
        assert await second.get_workflow_handle(started.action.workflow_id).result() == "due"
    batch = {"job_id": name, "reason": "done", "visibility_query": f"TaskQueue = '{name}'"}
    await Hand(second, name).call("start_batch_operation", termination_operation={}, **batch)
    running = f"TaskQueue = '{name}' AND ExecutionStatus = 'Running'"
    await eventually(lambda: first.count_workflows(running), lambda found: found.count == 0)


async def test_a_task_does_not_wait_for_a_sticky_worker_that_has_shut_down(frontends, name):
    client = frontends[0]
    async with worker(client, name, Notebook, sticky_queue_schedule_to_start_timeout=seconds(600)):
        notebook = await client.start_workflow(Notebook.run, id=name, task_queue=name)
        await notebook.execute_update(Notebook.add, "a")
    await notebook.signal(Notebook.close)
    async with worker(client, name, Notebook):
        assert await notebook.result() == ["a"]


async def waiting_query(hand):
    query = asyncio.create_task(
        hand.call("query_workflow", execution=hand.execution, query={"query_type": "q"})
    )
    # No call says when a query has reached its queue.
    await asyncio.sleep(0.5)
    return query


async def assert_passes_over(query, poll, hand):
    """The query goes to `hand`, and not to `poll`, which is of the queue on which it waited."""
    passed_over = asyncio.create_task(poll)
    taken = asyncio.create_task(hand.poll())
    done, _ = await asyncio.wait([passed_over, taken], return_when=asyncio.FIRST_COMPLETED)
    assert done == {taken}
    result = {"completed_type": "QUERY_RESULT_TYPE_ANSWERED", "query_result": payloads("moved")}
    await hand.call("respond_query_task_completed", task_token=taken.result().task_token, **result)
    assert values((await query).query_result) == ["moved"]
    assert not passed_over.done()
    passed_over.cancel()


async def test_a_query_that_waits_on_another_node_follows_its_run_to_another_version(frontends, name):
    shop = Deployment(frontends[0], name)
    await shop.enrol("1", "2", kinds="workflow")
    await shop.make_current("1")
    old, new = shop.build("1"), shop.build("2")
    await old.begin()
    query = await waiting_query(old)
    await old.call(
        "update_workflow_execution_options",
        workflow_execution=old.execution,
        workflow_execution_options={"versioning_override": shop.pin("2")},
        update_mask={"paths": ["versioning_override"]},
    )
    await assert_passes_over(query, old.poll(), new)


async def test_a_query_that_waits_on_another_node_follows_its_run_off_a_sticky_queue(frontends, name):
    hand = Hand(frontends[0], name)
    sticky = {"name": f"{name}-sticky", "kind": "TASK_QUEUE_KIND_STICKY", "normal_name": name}
    stick = {"worker_task_queue": sticky, "schedule_to_start_timeout": seconds(600)}
    await hand.start()
    polled = asyncio.create_task(hand.call("poll_workflow_task_queue", task_queue=sticky))
    await hand.decide(sticky_attributes=stick)
    # A sticky queue counts only once its poll has arrived, and no call says when that is.
    await asyncio.sleep(0.5)
    await hand.signal("go")
    await hand.complete(await polled, sticky_attributes=stick)
    query = await waiting_query(hand)
    await hand.call("reset_sticky_task_queue", execution=hand.execution)
    await assert_passes_over(query, hand.call("poll_workflow_task_queue", task_queue=sticky), hand)


async def test_a_change_to_a_namespace_is_on_every_node_when_its_call_returns(frontends, name):
    for number in range(8):
        writer, reader = (Hand(it, name, f"{name}-{number}") for it in frontends[:: 1 if number % 2 else -1])
        await writer.register()
        await reader.start()
        await writer.call("update_namespace", update_info={"state": "NAMESPACE_STATE_DEPRECATED"})
        with refused("FAILED_PRECONDITION", "deprecated"):
            await reader.start()


async def test_a_namespaces_limits_hold_for_all_frontends_together(frontends, name):
    hands = [Hand(client, name, name) for client in frontends]
    await hands[0].register()
    await set_data(hands[0], polls=1)
    polls = [asyncio.create_task(refusal_of(hand.poll_activity())) for hand in hands]
    assert await next(asyncio.as_completed(polls)) == "RESOURCE_EXHAUSTED_CAUSE_CONCURRENT_LIMIT"
    await set_data(hands[1], polls=2)
    await hands[0].begin(hands[0].activity())
    await asyncio.gather(*polls)

    await set_data(hands[1], calls_per_second=20)
    began = time.monotonic()
    refusals = await asyncio.gather(*(refusal_of(hand.describe()) for hand in hands * 40))
    assert 20 <= refusals.count(None) <= 20 * (1 + time.monotonic() - began)


async def test_status_shows_the_shards_and_the_busiest_id(apart, frontends, name):
    hand = Hand(frontends[0], f"{name}\n\x1b[2J", queue=name)
    await hand.start()
    await asyncio.gather(*(hand.describe() for _ in range(400)))
    nodes, shards, workflows = await asyncio.to_thread(apart.status)
    assert {node[0] for node in nodes if node[-1] == "up"} == {node.peer for node in apart.nodes}
    for column in range(2, 6):
        shares = [int(node[column]) for node in nodes if node[column] != "-"]
        assert sum(shares) == 4096 and min(shares) > 1800
    assert (
        await frontends[0].workflow_service.get_cluster_info(GetClusterInfoRequest())
    ).persistence_store == "postgres"
    assert workflows[0][:2] == [f'"{name}\\n\\u{{1b}}[2J"', '"default"']
    assert shards[0][0] == f"history {workflows[0][2]}"


async def test_explain_outlasts_a_dead_nodes_lease(postgres, tmp_path, name):
    with Cluster(tmp_path, postgres.fresh(), [ALL_ROLES] * 2, {"lease_seconds": 2}) as cluster:
        await Hand(await Client.connect(cluster.address), name, queue=name).start()
        cluster.nodes[1].kill()
        assert name in await run_outlast("explain", "--address", cluster.address, name)
        cluster.nodes[1].start()


async def test_a_node_paused_past_its_lease_serves_nothing_stale(postgres, tmp_path, name):
    with Cluster(tmp_path, postgres.fresh(), [ALL_ROLES] * 2, {"lease_seconds": 2}) as cluster:
        clients = [await Client.connect(node.address) for node in cluster.nodes]
        awake, paused = ([Hand(client, f"{name}-{number}") for number in range(20)] for client in clients)
        await asyncio.gather(*(hand.start() for hand in paused))
        cluster.nodes[1].process.send_signal(signal.SIGSTOP)
        await eventually(lambda: asyncio.to_thread(cluster.status), lambda tables: len(tables[0]) == 1)
        await asyncio.gather(*(hand.terminate() for hand in awake))
        # These are in its socket when it wakes, before it can have heard from the database.
        answers = asyncio.gather(*(hand.kinds() for hand in paused))
        await asyncio.sleep(0.2)
        cluster.nodes[1].process.send_signal(signal.SIGCONT)
        assert {kinds[-1] for kinds in await answers} == {"WorkflowExecutionTerminated"}


async def test_a_paused_frontend_hands_out_no_task_that_it_held_meanwhile(postgres, tmp_path, name):
    with Cluster(tmp_path, postgres.fresh(), [ALL_ROLES, "frontend"], {"lease_seconds": 2}) as cluster:
        awake, paused = [Hand(await Client.connect(node.address), name) for node in cluster.nodes]
        poll = asyncio.create_task(paused.call("poll_workflow_task_queue", task_queue=paused.queue))
        await eventually(
            lambda: awake.call("describe_task_queue", task_queue=awake.queue), lambda it: it.pollers
        )
        cluster.nodes[1].process.send_signal(signal.SIGSTOP)
        await awake.start(workflow_task_timeout=seconds(3))
        await awake.event("WorkflowTaskTimedOut")
        cluster.nodes[1].process.send_signal(signal.SIGCONT)
        assert not (await poll).task_token


async def test_a_cap_holds_when_its_queue_moves(postgres, tmp_path, name):
    roles = ["frontend,history,worker", "matching"]
    with Cluster(tmp_path, postgres.fresh(), roles, {"lease_seconds": 2}) as cluster:
        hand = Hand(await Client.connect(cluster.address), name)
        queue(cluster, "set", name, "--activities", "2")
        capped = (hand.activity(activity_id=id, priority={"fairness_key": "a"}) for id in "abc")
        # These go only when nothing else can.
        await hand.begin(
            *capped, *(hand.activity(activity_id=id, priority={"priority_key": 5}) for id in "xy")
        )
        assert [(await hand.poll_activity()).activity_id for _ in range(3)] == list("abx")
        cluster.nodes[1].restart()
        assert (await hand.poll_activity()).activity_id == "y"
        await hand.call("respond_activity_task_completed_by_id", workflow_id=name, activity_id="a")
        assert (await hand.poll_activity()).activity_id == "c"


async def test_calls_see_no_error_while_other_nodes_restart(postgres, tmp_path, name):
    roles = ["frontend", "history,matching,worker", "history,matching,worker"]
    with Cluster(tmp_path, postgres.fresh(), roles, {"lease_seconds": 30}) as cluster:
        client, outcomes = await Client.connect(cluster.address), Counter()
        restarts = asyncio.create_task(
            asyncio.to_thread(lambda: [(node.stop(), node.start()) for node in cluster.nodes[1:] * 2])
        )

        async def work(number):
            """With no retries, and with polls and long polls open most of the time."""
            while not restarts.done():
                hand = Hand(client, f"{name}-{number}-{outcomes.total()}")
                await hand.start()
                task = asyncio.create_task(hand.poll_activity())
                await hand.decide(hand.activity())
                await hand.call("respond_activity_task_completed", task_token=(await task).task_token)
                await hand.terminate()
                outcomes[(await hand.kinds()).count("ActivityTaskCompleted")] += 1

        await asyncio.gather(restarts, *map(work, range(8)))
        assert list(outcomes) == [1]


async def test_an_update_with_no_id_is_admitted_once_though_its_shard_moves(postgres, tmp_path, name):
    roles = ["frontend,matching", "history"]
    with Cluster(tmp_path, postgres.fresh(), roles, {"lease_seconds": 30}) as cluster:
        hand = Hand(await Client.connect(cluster.address), name)
        await hand.begin()
        update = asyncio.create_task(hand.update(""))
        task = await hand.poll()
        # Its half of the shards moves first, and then the rest.
        with Node(tmp_path, cluster.check[-1], "history", {"lease_seconds": 30}):
            await asyncio.to_thread(cluster.nodes[1].stop)
            await hand.complete(task, messages=[accept(task.messages[0]), answer(task.messages[0], 1)])
            answered = await update
            assert answered.update_ref.update_id == task.messages[0].protocol_instance_id


@pytest.mark.parametrize("words", [["copy", "URL", "backup.db"], ["serve", "--set", "URL"]])
def test_a_mistaken_command_does_not_show_the_password(words):
    argv = [word.replace("URL", "postgres://me:hunter2@127.0.0.1/a") for word in words]
    done = subprocess.run([OUTLAST, *argv], capture_output=True, text=True)
    assert done.returncode != 0 and "postgres:***@127.0.0.1/a" in done.stderr and "hunter2" not in done.stderr


async def test_a_node_stops_being_ready_before_it_stops_serving(postgres, tmp_path, name):
    with Node(tmp_path, postgres.fresh(), ALL_ROLES, {"drain_seconds": 600}) as node:
        hand = Hand(await Client.connect(node.address), name)
        node.process.terminate()
        await eventually(lambda: asyncio.to_thread(node.status_of, "/ready"), lambda status: status == 503)
        assert node.status_of("/health") == 200
        await hand.begin()


def test_an_old_connection_is_closed_in_good_order(postgres, tmp_path):
    with Node(tmp_path, postgres.fresh(), ALL_ROLES, {"limits.connection_seconds": 1}) as node:
        states, options = [], [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(node.address, options) as channel:
            channel.subscribe(states.append)
            while states.count(grpc.ChannelConnectivity.READY) < 3:
                WorkflowServiceStub(channel).GetSystemInfo(GetSystemInfoRequest())
                time.sleep(0.3)


async def test_a_call_names_the_role_that_no_node_has(postgres, tmp_path, name):
    with Cluster(tmp_path, postgres.fresh(), ["frontend,history"], {"lease_seconds": 2}) as cluster:
        with pytest.raises(RPCError, match="cannot reach a matching node"):
            await Hand(await Client.connect(cluster.address), name).poll()
        assert ["No node has the worker role, so calls that need it fail."] in cluster.status()[0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--roles", "frontend,histroy"], 'not "histroy"'),
        (["--roles", ""], "the roles are frontend, history"),
        (["--cluster-advertise", "node-1"], "cluster_advertise must be a host and port"),
        (["--cluster-listen", "7234"], "cluster_listen must be a host and port"),
        (["--set", "lease_seconds=0"], "lease_seconds must be from 1"),
    ],
)
def test_bad_settings_name_their_cause(postgres, flags, cause):
    done = subprocess.run(
        [OUTLAST, "serve", "--store", postgres.fresh(), *flags], capture_output=True, text=True
    )
    assert done.returncode == 1 and cause in done.stderr and "hunter2" not in done.stderr
