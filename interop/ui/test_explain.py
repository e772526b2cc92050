"""`outlast explain` names each cause that a real worker produces, and its commands repair them."""

import asyncio
import json
import os
import subprocess
import unicodedata
from contextlib import AsyncExitStack, nullcontext
from pathlib import Path

import pytest
from temporalio import activity, workflow
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.common import Priority, RetryPolicy, VersioningBehavior, WorkerDeploymentVersion
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.worker import WorkerDeploymentConfig

from helpers import servers
from helpers.by_hand import Hand
from helpers.clusters import Cluster
from helpers.support import eventually, failure_of, seconds, worker
from helpers.workflows import Echo, Notebook

pytestmark = pytest.mark.outlast_only("it has no explain")

ODD = "-it's \"odd\" \\' $(touch x) `touch x` !! %_ \x1b[2J\x9b\n\u202eé"


@activity.defn
async def step(text: str) -> str:
    return text


@activity.defn
async def hang(_: str) -> None:
    await asyncio.Event().wait()


@activity.defn(name=ODD)
async def decline(_: str) -> None:
    delay = seconds(3600 if activity.info().attempt >= 5 else 0.01)
    raise ApplicationError("the card\x1b[31m is declined", type="CardError", next_retry_delay=delay)


@activity.defn(name=ODD)
async def accept(_: str) -> str:
    return "paid"


@workflow.defn
class Calls:
    @workflow.run
    async def run(self, names: list[str], queue: str | None = None) -> list[str]:
        options = {"start_to_close_timeout": seconds(600), "task_queue": queue, "retry_policy": RetryPolicy()}
        return await asyncio.gather(*(workflow.execute_activity(name, "x", **options) for name in names))


@workflow.defn(name=ODD)
class Before:
    @workflow.run
    async def run(self) -> None:
        for name in ["step", "hang"]:
            await workflow.execute_activity(name, "x", start_to_close_timeout=seconds(600))


@workflow.defn(name=ODD)
class After:
    @workflow.run
    async def run(self) -> str:
        await workflow.execute_activity("step", "x", start_to_close_timeout=seconds(600))
        await asyncio.sleep(0.01)
        return "new"


@workflow.defn
class Divides:
    @workflow.run
    async def run(self) -> float:
        return 6 / int(await workflow.execute_activity("divisor", start_to_close_timeout=seconds(60)))


@workflow.defn
class Sleeps:
    @workflow.run
    async def run(self) -> None:
        await workflow.sleep(seconds(7200), summary="cooling off")


@workflow.defn
class Parent:
    @workflow.run
    async def run(self, sleepers: int) -> None:
        name = workflow.info().workflow_id
        children = [await workflow.start_child_workflow("Sleeps", id=f"{name}/{n}") for n in range(sleepers)]
        await workflow.execute_child_workflow("Calls", [ODD], id=f"{name}/payment")
        await asyncio.gather(*children)


class Desk:
    """A namespace of the test's own, and an operator's shell."""

    def __init__(self, server, client, folder):
        self.server, self.client, self.folder = server, client, folder

    def worker(self, *definitions, queue="orders", **options):
        return worker(self.client, queue, *definitions, **options)

    def build(self, build_id, *definitions):
        """A worker of the deployment "shop", whose workflows are pinned."""
        version = WorkerDeploymentVersion("shop", build_id)
        config = WorkerDeploymentConfig(version, True, VersioningBehavior.PINNED)
        return self.worker(*definitions, deployment_config=config)

    async def route(self, role, build_id, **fields):
        """Makes a version current or ramping."""
        fields |= {"deployment_name": "shop", "build_id": build_id, "allow_no_pollers": True}
        fields |= {"ignore_missing_task_queues": True}
        await self.hand().call(f"set_worker_deployment_{role}_version", **fields)

    async def start(self, definition, *args, id="w", queue="orders", **options):
        return await self.client.start_workflow(definition, args=args, id=id, task_queue=queue, **options)

    def hand(self, id="w"):
        return Hand(self.client, id, self.client.namespace)

    async def run(self, *argv, status=0):
        path = f"{Path(servers.OUTLAST).parent}{os.pathsep}{os.environ['PATH']}"
        options = {"cwd": self.folder, "env": servers.CLI_ENV | {"PATH": path}, "capture_output": True}
        done = await asyncio.to_thread(subprocess.run, argv, input=b"y\n", **options)
        text = (done.stdout + done.stderr).decode()
        assert done.returncode == status, text
        assert not (self.folder / "x").exists(), "a value ran as a command"
        return text

    async def explain(self, *words, status=0):
        place = ["--address", self.server.address, "--namespace", self.client.namespace]
        text = await self.run(servers.OUTLAST, "explain", *place, *words, status=status)
        assert not [
            letter for letter in text if unicodedata.category(letter) in ("Cc", "Cf") and letter != "\n"
        ]
        return text

    async def findings(self, id=None):
        return json.loads(await self.explain("--json", *(["--", id] if id else [])))["findings"]

    async def finding(self, cause, id=None, **facts):
        """Waits for a finding with that cause and those facts."""

        def pick(findings):
            return [each for each in findings if each["cause"] == cause and facts.items() <= each.items()]

        return pick(await eventually(lambda: self.findings(id), pick))[0]

    async def paste(self, finding):
        [command] = [advice["command"] for advice in finding["advice"] if advice["command"]]
        return await self.run("bash", "-c", command)


@pytest.fixture
async def desk(request, server, name, tmp_path):
    """A parameter gives it a server of its own, with those settings."""
    settings = getattr(request, "param", None)
    with servers.outlast(tmp_path, settings) if settings else nullcontext(server) as server:
        client = await Client.connect(server.address, namespace=name)
        await Hand(client, "", name).register()
        yield Desk(server, client, tmp_path)


async def test_no_worker_and_a_queue_of_a_similar_name(desk):
    async with desk.worker(Calls, step), desk.worker(Echo, queue="refunds"):
        begun = Hand(desk.client, "begun", desk.client.namespace, "Order'")
        await begun.begin()
        lost = await desk.start(Echo, "hello", id="lost", queue="Order'")
        calls = await desk.start(Calls, ["step"], "odrers")
        await desk.finding("no_worker", "lost", task_queue_type="workflow", similar_task_queue="orders")
        text = await desk.explain("lost")
        assert 'PROBLEM: No worker takes workflows from the queue "Order\'".' in text
        assert 'The queue "orders" has one.' in text

        await desk.paste(await desk.finding("no_worker", task_queue="Order'", backlog=1))
        await failure_of(lost)
        assert not (await begun.describe()).workflow_execution_info.HasField("close_time")
        await desk.finding("no_worker", task_queue="odrers", task_queue_type="activity")
        await desk.paste(
            await desk.finding("no_worker", "w", activity_type="step", similar_task_queue="orders")
        )
        assert await calls.result() == ["x"]
    assert await desk.explain() == f'Namespace "{desk.client.namespace}": no problems.\n'


async def test_a_worker_that_has_gone_is_named(desk):
    async with desk.worker(Notebook, identity="worker-7"):
        notebook = await desk.start(Notebook)
        await desk.finding("signal", "w")
    await notebook.signal("note", "hello")
    finding = await desk.finding("no_worker", "w", similar_task_queue=None)
    assert 'The last was "worker-7"' in finding["details"][0]


async def test_only_versioned_workers_and_no_current_version(desk):
    async with desk.build(ODD, Echo):
        echo = await desk.start(Echo, "hello")
        finding = await desk.finding("no_worker_of_version", "w", version=None, severity="problem")
        assert finding["title"] == 'No version is current for workflows on the queue "orders"'
        await desk.paste(finding)
        assert await echo.result() == "hello"


@pytest.mark.parametrize(
    ("role", "fields", "reason"),
    [
        ("current", {}, "That version is current."),
        ("ramping", {"percentage": 100}, "A ramp sends them 100% of the work."),
    ],
)
async def test_work_that_is_routed_to_a_version_with_no_workers(desk, role, fields, reason):
    await desk.route("current", "1")
    async with desk.build("2", Echo):
        await desk.route(role, "2", **fields)
        assert await (await desk.start(Echo, "first", id="first")).result() == "first"
    async with desk.build("1", Echo):
        echo = await desk.start(Echo, "hello")
        finding = await desk.finding("no_worker_of_version", "w", version="shop:2")
        assert finding["details"][:2] == [reason, 'The queue is polled by workers of "shop:1".']
        await desk.paste(finding)
        assert await echo.result() == "hello"


@pytest.mark.parametrize("id", ["w", None])
async def test_a_run_that_is_pinned_to_a_version_with_no_workers(desk, id):
    await desk.route("current", "1")
    async with desk.build("1", Notebook):
        notebook = await desk.start(Notebook)
        await desk.finding("signal", "w")
    await desk.route("current", "2")
    async with desk.build("2", Notebook):
        await notebook.signal("note", "hello")
        finding = await desk.finding("no_worker_of_version", id, version="shop:1")
        assert finding["title"] == 'No workers of "shop:1" take workflows from the queue "orders"'
        assert finding["details"][0] == "The work is pinned to that version."
        await desk.paste(finding)
        await desk.finding("signal", "w")


async def test_an_activity_is_pinned_only_if_its_version_has_polled_its_queue(desk):
    await desk.route("current", "1")
    async with desk.build("1", Calls), desk.build("2", Calls, step):
        calls = await desk.start(Calls, ["step"])
        await desk.paste(await desk.finding("no_worker_of_version", "w", version=None, activity_type="step"))
        assert await calls.result() == ["x"]


async def test_a_saturated_queue(desk):
    async with desk.worker(Calls, hang, max_concurrent_activities=2):
        await desk.start(Calls, ["hang"] * 5)
        finding = await desk.finding("queue_saturated", "w", backlog=3, severity="delay")
        assert "They are running 2 activities." in finding["details"]
        await desk.finding("activity_running", "w", activity_type="hang")


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ("outlast queue set orders --total-activities 0", "The queue may run 0 activities at once"),
        ("outlast queue set orders --activities 0", 'The fairness key "it\'s" may run 0 activities at once'),
        ("outlast queue set orders --workflows 0", 'The fairness key "it\'s" may run 0 workflows at once'),
        (
            "temporal task-queue config set -t orders --task-queue-type activity --queue-rps-limit 0",
            "The queue is limited to 0 activities a second",
        ),
    ],
)
async def test_a_limited_queue(desk, limit, words):
    await desk.run(*limit.split(), "--address", desk.server.address, "--namespace", desk.client.namespace)
    async with desk.worker(Calls, step):
        calls = await desk.start(Calls, ["step"], priority=Priority(fairness_key="it's"))
        finding = await desk.finding("queue_limited", "w")
        assert words in " ".join(finding["details"])
        await desk.paste(finding)
        assert await calls.result() == ["x"]


async def test_an_activity_that_keeps_failing(desk):
    async with desk.worker(Calls, decline):
        one, *others = [await desk.start(Calls, [ODD], id=id) for id in [ODD, "nul\0", "c"]]
        finding = await desk.finding(
            "activity_failing", ODD, attempt=6, severity="problem", activity_type=ODD
        )
        assert finding["error"] == "CardError: the card\x1b[31m is declined"
        [pending] = (await one.describe()).raw_description.pending_activities
        assert finding["next_attempt_time"][:19] == pending.next_attempt_schedule_time.ToJsonString()[:19]
        text = await desk.explain("--", ODD)
        assert "Attempt 6 starts in 59m" in text
        assert r"Error: CardError: the card\u{1b}[31m is declined" in text
        group = await desk.finding("activity_failing", count=3, error=finding["error"])
        assert sorted(group["examples"]) == sorted([ODD, "nul\0", "c"])
        assert "in 3 workflows" in await desk.explain()
    async with desk.worker(Calls, accept):
        await desk.paste(finding)
        assert await one.result() == ["paid"]
        await desk.paste(group)
        assert [await other.result() for other in others] == [["paid"]] * 2


async def test_non_determinism(desk):
    async with desk.worker(Before, Notebook, step, hang):
        runs = [await desk.start(Before, id=id) for id in ["a", "b", "c"]]
        healthy = await desk.start(Notebook, id="healthy")
        for run in runs:
            await desk.finding("activity_running", run.id, activity_type="hang")
    async with desk.worker(After, Notebook, step):
        for run in runs:
            await run.signal("wake")
        finding = await desk.finding("non_determinism", "a", event_id=11, reset_event_id=10)
        assert finding["details"] == ['They part at event 11, ActivityTaskScheduled "hang".']
        group = await desk.finding("non_determinism", count=3, workflow_type=ODD)
        assert "Nondeterminism" in group["error"]

        await desk.paste(finding)
        assert await desk.client.get_workflow_handle("a").result() == "new"
        await desk.paste(group)
        await eventually(desk.findings, lambda findings: not findings)
        assert [await desk.client.get_workflow_handle(id).result() for id in "bc"] == ["new"] * 2
        assert (await healthy.describe()).status == WorkflowExecutionStatus.RUNNING


@pytest.mark.parametrize("desk", [{"limits.problem_failures": 1}], indirect=True)
async def test_code_that_fails(desk):
    divisors = iter("02")

    @activity.defn
    async def divisor() -> str:
        return next(divisors)

    async with desk.worker(Divides, divisor):
        await desk.start(Divides)
        assert "division by zero" in (await desk.finding("workflow_task_failing", "w"))["error"]
        await desk.paste(await desk.finding("workflow_task_failing", count=1, workflow_type="Divides"))
        await eventually(desk.findings, lambda findings: not findings)
        assert await desk.client.get_workflow_handle("w").result() == 3


async def test_tasks_that_time_out(desk):
    hand = desk.hand()
    await hand.start(workflow_task_timeout=seconds(0.1))
    for _ in range(3):
        await hand.poll()
    await desk.finding("workflow_task_timing_out", "w", severity="problem")


@pytest.mark.parametrize(
    ("desk", "size"),
    [({"limits.history_events": 100}, 1), ({"limits.history_bytes": 100_000}, 5000)],
    indirect=["desk"],
)
async def test_a_history_near_its_limit(desk, size):
    async with desk.worker(Notebook):
        notebook = await desk.start(Notebook)
        await notebook.execute_update("add", "first")
        assert await desk.findings() == []
        for _ in range(14):
            await notebook.signal("note", "x" * size)
            await notebook.query("read")
        finding = await desk.finding("long_history", "w", severity="problem", filled_by="note")
        assert 'What fills it: signal "note", 14 times' in " ".join(finding["details"])
        await desk.paste(await desk.finding("long_history", count=1))
        assert isinstance(await failure_of(notebook), CancelledError)


async def test_a_timer_and_a_delayed_start(desk):
    async with desk.worker(Sleeps):
        await desk.start(Sleeps)
        await desk.start(Sleeps, id="later", start_delay=seconds(86_400))
        finding = await desk.finding("timer", "w", severity="normal")
        assert finding["title"] == "Waiting for a timer, which fires in 1h 59m"
        assert '"cooling off"' in finding["details"][0]
        assert (await desk.finding("start_delay", "later"))["title"] == "Waiting to begin, in 23h 59m"
        assert await desk.findings() == []


async def test_the_child_in_trouble_is_followed(desk):
    async with desk.worker(Parent, Sleeps, Calls, decline):
        await desk.start(Parent, 5)
        await desk.finding("activity_failing", count=1)
        first, *others = await desk.findings("w")
        assert (first["cause"], first["severity"], first["child_workflow_id"]) == (
            "child",
            "problem",
            "w/payment",
        )
        assert first["child"]["findings"][0]["cause"] == "activity_failing"
        assert [other["child"]["findings"][0]["cause"] for other in others] == ["timer"] * 2
        assert "\n    PROBLEM: The activity " in await desk.explain("w")


async def test_pauses(desk):
    async with desk.worker(Calls):
        calls = await desk.start(Calls, [ODD])
        await desk.finding("no_worker", "w", task_queue_type="activity")
        await desk.hand().call("pause_activity", execution={"workflow_id": "w"}, type=ODD, reason="audit")
        assert '"audit"' in (await desk.finding("activity_paused", "w"))["details"][0]
        await desk.hand().call("pause_workflow_execution", workflow_id="w", identity="kim", request_id="1")
        assert '"kim"' in (await desk.finding("paused", "w"))["details"][0]
    async with desk.worker(Calls, accept):
        await desk.paste(await desk.finding("paused", count=1))
        await desk.paste(await desk.finding("activity_paused", count=1))
        assert await calls.result() == ["paid"]


async def test_nothing_pending_but_a_signal_and_then_closed(desk):
    async with desk.worker(Notebook):
        notebook = await desk.start(Notebook, start_signal="note", start_signal_args=["hello"])
        finding = await desk.finding("signal", "w", severity="normal")
        assert 'The last signal was "note"' in finding["details"][1]
        assert "Stack for" in await desk.paste(finding)
        await notebook.terminate(reason="by mistake")
        await desk.start(Notebook)
    text = await desk.explain("w", "--run-id", notebook.result_run_id)
    assert "Terminated after" in text
    assert '"by mistake"' in text
    assert "not found" in await desk.explain("nobody\x1b", status=1)


async def test_queues_are_gathered_from_every_node(postgres, tmp_path):
    names = [letter * 6 for letter in "abcdefghijkl"]
    with Cluster(tmp_path, postgres.fresh(), ["frontend", "history,matching", "matching,worker"]) as cluster:
        desk = Desk(cluster, await Client.connect(cluster.address), tmp_path)
        async with AsyncExitStack() as workers:
            for name in names:
                await workers.enter_async_context(desk.worker(Echo, queue=name))
                await desk.start(Echo, "hello", id=name, queue=f"{name}x")
            for name in names:
                await desk.finding("no_worker", name, similar_task_queue=name)
