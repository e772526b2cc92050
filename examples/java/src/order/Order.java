package order;

import io.temporal.activity.ActivityOptions;
import io.temporal.workflow.Workflow;
import io.temporal.workflow.WorkflowInterface;
import io.temporal.workflow.WorkflowMethod;
import java.time.Duration;

/** The workflow. It decides what happens next, and leaves all I/O to activities. */
@WorkflowInterface
public interface Order {
  @WorkflowMethod
  String run(String orderId);

  final class Impl implements Order {
    // An attempt that has not reported back in this time is presumed dead, and is tried again.
    private final Activities activities =
        Workflow.newActivityStub(
            Activities.class,
            ActivityOptions.newBuilder().setStartToCloseTimeout(Duration.ofSeconds(5)).build());

    @Override
    public String run(String orderId) {
      activities.charge(orderId);
      Workflow.sleep(Duration.ofSeconds(10));
      activities.confirm(orderId);
      return orderId + " is complete.";
    }
  }
}
