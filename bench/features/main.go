// Uses one feature of a server through the Go SDK, and prints the server's CPU time for each operation as a line of
// JSON. bench/sweep runs it.
//
// Clients and workers keep the SDK's defaults, so requests are compressed with gzip. Every result is checked.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A client that has had this many turns stops early, so that no workflow reaches a limit on its history.
const turnsMax = 500

var (
	address     = flag.String("address", "", "the server's gRPC address")
	httpAddress = flag.String("http-address", "", "the server's HTTP address")
	pid         = flag.Int("pid", 0, "the server's process")
	bareAddress = flag.String("bare-address", "", "where `gauge bare` listens, if the calls are to be replayed")
	barePid     = flag.Int("bare-pid", 0, "its process")
	clients     = flag.Int("clients", 8, "clients, each with one turn under way")
	duration    = flag.Duration("duration", time.Second, "how long clients go on taking turns")
)

type report struct {
	Operations int     `json:"operations"`
	CPU        float64 `json:"cpu_us_each"`
	Calls      float64 `json:"calls_each"`
	BareCPU    float64 `json:"bare_cpu_us_each,omitempty"`
}

func main() {
	flag.Parse()
	if flag.NArg() == 0 {
		for _, c := range cases {
			fmt.Printf("%s\t%s\n", c.name, c.operation)
		}
		return
	}
	index := slices.IndexFunc(cases, func(c benchCase) bool { return c.name == flag.Arg(0) })
	if index < 0 {
		log.Fatalf("no case is named %q", flag.Arg(0))
	}
	ctx, cancel := context.WithTimeout(context.Background(), *duration+2*time.Minute)
	defer cancel()
	must(json.NewEncoder(os.Stdout).Encode(measure(ctx, cases[index])))
}

func measure(ctx context.Context, c benchCase) report {
	s := newSession(ctx)
	defer s.close()
	load := c.prepare(s)
	// One turn warms the server's caches and the worker's.
	load.turn(0)
	load.finish()
	s.settle()

	s.recorder.start()
	before := cpuTime(*pid)
	operations := takeTurns(load) * load.operationsPerTurn
	load.finish()
	calls := s.recorder.stop()
	s.settle()

	each := func(spent time.Duration) float64 { return spent.Seconds() * 1e6 / float64(operations) }
	result := report{
		Operations: operations,
		CPU:        each(cpuTime(*pid) - before),
		Calls:      float64(len(calls)) / float64(operations),
	}
	if *bareAddress != "" {
		result.BareCPU = each(replay(ctx, calls))
	}
	return result
}

// takeTurns runs every client in a closed loop, and returns how many turns they took in all.
func takeTurns(load load) int {
	end := time.Now().Add(*duration)
	var turns atomic.Int64
	var group sync.WaitGroup
	for client := range *clients {
		group.Go(func() {
			for taken := 0; taken < turnsMax && time.Now().Before(end); taken++ {
				load.turn(client)
				turns.Add(1)
			}
		})
	}
	group.Wait()
	return int(turns.Load())
}

func expect[T comparable](what string, got, want T) {
	if got != want {
		log.Panicf("%s: got %.100s, want %.100s", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

// must panics, so that the stack trace names the call that failed.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

func get[T any](value T, err error) T {
	must(err)
	return value
}
