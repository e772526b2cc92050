package interop;

import io.temporal.activity.ActivityOptions;
import io.temporal.common.RetryOptions;
import io.temporal.failure.ActivityFailure;
import io.temporal.failure.ApplicationFailure;
import io.temporal.workflow.QueryMethod;
import io.temporal.workflow.SignalMethod;
import io.temporal.workflow.UpdateMethod;
import io.temporal.workflow.UpdateValidatorMethod;
import io.temporal.workflow.Workflow;
import io.temporal.workflow.WorkflowInterface;
import io.temporal.workflow.WorkflowMethod;
import java.time.Duration;

public final class Workflows {
  static final Class<?>[] IMPLEMENTATIONS = {
    RetryImpl.class,
    HeartbeatImpl.class,
    TimerImpl.class,
    AccountImpl.class,
    ParentImpl.class,
    CountdownImpl.class,
    VersionedImpl.class
  };

  private Workflows() {}

  private static ActivityOptions.Builder attempts(int maximum) {
    var retry = RetryOptions.newBuilder().setInitialInterval(Duration.ofMillis(10));
    return ActivityOptions.newBuilder()
        .setStartToCloseTimeout(Duration.ofMinutes(10))
        .setRetryOptions(retry.setMaximumAttempts(maximum).build());
  }

  /** Gives an activity three attempts, and tells how that ended. */
  @WorkflowInterface
  public interface Retry {
    @WorkflowMethod
    String run(int succeedOn);
  }

  public static final class RetryImpl implements Retry {
    @Override
    public String run(int succeedOn) {
      var activities = Workflow.newActivityStub(Activities.class, attempts(3).build());
      try {
        return "succeeded on attempt " + activities.succeedOn(succeedOn);
      } catch (ActivityFailure failure) {
        if (failure.getCause() instanceof ApplicationFailure cause) {
          return cause.getType() + " on attempt " + cause.getDetails().get(Integer.class);
        }
        throw failure;
      }
    }
  }

  @WorkflowInterface
  public interface Heartbeat {
    @WorkflowMethod
    String run();
  }

  public static final class HeartbeatImpl implements Heartbeat {
    @Override
    public String run() {
      var options = attempts(5).setHeartbeatTimeout(Duration.ofSeconds(2)).build();
      return Workflow.newActivityStub(Activities.class, options).resume();
    }
  }

  /** Tells whether a sleep took its full time on the workflow's clock. */
  @WorkflowInterface
  public interface Timer {
    @WorkflowMethod
    boolean run();
  }

  public static final class TimerImpl implements Timer {
    @Override
    public boolean run() {
      long startMs = Workflow.currentTimeMillis();
      Workflow.sleep(1000);
      return Workflow.currentTimeMillis() - startMs >= 1000;
    }
  }

  /** Takes signals, queries and updates, and returns its balance once it is closed. */
  @WorkflowInterface
  public interface Account {
    @WorkflowMethod
    int run();

    @SignalMethod
    void deposit(int amount);

    @SignalMethod
    void close();

    @QueryMethod
    int balance();

    @UpdateMethod
    int withdraw(int amount);

    @UpdateValidatorMethod(updateName = "withdraw")
    void validateWithdraw(int amount);
  }

  public static final class AccountImpl implements Account {
    private int balance;
    private boolean closed;

    @Override
    public int run() {
      Workflow.await(() -> closed);
      return balance;
    }

    @Override
    public void deposit(int amount) {
      balance += amount;
    }

    @Override
    public void close() {
      closed = true;
    }

    @Override
    public int balance() {
      return balance;
    }

    @Override
    public int withdraw(int amount) {
      balance -= amount;
      // The sleep puts acceptance and completion in different workflow tasks.
      Workflow.sleep(10);
      return balance;
    }

    @Override
    public void validateWithdraw(int amount) {
      if (amount > balance) {
        throw ApplicationFailure.newFailure("balance too low", "Overdrawn");
      }
    }
  }

  /** Waits for a child that continues as new twice. */
  @WorkflowInterface
  public interface Parent {
    @WorkflowMethod
    String run();
  }

  public static final class ParentImpl implements Parent {
    @Override
    public String run() {
      return Workflow.newChildWorkflowStub(Countdown.class).run(2, "child");
    }
  }

  /** Takes one run for each number. */
  @WorkflowInterface
  public interface Countdown {
    @WorkflowMethod
    String run(int from, String trail);
  }

  public static final class CountdownImpl implements Countdown {
    @Override
    public String run(int from, String trail) {
      String longer = trail + " " + from;
      if (from > 0) {
        Workflow.continueAsNew(from - 1, longer);
      }
      return longer;
    }
  }

  /** Sleeps only in its new version, so replay fails if the marker is lost. */
  @WorkflowInterface
  public interface Versioned {
    @WorkflowMethod
    String run();
  }

  public static final class VersionedImpl implements Versioned {
    @Override
    public String run() {
      int version = Workflow.getVersion("sleep-first", Workflow.DEFAULT_VERSION, 1);
      if (version == Workflow.DEFAULT_VERSION) {
        return "old";
      }
      Workflow.sleep(10);
      return "new";
    }
  }
}
