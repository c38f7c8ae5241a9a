package replicas_test

import (
	"context"
	"math/rand/v2"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/scenario"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/internal/testkit/world"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

var (
	within5s = policy.Within(5 * time.Second)
	// inOrder is a round robin that gives a world the same result in every run.
	inOrder = grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"` + world.Balancer + `": {}}]}`)
)

func TestATenantOverItsQuotaSetsNoReplicaAside(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{replicas: 6, dial: withFailover, server: func() []grpc.ServerOption { return wiring.Signals(t) }}.start(t)
		for _, r := range f.replicas {
			r.service.OnGet = func(_ context.Context, req *testsvc.GetRequest) (*testsvc.GetResponse, error) {
				if time.Sleep(5 * ms); req.GetId() == "greedy" {
					return nil, status.Error(codes.ResourceExhausted, "over quota")
				}
				return new(testsvc.GetResponse), nil
			}
		}
		var calls atomic.Uint64
		traffic(10*time.Second, func() error {
			if rand.New(rand.NewPCG(calls.Add(1), 0)).IntN(10) > 0 {
				_, err := f.Get(t.Context(), &testsvc.GetRequest{Id: "greedy"})
				return err
			}
			began := time.Now()
			assert.NoError(t, get(t.Context(), f))
			assert.Equal(t, 5*ms, time.Since(began))
			return nil
		})
		assert.Empty(t, f.changes)
	})
}

func TestFailoverDoesNotOverloadTheReplicasThatAreLeft(t *testing.T) {
	underrace.Skip(t)
	alone := scenario.Stack{
		Dial:   func() []grpc.DialOption { return []grpc.DialOption{inOrder} },
		Server: func() []grpc.ServerOption { return nil },
	}
	for name, b := range map[string]policy.Budget{"Within": within5s, "WebRequest": web()} {
		for _, whenFull := range []world.WhenFull{world.DropsAbandoned, world.WorksOnAbandoned} {
			for _, deadline := range []time.Duration{500 * ms, 5 * time.Second} {
				for _, clients := range []int{1, 8} {
					// Three replicas of two workers can answer 120 calls a second, and get 96.
					w := world.World{
						Replicas: 3, Clients: clients, Work: world.Reads, Median: 50 * ms, Spread: 0.2, Deadline: deadline,
						Calls: 96 * 62, Burst: 1, Length: 62 * time.Second, Workers: 2, Busy: 0.8, WhenFull: whenFull,
						Fault: world.OneFails, FaultFrom: 2 * time.Second, FaultUntil: 62 * time.Second,
					}
					bubble(t, name+", "+string(whenFull)+", "+deadline.String()+", clients "+strconv.Itoa(clients), func(t *testing.T) {
						got, want := w.Run(t, wiring.Stack(t, b, true, over(world.Balancer))).Success(), w.Run(t, alone).Success()
						t.Logf("%.1f%%; alone %.1f%%", got, want)
						assert.GreaterOrEqual(t, got, want)
					})
				}
			}
		}
	}
}

// Shedding is quick, so it shows no strain, although the replica that is left cannot carry the load either.
func TestAReplicaReturnsSoonWhileItsSiblingShedsLoad(t *testing.T) {
	for _, sickFor := range []time.Duration{18 * time.Second, 20 * time.Second, 22 * time.Second} {
		bubble(t, sickFor.String(), func(t *testing.T) {
			f := setup{replicas: 2, budget: within5s, dial: withFailover}.start(t)
			// Each replica can take two thirds of the traffic.
			for _, r := range f.replicas {
				var inHand atomic.Int32
				r.service.OnCharge = func(context.Context, *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
					defer inHand.Add(-1)
					if inHand.Add(1) > 2 {
						return nil, status.Error(codes.ResourceExhausted, "full")
					}
					time.Sleep(25 * ms)
					return new(testsvc.ChargeResponse), nil
				}
			}
			writes := func(d time.Duration) (failed int) {
				return traffic(d, func() error { return pay(t.Context(), f, "a") })
			}
			f.replicas[0].Always(rig.Charge, unavailable)
			writes(sickFor)
			assert.Less(t, f.arrivals(rig.Charge)[0], 2*int(sickFor.Seconds()), "fewer than two writes a second are lost as probes")

			f.replicas[0].Always(rig.Charge, retrytest.Fault{})
			writes(time.Second)
			assert.Zero(t, writes(5*time.Second))
		})
	}
}

func TestAReplicaThatFailsHalfItsCallsIsSetAside(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{budget: web(func(b *policy.Budget) { b.DefaultSafety = policy.Unsafe }), dial: withFailover}.start(t)
		var arrivals atomic.Uint64
		f.replicas[0].service.OnCharge = func(context.Context, *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
			if rand.New(rand.NewPCG(arrivals.Add(1), 0)).IntN(2) == 0 {
				return nil, errDown
			}
			return new(testsvc.ChargeResponse), nil
		}
		assert.LessOrEqual(t, traffic(10*time.Second, func() error { return pay(t.Context(), f, "a") }), 1000*5/100)

		f.replicas[0].service.OnCharge = nil
		traffic(10*time.Second, func() error { return pay(t.Context(), f, "a") })
		before := f.arrivals(rig.Charge)[0]
		traffic(3*time.Second, func() error { return pay(t.Context(), f, "a") })
		assert.Equal(t, 100, f.arrivals(rig.Charge)[0]-before, "it has its share again once it is well")
	})
}

func TestOneIdleReplicaDoesNotHideTheQueuesOfTheOthers(t *testing.T) {
	underrace.Skip(t)
	// The replica that fails half its calls answers the rest quickly. The others, 90% busy, have no room for its retries.
	w := world.World{
		Replicas: 3, Clients: 1, Work: world.Reads, Median: 50 * ms, Spread: 0.2, Deadline: time.Second,
		Calls: 54 * 62, Burst: 1, Length: 62 * time.Second, Workers: 1, Busy: 0.9, WhenFull: world.WorksOnAbandoned,
		Fault: world.OneHalfFails, FaultFrom: 2 * time.Second, FaultUntil: 62 * time.Second,
	}
	once := within5s
	once.MaxAttempts = 1
	for name, balancer := range map[string]grpc.DialOption{"failover": over(world.Balancer), "round_robin": inOrder} {
		bubble(t, name, func(t *testing.T) {
			got, alone := w.Run(t, wiring.Stack(t, within5s, true, balancer)).Success(), w.Run(t, wiring.Stack(t, once, true, inOrder)).Success()
			t.Logf("%.1f%%; alone %.1f%%", got, alone)
			assert.GreaterOrEqual(t, got, alone-3)
		})
	}
}
