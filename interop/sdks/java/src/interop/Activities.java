package interop;

import io.temporal.activity.Activity;
import io.temporal.activity.ActivityExecutionContext;
import io.temporal.activity.ActivityInterface;
import io.temporal.failure.ApplicationFailure;

@ActivityInterface
public interface Activities {
  /** Fails until the given attempt, and returns the attempt that succeeded. */
  int succeedOn(int wanted);

  /** Carries its progress across a failure and then across a heartbeat timeout. */
  String resume();

  final class Impl implements Activities {
    @Override
    public int succeedOn(int wanted) {
      int attempt = Activity.getExecutionContext().getInfo().getAttempt();
      if (attempt < wanted) {
        throw ApplicationFailure.newFailure("not yet", "TooEarly", attempt);
      }
      return attempt;
    }

    @Override
    public String resume() {
      ActivityExecutionContext context = Activity.getExecutionContext();
      String progress = context.getHeartbeatDetails(String.class).orElse("");
      switch (progress) {
        case "" -> {
          context.heartbeat("began");
          // The SDK throttles this one, and sends it only when the attempt fails.
          context.heartbeat("failed");
          throw new IllegalStateException("interrupted");
        }
        case "failed" -> {
          context.heartbeat("failed, stalled");
          context.doNotCompleteOnReturn();
          return null;
        }
        default -> {
          return progress + ", finished";
        }
      }
    }
  }
}
