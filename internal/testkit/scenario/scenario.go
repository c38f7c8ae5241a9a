// Package scenario offers open-loop traffic to a server that fails in a set way, and counts what
// happens. The tests hold the library to its targets with it, and the benchmarks compare peers on it.
// Run it inside a synctest bubble.
package scenario

import (
	"context"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

const answerTime = 5 * time.Millisecond

// A Stack is a retry library as it is installed. Its functions are called once for each client and server.
type Stack struct {
	Dial   func() []grpc.DialOption
	Server func() []grpc.ServerOption
}

// A Scenario is traffic and a way to fail.
type Scenario struct {
	Name string
	// Calls begin Every apart, dealt in turn to Clients.
	Calls, Clients int
	Every          time.Duration
	// fate returns a function that decides each arrival's code. It is called under a lock.
	fate func() func(call int, elapsed time.Duration) codes.Code
}

// The scenarios. Every answer takes 5 ms.
var (
	Outage   = Scenario{"outage", 6000, 1, time.Second / 200, down(0, time.Hour)}
	Flaky    = Scenario{"flaky", 6000, 1, time.Second / 200, flaky}
	Blip     = Scenario{"blip", 3000, 1, time.Millisecond, down(time.Second, 200*time.Millisecond)}
	Burst    = Scenario{"burst", 200, 1, 0, down(0, 150*time.Millisecond)}
	Overload = Scenario{"overload", 9000, 1, time.Second / 300, overloaded}
	Fleet    = Scenario{"fleet", 6000, 200, time.Second / 200, down(0, time.Hour)}
	// These two are down from 1 s until BackAt.
	Return    = Scenario{"return", 6400, 1, time.Second / 200, down(time.Second, BackAt-time.Second)}
	JobReturn = Scenario{"jobs", 640, 1, time.Second / 20, down(time.Second, BackAt-time.Second)}
)

// BackAt is when the server of Return and JobReturn comes back.
const BackAt = 31 * time.Second

func down(from, length time.Duration) func() func(int, time.Duration) codes.Code {
	return func() func(int, time.Duration) codes.Code {
		return func(_ int, elapsed time.Duration) codes.Code {
			if elapsed >= from && elapsed < from+length {
				return codes.Unavailable
			}
			return codes.OK
		}
	}
}

// flaky fails 30% of arrivals. Each call has its own dice, so every library meets the same luck.
func flaky() func(int, time.Duration) codes.Code {
	arrivals := make(map[int]uint64)
	return func(call int, _ time.Duration) codes.Code {
		arrivals[call]++
		if rand.New(rand.NewPCG(uint64(call), arrivals[call])).Float64() < 0.3 {
			return codes.Unavailable
		}
		return codes.OK
	}
}

// overloaded serves 200 a second, in bursts of up to 10.
func overloaded() func(int, time.Duration) codes.Code {
	const each = time.Second / 200
	var busyUntil time.Duration
	return func(_ int, elapsed time.Duration) codes.Code {
		if busyUntil >= elapsed+10*each {
			return codes.ResourceExhausted
		}
		busyUntil = max(busyUntil, elapsed) + each
		return codes.OK
	}
}

// A Result is what a run came to.
type Result struct {
	// Load is arrivals at the server for each call; Success is the share of calls that succeeded.
	Load, Success float64
	// LastFailure is when the last call that failed ended.
	LastFailure time.Duration
}

// A caller makes the call of the given number.
type caller func(call int) error

// Run runs the scenario to its end.
func (s Scenario) Run(t rig.TB, stack Stack) Result {
	return s.run(func(arrive func(call int) codes.Code) caller {
		server := rig.Serve(t, &rig.Service{OnGet: func(_ context.Context, req *testsvc.GetRequest) (*testsvc.GetResponse, error) {
			call, err := strconv.Atoi(req.GetId())
			if err != nil {
				return nil, err
			}
			return new(testsvc.GetResponse), status.Error(arrive(call), s.Name)
		}}, stack.Server()...)
		return inTurn(dial(t, server, stack, s.Clients))
	})
}

// run is given a function that starts a server, which answers each arrival with the code from arrive.
func (s Scenario) run(serve func(arrive func(call int) codes.Code) caller) Result {
	var (
		mu       sync.Mutex
		arrivals int
		fate     = s.fate()
		start    = time.Now()
	)
	send := serve(func(call int) codes.Code {
		defer time.Sleep(answerTime)
		mu.Lock()
		defer mu.Unlock()
		arrivals++
		return fate(call, time.Since(start))
	})

	var succeeded, lastFailure atomic.Int64
	offer(send, func(call int) bool { return call < s.Calls }, s.Every, func(_ int, err error) {
		if err == nil {
			succeeded.Add(1)
		} else {
			lastFailure.Store(int64(time.Since(start)))
		}
	})
	mu.Lock()
	defer mu.Unlock()
	return Result{
		Load: float64(arrivals) / float64(s.Calls), Success: float64(succeeded.Load()) / float64(s.Calls),
		LastFailure: time.Duration(lastFailure.Load()),
	}
}

// inTurn deals the calls to the clients.
func inTurn(clients []testsvc.TestServiceClient) caller {
	return func(call int) error {
		_, err := clients[call%len(clients)].Get(context.Background(), &testsvc.GetRequest{Id: strconv.Itoa(call)})
		return err
	}
}

func dial(t rig.TB, server *rig.Server, stack Stack, n int) []testsvc.TestServiceClient {
	clients := make([]testsvc.TestServiceClient, n)
	for i := range clients {
		clients[i] = server.Client(t, stack.Dial()...)
	}
	return clients
}

// offer begins calls on schedule, whatever became of earlier ones, and waits for them all.
func offer(send caller, more func(call int) bool, every time.Duration, done func(call int, err error)) {
	var wg sync.WaitGroup
	for i := 0; more(i); i++ {
		wg.Go(func() { done(i, send(i)) })
		time.Sleep(every)
	}
	wg.Wait()
}
