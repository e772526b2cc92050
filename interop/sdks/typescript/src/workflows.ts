import * as wf from "@temporalio/workflow";
import type * as activities from "./activities";

const { succeedOn } = wf.proxyActivities<typeof activities>({
  startToCloseTimeout: "1m",
  retry: { initialInterval: "10ms", maximumAttempts: 3 },
});
const { resume } = wf.proxyActivities<typeof activities>({
  startToCloseTimeout: "10m",
  heartbeatTimeout: "2s",
  retry: { initialInterval: "10ms", maximumAttempts: 5 },
});

/** Gives an activity three attempts, and tells how that ended. */
export async function retry(wanted: number): Promise<string> {
  try {
    return `succeeded on attempt ${await succeedOn(wanted)}`;
  } catch (failure) {
    if (failure instanceof wf.ActivityFailure && failure.cause instanceof wf.ApplicationFailure) {
      return `${failure.cause.type} on attempt ${failure.cause.details?.[0]}`;
    }
    throw failure;
  }
}

export async function heartbeat(): Promise<string> {
  return await resume();
}

/** Tells whether a sleep took its full time on the workflow's clock. */
export async function timer(ms = 1000): Promise<boolean> {
  const startMs = Date.now();
  await wf.sleep(ms);
  return Date.now() - startMs >= ms;
}

export const depositSignal = wf.defineSignal<[number]>("deposit");
export const closeSignal = wf.defineSignal("close");
export const balanceQuery = wf.defineQuery<number>("balance");
export const withdrawUpdate = wf.defineUpdate<number, [number]>("withdraw");

/** Takes signals, queries and updates, and returns its balance once it is closed. */
export async function account(): Promise<number> {
  let balance = 0;
  const closed = new wf.Trigger<void>();
  wf.setHandler(depositSignal, (amount) => {
    balance += amount;
  });
  wf.setHandler(closeSignal, () => closed.resolve());
  wf.setHandler(balanceQuery, () => balance);
  wf.setHandler(
    withdrawUpdate,
    async (amount) => {
      balance -= amount;
      // The sleep puts acceptance and completion in different workflow tasks.
      await wf.sleep(10);
      return balance;
    },
    {
      validator(amount: number): void {
        if (amount > balance) {
          throw wf.ApplicationFailure.nonRetryable("balance too low", "Overdrawn");
        }
      },
    },
  );
  await closed;
  return balance;
}

/** Waits for a child that continues as new twice. */
export async function parent(): Promise<string> {
  return await wf.executeChild(countdown, { args: [2, "child"] });
}

/** Takes one run for each number. */
export async function countdown(from: number, trail: string): Promise<string> {
  const longer = `${trail} ${from}`;
  return from > 0 ? await wf.continueAsNew<typeof countdown>(from - 1, longer) : longer;
}

/** Sleeps only in its new version, so replay fails if the marker is lost. */
export async function versioned(): Promise<string> {
  if (!wf.patched("sleep-first")) {
    return "old";
  }
  await wf.sleep(10);
  return "new";
}
