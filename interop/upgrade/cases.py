"""Each kind of state in flight: how a release makes it, and how it must go on under a later one.

`prepare` runs once, on the release. The test sets the clock to the moment when the release stopped and runs
`resume`, then restarts just over a day later and runs `finish`. So a deadline of a day is still ahead in
`resume`, and has passed in `finish`, however old the fixture is.

Fixtures do not change, so neither may what a `prepare` leaves. Add a case instead: older fixtures omit it.
"""

import asyncio
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from typing import Any

from temporalio.api.enums.v1 import BatchOperationState, TimeoutType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.api.protocol.v1 import Message
from temporalio.service import RPCError

from helpers.by_hand import Hand, accept, answer, attributes, command, failure, finish, kind, payloads, values
from helpers.deployments import Deployment
from helpers.nexus_by_hand import Nexus, payload
from helpers.support import eventually, refused, seconds, worker
from helpers.workflows import Notebook

from .sites import Site, Sites

HOUR, DAY, WEEK = timedelta(hours=1), timedelta(days=1), timedelta(weeks=1)
# A run that is found long overdue would be kept, as in a backup, and not expire.
LATER = DAY + timedelta(minutes=10)
DAILY_RETRY = {"initial_interval": DAY}
CASES: list[type["Case"]] = []


class Run(Hand):
    """A workflow whose tasks have time for an upgrade."""

    async def start(self, method: str = "start_workflow_execution", **fields: Any) -> Any:
        return await super().start(method, workflow_task_timeout=seconds(120), **fields)

    def activity(self, **fields: Any) -> Any:
        return super().activity(**{"start_to_close_timeout": WEEK} | fields)

    async def complete_activity(self, token: bytes, result: object = "done") -> None:
        await self.call("respond_activity_task_completed", task_token=token, result=payloads(result))

    async def end(self, **fields: Any) -> None:
        """Completes the workflow in its next task."""
        await self.decide(finish("done"), **fields)
        assert (await self.kinds())[-1] == "WorkflowExecutionCompleted"

    async def wake_and_end(self) -> None:
        await self.signal("wake")
        await self.end()

    async def signals(self) -> list[str]:
        return [attributes(it).signal_name for it in await self.events("WorkflowExecutionSignaled")]

    async def results(self) -> list[Any]:
        return [values(attributes(it).result)[0] for it in await self.events("ActivityTaskCompleted")]


def task_of(token: bytes) -> Any:
    return SimpleNamespace(task_token=token, attempt=1)


def timer(id: str, duration: timedelta) -> Any:
    return command("start_timer", timer_id=id, start_to_fire_timeout=duration)


async def succeeds(call: Any) -> bool:
    try:
        await call
    except RPCError:
        return False
    return True


class Case:
    def __init__(self, sites: Sites, held: dict[str, Any]) -> None:
        self.sites, self.held, self.name = sites, held, type(self).__name__

    def __init_subclass__(cls) -> None:
        CASES.append(cls)

    def run(
        self, suffix: object = "", namespace: str = "default", queue: str = "", on: Site | None = None
    ) -> Run:
        """Its task queue is its own, or else `queue`."""
        return Run((on or self.sites.east).client, f"{self.name}{suffix}", namespace, queue)

    async def prepare(self) -> None:
        raise NotImplementedError

    async def resume(self) -> None:
        """Most cases have nothing to do yet."""

    async def finish(self) -> None:
        raise NotImplementedError


class Asleep(Case):
    async def prepare(self) -> None:
        await self.run().begin(timer("day", DAY), timer("week", WEEK))
        await self.run("/delayed").start(workflow_start_delay=DAY)

    async def finish(self) -> None:
        run = self.run()
        await run.event("TimerFired")
        await run.decide(command("cancel_timer", timer_id="week"), finish())
        assert [attributes(it).timer_id for it in await run.events("TimerFired")] == ["day"]
        await run.event("WorkflowExecutionCompleted")
        await self.run("/delayed").end()


class TimingOut(Case):
    async def prepare(self) -> None:
        await self.run("/run").begin(workflow_run_timeout=DAY)
        run = self.run("/activity")
        await run.begin(run.activity(heartbeat_timeout=DAY, retry_policy={"maximum_attempts": 1}))
        await run.heartbeat(await run.poll_activity(), "page 7")

    async def finish(self) -> None:
        await self.run("/run").event("WorkflowExecutionTimedOut")
        run = self.run("/activity")
        # After an outage, a silent worker is given another minute for its heartbeat.
        await asyncio.sleep(50)
        info = (await run.wait_for("ActivityTaskTimedOut")).failure.timeout_failure_info
        assert info.timeout_type == TimeoutType.TIMEOUT_TYPE_HEARTBEAT
        assert values(info.last_heartbeat_details) == ["page 7"]
        await run.end()


class Retrying(Case):
    async def prepare(self) -> None:
        run = self.run("/activity")
        await run.begin(run.activity(input=payloads("card"), retry_policy=DAILY_RETRY))
        await run.heartbeat(task := await run.poll_activity(), "page 7")
        await run.fail_activity(task)
        self.held["spent"] = task.task_token

        run = self.run("/task")
        await run.start()
        await run.call("respond_workflow_task_failed", task_token=(await run.poll()).task_token)

    async def resume(self) -> None:
        with refused("NOT_FOUND"):
            await self.run().complete_activity(self.held["spent"])
        run = self.run("/task")
        assert (task := await run.poll()).attempt == 2
        await run.complete(task, finish())

    async def finish(self) -> None:
        run = self.run("/activity")
        task = await run.poll_activity()
        assert (task.attempt, values(task.input), values(task.heartbeat_details)) == (2, ["card"], ["page 7"])
        await run.complete_activity(task.task_token)
        assert (await run.wait_for("ActivityTaskStarted")).last_failure.message == "attempt 1"
        await run.end()


class Queued(Case):
    async def prepare(self) -> None:
        for number, priority in enumerate([3, 5, 3, 1]):
            await self.run(number, queue=self.name).start(priority={"priority_key": priority})
        run = self.run("/sticky")
        queue = {"name": "of-a-worker", "kind": "TASK_QUEUE_KIND_STICKY", "normal_name": run.id}
        await run.start()
        await run.decide(sticky_attributes={"worker_task_queue": queue, "schedule_to_start_timeout": DAY})
        await run.signal("wake")

    async def resume(self) -> None:
        for number in [3, 0, 2, 1]:
            await self.run(number, queue=self.name).end()

    async def finish(self) -> None:
        await self.run("/sticky").end()


class Large(Case):
    """A state that is stored as patches, and a history of several pages."""

    COUNT, DONE, INPUT = 40, 10, "0123456789" * 10_000

    async def prepare(self) -> None:
        run = self.run()
        activities = (run.activity(activity_id=f"{number:040}") for number in range(self.COUNT))
        await run.begin(*activities, input=payloads(self.INPUT))
        await self.work(self.DONE)
        page = await run.call("get_workflow_execution_history", execution=run.execution, maximum_page_size=20)
        self.held |= {"page_token": page.next_page_token, "next_event": len(page.history.events) + 1}

    async def work(self, count: int) -> None:
        for _ in range(count):
            task = await self.run().poll_activity()
            await self.run().complete_activity(task.task_token, int(task.activity_id))

    async def resume(self) -> None:
        run, token = self.run(), self.held["page_token"]
        page = await run.call(
            "get_workflow_execution_history", execution=run.execution, next_page_token=token
        )
        assert page.history.events[0].event_id == self.held["next_event"]
        await self.work(self.DONE)

    async def finish(self) -> None:
        await self.work(self.COUNT - 2 * self.DONE)
        assert sorted(await self.run().results()) == list(range(self.COUNT))
        await self.run().end()


class Capped(Case):
    """A task of the lowest priority goes only when nothing else can, which shows that the cap holds."""

    ACME, LAST = {"fairness_key": "acme"}, {"priority_key": 5}

    def member(self, suffix: str) -> Run:
        return self.run(suffix, queue=self.name)

    async def queue(self, line: str) -> list[str]:
        east = self.sites.east
        return (await east.outlast(f"queue {line} --address {east.address}")).split()

    async def prepare(self) -> None:
        await self.queue(f"set {self.name} --activities 1 --workflows 1 --total-activities 9")
        first = self.member("/first")
        activities = [first.activity(activity_id=id) for id in "ab"]
        last = first.activity(activity_id="last", priority=self.LAST | {"fairness_key": "other"})
        await first.begin(*activities, last, priority=self.ACME)
        self.held |= {"a": (await first.poll_activity()).task_token}
        await self.member("/second").start(priority=self.ACME)
        await self.member("/last").start(priority=self.LAST)

    async def resume(self) -> None:
        first = self.member("/first")
        await self.member("/last").end()
        assert (last := await first.poll_activity()).activity_id == "last"
        await first.complete_activity(last.task_token)
        await first.complete_activity(self.held["a"])
        assert (second := await first.poll_activity()).activity_id == "b"
        await first.complete_activity(second.task_token)

    async def finish(self) -> None:
        await self.member("/first").end()
        await self.member("/second").end()
        assert "0 running, at most 9" in " ".join(await self.queue(f"show {self.name}"))


class RunningActivities(Case):
    IDS = ["completes", "fails", "is-cancelled"]

    async def prepare(self) -> None:
        run = self.run()
        await run.begin(*(run.activity(activity_id=id, start_to_close_timeout=HOUR) for id in self.IDS))
        for _ in self.IDS:
            task = await run.poll_activity()
            self.held[task.activity_id] = task.task_token
        await run.signal("wake")
        await run.decide(command("request_cancel_activity_task", scheduled_event_id=7))

    async def resume(self) -> None:
        run, (completes, fails, cancelled) = self.run(), (self.held[id] for id in self.IDS)
        assert not (await run.heartbeat(task_of(completes))).cancel_requested
        await run.complete_activity(completes, "paid")
        await run.fail_activity(task_of(fails), non_retryable=True)
        assert (await run.heartbeat(task_of(cancelled))).cancel_requested
        await run.call("respond_activity_task_canceled", task_token=cancelled)

    async def finish(self) -> None:
        run = self.run()
        assert await run.results() == ["paid"]
        assert (await run.wait_for("ActivityTaskFailed")).scheduled_event_id == 6
        assert (await run.wait_for("ActivityTaskCanceled")).scheduled_event_id == 7
        await run.end()


class RunningTask(Case):
    async def prepare(self) -> None:
        run = self.run()
        await run.start()
        self.held["task"] = (await run.poll()).task_token
        await run.signal("buffered", request_id="once")

    async def resume(self) -> None:
        run = self.run()
        await run.signal("buffered", request_id="once")
        await run.complete(task_of(self.held["task"]))
        after = ["WorkflowTaskCompleted", "WorkflowExecutionSignaled", "WorkflowTaskScheduled"]
        assert (await run.kinds())[3:] == after

    async def finish(self) -> None:
        await self.run().end()


class Paused(Case):
    async def prepare(self) -> None:
        run = self.run("/workflow")
        await run.begin()
        await run.call("pause_workflow_execution", workflow_id=run.id, reason="audit", request_id="pause")
        await run.signal("meanwhile")
        run = self.run("/activity")
        await run.begin(run.activity())
        await run.call("pause_activity", execution=run.execution, id="a")

    async def finish(self) -> None:
        run = self.run("/workflow")
        assert (await run.kinds())[-1] == "WorkflowExecutionSignaled"
        await run.call("unpause_workflow_execution", workflow_id=run.id, request_id="unpause")
        await run.end()
        run = self.run("/activity")
        assert (await run.describe()).pending_activities[0].paused
        await run.call("unpause_activity", execution=run.execution, id="a")
        await run.complete_activity((await run.poll_activity()).task_token)
        await run.end()


class Children(Case):
    POLICIES = ["TERMINATE", "REQUEST_CANCEL", "ABANDON"]

    async def prepare(self) -> None:
        awaited = await self.run("/awaited", "children").register(retention_s=7 * 86_400)
        others = {self.run(f"/{it}"): f"PARENT_CLOSE_POLICY_{it}" for it in self.POLICIES}
        commands = (child.as_child(parent_close_policy=policy) for child, policy in others.items())
        await self.run().begin(awaited.as_child(), *commands)
        for child in [awaited, *others]:
            await child.decide()

    async def finish(self) -> None:
        await self.run("/awaited", "children").wake_and_end()
        assert values((await self.run().wait_for("ChildWorkflowExecutionCompleted")).result) == ["done"]
        await self.run().end()
        terminated, cancelled, abandoned = (self.run(f"/{it}") for it in self.POLICIES)
        await terminated.event("WorkflowExecutionTerminated")
        await cancelled.event("WorkflowExecutionCancelRequested")
        await cancelled.end()
        await abandoned.wake_and_end()


class Updates(Case):
    async def prepare(self) -> None:
        run = self.run()
        await run.begin()
        for id in ["completed", "accepted"]:
            call = asyncio.create_task(run.update(id, "ACCEPTED"))
            [request] = (task := await run.poll()).messages
            replies = [accept(request), *([answer(request, "first")] if id == "completed" else [])]
            await run.complete(task, messages=replies)
            await call
        call = asyncio.create_task(run.update("admitted", "ACCEPTED"))
        await eventually(run.kinds, lambda kinds: kinds[-1] == "WorkflowTaskScheduled")
        call.cancel()

    async def resume(self) -> None:
        run = self.run()
        [admitted] = (task := await run.poll()).messages
        accepted = Message(protocol_instance_id="accepted")
        replies = [answer(accepted, "second"), accept(admitted), answer(admitted, "third")]
        await run.complete(task, messages=replies)

    async def finish(self) -> None:
        run = self.run()
        outcomes = [(await run.update(id)).outcome for id in ["completed", "accepted", "admitted"]]
        assert [values(it.success) for it in outcomes] == [["first"], ["second"], ["third"]]
        await run.wake_and_end()


class Chains(Case):
    async def prepare(self) -> None:
        run = self.run("/continued")
        self.held["first_run"] = (await run.start(request_id="start")).run_id
        await run.signal("early", request_id="signal")
        await run.decide(command("continue_as_new_workflow_execution", input=payloads("second")))

        fail = command("fail_workflow_execution", failure=failure("once"))
        await self.run("/retried").begin(fail, input=payloads("card"), retry_policy=DAILY_RETRY)
        await self.run("/cron").start(cron_schedule="@every 24h")

        run = self.run("/reset")
        await run.begin(timer("week", WEEK))
        await run.signal("kept")
        await run.reset(4)

    async def resume(self) -> None:
        run = self.run("/continued")
        assert (await run.start(request_id="start")).run_id == self.held["first_run"]
        await run.signal("early", request_id="signal")
        assert await run.signals() == []
        await run.end()
        assert await self.run("/reset").signals() == ["kept"]
        await self.run("/reset").end()

    async def finish(self) -> None:
        run = self.run("/retried")
        started = await run.wait_for("WorkflowExecutionStarted")
        assert (started.attempt, values(started.input)) == (2, ["card"])
        await run.end()

        run = self.run("/cron")
        await run.decide(finish("yesterday"))
        started = await run.wait_for("WorkflowExecutionStarted")
        assert (started.cron_schedule, values(started.last_completion_result)) == (
            "@every 24h",
            ["yesterday"],
        )
        await run.terminate()


class Closed(Case):
    SHOP = "Shop = 'north' AND ExecutionStatus = "

    async def count(self, query: str) -> int:
        return (await self.run().call("count_workflow_executions", query=query)).count

    async def prepare(self) -> None:
        kinds = {"Shop": "INDEXED_VALUE_TYPE_KEYWORD"}
        request = AddSearchAttributesRequest(namespace="default", search_attributes=kinds)
        await self.sites.east.client.operator_service.add_search_attributes(request)
        fields = {"search_attributes": {"indexed_fields": {"Shop": payload("north")}}}
        await self.run().begin(finish("done"), memo={"fields": {"note": payload("ünï")}}, **fields)
        await self.run("/open").start(**fields)
        brief = await self.run(namespace="brief").register(retention_s=86_400)
        await brief.begin(finish())

    async def resume(self) -> None:
        assert [await self.count(f"{self.SHOP}'{it}'") for it in ["Running", "Completed"]] == [1, 1]
        await self.run("/open").end()

    async def finish(self) -> None:
        assert [await self.count(f"{self.SHOP}'{it}'") for it in ["Running", "Completed"]] == [0, 2]
        with refused("ALREADY_EXISTS"):
            await self.run().start(workflow_id_reuse_policy="WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE")
        await eventually(self.run(namespace="brief").is_gone)


class Schedules(Case):
    async def create(self, id: str, **schedule: Any) -> None:
        run = self.run(f"/{id}")
        action = {"workflow_id": run.id, "workflow_type": {"name": "ByHand"}, "task_queue": run.queue}
        schedule |= {"action": {"start_workflow": action}}
        schedule |= {"policies": {"overlap_policy": "SCHEDULE_OVERLAP_POLICY_BUFFER_ALL"}}
        await run.call("create_schedule", schedule_id=id, schedule=schedule, request_id=id)

    async def info(self, id: str) -> Any:
        return (await self.run().call("describe_schedule", schedule_id=id)).info

    async def prepare(self) -> None:
        # Its first time is about twelve hours away.
        daily = {"cron_string": [f"0 {(datetime.now(UTC).hour + 12) % 24} * * *"]}
        await self.create("daily", spec=daily)
        await self.create("limited", spec=daily, state={"limited_actions": True, "remaining_actions": 1})
        await self.create("paused", spec=daily, state={"paused": True, "notes": "audit"})
        await self.create("buffered")
        for id in "12":
            trigger = {"trigger_immediately": {}}
            await self.run().call("patch_schedule", schedule_id="buffered", patch=trigger, request_id=id)
            await eventually(lambda: self.info("buffered"), lambda info: info.running_workflows)
            # Actions of one second share a workflow id.
            await asyncio.sleep(1)

    async def serve(self, id: str, actions: int) -> list[Any]:
        """Gives the result that each run had from the one before."""
        run, results = self.run(f"/{id}"), []
        for number in range(actions):
            task = await run.poll()
            results += values(attributes(task.history.events[0]).last_completion_result)
            await run.complete(task, finish(number))
        info = await eventually(lambda: self.info(id), lambda info: not info.running_workflows)
        assert (info.action_count, info.buffer_size) == (actions, 0)
        return results

    async def resume(self) -> None:
        assert await self.serve("buffered", actions=2) == [0]

    async def finish(self) -> None:
        await self.serve("daily", actions=1)
        await self.serve("limited", actions=1)
        limited = await self.run().call("describe_schedule", schedule_id="limited")
        assert (limited.schedule.state.limited_actions, limited.schedule.state.remaining_actions) == (True, 0)
        await self.serve("paused", actions=0)


class Batches(Case):
    async def job(self, id: str) -> Any:
        return await self.run().call("describe_batch_operation", job_id=id)

    async def order(self, id: str, **fields: Any) -> None:
        fields |= {"visibility_query": f"WorkflowId STARTS_WITH '{self.name}'", "reason": "why"}
        await self.run().call("start_batch_operation", job_id=id, signal_operation={"signal": id}, **fields)

    async def prepare(self) -> None:
        for number in range(2):
            await self.run(number).start()
        await self.order("quick")
        await eventually(lambda: self.job("quick"), lambda job: job.HasField("close_time"))
        await self.order("daily", max_operations_per_second=1 / DAY.total_seconds())
        await eventually(lambda: self.job("daily"), lambda job: job.complete_operation_count == 1)

    async def finish(self) -> None:
        job = await eventually(lambda: self.job("daily"), lambda job: job.HasField("close_time"))
        assert job.state == BatchOperationState.BATCH_OPERATION_STATE_COMPLETED
        assert (job.complete_operation_count, job.failure_operation_count) == (2, 0)
        for number in range(2):
            assert await self.run(number).signals() == ["quick", "daily"]
            await self.run(number).end()


class Deployments(Case):
    @property
    def shop(self) -> Deployment:
        return Deployment(self.sites.east.client, self.name)

    async def prepare(self) -> None:
        shop = self.shop
        await shop.enrol("1", "2", "3")
        await shop.make_current("1")
        pinned = shop.build("1", shop.workflow("pinned"))
        await pinned.begin(pinned.activity())
        await shop.build("1", shop.workflow("upgrading"), "AUTO_UPGRADE").begin()
        await shop.make_current("2")
        await shop.ramp("3", 100)
        await shop.workflow("upgrading").signal("wake")
        await shop.workflow("overridden").start(versioning_override=shop.pin("2"))

    async def end(self, build_id: str, suffix: str) -> None:
        build = self.shop.build(build_id, self.shop.workflow(suffix))
        await build.decide(finish())
        assert (await build.kinds())[-1] == "WorkflowExecutionCompleted"

    async def finish(self) -> None:
        shop = self.shop
        await self.end("3", "upgrading")
        await self.end("2", "overridden")
        assert await shop.status("1") == "DRAINING"
        await self.run().complete_activity((await shop.build("1").poll_activity()).task_token)
        await self.end("1", "pinned")
        await shop.reaches("1", "DRAINED")


class Operations(Case):
    """Nexus: an operation that a workflow backs, and one that no handler has taken yet."""

    def nexus(self, name: str) -> Nexus:
        nexus = Nexus(self.sites.east.client)
        nexus.name, nexus.caller = name, self.run(f"/{name}/caller")
        nexus.handler = self.run(f"/{name}/handler", "billing", queue=name)
        return nexus

    async def prepare(self) -> None:
        await self.run(namespace="billing").register(retention_s=7 * 86_400)
        await (await self.nexus("started").open()).begin()
        waiting = await self.nexus("waiting").open()
        await waiting.caller.begin(waiting.operation())
        task = await waiting.take()
        await waiting.refuse(task, "UNAVAILABLE")
        self.held["request_id"] = task.request.start_operation.request_id

    async def finish(self) -> None:
        waiting, started = self.nexus("waiting"), self.nexus("started")
        start = (task := await waiting.take()).request.start_operation
        assert (start.request_id, start.payload) == (self.held["request_id"], payload(7))
        await waiting.answer(task, sync_success={"payload": payload("done")})
        await started.handler.end()
        for nexus in (waiting, started):
            assert (await nexus.caller.wait_for("NexusOperationCompleted")).result == payload("done")
            await nexus.caller.end()


class StandaloneActivities(Case):
    STATES = ["queued", "running", "retrying", "completed"]

    async def prepare(self) -> None:
        jobs = {state: self.run(f"/{state}") for state in self.STATES}
        for state, job in jobs.items():
            fields = {"activity_id": job.id, "activity_type": {"name": "Work"}, "task_queue": job.queue}
            fields |= {"input": payloads(state), "start_to_close_timeout": HOUR, "retry_policy": DAILY_RETRY}
            await job.call("start_activity_execution", request_id=state, **fields)
        self.held["running"] = (await jobs["running"].poll_activity()).task_token
        await jobs["retrying"].fail_activity(await jobs["retrying"].poll_activity())
        await self.serve("completed", attempt=1)

    async def serve(self, state: str, attempt: int) -> None:
        job = self.run(f"/{state}")
        task = await job.poll_activity()
        assert (task.attempt, values(task.input)) == (attempt, [state])
        await job.complete_activity(task.task_token, state)

    async def resume(self) -> None:
        await self.run().complete_activity(self.held["running"], "running")
        await self.serve("queued", attempt=1)

    async def finish(self) -> None:
        await self.serve("retrying", attempt=2)
        for state in self.STATES:
            job = self.run(f"/{state}")
            ended = await job.call("poll_activity_execution", activity_id=job.id)
            assert values(ended.outcome.result) == [state]


class SdkWorkflow(Case):
    async def prepare(self) -> None:
        client = self.sites.east.client
        async with worker(client, self.name, Notebook):
            handle = await client.start_workflow(Notebook.run, id=self.name, task_queue=self.name)
            await handle.signal(Notebook.note, "signal")
            await handle.execute_update(Notebook.add, "update")

    async def finish(self) -> None:
        client = self.sites.east.client
        async with worker(client, self.name, Notebook):
            handle = client.get_workflow_handle(self.name)
            assert await handle.query(Notebook.read) == ["signal", "update"]
            assert await handle.execute_update(Notebook.add, "later") == 3
            await handle.signal(Notebook.close)
            assert await handle.result() == ["signal", "update", "later"]


class Imports(Case):
    """One namespace has been cut over. The other has been copied, and waits for its cut-over."""

    async def copy(self, namespace: str, flags: str = "") -> None:
        east, west = self.sites.both
        await east.outlast(f"import --from {west.address} --to {east.address} -n {namespace} {flags}")

    async def prepare(self) -> None:
        for namespace in ["moved", "copied"]:
            source = await self.run("", namespace, on=self.sites.west).register(retention_s=7 * 86_400)
            await source.begin(timer("day", DAY), source.activity())
        # A cut-over stops if the source remembers a worker.
        self.sites.west.stop()
        await self.sites.west.open()
        await self.copy("moved", "--cut-over")
        await self.copy("copied")

    async def resume(self) -> None:
        with refused("FAILED_PRECONDITION"):
            await self.run("", "copied").signal("too early")
        await self.copy("copied", "--cut-over")

    async def finish(self) -> None:
        for namespace in ["moved", "copied"]:
            run = self.run("", namespace)
            await run.event("TimerFired")
            await run.complete_activity((await run.poll_activity()).task_token)
            await run.end()


class Standby(Case):
    """`mirrored` is active on east, with changes that west lacks. West has taken `forced` over by force.

    The link is left disabled, or a server would call the address that its peer had when the fixture was made.
    """

    def on_both_clusters(self, namespace: str) -> list[Run]:
        return [self.run("", namespace, on=site) for site in self.sites.both]

    async def fail_over(self, run: Run, cluster: str) -> None:
        await run.call("update_namespace", replication_config={"active_cluster_name": cluster})

    async def is_active(self, run: Run, cluster: str) -> None:
        def active(described: Any) -> bool:
            return described.replication_config.active_cluster_name == cluster

        await eventually(lambda: run.call("describe_namespace"), active)

    async def count(self, run: Run, query: str, expected: int) -> None:
        """Unlike a history, a count comes from the cluster that is asked."""
        await eventually(
            lambda: run.call("count_workflow_executions", query=query), lambda it: it.count == expected
        )

    async def prepare(self) -> None:
        await self.sites.link(True)
        for namespace in ["mirrored", "forced"]:
            east, west = self.on_both_clusters(namespace)
            clusters = [{"cluster_name": site.name} for site in self.sites.both]
            await east.register(7 * 86_400, is_global_namespace=True, clusters=clusters)
            await east.begin(east.activity())
            self.held[namespace] = (await east.poll_activity()).task_token
            await self.run("/marker", namespace).begin(finish())
            await self.count(west, "ExecutionStatus = 'Completed'", 1)
        # Leaves time for the standby to note that its first copy is whole.
        await asyncio.sleep(3)

        await self.sites.link(False)
        east, west = self.on_both_clusters("forced")
        await east.signal("lost")
        # The first release forced a failover unasked.
        if not await succeeds(self.fail_over(west, "west")):
            address = self.sites.west.address
            await self.sites.west.outlast(
                f"failover --force --active-cluster west -n forced --address {address}"
            )
        await west.signal("new")
        await self.sites.link(True)
        await self.is_active(east, "west")
        await self.run("/marker-2", "forced", on=self.sites.west).begin(finish())
        await self.count(east, "ExecutionStatus = 'Completed'", 2)
        await asyncio.sleep(3)

        await self.sites.link(False)
        await self.on_both_clusters("mirrored")[0].signal("unsent")
        await self.run("/unsent", "mirrored").start()
        message = {"namespace": "forced", "execution": east.execution, "signal_name": "from the outbox"}
        await self.run("/sender").begin(command("signal_external_workflow_execution", **message))

    async def resume(self) -> None:
        await self.sites.link(True)
        east, west = self.on_both_clusters("mirrored")
        await self.count(west, "ExecutionStatus = 'Running'", 2)
        await eventually(lambda: succeeds(self.fail_over(east, "west")))
        await west.complete_activity(self.held["mirrored"])

        east, west = self.on_both_clusters("forced")
        await west.complete_activity(self.held["forced"])
        await eventually(lambda: succeeds(self.fail_over(west, "east")))

    async def finish(self) -> None:
        east, west = self.on_both_clusters("mirrored")
        assert (await west.signals(), await west.results()) == (["unsent"], ["done"])
        await west.end()
        await self.run("/unsent", "mirrored", on=self.sites.west).end()
        await self.count(east, "ExecutionStatus = 'Completed'", 3)

        east, west = self.on_both_clusters("forced")
        await self.run("/sender").event("ExternalWorkflowExecutionSignaled")
        await self.run("/sender").end()
        assert (await east.signals(), await east.results()) == (["new", "from the outbox"], ["done"])
        await east.end()
        await self.count(west, "ExecutionStatus = 'Completed'", 3)


class Keys(Case):
    """Its steps need east to be stopped, and start it with roles checked."""

    async def prepare(self) -> None:
        east = self.sites.east
        await east.open(is_secured=True)
        for name, role in [("reader", "read"), ("writer", "write"), ("revoked", "write")]:
            self.held[name] = await east.access(f"add {name} default:{role}")
        await east.access("add billing default:worker --certificate")
        await east.access("revoke revoked")
        east.stop()

    async def finish(self) -> None:
        east = self.sites.east
        await east.open(is_secured=True)
        runs = {name: Run(await east.connect(self.held[name]), self.name) for name in ["reader", "writer"]}
        await runs["writer"].begin(finish())
        assert kind((await runs["reader"].history())[-1]) == "WorkflowExecutionCompleted"
        with refused("PERMISSION_DENIED"):
            await runs["reader"].start()
        east.client.api_key = self.held["revoked"]
        with refused("UNAUTHENTICATED"):
            await self.run().describe()
        [billing] = (line for line in (await east.access("list")).splitlines() if "billing" in line)
        assert {"certificate", "default:worker"} <= set(billing.split())
        east.stop()
