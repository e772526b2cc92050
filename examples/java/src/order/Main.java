package order;

import io.temporal.api.enums.v1.WorkflowIdReusePolicy;
import io.temporal.client.WorkflowClient;
import io.temporal.client.WorkflowExecutionAlreadyStarted;
import io.temporal.client.WorkflowOptions;
import io.temporal.serviceclient.WorkflowServiceStubs;
import io.temporal.serviceclient.WorkflowServiceStubsOptions;
import io.temporal.worker.Worker;
import io.temporal.worker.WorkerFactory;

/**
 * An order that survives interruption: charge the card, wait, then confirm.
 *
 * <p>With a server running ({@code outlast serve}), run {@code mvn --quiet compile exec:exec}. Stop
 * the program while it waits, and run it again: the order resumes, and the card is not charged again.
 */
public final class Main {
  private static final String TASK_QUEUE = "orders-java";

  public static void main(String[] args) {
    String address = System.getenv().getOrDefault("TEMPORAL_ADDRESS", "127.0.0.1:7233");
    String orderId = args[0];

    var target = WorkflowServiceStubsOptions.newBuilder().setTarget(address).build();
    var client = WorkflowClient.newInstance(WorkflowServiceStubs.newServiceStubs(target));
    placeOnce(client, orderId);
    System.out.println("Waiting for " + orderId + ".");

    var factory = WorkerFactory.newInstance(client);
    Worker worker = factory.newWorker(TASK_QUEUE);
    worker.registerWorkflowImplementationTypes(Order.Impl.class);
    worker.registerActivitiesImplementations(new Activities.Impl());
    factory.start();

    System.out.println(client.newUntypedWorkflowStub(orderId).getResult(String.class));
    // The worker's threads would keep the process alive.
    System.exit(0);
  }

  private static void placeOnce(WorkflowClient client, String orderId) {
    var options =
        WorkflowOptions.newBuilder()
            .setWorkflowId(orderId)
            .setTaskQueue(TASK_QUEUE)
            .setWorkflowIdReusePolicy(
                WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE)
            .build();
    try {
      WorkflowClient.start(client.newWorkflowStub(Order.class, options)::run, orderId);
    } catch (WorkflowExecutionAlreadyStarted placedEarlier) {
      // The caller goes on to wait for the earlier order.
    }
  }
}
