// Runs workflows on the server at the given address, checks their results and replays their histories.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/history/v1"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"
)

type session struct {
	client   client.Client
	replayer worker.WorkflowReplayer
	queue    string
	started  []workflow.Execution
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: interop HOST:PORT")
	}
	ctx, cancel := context.WithTimeout(context.Background(), 90*time.Second)
	defer cancel()

	c, err := client.DialContext(ctx, client.Options{HostPort: os.Args[1]})
	must(err)
	defer c.Close()
	s := session{client: c, replayer: worker.NewWorkflowReplayer(), queue: "go-" + rand.Text()}

	// A busy machine can trip the default deadlock detector, which allows one second.
	w := worker.New(c, s.queue, worker.Options{DeadlockDetectionTimeout: time.Minute})
	for _, definition := range []any{Retry, Heartbeat, Timer, Account, Parent, Countdown, Versioned} {
		w.RegisterWorkflow(definition)
		s.replayer.RegisterWorkflow(definition)
	}
	w.RegisterActivity(SucceedOn)
	w.RegisterActivity(Resume)
	must(w.Start())
	defer w.Stop()

	expectResult(ctx, s.start(ctx, "retry", Retry, 3), "succeeded on attempt 3")
	expectResult(ctx, s.start(ctx, "retries-exhausted", Retry, 4), "TooEarly on attempt 3")
	expectResult(ctx, s.start(ctx, "heartbeat", Heartbeat), "failed, stalled, finished")
	expectResult(ctx, s.start(ctx, "timer", Timer), true)
	expectResult(ctx, s.start(ctx, "child", Parent), "child 2 1 0")
	expectResult(ctx, s.start(ctx, "version", Versioned), "new")
	s.exchangeMessages(ctx, s.start(ctx, "messages", Account))

	replayed := 0
	for _, run := range s.started {
		replayed += s.replay(ctx, run)
	}
	fmt.Printf("replayed %d histories\n", replayed)
}

func (s *session) start(ctx context.Context, name string, definition any, args ...any) client.WorkflowRun {
	options := client.StartWorkflowOptions{ID: s.queue + "-" + name, TaskQueue: s.queue}
	run, err := s.client.ExecuteWorkflow(ctx, options, definition, args...)
	must(err)
	s.started = append(s.started, workflow.Execution{ID: run.GetID(), RunID: run.GetRunID()})
	return run
}

func (s *session) exchangeMessages(ctx context.Context, account client.WorkflowRun) {
	id := account.GetID()
	balance := func() (balance int) {
		answer, err := s.client.QueryWorkflow(ctx, id, "", "balance")
		must(err)
		must(answer.Get(&balance))
		return balance
	}
	withdraw := func(amount int) (left int, err error) {
		update, err := s.client.UpdateWorkflow(ctx, client.UpdateWorkflowOptions{
			WorkflowID:   id,
			UpdateName:   "withdraw",
			Args:         []any{amount},
			WaitForStage: client.WorkflowUpdateStageAccepted,
		})
		must(err)
		err = update.Get(ctx, &left)
		return left, err
	}

	must(s.client.SignalWorkflow(ctx, id, "", "deposit", 100))
	expect("query after a signal", balance(), 100)

	_, err := withdraw(101)
	var rejection *temporal.ApplicationError
	if !errors.As(err, &rejection) {
		log.Fatalf("overdraft: got %v, want a rejection", err)
	}
	expect("rejection", rejection.Type(), "Overdrawn")

	left, err := withdraw(30)
	must(err)
	expect("update", left, 70)

	must(s.client.SignalWorkflow(ctx, id, "", "close", nil))
	expectResult(ctx, account, 70)
	expect("query after the close", balance(), 70)
}

// replay replays a run, its children and its successors, and returns how many runs that was.
func (s *session) replay(ctx context.Context, run workflow.Execution) int {
	replayed := 1
	var recorded history.History
	events := s.client.GetWorkflowHistory(ctx, run.ID, run.RunID, false, enums.HISTORY_EVENT_FILTER_TYPE_ALL_EVENT)
	for events.HasNext() {
		event, err := events.Next()
		must(err)
		recorded.Events = append(recorded.Events, event)
		switch event.EventType {
		case enums.EVENT_TYPE_CHILD_WORKFLOW_EXECUTION_STARTED:
			child := event.GetChildWorkflowExecutionStartedEventAttributes().WorkflowExecution
			replayed += s.replay(ctx, workflow.Execution{ID: child.WorkflowId, RunID: child.RunId})
		case enums.EVENT_TYPE_WORKFLOW_EXECUTION_CONTINUED_AS_NEW:
			next := event.GetWorkflowExecutionContinuedAsNewEventAttributes().NewExecutionRunId
			replayed += s.replay(ctx, workflow.Execution{ID: run.ID, RunID: next})
		case enums.EVENT_TYPE_WORKFLOW_TASK_FAILED:
			// The retry of a failed task can succeed, and so hide a fault from the result.
			log.Fatalf("%s: %v", run.ID, event)
		}
	}
	options := worker.ReplayWorkflowHistoryOptions{OriginalExecution: run}
	if err := s.replayer.ReplayWorkflowHistoryWithOptions(nil, &recorded, options); err != nil {
		log.Fatalf("replay of %s: %v", run.ID, err)
	}
	return replayed
}

func expectResult[T comparable](ctx context.Context, run client.WorkflowRun, want T) {
	var got T
	if err := run.Get(ctx, &got); err != nil {
		log.Fatalf("%s: %v", run.GetID(), err)
	}
	expect(run.GetID(), got, want)
}

func expect[T comparable](what string, got, want T) {
	if got != want {
		log.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// must panics, so that the stack trace names the call that failed.
func must(err error) {
	if err != nil {
		panic(err)
	}
}
