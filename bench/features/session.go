package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"io"
	"log"
	"log/slog"
	"net/http"
	"os"
	"time"

	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
	sdklog "go.temporal.io/sdk/log"
	"go.temporal.io/sdk/worker"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// A session is one case's client and worker, on a task queue of their own.
type session struct {
	ctx       context.Context
	queue     string
	namespace string
	client    client.Client
	worker    worker.Worker
	web       http.Client
	recorder  recorder
}

func newSession(ctx context.Context) *session {
	s := &session{ctx: ctx, queue: newID()}
	s.web.Transport = &http.Transport{MaxIdleConnsPerHost: *clients}
	s.connect(client.DefaultNamespace)
	return s
}

func (s *session) connect(namespace string) {
	s.namespace = namespace
	s.client = get(client.DialContext(s.ctx, client.Options{
		HostPort:  *address,
		Namespace: namespace,
		Logger:    sdklog.NewStructuredLogger(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: logLevel}))),
		ConnectionOptions: client.ConnectionOptions{
			DialOptions: []grpc.DialOption{grpc.WithChainUnaryInterceptor(s.recorder.intercept)},
		},
	}))
	// A busy machine can trip the default deadlock detector, which allows one second.
	s.worker = worker.New(s.client, s.queue, worker.Options{DeadlockDetectionTimeout: time.Minute})
	register(s.worker)
	must(s.worker.Start())
}

// Above errors, since the SDK logs one for every attempt that fails on purpose.
const logLevel = slog.LevelError + 1

func (s *session) close() {
	s.worker.Stop()
	s.client.Close()
}

// settle lets the server finish what it has put off. It must have done all its writing to answer a count.
func (s *session) settle() {
	s.count("WorkflowId = 'none'")
	awaitIdle(*pid)
}

func (s *session) count(query string) int {
	return int(get(s.client.CountWorkflow(s.ctx, &workflowservice.CountWorkflowExecutionsRequest{Query: query})).Count)
}

// await is for what takes effect a while after its call.
func (s *session) await(isDone func() bool) {
	for !isDone() {
		must(s.ctx.Err())
		time.Sleep(100 * time.Millisecond)
	}
}

func (s *session) start(definition any, args ...any) client.WorkflowRun {
	options := client.StartWorkflowOptions{ID: newID(), TaskQueue: s.queue}
	return get(s.client.ExecuteWorkflow(s.ctx, options, definition, args...))
}

// echo runs a workflow that must return its first argument, a new text of this size.
func (s *session) echo(definition any, size int, args ...any) client.WorkflowRun {
	input := text(size)
	run := s.start(definition, append([]any{input}, args...)...)
	var result string
	must(run.Get(s.ctx, &result))
	expect("the workflow's result", result, input)
	return run
}

func (s *session) update(id, name string, input any, result any) {
	options := client.UpdateWorkflowOptions{
		WorkflowID:   id,
		UpdateName:   name,
		Args:         []any{input},
		WaitForStage: client.WorkflowUpdateStageCompleted,
	}
	must(get(s.client.UpdateWorkflow(s.ctx, options)).Get(s.ctx, result))
}

// callHTTP posts the body if there is one, and otherwise gets. The path is within the namespace.
func (s *session) callHTTP(path string, body any, answer any) {
	method, sent := http.MethodGet, []byte(nil)
	if body != nil {
		method, sent = http.MethodPost, get(json.Marshal(body))
	}
	url := "http://" + *httpAddress + "/api/v1/namespaces/" + s.namespace + path
	request := get(http.NewRequestWithContext(s.ctx, method, url, bytes.NewReader(sent)))
	request.Header.Set("Content-Type", "application/json")
	response := get(s.web.Do(request))
	defer response.Body.Close()
	received := get(io.ReadAll(response.Body))
	if response.StatusCode != http.StatusOK {
		log.Panicf("%s: %s: %.300s", path, response.Status, received)
	}
	s.recorder.add(call{method: "/http/Call", request: wrapperspb.Bytes(sent), answerBytes: len(received)})
	must(json.Unmarshal(received, answer))
}

func newID() string {
	return rand.Text()
}
