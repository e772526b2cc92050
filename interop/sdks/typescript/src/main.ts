// Runs workflows on the server at the given address, checks their results and replays their histories.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import {
  ApplicationFailure,
  Client,
  Connection,
  type WorkflowHandle,
  type WorkflowHandleWithFirstExecutionRunId,
  WorkflowUpdateFailedError,
} from "@temporalio/client";
import { bundleWorkflowCode, type History, NativeConnection, Worker } from "@temporalio/worker";
import * as activities from "./activities";
import { balanceQuery, closeSignal, depositSignal, withdrawUpdate } from "./workflows";

const taskQueue = `typescript-${randomUUID()}`;

/** Returns the workflows that it started. */
async function runScenarios(client: Client): Promise<WorkflowHandleWithFirstExecutionRunId[]> {
  const started: WorkflowHandleWithFirstExecutionRunId[] = [];
  async function start(name: string, type: string, ...args: unknown[]): Promise<WorkflowHandle> {
    const workflowId = `${taskQueue}-${name}`;
    console.log(`starting ${workflowId}`);
    const handle = await client.workflow.start(type, { workflowId, taskQueue, args });
    started.push(handle);
    return handle;
  }

  await expectResult(await start("retry", "retry", 3), "succeeded on attempt 3");
  await expectResult(await start("retries-exhausted", "retry", 4), "TooEarly on attempt 3");
  await expectResult(await start("heartbeat", "heartbeat"), "failed, stalled, finished");
  await expectResult(await start("timer", "timer"), true);
  await expectResult(await start("child", "parent"), "child 2 1 0");
  await expectResult(await start("version", "versioned"), "new");
  await exchangeMessages(await start("messages", "account"));
  return started;
}

async function expectResult(handle: WorkflowHandle, want: unknown): Promise<void> {
  assert.equal(await handle.result(), want);
}

async function exchangeMessages(account: WorkflowHandle): Promise<void> {
  await account.signal(depositSignal, 100);
  assert.equal(await account.query(balanceQuery), 100);
  await assert.rejects(
    account.executeUpdate(withdrawUpdate, { args: [101] }),
    (rejection) =>
      rejection instanceof WorkflowUpdateFailedError &&
      rejection.cause instanceof ApplicationFailure &&
      rejection.cause.type === "Overdrawn",
  );
  assert.equal(await account.executeUpdate(withdrawUpdate, { args: [30] }), 70);
  await account.signal(closeSignal);
  await expectResult(account, 70);
  assert.equal(await account.query(balanceQuery), 70);
}

/** Yields the histories of a run, its children and its successors. */
async function* histories(
  client: Client,
  workflowId: string,
  runId: string,
): AsyncIterable<{ workflowId: string; history: History }> {
  const history = await client.workflow.getHandle(workflowId, runId).fetchHistory();
  yield { workflowId, history };
  for (const event of history.events ?? []) {
    const child = event.childWorkflowExecutionStartedEventAttributes?.workflowExecution;
    if (child?.workflowId && child.runId) {
      yield* histories(client, child.workflowId, child.runId);
    }
    const next = event.workflowExecutionContinuedAsNewEventAttributes?.newExecutionRunId;
    if (next) {
      yield* histories(client, workflowId, next);
    }
    // The retry of a failed task can succeed, and so hide a fault from the result.
    assert.ifError(event.workflowTaskFailedEventAttributes);
  }
}

async function main([address, ...extra]: string[]): Promise<void> {
  assert(address && extra.length === 0, "usage: node build/main.js HOST:PORT");
  const workflowBundle = await bundleWorkflowCode({ workflowsPath: require.resolve("./workflows") });
  setTimeout(() => assert.fail("timed out"), 90_000).unref();

  const client = new Client({ connection: await Connection.connect({ address }) });
  const connection = await NativeConnection.connect({ address });
  const worker = await Worker.create({ connection, taskQueue, workflowBundle, activities });
  const started = await worker.runUntil(runScenarios(client));
  await connection.close();

  let replayed = 0;
  for (const { workflowId, firstExecutionRunId } of started) {
    const chain = histories(client, workflowId, firstExecutionRunId);
    for await (const { error } of Worker.runReplayHistories({ workflowBundle }, chain)) {
      assert.ifError(error);
      replayed += 1;
    }
  }
  await client.connection.close();
  console.log(`replayed ${replayed} histories`);
}

main(process.argv.slice(2)).catch((fault: unknown) => {
  console.error(fault);
  process.exit(1);
});
