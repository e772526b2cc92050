package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/nexus-rpc/sdk-go/nexus"
	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/temporalnexus"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"
)

const (
	nexusService = "features"
	attempts     = 3
)

var echoOperation = temporalnexus.NewWorkflowRunOperation("echo", Return,
	func(_ context.Context, _ string, options nexus.StartOperationOptions) (client.StartWorkflowOptions, error) {
		return client.StartWorkflowOptions{ID: options.RequestID}, nil
	})

func register(w worker.Worker) {
	for _, definition := range []any{Return, Steps, Markers, Parent, Retries, Timers, Inbox, Scheduled, Caller} {
		w.RegisterWorkflow(definition)
	}
	w.RegisterActivity(Echo)
	w.RegisterActivity(Flaky)
	w.RegisterActivity(Announce)
	service := nexus.NewService(nexusService)
	must(service.Register(echoOperation))
	w.RegisterNexusService(service)
}

func Echo(input string) (string, error) {
	return input, nil
}

// Flaky fails until its last attempt.
func Flaky(ctx context.Context, input string) (string, error) {
	if activity.GetInfo(ctx).Attempt < attempts {
		return "", temporal.NewApplicationError("not yet", "TooEarly", input[:len(input)/20])
	}
	return input, nil
}

// By schedule id, the channel on which a client waits for that schedule's workflow.
var awaitedSchedules sync.Map

func Announce(scheduleID string) error {
	if ran, isAwaited := awaitedSchedules.LoadAndDelete(scheduleID); isAwaited {
		close(ran.(chan struct{}))
	}
	return nil
}

func withActivityOptions(ctx workflow.Context) workflow.Context {
	return workflow.WithActivityOptions(ctx, workflow.ActivityOptions{
		StartToCloseTimeout: time.Minute,
		RetryPolicy:         &temporal.RetryPolicy{InitialInterval: 10 * time.Millisecond},
	})
}

// all begins count futures at once, and reads each into result.
func all(ctx workflow.Context, count int, result any, begin func(index int) workflow.Future) error {
	futures := make([]workflow.Future, count)
	for index := range futures {
		futures[index] = begin(index)
	}
	for _, future := range futures {
		if err := future.Get(ctx, result); err != nil {
			return err
		}
	}
	return nil
}

func Return(_ workflow.Context, input string) (string, error) {
	return input, nil
}

func Steps(ctx workflow.Context, value string, count int) (string, error) {
	for range count {
		if err := workflow.ExecuteActivity(withActivityOptions(ctx), Echo, value).Get(ctx, &value); err != nil {
			return "", err
		}
	}
	return value, nil
}

// Markers makes a long history quickly.
func Markers(ctx workflow.Context, input string, count int) (string, error) {
	for range count {
		workflow.SideEffect(ctx, func(workflow.Context) any { return text(len(input)) })
	}
	return input, nil
}

func Parent(ctx workflow.Context, input string, count int) (result string, err error) {
	err = all(ctx, count, &result, func(int) workflow.Future {
		return workflow.ExecuteChildWorkflow(ctx, Return, input)
	})
	return result, err
}

func Retries(ctx workflow.Context, input string, count int) (result string, err error) {
	err = all(ctx, count, &result, func(int) workflow.Future {
		return workflow.ExecuteActivity(withActivityOptions(ctx), Flaky, input)
	})
	return result, err
}

// Timers sets timers that fall due one after another, over a fifth of a second.
func Timers(ctx workflow.Context, input string, count int) (string, error) {
	return input, all(ctx, count, nil, func(index int) workflow.Future {
		return workflow.NewTimer(ctx, 200*time.Millisecond*time.Duration(index+1)/time.Duration(count))
	})
}

func keyword(index int) temporal.SearchAttributeKeyKeyword {
	return temporal.NewSearchAttributeKeyKeyword(fmt.Sprint("SweepKeyword", index))
}

type upsert struct {
	Keywords []string
	Memo     string
}

// Inbox takes messages for ever. Its activities stay pending, since no worker polls their queue.
func Inbox(ctx workflow.Context, pendingActivities int) error {
	unserved := workflow.WithTaskQueue(withActivityOptions(ctx), "unserved")
	for range pendingActivities {
		workflow.ExecuteActivity(unserved, Echo, "")
	}
	signals := 0
	must(workflow.SetQueryHandler(ctx, "signals", func() (int, error) { return signals, nil }))
	must(workflow.SetQueryHandler(ctx, "text", func(size int) (string, error) { return text(size), nil }))
	must(workflow.SetUpdateHandler(ctx, "echo", Return))
	must(workflow.SetUpdateHandler(ctx, "upsert", func(ctx workflow.Context, change upsert) error {
		var updates []temporal.SearchAttributeUpdate
		for index, value := range change.Keywords {
			updates = append(updates, keyword(index).ValueSet(value))
		}
		if err := workflow.UpsertTypedSearchAttributes(ctx, updates...); err != nil || change.Memo == "" {
			return err
		}
		return workflow.UpsertMemo(ctx, map[string]any{"note": change.Memo})
	}))
	for {
		workflow.GetSignalChannel(ctx, "note").Receive(ctx, nil)
		signals++
	}
}

func Scheduled(ctx workflow.Context, scheduleID string, _ string) error {
	return workflow.ExecuteLocalActivity(
		workflow.WithLocalActivityOptions(ctx, workflow.LocalActivityOptions{StartToCloseTimeout: time.Minute}),
		Announce, scheduleID,
	).Get(ctx, nil)
}

func Caller(ctx workflow.Context, input string, endpoint string) (result string, err error) {
	operations := workflow.NewNexusClient(endpoint, nexusService)
	err = operations.ExecuteOperation(ctx, echoOperation, input, workflow.NexusOperationOptions{}).Get(ctx, &result)
	return result, err
}
