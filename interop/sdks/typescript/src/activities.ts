import { ApplicationFailure, activityInfo, cancelled, heartbeat } from "@temporalio/activity";

/** Fails until the given attempt, and returns the attempt that succeeded. */
export async function succeedOn(wanted: number): Promise<number> {
  const { attempt } = activityInfo();
  if (attempt < wanted) {
    throw ApplicationFailure.retryable("not yet", "TooEarly", attempt);
  }
  return attempt;
}

/** Carries its progress across a failure and then across a heartbeat timeout. */
export async function resume(): Promise<string> {
  const progress: string | undefined = activityInfo().heartbeatDetails;
  switch (progress) {
    case undefined:
      heartbeat("began");
      // The SDK throttles this one, and sends it only when the attempt fails.
      heartbeat("failed");
      throw new Error("interrupted");
    case "failed":
      heartbeat("failed, stalled");
      return await cancelled();
    default:
      return `${progress}, finished`;
  }
}
