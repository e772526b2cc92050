// The cost of a case's bare calls. They are recorded as the server answers them, and then sent again, at the same
// pace, to a server that only unpacks each request and returns as many bytes as the real answer had.

package main

import (
	"context"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
)

type call struct {
	// From the start of the recording to the answer.
	at          time.Duration
	method      string
	headers     metadata.MD
	request     proto.Message
	isGzipped   bool
	answerBytes int
}

type recorder struct {
	mutex sync.Mutex
	// Zero while nothing is recorded.
	began time.Time
	calls []call
}

func (r *recorder) start() {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.began = time.Now()
}

func (r *recorder) stop() []call {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.began = time.Time{}
	return r.calls
}

func (r *recorder) add(c call) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if !r.began.IsZero() {
		c.at = time.Since(r.began)
		r.calls = append(r.calls, c)
	}
}

func (r *recorder) intercept(
	ctx context.Context, method string, request, answer any,
	connection *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	err := invoke(ctx, method, request, answer, connection, options...)
	headers, _ := metadata.FromOutgoingContext(ctx)
	r.add(call{
		method:      method,
		headers:     headers,
		request:     request.(proto.Message),
		isGzipped:   true,
		answerBytes: proto.Size(answer.(proto.Message)),
	})
	return err
}

// replay returns the CPU time that the bare server spent on the calls.
func replay(ctx context.Context, calls []call) time.Duration {
	connection := get(grpc.NewClient(*bareAddress, grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer connection.Close()
	send := func(c call) {
		headers := metadata.Join(c.headers, metadata.Pairs("answer-bytes", strconv.Itoa(c.answerBytes)))
		var options []grpc.CallOption
		if c.isGzipped {
			options = append(options, grpc.UseCompressor(gzip.Name))
		}
		must(connection.Invoke(metadata.NewOutgoingContext(ctx, headers), c.method, c.request, &emptypb.Empty{}, options...))
	}
	// The real server had its connection before the recording began.
	send(calls[0])

	began, before := time.Now(), cpuTime(*barePid)
	var group sync.WaitGroup
	for _, c := range calls {
		time.Sleep(c.at - time.Since(began))
		group.Go(func() { send(c) })
	}
	group.Wait()
	return cpuTime(*barePid) - before
}
