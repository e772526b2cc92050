// An order that survives interruption: charge the card, wait, then confirm.
//
// With a server running (`outlast serve`):
//
//	go run . [ORDER_ID]
//
// Stop the program while it waits, and run it again: the order resumes, and the card is not charged again.
package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"log/slog"
	"os"
	"time"

	"go.temporal.io/api/enums/v1"
	"go.temporal.io/sdk/client"
	sdklog "go.temporal.io/sdk/log"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"
)

const taskQueue = "orders-go"

// Order is the workflow. It decides what happens next, and leaves all I/O to activities.
func Order(ctx workflow.Context, orderID string) (string, error) {
	// An attempt that has not reported back in this time is presumed dead, and is tried again.
	ctx = workflow.WithStartToCloseTimeout(ctx, 5*time.Second)
	if err := workflow.ExecuteActivity(ctx, Charge, orderID).Get(ctx, nil); err != nil {
		return "", err
	}
	if err := workflow.Sleep(ctx, 10*time.Second); err != nil {
		return "", err
	}
	if err := workflow.ExecuteActivity(ctx, Confirm, orderID).Get(ctx, nil); err != nil {
		return "", err
	}
	return orderID + " is complete.", nil
}

// Charge is repeated after a crash between charging and reporting it. Give a real payment provider the order id
// as its idempotency key.
func Charge(_ context.Context, orderID string) error {
	fmt.Printf("Charged the card for %s.\n", orderID)
	return nil
}

// Confirm stands in for sending an email.
func Confirm(_ context.Context, orderID string) error {
	fmt.Printf("Sent the confirmation for %s.\n", orderID)
	return nil
}

func placeOrResume(ctx context.Context, address, orderID string) error {
	warnings := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	c, err := client.DialContext(ctx, client.Options{HostPort: address, Logger: sdklog.NewStructuredLogger(warnings)})
	if err != nil {
		return fmt.Errorf("cannot reach %s; is `outlast serve` running? %w", address, err)
	}
	defer c.Close()

	// If the order was placed earlier, this returns that order and starts no other.
	order, err := c.ExecuteWorkflow(ctx, client.StartWorkflowOptions{
		ID:                    orderID,
		TaskQueue:             taskQueue,
		WorkflowIDReusePolicy: enums.WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE,
	}, Order, orderID)
	if err != nil {
		return err
	}
	fmt.Printf("Waiting for %s.\n", orderID)

	w := worker.New(c, taskQueue, worker.Options{})
	w.RegisterWorkflow(Order)
	w.RegisterActivity(Charge)
	w.RegisterActivity(Confirm)
	if err := w.Start(); err != nil {
		return err
	}
	defer w.Stop()

	var result string
	if err := order.Get(ctx, &result); err != nil {
		return err
	}
	fmt.Println(result)
	return nil
}

func main() {
	address := cmp.Or(os.Getenv("TEMPORAL_ADDRESS"), "127.0.0.1:7233")
	orderID := "order-go"
	if len(os.Args) > 1 {
		orderID = os.Args[1]
	}
	if err := placeOrResume(context.Background(), address, orderID); err != nil {
		log.Fatal(err)
	}
}
