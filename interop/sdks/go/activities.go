package main

import (
	"context"
	"errors"

	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/temporal"
)

// SucceedOn fails until the given attempt, and returns the attempt that succeeded.
func SucceedOn(ctx context.Context, wanted int) (int, error) {
	attempt := int(activity.GetInfo(ctx).Attempt)
	if attempt < wanted {
		return 0, temporal.NewApplicationError("not yet", "TooEarly", attempt)
	}
	return attempt, nil
}

// Resume carries its progress across a failure and then across a heartbeat timeout.
func Resume(ctx context.Context) (string, error) {
	var progress string
	if activity.HasHeartbeatDetails(ctx) {
		if err := activity.GetHeartbeatDetails(ctx, &progress); err != nil {
			return "", err
		}
	}
	switch progress {
	case "":
		activity.RecordHeartbeat(ctx, "began")
		// The SDK throttles this one, and sends it only when the attempt fails.
		activity.RecordHeartbeat(ctx, "failed")
		return "", errors.New("interrupted")
	case "failed":
		activity.RecordHeartbeat(ctx, "failed, stalled")
		<-ctx.Done()
		return "", ctx.Err()
	default:
		return progress + ", finished", nil
	}
}
