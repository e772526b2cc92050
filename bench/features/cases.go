package main

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/nexus/v1"
	"go.temporal.io/api/operatorservice/v1"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
	"google.golang.org/protobuf/types/known/durationpb"
)

type benchCase struct {
	name string
	// What each figure is the cost of.
	operation string
	prepare   preparation
}

// A preparation does all that is not to be measured.
type preparation func(*session) load

type load struct {
	// turn is what the client with this number does again and again.
	turn              func(client int)
	operationsPerTurn int
	// finish waits for what the turns have set going.
	finish func()
}

const (
	small = 100
	kB    = 1000
)

// Those that only read come first, since a server may still be clearing up after an earlier case.
var cases = []benchCase{
	{"describe-small", "A describe of an idle workflow", describes(0)},
	{"describe-large", "The same with 200 pending activities", describes(200)},
	{"history-small", "A read of a history of 25 events", histories(20, small)},
	{"history-large", "The same of 1,000 events of 1 kB", histories(995, kB)},
	{"lists-small", "A page of 10 workflows of one type", lists(10)},
	{"lists-large", "The same of 200", lists(200)},
	{"queries-small", "A query", queries(small)},
	{"queries-large", "The same with an answer of 100 kB", queries(100 * kB)},
	{"signals-small", "A signal, handled", signals(small)},
	{"signals-large", "The same of 50 kB", signals(50 * kB)},
	{"updates-small", "An update", updates(small)},
	{"updates-large", "The same with 40 kB each way", updates(40 * kB)},
	{"upserts-small", "An update that upserts a keyword", upserts(1, 0)},
	{"upserts-large", "The same with 8 keywords and a memo of 10 kB", upserts(8, 10*kB)},
	{"steps-small", "An activity, of 3 in a row", workflows(Steps, small, 3, 1)},
	{"steps-large", "The same with 200 kB each way", workflows(Steps, 200*kB, 3, 1)},
	{"children-small", "A child, of 3 at once", workflows(Parent, small, 3, 1)},
	{"children-large", "The same of 40, with 5 kB each way", workflows(Parent, 5*kB, 40, 1)},
	{"retries-small", "An attempt, of 3 at each of 5 activities", workflows(Retries, small, 5, attempts)},
	{"retries-large", "The same with an input of 50 kB", workflows(Retries, 50*kB, 5, attempts)},
	{"timers-small", "A timer, of 5 in a workflow", workflows(Timers, small, 5, 1)},
	{"timers-large", "The same of 500", workflows(Timers, small, 500, 1)},
	{"schedules-small", "A schedule: created, triggered, described and deleted", schedules(small, 1)},
	{"schedules-large", "The same with 50 calendars and an input of 50 kB", schedules(50*kB, 50)},
	{"nexus-small", "A workflow that calls another through Nexus", operations(small)},
	{"nexus-large", "The same with 100 kB each way", operations(100 * kB)},
	{"standalone-small", "A standalone activity", standalones(small)},
	{"standalone-large", "The same with 100 kB each way", standalones(100 * kB)},
	{"http-small", "A start, a describe and a read of history over HTTP", httpCalls(small)},
	{"http-large", "The same with an input of 100 kB", httpCalls(100 * kB)},
	{"retention-small", "A workflow of one task, and its expiry", expiries(0, small)},
	{"retention-large", "The same with 200 events of 1 kB", expiries(200, kB)},
}

// each is the load whose every turn is one operation, which has ended when the turn has.
func each(turn func(client int)) load {
	return load{turn: turn, operationsPerTurn: 1, finish: func() {}}
}

// inboxes starts workflows that take messages, and returns their ids once each has had its first task.
func inboxes(s *session, count, pendingActivities int) []string {
	ids := make([]string, count)
	for index := range ids {
		ids[index] = s.start(Inbox, pendingActivities).GetID()
	}
	for _, id := range ids {
		expect("signals at first", signalsOf(s, id), 0)
	}
	return ids
}

func signalsOf(s *session, id string) (count int) {
	must(get(s.client.QueryWorkflow(s.ctx, id, "", "signals")).Get(&count))
	return count
}

func describes(pendingActivities int) preparation {
	return func(s *session) load {
		id := inboxes(s, 1, pendingActivities)[0]
		return each(func(int) {
			description := get(s.client.DescribeWorkflowExecution(s.ctx, id, ""))
			expect("pending activities", len(description.PendingActivities), pendingActivities)
		})
	}
}

func histories(markers, size int) preparation {
	return func(s *session) load {
		id := s.echo(Markers, size, markers).GetID()
		return each(func(int) {
			count := 0
			events := s.client.GetWorkflowHistory(s.ctx, id, "", false, enums.HISTORY_EVENT_FILTER_TYPE_ALL_EVENT)
			for ; events.HasNext(); count++ {
				get(events.Next())
			}
			// The others are the start, the three of its one task, and the end.
			expect("events", count, markers+5)
		})
	}
}

func lists(pageSize int) preparation {
	return func(s *session) load {
		kind := newID()
		for range pageSize + 20 {
			get(s.client.ExecuteWorkflow(s.ctx, client.StartWorkflowOptions{TaskQueue: "unserved"}, kind))
		}
		query := fmt.Sprintf("WorkflowType = '%s' AND ExecutionStatus = 'Running'", kind)
		s.await(func() bool { return s.count(query) == pageSize+20 })
		return each(func(int) {
			request := &workflowservice.ListWorkflowExecutionsRequest{Query: query, PageSize: int32(pageSize)}
			expect("workflows listed", len(get(s.client.ListWorkflow(s.ctx, request)).Executions), pageSize)
		})
	}
}

func queries(size int) preparation {
	return func(s *session) load {
		ids := inboxes(s, *clients, 0)
		return each(func(client int) {
			var answer string
			must(get(s.client.QueryWorkflow(s.ctx, ids[client], "", "text", size)).Get(&answer))
			expect("the answer's size", len(answer), size)
		})
	}
}

func signals(size int) preparation {
	return func(s *session) load {
		ids, sent := inboxes(s, *clients, 0), make([]int, *clients)
		load := each(func(client int) {
			must(s.client.SignalWorkflow(s.ctx, ids[client], "", "note", text(size)))
			sent[client]++
		})
		load.finish = func() {
			for client, id := range ids {
				expect("signals handled", signalsOf(s, id), sent[client])
			}
		}
		return load
	}
}

func updates(size int) preparation {
	return func(s *session) load {
		ids := inboxes(s, *clients, 0)
		return each(func(client int) {
			input, result := text(size), ""
			s.update(ids[client], "echo", input, &result)
			expect("the update's result", result, input)
		})
	}
}

func upserts(keywords, memoSize int) preparation {
	return func(s *session) load {
		for index := range keywords {
			_, err := s.client.OperatorService().AddSearchAttributes(s.ctx, &operatorservice.AddSearchAttributesRequest{
				Namespace:        s.namespace,
				SearchAttributes: map[string]enums.IndexedValueType{keyword(index).GetName(): enums.INDEXED_VALUE_TYPE_KEYWORD},
			})
			if _, exists := errors.AsType[*serviceerror.AlreadyExists](err); !exists {
				must(err)
			}
		}
		ids, latest := inboxes(s, *clients, 0), make([]string, *clients)
		load := each(func(client int) {
			change := upsert{Memo: text(memoSize)}
			for range keywords {
				change.Keywords = append(change.Keywords, newID())
			}
			s.update(ids[client], "upsert", change, nil)
			latest[client] = change.Keywords[0]
		})
		load.finish = func() {
			s.await(func() bool { return s.count(fmt.Sprintf("%s = '%s'", keyword(0).GetName(), latest[0])) == 1 })
		}
		return load
	}
}

// workflows runs a definition that does something count times, each of which is so many operations.
func workflows(definition any, size, count, operationsEach int) preparation {
	return func(s *session) load {
		load := each(func(int) { s.echo(definition, size, count) })
		load.operationsPerTurn = count * operationsEach
		return load
	}
}

func schedules(size, calendars int) preparation {
	return func(s *session) load {
		// All are half a year away, so that only the trigger starts a workflow.
		month := int(time.Now().Month()+5)%12 + 1
		var spec client.ScheduleSpec
		for minute := range calendars {
			spec.CronExpressions = append(spec.CronExpressions, fmt.Sprintf("%d 3 1 %d *", minute, month))
		}
		return each(func(int) {
			id, ran := newID(), make(chan struct{})
			awaitedSchedules.Store(id, ran)
			action := &client.ScheduleWorkflowAction{Workflow: Scheduled, Args: []any{id, text(size)}, TaskQueue: s.queue}
			schedule := get(s.client.ScheduleClient().Create(s.ctx, client.ScheduleOptions{ID: id, Spec: spec, Action: action}))
			must(schedule.Trigger(s.ctx, client.ScheduleTriggerOptions{}))
			select {
			case <-ran:
			case <-s.ctx.Done():
				must(s.ctx.Err())
			}
			expect("calendars", len(get(schedule.Describe(s.ctx)).Schedule.Spec.Calendars), calendars)
			must(schedule.Delete(s.ctx))
		})
	}
}

func operations(size int) preparation {
	return func(s *session) load {
		endpoint := "sweep-" + strings.ToLower(newID())
		worker := &nexus.EndpointTarget_Worker{Namespace: s.namespace, TaskQueue: s.queue}
		target := &nexus.EndpointTarget{Variant: &nexus.EndpointTarget_Worker_{Worker: worker}}
		request := &operatorservice.CreateNexusEndpointRequest{Spec: &nexus.EndpointSpec{Name: endpoint, Target: target}}
		get(s.client.OperatorService().CreateNexusEndpoint(s.ctx, request))
		return each(func(int) { s.echo(Caller, size, endpoint) })
	}
}

func standalones(size int) preparation {
	return func(s *session) load {
		return each(func(int) {
			input, result := text(size), ""
			options := client.StartActivityOptions{ID: newID(), TaskQueue: s.queue, StartToCloseTimeout: time.Minute}
			must(get(s.client.ExecuteActivity(s.ctx, options, Echo, input)).Get(s.ctx, &result))
			expect("the activity's result", result, input)
		})
	}
}

func httpCalls(size int) preparation {
	type object = map[string]any
	return func(s *session) load {
		return each(func(int) {
			path := "/workflows/" + newID()
			var lines []object
			for range size / small {
				lines = append(lines, object{"line": len(lines), "note": text(small - 20)})
			}
			start := object{"workflowType": object{"name": "Idle"}, "taskQueue": object{"name": "unserved"}, "input": []any{lines}}
			var started struct{ RunID string }
			s.callHTTP(path, start, &started)
			var described struct {
				WorkflowExecutionInfo struct{ FirstRunID string }
			}
			s.callHTTP(path, nil, &described)
			expect("the run's id", described.WorkflowExecutionInfo.FirstRunID, started.RunID)
			var read struct{ History struct{ Events []struct{} } }
			s.callHTTP(path+"/history", nil, &read)
			expect("events", len(read.History.Events), 2)
		})
	}
}

// expiries needs a server that allows a retention of one second.
func expiries(markers, size int) preparation {
	return func(s *session) load {
		namespace := newID()
		get(s.client.WorkflowService().RegisterNamespace(s.ctx, &workflowservice.RegisterNamespaceRequest{
			Namespace:                        namespace,
			WorkflowExecutionRetentionPeriod: durationpb.New(time.Second),
		}))
		s.close()
		s.connect(namespace)
		load := each(func(int) { s.echo(Markers, size, markers) })
		load.finish = func() {
			time.Sleep(time.Second)
			s.await(func() bool { return s.count("") == 0 })
		}
		return load
	}
}
