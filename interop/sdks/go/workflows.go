package main

import (
	"errors"
	"fmt"
	"time"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"
)

// Retry gives an activity three attempts, and tells how that ended.
func Retry(ctx workflow.Context, succeedOn int) (string, error) {
	ctx = workflow.WithActivityOptions(ctx, workflow.ActivityOptions{
		StartToCloseTimeout: time.Minute,
		RetryPolicy:         &temporal.RetryPolicy{InitialInterval: 10 * time.Millisecond, MaximumAttempts: 3},
	})
	var attempt int
	err := workflow.ExecuteActivity(ctx, SucceedOn, succeedOn).Get(ctx, &attempt)
	var failure *temporal.ApplicationError
	if errors.As(err, &failure) {
		err = failure.Details(&attempt)
		return fmt.Sprintf("%s on attempt %d", failure.Type(), attempt), err
	}
	return fmt.Sprintf("succeeded on attempt %d", attempt), err
}

func Heartbeat(ctx workflow.Context) (progress string, err error) {
	ctx = workflow.WithActivityOptions(ctx, workflow.ActivityOptions{
		StartToCloseTimeout: 10 * time.Minute,
		HeartbeatTimeout:    2 * time.Second,
		RetryPolicy:         &temporal.RetryPolicy{InitialInterval: 10 * time.Millisecond, MaximumAttempts: 5},
	})
	err = workflow.ExecuteActivity(ctx, Resume).Get(ctx, &progress)
	return progress, err
}

// Timer tells whether a sleep took its full time on the workflow's clock.
func Timer(ctx workflow.Context) (bool, error) {
	start := workflow.Now(ctx)
	err := workflow.Sleep(ctx, time.Second)
	return workflow.Now(ctx).Sub(start) >= time.Second, err
}

// Account takes signals, queries and updates, and returns its balance once it is closed.
func Account(ctx workflow.Context) (int, error) {
	balance := 0
	workflow.Go(ctx, func(ctx workflow.Context) {
		var amount int
		for workflow.GetSignalChannel(ctx, "deposit").Receive(ctx, &amount) {
			balance += amount
		}
	})
	withdraw := func(ctx workflow.Context, amount int) (int, error) {
		balance -= amount
		// The sleep puts acceptance and completion in different workflow tasks.
		err := workflow.Sleep(ctx, 10*time.Millisecond)
		return balance, err
	}
	validate := func(amount int) error {
		if amount > balance {
			return temporal.NewApplicationError("balance too low", "Overdrawn")
		}
		return nil
	}
	if err := errors.Join(
		workflow.SetQueryHandler(ctx, "balance", func() (int, error) { return balance, nil }),
		workflow.SetUpdateHandlerWithOptions(ctx, "withdraw", withdraw, workflow.UpdateHandlerOptions{Validator: validate}),
	); err != nil {
		return 0, err
	}
	workflow.GetSignalChannel(ctx, "close").Receive(ctx, nil)
	return balance, nil
}

// Parent waits for a child that continues as new twice.
func Parent(ctx workflow.Context) (trail string, err error) {
	err = workflow.ExecuteChildWorkflow(ctx, Countdown, 2, "child").Get(ctx, &trail)
	return trail, err
}

// Countdown takes one run for each number.
func Countdown(ctx workflow.Context, from int, trail string) (string, error) {
	trail = fmt.Sprintf("%s %d", trail, from)
	if from > 0 {
		return "", workflow.NewContinueAsNewError(ctx, Countdown, from-1, trail)
	}
	return trail, nil
}

// Versioned sleeps only in its new version, so replay fails if the marker is lost.
func Versioned(ctx workflow.Context) (string, error) {
	if workflow.GetVersion(ctx, "sleep-first", workflow.DefaultVersion, 1) == workflow.DefaultVersion {
		return "old", nil
	}
	return "new", workflow.Sleep(ctx, 10*time.Millisecond)
}
