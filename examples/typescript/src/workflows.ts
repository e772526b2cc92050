import { proxyActivities, sleep } from "@temporalio/workflow";
import type * as activities from "./activities";

// An attempt that has not reported back in this time is presumed dead, and is tried again.
const { charge, confirm } = proxyActivities<typeof activities>({ startToCloseTimeout: "5s" });

export async function order(orderId: string): Promise<string> {
  await charge(orderId);
  await sleep("10s");
  await confirm(orderId);
  return `${orderId} is complete.`;
}
