"""The search attributes that the server keeps up."""

import asyncio
import json

import pytest
from temporalio import workflow

from helpers.by_hand import command
from helpers.support import eventually, seconds, worker


@pytest.fixture
def expect(hand, pytestconfig):
    async def listed(attribute):
        query = (
            f"WorkflowId = '{hand.id}' AND ExecutionStatus != 'ContinuedAsNew' AND {attribute} IS NOT NULL"
        )
        found = (await hand.call("list_workflow_executions", query=query)).executions
        return [json.loads(each.search_attributes.indexed_fields[attribute].data) for each in found]

    async def expect(attribute, *entries, waits=False):
        expected = [list(entries)] if entries else []
        if waits or pytestconfig.getoption("server") == "temporal":
            await eventually(lambda: listed(attribute), lambda found: found == expected)
        assert await listed(attribute) == expected

    return expect


async def fail_task(hand, cause):
    task, cause = await hand.poll(), f"WORKFLOW_TASK_FAILED_CAUSE_{cause}"
    await hand.call("respond_workflow_task_failed", task_token=task.task_token, cause=cause)


async def test_five_failed_tasks_are_a_problem_until_one_completes(hand, expect):
    await hand.start()
    for _ in range(5):
        await expect("TemporalReportedProblems")
        await fail_task(hand, "WORKFLOW_WORKER_UNHANDLED_FAILURE")
        # New events start the attempts afresh, but not this count.
        await hand.signal("poke")
    cause = "cause=WorkflowTaskFailedCauseWorkflowWorkerUnhandledFailure"
    await expect("TemporalReportedProblems", "category=WorkflowTaskFailed", cause)
    await hand.decide()
    await expect("TemporalReportedProblems")


@workflow.defn(name="Changing")
class Before:
    @workflow.run
    async def run(self):
        await asyncio.sleep(3600)


@workflow.defn(name="Changing")
class After:
    @workflow.run
    async def run(self):
        await workflow.execute_activity("new", start_to_close_timeout=seconds(1))


@pytest.mark.outlast_only("it waits for five failures, and then names the timeout of the last")
async def test_non_determinism_is_named_at_once_and_for_good(client, start, hand, expect):
    async with worker(client, hand.id, Before, max_cached_workflows=0):
        await start(Before.run, task_timeout=seconds(1))
        await hand.wait_for("TimerStarted")
    problem = ["category=WorkflowTaskFailed", "cause=WorkflowTaskFailedCauseNonDeterministicError"]
    async with worker(client, hand.id, After, max_cached_workflows=0):
        await hand.signal("poke")
        await expect("TemporalReportedProblems", *problem, waits=True)
        await eventually(hand.describe, lambda it: it.pending_workflow_task.attempt >= 3)
        await expect("TemporalReportedProblems", *problem)
    await hand.terminate()
    await expect("TemporalReportedProblems")


@pytest.mark.outlast_only("it waits for five failures")
async def test_another_failure_after_non_determinism_does_not_clear_it(hand, expect):
    await hand.start()
    await fail_task(hand, "NON_DETERMINISTIC_ERROR")
    await hand.signal("poke")
    await fail_task(hand, "WORKFLOW_WORKER_UNHANDLED_FAILURE")
    cause = "cause=WorkflowTaskFailedCauseWorkflowWorkerUnhandledFailure"
    await expect("TemporalReportedProblems", "category=WorkflowTaskFailed", cause)
    await hand.decide()
    await expect("TemporalReportedProblems")


@pytest.mark.outlast_only("it does not report activities")
async def test_an_activity_that_keeps_failing_is_a_problem_until_it_ends(hand, expect):
    policy = {"initial_interval": seconds(0.01), "backoff_coefficient": 1}
    await hand.begin(hand.activity(retry_policy=policy))
    for _ in range(5):
        await expect("TemporalReportedProblems")
        await hand.fail_activity(await hand.poll_activity())
    await expect("TemporalReportedProblems", "category=ActivityFailed", "activityType=Work", "cause=Trouble")
    await hand.call("respond_activity_task_completed", task_token=(await hand.poll_activity()).task_token)
    await expect("TemporalReportedProblems")

    await hand.decide(hand.activity(retry_policy=policy, heartbeat_timeout=seconds(0.01)))
    for _ in range(5):
        await hand.poll_activity()
    problem = ["category=ActivityTimedOut", "activityType=Work", "cause=ActivityTimedOutCauseHeartbeat"]
    await expect("TemporalReportedProblems", *problem, waits=True)


async def test_pauses(hand, expect):
    await hand.begin(hand.activity())
    await hand.call("pause_activity", execution=hand.execution, id="a")
    await expect("TemporalPauseInfo", "property:activityType=Work")
    await hand.call("pause_workflow_execution", workflow_id=hand.id, reason="audit")
    await expect("TemporalPauseInfo", f"Workflow:{hand.id}", "Reason:audit", "property:activityType=Work")
    await hand.call("unpause_workflow_execution", workflow_id=hand.id)
    await expect("TemporalPauseInfo", "property:activityType=Work")
    await hand.call("unpause_activity", execution=hand.execution, id="a")
    await expect("TemporalPauseInfo")


async def test_build_ids_are_those_that_ran_this_run(hand, expect):
    await hand.start()
    for build in "aba":
        await hand.decide(worker_version_stamp={"build_id": build})
        await hand.signal("poke")
    await expect("BuildIds", "unversioned", "unversioned:a", "unversioned:b")
    await hand.decide(command("continue_as_new_workflow_execution"))
    await hand.decide(worker_version_stamp={"build_id": "b"})
    await expect("BuildIds", "unversioned", "unversioned:b")


async def test_an_entry_stays_until_the_last_activity_behind_it_is_mended(hand, expect):
    other = {"activity_id": "c", "activity_type": {"name": "Other"}}
    await hand.begin(hand.activity(), hand.activity(activity_id="b"), hand.activity(**other))
    for name in "abc":
        await hand.call("pause_activity", execution=hand.execution, id=name)
    left = ["property:activityType=Other", "property:activityType=Work"]
    for name, entries in [("a", left), ("b", left[:1]), ("c", [])]:
        await hand.call("unpause_activity", execution=hand.execution, id=name)
        await expect("TemporalPauseInfo", *entries)
