// Launches the given program as the SDK's time-skipping test server, and sleeps through a year on it.

import assert from "node:assert/strict";
import { TestWorkflowEnvironment } from "@temporalio/testing";
import { Worker } from "@temporalio/worker";
import { timer } from "./workflows";

const DAY_MS = 86_400_000;

async function main([path, ...extra]: string[]): Promise<void> {
  assert(path && extra.length === 0, "usage: node build/skipping.js PROGRAM");
  setTimeout(() => assert.fail("timed out"), 90_000).unref();
  const env = await TestWorkflowEnvironment.createTimeSkipping({
    server: { executable: { type: "existing-path", path } },
  });
  try {
    const [taskQueue, beganMs] = ["skipping", await env.currentTimeMs()];
    const workflowsPath = require.resolve("./workflows");
    const worker = await Worker.create({ connection: env.nativeConnection, taskQueue, workflowsPath });
    await env.sleep(65 * DAY_MS);
    const options = { workflowId: "long", taskQueue };
    assert(await worker.runUntil(env.client.workflow.execute(timer, { ...options, args: [300 * DAY_MS] })));
    console.log(`skipped ${Math.floor(((await env.currentTimeMs()) - beganMs) / DAY_MS)} days`);
  } finally {
    await env.teardown();
  }
}

main(process.argv.slice(2)).catch((fault: unknown) => {
  console.error(fault);
  process.exit(1);
});
