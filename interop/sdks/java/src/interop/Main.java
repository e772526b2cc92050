package interop;

import interop.Workflows.Account;
import io.temporal.api.common.v1.WorkflowExecution;
import io.temporal.api.history.v1.HistoryEvent;
import io.temporal.client.WorkflowClient;
import io.temporal.client.WorkflowOptions;
import io.temporal.client.WorkflowStub;
import io.temporal.client.WorkflowUpdateException;
import io.temporal.failure.ApplicationFailure;
import io.temporal.serviceclient.WorkflowServiceStubs;
import io.temporal.serviceclient.WorkflowServiceStubsOptions;
import io.temporal.worker.Worker;
import io.temporal.worker.WorkerFactory;
import io.temporal.worker.WorkerOptions;
import java.util.ArrayList;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;

/** Runs workflows on the server at the given address, checks their results and replays them. */
public final class Main {
  private final String queue = "java-" + UUID.randomUUID();
  private final List<WorkflowExecution> started = new ArrayList<>();
  private final WorkflowClient client;
  private final Worker worker;

  public static void main(String[] args) {
    if (args.length != 1) {
      throw new IllegalArgumentException("usage: interop.Main HOST:PORT");
    }
    // The worker's threads would keep the process alive, so both paths exit.
    try {
      var scenarios = new FutureTask<>(() -> new Main(args[0]).run());
      new Thread(scenarios).start();
      System.out.println("replayed " + scenarios.get(90, TimeUnit.SECONDS) + " histories");
      System.exit(0);
    } catch (Exception fault) {
      fault.printStackTrace();
      System.exit(1);
    }
  }

  private Main(String address) {
    var target = WorkflowServiceStubsOptions.newBuilder().setTarget(address).build();
    client = WorkflowClient.newInstance(WorkflowServiceStubs.newServiceStubs(target));
    var factory = WorkerFactory.newInstance(client);
    // A busy machine can trip the default deadlock detector, which allows one second.
    var options = WorkerOptions.newBuilder().setDefaultDeadlockDetectionTimeout(60_000).build();
    worker = factory.newWorker(queue, options);
    worker.registerWorkflowImplementationTypes(Workflows.IMPLEMENTATIONS);
    worker.registerActivitiesImplementations(new Activities.Impl());
    factory.start();
  }

  /** Returns how many histories it replayed. */
  private int run() throws Exception {
    expectResult(start("retry", "Retry", 3), "succeeded on attempt 3");
    expectResult(start("retries-exhausted", "Retry", 4), "TooEarly on attempt 3");
    expectResult(start("heartbeat", "Heartbeat"), "failed, stalled, finished");
    expectResult(start("timer", "Timer"), true);
    expectResult(start("child", "Parent"), "child 2 1 0");
    expectResult(start("version", "Versioned"), "new");
    exchangeMessages(start("messages", "Account"));

    int replayed = 0;
    for (WorkflowExecution run : started) {
      replayed += replay(run.getWorkflowId(), run.getRunId());
    }
    return replayed;
  }

  private WorkflowStub start(String name, String type, Object... args) {
    String id = queue + "-" + name;
    System.out.println("starting " + id);
    var options = WorkflowOptions.newBuilder().setWorkflowId(id).setTaskQueue(queue).build();
    WorkflowStub stub = client.newUntypedWorkflowStub(type, options);
    started.add(stub.start(args));
    return stub;
  }

  private void exchangeMessages(WorkflowStub stub) {
    Account account = client.newWorkflowStub(Account.class, stub.getExecution().getWorkflowId());
    account.deposit(100);
    expect("query after a signal", account.balance(), 100);
    try {
      throw new AssertionError("an overdraft was accepted, and left " + account.withdraw(101));
    } catch (WorkflowUpdateException rejection) {
      expect("rejection", ((ApplicationFailure) rejection.getCause()).getType(), "Overdrawn");
    }
    expect("update", account.withdraw(30), 70);
    account.close();
    expectResult(stub, 70);
    expect("query after the close", account.balance(), 70);
  }

  /** Replays a run, its children and its successors, and returns how many runs that was. */
  private int replay(String workflowId, String runId) throws Exception {
    int replayed = 1;
    var history = client.fetchHistory(workflowId, runId);
    for (HistoryEvent event : history.getEvents()) {
      switch (event.getEventType()) {
        case EVENT_TYPE_CHILD_WORKFLOW_EXECUTION_STARTED -> {
          var child = event.getChildWorkflowExecutionStartedEventAttributes().getWorkflowExecution();
          replayed += replay(child.getWorkflowId(), child.getRunId());
        }
        case EVENT_TYPE_WORKFLOW_EXECUTION_CONTINUED_AS_NEW -> {
          var continued = event.getWorkflowExecutionContinuedAsNewEventAttributes();
          replayed += replay(workflowId, continued.getNewExecutionRunId());
        }
        // The retry of a failed task can succeed, and so hide a fault from the result.
        case EVENT_TYPE_WORKFLOW_TASK_FAILED -> throw new AssertionError(workflowId + ": " + event);
        default -> {}
      }
    }
    worker.replayWorkflowExecution(history);
    return replayed;
  }

  private static void expectResult(WorkflowStub stub, Object want) {
    expect(stub.getExecution().getWorkflowId(), stub.getResult(want.getClass()), want);
  }

  private static void expect(String what, Object got, Object want) {
    if (!want.equals(got)) {
      throw new AssertionError(what + ": got " + got + ", want " + want);
    }
  }
}
