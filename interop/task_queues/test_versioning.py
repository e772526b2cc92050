"""Worker deployments: which version gets each task, and when an old one may go."""

import asyncio
import json
import signal
from collections import Counter
from contextlib import contextmanager
from itertools import count, islice

import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import VersioningBehavior, WorkerDeploymentVersion
from temporalio.worker import WorkerDeploymentConfig

from helpers import servers
from helpers.by_hand import attributes, command, failure, finish, kind, payloads, values
from helpers.clusters import ALL_ROLES, Cluster
from helpers.commands import queue
from helpers.deployments import Deployment
from helpers.nexus_by_hand import Nexus
from helpers.support import eventually, refused, seconds, worker

outlast_only = pytest.mark.outlast_only


@pytest.fixture
async def shop(client, name):
    """Versions 1 and 2 have polled, and 1 is current."""
    shop = Deployment(client, name)
    await shop.enrol("1", "2")
    await shop.make_current("1")
    return shop


async def info(hand, run_id=""):
    return (await hand.describe(run_id)).workflow_execution_info


async def shown(hand):
    fields = (await info(hand)).search_attributes.indexed_fields
    return {
        name: json.loads(payload.data) for name, payload in fields.items() if not name.startswith("Outlast")
    }


async def override(hand, wanted):
    fields = {
        "workflow_execution_options": {"versioning_override": wanted},
        "workflow_execution": hand.execution,
    }
    await hand.call(
        "update_workflow_execution_options", update_mask={"paths": ["versioning_override"]}, **fields
    )


async def inherited(hand):
    started = attributes((await hand.history())[0])
    return (
        started.inherited_pinned_version.build_id,
        started.inherited_auto_upgrade_info.source_deployment_version.build_id,
        started.versioning_override.pinned.version.build_id,
    )


async def backlog(hand, kind="WORKFLOW"):
    fields = {"task_queue": hand.queue, "task_queue_type": f"TASK_QUEUE_TYPE_{kind}", "report_stats": True}
    return (await hand.call("describe_task_queue", **fields)).stats.approximate_backlog_count


async def test_a_pinned_run_and_its_activities_stay(shop, name):
    old = shop.build("1")
    await old.begin()
    await shop.make_current("2")
    await old.signal("go")
    task = await old.poll()
    assert attributes(task.history.events[-1]).target_worker_deployment_version_changed
    await old.complete(task, old.activity())
    assert await eventually(lambda: backlog(old, "ACTIVITY")) == 1
    await old.poll_activity()
    assert await shown(old) == {
        "BuildIds": [f"pinned:{name}:1"],
        "TemporalUsedWorkerDeploymentVersions": [f"{name}:1"],
        "TemporalWorkerDeployment": name,
        "TemporalWorkerDeploymentVersion": f"{name}:1",
        "TemporalWorkflowVersioningBehavior": "Pinned",
    }
    completed = await old.wait_for("WorkflowTaskCompleted")
    assert (completed.deployment_version.build_id, completed.worker_deployment_name) == ("1", name)
    assert [point.build_id for point in (await info(old)).auto_reset_points.points] == ["1"]
    assert await shop.status("1") == "DRAINING"
    await old.terminate()
    await shop.reaches("1", "DRAINED")


async def test_an_auto_upgrade_run_leaves_its_sticky_worker(shop, name):
    old, new = (shop.build(build, behavior="AUTO_UPGRADE") for build in "12")
    sticky = {"name": f"{name}-sticky", "kind": "TASK_QUEUE_KIND_STICKY", "normal_name": name}
    await old.start()
    await old.decide(
        sticky_attributes={"worker_task_queue": sticky, "schedule_to_start_timeout": seconds(600)}
    )
    waiting = asyncio.create_task(old.call("poll_workflow_task_queue", task_queue=sticky))
    await shop.make_current("2")
    await old.signal("go")
    task = await new.poll()
    assert task.history.events[0].event_id == 1
    assert (await info(new)).versioning_info.version_transition.deployment_version.build_id == "2"
    await new.complete(task)
    assert (await shown(new))["TemporalUsedWorkerDeploymentVersions"] == [f"{name}:1", f"{name}:2"]
    await shop.reaches("1", "DRAINED")
    assert not waiting.done()
    waiting.cancel()


async def test_queued_tasks_follow_the_routing(shop):
    hands = [shop.workflow(number) for number in range(40)]
    for hand in hands:
        await hand.start()

    async def take(build, count):
        return {(await shop.build(build).poll()).workflow_execution.workflow_id for _ in range(count)}

    # Neither version's workers wait for the other's.
    await shop.ramp("2", 50)
    taken = await take("2", 3) | await take("1", 3)
    await shop.ramp("", 0)
    taken |= await take("1", 14)
    await shop.make_current("")
    taken |= {(await shop.hand.poll()).workflow_execution.workflow_id for _ in range(20)}
    assert taken == {hand.id for hand in hands}


@outlast_only("it upgrades the workflow first, with a task of its own")
async def test_a_queued_activity_goes_to_the_new_version(shop):
    old = shop.build("1", behavior="AUTO_UPGRADE")
    await old.begin(old.activity())
    await shop.make_current("2")
    assert (await shop.build("2").poll_activity()).activity_id == "a"


async def test_an_activity_on_a_queue_outside_the_version_is_independent(shop, name):
    other = shop.workflow("other", queue=f"{name}-other")
    await shop.build("1").begin(other.activity())
    assert (await other.poll_activity()).activity_id == "a"


@pytest.mark.parametrize("ids", ["a", "abcdefghijklmnop"])
async def test_activities_find_a_version_that_polls_their_queue_late(client, name, ids):
    shop = Deployment(client, name)
    await shop.enrol("1", kinds="workflow")
    build = shop.build("1")
    await build.begin(*(build.activity(activity_id=id) for id in ids), versioning_override=shop.pin("1"))
    tasks = await asyncio.gather(*(build.poll_activity() for _ in ids))
    assert {task.activity_id for task in tasks} == set(ids)


@outlast_only("it has no caps")
async def test_versions_share_a_queues_cap(server, shop, name):
    queue(server, "set", name, "--total-activities", "1")
    old, new = (shop.build(build, shop.workflow(build)) for build in "12")
    await old.begin(old.activity())
    await new.begin(new.activity(), versioning_override=shop.pin("2"))
    first, second = await old.poll_activity(), asyncio.create_task(new.poll_activity())
    await asyncio.sleep(0.3)
    assert not second.done()
    await old.call("respond_activity_task_completed", task_token=first.task_token)
    assert (await second).workflow_execution.workflow_id == new.id


@outlast_only("it hands work to whichever worker asks")
async def test_eager_work_goes_only_to_the_right_version(shop):
    old, new = shop.build("1"), shop.build("2", shop.workflow("new"))
    starts = [
        await it.start(request_eager_execution=True, eager_worker_deployment_options=it.options)
        for it in (old, new)
    ]
    assert [it.HasField("eager_workflow_task") for it in starts] == [True, False]
    await override(old, shop.pin("2"))
    eager = old.activity(request_eager_execution=True)
    done = await old.complete(starts[0].eager_workflow_task, eager, return_new_workflow_task=True)
    assert not done.activity_tasks and not done.HasField("workflow_task")
    assert (await new.poll_activity()).workflow_execution.workflow_id == old.id


@pytest.mark.parametrize(
    ("behavior", "runs_on", "heritage"),
    [("PINNED", "1", ("1", "", "")), ("AUTO_UPGRADE", "2", ("", "1", ""))],
)
async def test_children_and_continuations_inherit(shop, name, behavior, runs_on, heritage):
    parent, child, stranger = (
        shop.build("1", behavior=behavior),
        shop.workflow("child"),
        shop.workflow("far", f"{name}-far"),
    )
    await parent.start()
    task = await parent.poll()
    await shop.make_current("2")
    await parent.complete(task, child.as_child(), stranger.as_child())
    await stranger.poll()
    await eventually(lambda: parent.events("ChildWorkflowExecutionStarted"), lambda events: len(events) == 2)
    assert (await inherited(child), await inherited(stranger)) == (heritage, ("", "", ""))

    heir = shop.build(runs_on, behavior=behavior)
    while (task := await heir.poll()).workflow_execution.workflow_id != child.id:
        await heir.complete(task)
    await heir.complete(task, command("continue_as_new_workflow_execution"))
    assert await inherited(child) == tuple(it and runs_on for it in heritage)


async def test_an_upgrade_that_was_passed_over_is_not_offered_again(shop):
    old = shop.build("1")
    await old.begin()
    await shop.make_current("2")
    await old.signal("go")
    await old.decide(command("continue_as_new_workflow_execution"))
    task = await old.poll()
    assert not attributes(task.history.events[-1]).target_worker_deployment_version_changed
    upgrade = "CONTINUE_AS_NEW_VERSIONING_BEHAVIOR_AUTO_UPGRADE"
    await old.complete(
        task, command("continue_as_new_workflow_execution", initial_versioning_behavior=upgrade)
    )
    await shop.build("2").decide()
    assert (await info(old)).versioning_info.deployment_version.build_id == "2"


@pytest.mark.parametrize("is_overridden", [False, True])
async def test_a_retry_starts_afresh_unless_an_override_pins_it(shop, is_overridden):
    old = shop.build("1")
    retry = {"initial_interval": seconds(0.01)}
    await old.start(retry_policy=retry, versioning_override=shop.pin("1") if is_overridden else None)
    task = await old.poll()
    await shop.make_current("2")
    await old.complete(task, command("fail_workflow_execution", failure=failure("no")))
    await shop.build("1" if is_overridden else "2").decide(finish())
    assert await inherited(old) == ("", "", "1" if is_overridden else "")


async def test_an_override_moves_queued_work(shop):
    old, new = shop.build("1"), shop.build("2")
    await old.begin(old.activity())
    await old.signal("go")
    with refused("FAILED_PRECONDITION", "is not present in task queue"):
        await override(old, shop.pin("3"))
    await override(old, shop.pin("2"))
    await override(old, shop.pin("2"))
    await new.poll_activity()
    await new.decide()
    await override(old, None)
    changes = [attributes(event) for event in await old.events("WorkflowExecutionOptionsUpdated")]
    assert [change.unset_versioning_override for change in changes] == [False, True]
    assert (await info(old)).versioning_info.deployment_version.build_id == "2"


@outlast_only("it waits three minutes instead, and never looks again")
async def test_drainage_counts_first_tasks_and_later_overrides(shop):
    old = shop.build("1")
    await old.start()
    task = await old.poll()
    await shop.make_current("2")
    await asyncio.sleep(2.1)
    assert await shop.status("1") == "DRAINING"
    await old.complete(task, finish())
    assert await shop.status("1") == "DRAINED"
    await old.start(versioning_override=shop.pin("1"))
    assert await shop.status("1") == "DRAINING"


@contextmanager
def paused(node):
    node.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        node.process.send_signal(signal.SIGCONT)


@outlast_only("it has no nodes to pause")
async def test_drainage_counts_a_child_that_is_yet_to_start(postgres, tmp_path, name):
    with Cluster(tmp_path, postgres.fresh(), [ALL_ROLES, "history"], {"lease_seconds": 60}) as cluster:
        shop = Deployment(await Client.connect(cluster.address), name)
        await shop.enrol("1", "2", kinds="workflow")
        await shop.make_current("1")
        hands = [shop.workflow(number) for number in range(30)]
        with paused(cluster.nodes[1]):
            looks = {asyncio.create_task(hand.is_gone()): hand for hand in hands}
            await asyncio.wait(looks, return_when=asyncio.FIRST_COMPLETED)
            near, far = await asyncio.wait(looks, timeout=1)
        await asyncio.gather(*far)
        parent, child = (shop.build("1", looks[ids.pop()]) for ids in (near, far))

        await parent.start()
        task = await parent.poll()
        await shop.make_current("2")
        with paused(cluster.nodes[1]):
            start = child.as_child(parent_close_policy="PARENT_CLOSE_POLICY_ABANDON")
            await parent.complete(task, start)
            await parent.terminate()
            await asyncio.sleep(2.1)
            assert await shop.status("1") == "DRAINING"
        await child.decide(finish())
        await shop.reaches("1", "DRAINED")


@outlast_only("it has no such limit")
async def test_first_polls_that_come_together_fill_a_deployment_exactly(tmp_path):
    with servers.outlast(tmp_path, {"limits.deployment_versions": 10}) as server:
        shop = Deployment(await Client.connect(server.address), "shop")
        polls = [asyncio.create_task(shop.build(str(number)).poll()) for number in range(25)]
        for poll in islice(asyncio.as_completed(polls), 15):
            with refused("RESOURCE_EXHAUSTED", "10 versions"):
                await poll
        waiting = {str(number) for number, poll in enumerate(polls) if not poll.done()}
        assert {it.deployment_version.build_id for it in (await shop.describe()).version_summaries} == waiting
        for poll in polls:
            poll.cancel()


@outlast_only("its figures are approximate")
@pytest.mark.parametrize(("activities", "crashes"), [(1200, False), (900, True)])
async def test_a_whole_backlog_moves_to_a_version_that_polls_late(own_server, name, activities, crashes):
    shop = Deployment(await Client.connect(own_server.address), name)
    await shop.enrol("1", kinds="workflow")
    build = shop.build("1")
    commands = [build.activity(activity_id=str(number)) for number in range(activities)]
    await build.begin(*commands, versioning_override=shop.pin("1"))
    await build.poll_activity()
    if crashes:
        own_server.restart()
        shop = Deployment(await Client.connect(own_server.address), name)
        await shop.build("1").poll_activity()

    async def queued():
        queues = (await shop.version("1", report_task_queue_stats=True)).version_task_queues
        return sum(it.stats.approximate_backlog_count for it in queues)

    await eventually(queued, lambda count: count == activities - 1 - crashes)


@outlast_only("it may not know this kind of queue")
async def test_a_workers_own_command_queue_does_not_join_its_version(shop, name):
    own = {"name": f"temporal-sys/worker-commands/{name}", "kind": "TASK_QUEUE_KIND_WORKER_COMMANDS"}
    poll = asyncio.create_task(shop.build("1").call("poll_nexus_task_queue", task_queue=own))
    fields = {"task_queue": own, "task_queue_type": "TASK_QUEUE_TYPE_NEXUS"}
    await eventually(lambda: shop.hand.call("describe_task_queue", **fields), lambda it: it.pollers)
    assert await shop.queues("1") == 2
    poll.cancel()


@outlast_only("it leaves a query where it was sent")
async def test_a_waiting_query_follows_its_run_to_another_version(shop):
    old, new = shop.build("1"), shop.build("2")
    await old.begin()
    asked = {"execution": old.execution, "query": {"query_type": "q"}}
    query = asyncio.create_task(old.call("query_workflow", **asked))
    await asyncio.sleep(0.3)
    await override(old, shop.pin("2"))
    passed_over = asyncio.create_task(old.poll())
    answer = {"completed_type": "QUERY_RESULT_TYPE_ANSWERED", "query_result": payloads("new")}
    await new.call("respond_query_task_completed", task_token=(await new.poll()).task_token, **answer)
    assert values((await query).query_result) == ["new"]
    assert not passed_over.done()
    passed_over.cancel()


@outlast_only("it ramps only what has a workflow id")
@pytest.mark.parametrize("is_queued_first", [False, True])
async def test_standalone_activities_follow_a_ramp(shop, name, is_queued_first):
    ids = {f"{name}-{number}" for number in range(40)}
    job = {"activity_type": {"name": "Work"}, "start_to_close_timeout": seconds(60)}

    async def take(build, count):
        return {(await shop.build(build).poll_activity()).activity_id for _ in range(count)}

    if not is_queued_first:
        await shop.ramp("2", 50)
    for id in ids:
        await shop.hand.call("start_activity_execution", activity_id=id, task_queue=shop.hand.queue, **job)
    if is_queued_first:
        await shop.ramp("2", 50)
    taken = await take("2", 3) | await take("1", 3)
    await shop.ramp("", 0)
    assert taken | await take("1", 34) == ids


@outlast_only("it ramps only what has a workflow id")
async def test_nexus_tasks_follow_a_ramp(client):
    nexus = await Nexus(client).open()
    shop = Deployment(client, nexus.name)
    await shop.enrol("1", "2", kinds="nexus")
    await shop.make_current("1")
    await shop.ramp("2", 50)
    await nexus.caller.begin(*(nexus.operation() for _ in range(25)))
    for build in "21":
        await nexus.answer(await shop.build(build).poll("poll_nexus_task_queue"), sync_success={})
    await eventually(lambda: nexus.caller.events("NexusOperationCompleted"), lambda events: len(events) == 2)
    await nexus.caller.terminate()


async def test_routing_is_guarded(shop, name):
    token = (await shop.call("describe_worker_deployment")).conflict_token
    await shop.ramp("2", 10, conflict_token=token)
    await shop.ramp("2", 10, conflict_token=token)
    with refused("FAILED_PRECONDITION", "conflict token"):
        await shop.ramp("2", 20, conflict_token=token)
    with refused("FAILED_PRECONDITION", "already current"):
        await shop.ramp("1", 20)
    with refused("INVALID_ARGUMENT"):
        await shop.ramp("2", 101)
    with refused("NOT_FOUND", "'3'"):
        await shop.make_current("3")
    with refused("FAILED_PRECONDITION", "current or ramping"):
        await shop.hand.call("delete_worker_deployment_version", deployment_version=shop.build("2").version)
    assert (await shop.make_current("2")).previous_version == f"{name}.1"
    routing = (await shop.describe()).routing_config
    assert (routing.current_version, routing.ramping_version, routing.revision_number) == (f"{name}.2", "", 3)
    await shop.reaches("1", "DRAINED")
    with refused("FAILED_PRECONDITION", "active pollers"):
        await shop.hand.call("delete_worker_deployment_version", deployment_version=shop.build("1").version)

    await shop.hand.start()
    await eventually(lambda: backlog(shop.hand))
    with refused("FAILED_PRECONDITION", "missing active task queues"):
        await shop.make_current("3", allow_no_pollers=True)
    await shop.make_current("3", allow_no_pollers=True, ignore_missing_task_queues=True)
    await shop.hand.poll()


@outlast_only("its refusals differ")
async def test_bad_and_deprecated_requests_say_why(client, hand):
    for deployment, words in [("a.b", "'.'"), ("", "not set"), ("x" * 501, "501 bytes"), ("__a", "'__'")]:
        with refused("INVALID_ARGUMENT", words):
            await Deployment(client, deployment).build("1", hand).poll()
    with refused("INVALID_ARGUMENT", "reserved"):
        await hand.call("poll_workflow_task_queue", task_queue={"name": "/_sys/1/q"})
    old_way = {
        "task_queue": hand.queue,
        "worker_version_capabilities": {"build_id": "1", "use_versioning": True},
    }
    with refused("UNIMPLEMENTED", "worker deployments"):
        await hand.call("poll_workflow_task_queue", **old_way)
    for method in ["get_worker_build_id_compatibility", "update_worker_versioning_rules", "list_deployments"]:
        with refused("UNIMPLEMENTED", "worker deployments"):
            await hand.call(method)


@outlast_only("its limits have other names")
async def test_a_restart_keeps_routing_and_an_unused_version_makes_room(tmp_path):
    odd = "it's a \\ build"
    with servers.outlast(tmp_path, {"limits.deployment_versions": 3}) as server:
        shop = Deployment(await Client.connect(server.address), "shop")
        await shop.enrol(odd, "2", "3")
        await shop.make_current(odd)
        await shop.build(odd).begin()
        await shop.make_current("3")
        await shop.hand.signal("go")
        with refused("RESOURCE_EXHAUSTED", "3 versions"):
            await shop.build("4").poll()
        server.restart()
        shop = Deployment(await Client.connect(server.address), "shop")
        await shop.enrol("4")
        summaries = (await shop.describe()).version_summaries
        assert [it.deployment_version.build_id for it in summaries] == ["4", "3", odd]
        await shop.build(odd).decide()
        await asyncio.sleep(2.1)
        assert await shop.status(odd) == "DRAINING"


async def test_the_cli_manages_a_deployment(shop, server, name):
    async def cli(line, *more, **options):
        return await server.cli(f"worker deployment {line}", *more, **options)

    version = f"--deployment-name {name} --build-id"
    await cli(f"set-ramping-version {version} 2 --percentage 25 --yes")
    described = await cli(f"describe --name {name}")
    assert "25" in described and "RampingVersionBuildID" in described
    await eventually(lambda: cli("list"), lambda printed: name in printed)
    await cli(f"set-ramping-version {version} 2 --delete --yes")
    await cli(f"update-version-metadata {version} 2 --metadata", 'commit="abc"')
    described = json.loads(await cli(f"describe-version {version} 2 --report-task-queue-stats -o json"))
    assert "commit" in described["metadata"] and len(described["taskQueuesInfos"]) == 2
    await cli(f"manager-identity set --deployment-name {name} --manager-identity robot --yes")
    assert "robot" in await cli(f"set-current-version {version} 2 --yes", status=1)
    await cli(f"manager-identity unset --deployment-name {name} --yes")
    await cli(f"set-current-version {version} 2 --yes")
    assert await shop.status("2") == "CURRENT"
    await cli(f"set-current-version --deployment-name {name} --unversioned --yes")
    assert (await shop.describe()).routing_config.current_version == "__unversioned__"

    await cli(f"create --name {name}-b")
    assert "already exists" in await cli(f"create --name {name}-b", status=1)
    spare = {"deployment_name": f"{name}-b", "build_id": "1"}
    for _ in range(2):
        await shop.hand.call("create_worker_deployment_version", deployment_version=spare, request_id="r")
    assert "has versions" in await cli(f"delete --name {name}-b", status=1)
    await cli(f"delete-version --deployment-name {name}-b --build-id 1")
    await cli(f"delete --name {name}-b")
    assert "found" in await cli(f"describe --name {name}-b", status=1)


async def test_the_cli_moves_workflows(shop, server, name):
    hands = [shop.build("1", shop.workflow(number)) for number in range(3)]
    for hand in hands:
        await hand.begin()

    async def pins():
        infos = [(await info(hand)).versioning_info.versioning_override for hand in hands]
        return [it.pinned.version.build_id or it.auto_upgrade for it in infos]

    behavior = "--versioning-override-behavior"
    pin = f"{behavior} pinned --versioning-override-deployment-name {name} --versioning-override-build-id 2"
    await server.cli(f"workflow update-options -w {hands[0].id} {pin}")
    assert await pins() == ["2", False, False]
    assert "OverridePinnedVersionBuildId" in await server.cli(f"workflow describe -w {hands[0].id}")
    query = f"TemporalWorkerDeploymentVersion = '{name}:1'"

    async def matches():
        return (await shop.hand.call("count_workflow_executions", query=query)).count

    await eventually(matches, lambda count: count == 2)
    await server.cli(f"workflow update-options {behavior} auto_upgrade --yes --query", query)
    await eventually(pins, ["2", True, True].__eq__)
    await server.cli(f"workflow update-options -w {hands[0].id} {behavior} unspecified")
    await server.cli(f"workflow reset with-workflow-update-options -w {hands[1].id} -e 4 --reason why {pin}")
    assert await pins() == [False, "2", True]
    assert (await shop.build("2").poll()).workflow_execution.workflow_id == hands[1].id


@activity.defn(name="step")
async def old_step() -> str:
    return "old"


@activity.defn(name="step")
async def new_step() -> str:
    return "new"


async def step():
    return await workflow.execute_activity("step", start_to_close_timeout=seconds(60))


@workflow.defn(name="Order", versioning_behavior=VersioningBehavior.PINNED)
class OldOrder:
    """Neither of the two can replay the other's history."""

    @workflow.run
    async def run(self, rounds: int, seen: list[str]) -> list[str]:
        seen = [*seen, "old", await step()]
        await workflow.sleep(0.2)
        if rounds == 0:
            return seen
        seen = await workflow.execute_child_workflow("Order", args=[0, seen])
        workflow.continue_as_new(args=[rounds - 1, seen])


@workflow.defn(name="Order", versioning_behavior=VersioningBehavior.PINNED)
class NewOrder:
    @workflow.run
    async def run(self, rounds: int, seen: list[str]) -> list[str]:
        await workflow.sleep(0.2)
        if rounds > 0:
            seen = await workflow.execute_child_workflow("Order", args=[0, seen])
        seen = [*seen, "new", await step()]
        if rounds == 0:
            return seen
        workflow.continue_as_new(args=[rounds - 1, seen])


@workflow.defn(versioning_behavior=VersioningBehavior.PINNED)
class Straggler:
    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: False)


@outlast_only("its lists lag, so its drainage is only right after a while")
async def test_a_ramp_to_incompatible_code_and_back_under_load(client, name):
    shop, numbers, ended = Deployment(client, name), count(), []

    def deployed(build, *definitions):
        config = WorkerDeploymentConfig(WorkerDeploymentVersion(name, build), use_worker_versioning=True)
        # Its cache is smaller than the load, so that tasks both replay and stick.
        return worker(
            client, name, Straggler, *definitions, deployment_config=config, max_cached_workflows=30
        )

    async def load():
        while not is_over.is_set():
            seen = await client.execute_workflow(
                "Order", args=[1, []], id=f"{name}-{next(numbers)}", task_queue=name
            )
            assert len(seen) == 6 and len(set(seen)) == 1, seen
            ended.append(seen[0])

    async def settle():
        """Gives the builds of workflows that began under the present routing."""
        begun = next(numbers) + 1
        handles = [
            await client.start_workflow("Order", args=[0, []], id=f"{name}-{begun}-{n}", task_queue=name)
            for n in range(30)
        ]
        return {(await handle.result())[0] for handle in handles}

    async def open_on(build):
        query = f"TemporalWorkerDeploymentVersion = '{name}:{build}' AND ExecutionStatus = 'Running'"
        return (await client.count_workflows(query)).count

    async def drains(build, straggler):
        await eventually(lambda: open_on(build), lambda count: count == 1)
        await asyncio.sleep(2.1)
        assert await shop.status(build) == "DRAINING"
        await straggler.terminate()
        assert (await shop.status(build), await open_on(build)) == ("DRAINED", 0)

    async def straggle(build):
        handle = await client.start_workflow(Straggler.run, id=f"{name}-on-{build}", task_queue=name)
        await eventually(
            handle.describe, lambda it: it.raw_info.versioning_info.deployment_version.build_id == build
        )
        return handle

    is_over = asyncio.Event()
    async with deployed("old", OldOrder, old_step):
        async with deployed("new", NewOrder, new_step):
            for build in ["old", "new"]:
                await eventually(lambda: shop.queues(build), lambda count: count == 2)  # noqa: B023
            await shop.make_current("old")
            loads = asyncio.gather(*(load() for _ in range(20)))
            straggler = await straggle("old")
            assert await settle() == {"old"}
            await shop.ramp("new", 50)
            assert await settle() == {"old", "new"}
            await shop.make_current("new")
            assert await settle() == {"new"}
            await drains("old", straggler)

            straggler = await straggle("new")
            await shop.ramp("old", 50)
            assert await settle() == {"old", "new"}
            await shop.make_current("old")
            await drains("new", straggler)
        # Nothing needs the workers that have just stopped.
        assert await settle() == {"old"}
        is_over.set()
        await loads

    runs, causes = 0, Counter()
    async for history in client.list_workflows(f"TaskQueue = '{name}'").map_histories():
        runs += 1
        causes.update(
            attributes(event).cause for event in history.events if kind(event) == "WorkflowTaskFailed"
        )
    print(f"{runs} runs; chains by build: {dict(Counter(ended))}; failed tasks by cause: {dict(causes)}")
    assert set(ended) == {"old", "new"} and not causes
