package scenario

import (
	"context"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

const (
	replicaCount = 3
	replicaCalls = 6000
	replicaEvery = time.Second / 200
	faultAt      = time.Second
)

// A Sickness is a way for some of three replicas to fail. They get 200 calls a second for 30 s, and the
// fault starts after 1 s.
type Sickness struct {
	Name    string
	Clients int
	// Sick is how many replicas have the fault.
	Sick int
	// fault says how long a sick replica takes over an arrival, and what it answers.
	fault func(dice *rand.Rand) (time.Duration, error)
}

var errSick = status.Error(codes.Unavailable, "sick")

// The sicknesses.
var (
	OneFails       = Sickness{"one answers Unavailable", 1, 1, always(answerTime, errSick)}
	OneHangs       = Sickness{"one hangs", 1, 1, always(clock.Never, nil)}
	OneHangsOnMany = Sickness{"one hangs, 50 clients", 50, 1, always(clock.Never, nil)}
	TwoFail        = Sickness{"two answer Unavailable", 1, 2, always(answerTime, errSick)}
	OneSaysStop    = Sickness{"one says stop", 1, 1, always(answerTime, policy.Permanent(errSick))}
	OneIsSlow      = Sickness{"one takes 800 ms", 1, 1, always(800*time.Millisecond, nil)}
	AllAreFlaky    = Sickness{"all fail 30%", 1, 3, sometimes}
	AllAreDown     = Sickness{"all are down", 1, 3, always(answerTime, errSick)}
	AllDownOnMany  = Sickness{"all are down, 200 clients", 200, 3, always(answerTime, errSick)}
)

func always(d time.Duration, err error) func(*rand.Rand) (time.Duration, error) {
	return func(*rand.Rand) (time.Duration, error) { return d, err }
}

func sometimes(dice *rand.Rand) (time.Duration, error) {
	if dice.Float64() < 0.3 {
		return answerTime, errSick
	}
	return answerTime, nil
}

// A ClusterResult is what a run against replicas came to.
type ClusterResult struct {
	Result
	// P99 is the latency of calls, failed ones included.
	P99 time.Duration
	// Imbalance is the arrivals at the busiest replica, over those at the idlest.
	Imbalance float64
}

// Run runs the scenario to its end. The stack chooses the balancer.
func (s Sickness) Run(t rig.TB, stack Stack) ClusterResult {
	var (
		mu        sync.Mutex
		arrivals  [replicaCount]int
		attempts  [replicaCalls]uint64
		latencies []time.Duration
		succeeded int
		start     = time.Now()
		cluster   rig.Cluster
	)
	for i := range replicaCount {
		cluster = append(cluster, rig.Serve(t, &rig.Service{OnGet: func(ctx context.Context, req *testsvc.GetRequest) (*testsvc.GetResponse, error) {
			call, err := strconv.Atoi(req.GetId())
			if err != nil {
				return nil, err
			}
			mu.Lock()
			arrivals[i]++
			attempts[call]++
			// Each attempt has its own dice, so every library meets the same luck.
			dice := rand.New(rand.NewPCG(uint64(call), attempts[call]))
			mu.Unlock()
			takes := answerTime
			if i < s.Sick && time.Since(start) >= faultAt {
				takes, err = s.fault(dice)
			}
			if clock.Sleep(ctx, takes); ctx.Err() != nil {
				err = ctx.Err()
			}
			return new(testsvc.GetResponse), err
		}}, stack.Server()...))
	}
	clients := make([]testsvc.TestServiceClient, s.Clients)
	for i := range clients {
		conn, _ := cluster.Dial(t, stack.Dial()...)
		clients[i] = testsvc.NewTestServiceClient(conn)
	}

	offer(inTurn(clients), func(call int) bool { return call < replicaCalls }, replicaEvery, func(call int, err error) {
		mu.Lock()
		defer mu.Unlock()
		if latencies = append(latencies, time.Since(start)-time.Duration(call)*replicaEvery); err == nil {
			succeeded++
		}
	})
	mu.Lock()
	defer mu.Unlock()
	slices.Sort(latencies)
	total := 0
	for _, n := range arrivals {
		total += n
	}
	return ClusterResult{
		Result:    Result{Load: float64(total) / replicaCalls, Success: float64(succeeded) / replicaCalls},
		P99:       latencies[replicaCalls*99/100],
		Imbalance: float64(slices.Max(arrivals[:])) / float64(slices.Min(arrivals[:])),
	}
}
