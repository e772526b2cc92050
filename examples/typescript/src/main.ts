// An order that survives interruption: charge the card, wait, then confirm.
//
// With a server running (`outlast serve`):
//
//     npm ci
//     npm start [ORDER_ID]
//
// Stop the program while it waits, and run it again: the order resumes, and the card is not charged again.

import { Client, WorkflowExecutionAlreadyStartedError } from "@temporalio/client";
import { DefaultLogger, NativeConnection, Runtime, Worker } from "@temporalio/worker";
import * as activities from "./activities";
import { order } from "./workflows";

const taskQueue = "orders-typescript";

async function placeOnce(client: Client, orderId: string): Promise<void> {
  try {
    await client.workflow.start(order, {
      workflowId: orderId,
      taskQueue,
      args: [orderId],
      workflowIdReusePolicy: "REJECT_DUPLICATE",
    });
  } catch (error) {
    if (!(error instanceof WorkflowExecutionAlreadyStartedError)) throw error;
  }
}

async function main(): Promise<void> {
  const address = process.env.TEMPORAL_ADDRESS ?? "127.0.0.1:7233";
  const orderId = process.argv[2] ?? "order-typescript";
  // With no shutdown signals, Ctrl-C ends the program at once, as a crash would.
  Runtime.install({ logger: new DefaultLogger("WARN"), shutdownSignals: [] });

  const connection = await NativeConnection.connect({ address });
  const client = new Client({ connection });
  await placeOnce(client, orderId);
  console.log(`Waiting for ${orderId}.`);

  const workflowsPath = require.resolve("./workflows");
  const worker = await Worker.create({ connection, taskQueue, workflowsPath, activities });
  console.log(await worker.runUntil(client.workflow.result<typeof order>(orderId)));
  await connection.close();
}

main().catch((error: unknown) => {
  console.error(error);
  process.exit(1);
});
