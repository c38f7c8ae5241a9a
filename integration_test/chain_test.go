package integration_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// A hop is a client and the service that it calls. The other fields say how that service calls the next.
type hop struct {
	budget policy.Budget
	// stream makes the hop a Watch, and bare leaves NewServer out.
	stream, bare bool

	before, after    time.Duration
	rebuild, forward bool
}

func (h hop) method() string { return map[bool]string{false: rig.Get, true: rig.Watch}[h.stream] }

func (h hop) call(ctx context.Context, to testsvc.TestServiceClient) error {
	if h.stream {
		_, err := watch(ctx, to, 0)
		return err
	}
	return get(ctx, to)
}

// chain starts the hops, the top one first.
func chain(t *testing.T, hops ...hop) []*fixture {
	t.Helper()
	services := make([]*fixture, len(hops))
	for i, h := range slices.Backward(hops) {
		var s setup
		if !h.bare {
			s.server = signals(t)
		}
		services[i] = s.start(t, h.budget)
		if i == len(hops)-1 {
			continue
		}
		handle := func(ctx context.Context) error {
			time.Sleep(h.before)
			if md, _ := metadata.FromIncomingContext(ctx); h.forward {
				ctx = metadata.NewOutgoingContext(ctx, md)
			}
			err := hops[i+1].call(ctx, services[i+1])
			time.Sleep(h.after)
			if err != nil && h.rebuild {
				return status.Error(codes.Unavailable, "a dependency failed")
			}
			return err
		}
		services[i].service.OnGet = onGet(handle)
		services[i].service.OnWatch = onWatch(func(s watchServer) error { return handle(s.Context()) })
	}
	return services
}

func webHops(depth int) []hop { return slices.Repeat([]hop{{budget: web()}}, depth) }

func randomHops(r *rand.Rand) []hop {
	hops := make([]hop, 1+r.IntN(8))
	for i := range hops {
		timeout, work := between(r, 200*ms, 3*time.Second), between(r, 0, 20*ms)
		before := between(r, 0, work)
		hops[i] = hop{
			budget: web(func(b *policy.Budget) { b.AttemptTimeout, b.Total = timeout, between(r, 2*timeout, 4*timeout) }),
			before: before, after: work - before, rebuild: r.IntN(2) == 0, forward: r.IntN(2) == 0,
		}
	}
	return hops
}

// arrivalsAtTheEnd makes one call to a chain whose last service has fault.
func arrivalsAtTheEnd(t *testing.T, hops []hop, fault retrytest.Fault, top func(*fixture) testsvc.TestServiceClient) int {
	t.Helper()
	services := chain(t, hops...)
	last, method := services[len(hops)-1], hops[len(hops)-1].method()
	last.Always(method, fault)
	require.Error(t, hops[0].call(t.Context(), top(services[0])))
	time.Sleep(time.Minute) // for any call that outlives the top's
	return len(last.Arrivals(method))
}

func ours(f *fixture) testsvc.TestServiceClient { return f }

const stockRetry = `{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 3,
	"initialBackoff": "0.1s", "maxBackoff": "1s", "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"]}}]}`

func TestAChainNeverMultiplies(t *testing.T) {
	cases := underrace.Shrink(600, 100)
	inTime := 0
	seeded(t, cases, func(t *testing.T, r *rand.Rand) {
		hops := randomHops(r)
		fault := []retrytest.Fault{
			unavailable, retrytest.Hang(), unavailable.After(between(r, ms, 2*time.Second)), retrytest.PushBack(between(r, 0, 2*time.Second)),
		}[r.IntN(4)]
		var wayUp time.Duration
		for _, h := range hops[:len(hops)-1] {
			wayUp += h.after
		}
		arrivals := arrivalsAtTheEnd(t, hops, fault, ours)
		if wayUp < 100*ms { // the least reserve
			inTime++
			assert.LessOrEqual(t, arrivals, 3)
		}
		assert.LessOrEqual(t, arrivals, 1+2*len(hops))
	})
	assert.Greater(t, inTime, cases*9/10)
}

func TestFastFailuresNeverMultiply(t *testing.T) {
	t.Run("with a streaming hop", func(t *testing.T) {
		seeded(t, underrace.Shrink(100, 25), func(t *testing.T, r *rand.Rand) {
			hops := randomHops(r)
			for i := range hops {
				hops[i].budget = web() // a stream's timeout is no wire deadline, so the failure must beat it
			}
			hops[r.IntN(len(hops))].stream = true
			assert.Equal(t, 3, arrivalsAtTheEnd(t, hops, unavailable, ours))
		})
	})
	t.Run("under a stock grpc-go client", func(t *testing.T) {
		seeded(t, underrace.Shrink(100, 25), func(t *testing.T, r *rand.Rand) {
			assert.LessOrEqual(t, arrivalsAtTheEnd(t, randomHops(r), unavailable, func(f *fixture) testsvc.TestServiceClient {
				return f.server.Client(t, grpc.WithDefaultServiceConfig(stockRetry))
			}), 3)
		})
	})
}

func TestLateMarksAdd(t *testing.T) {
	for depth := 2; depth <= 6; depth++ {
		bubble(t, fmt.Sprint("depth ", depth), func(t *testing.T) {
			hops := webHops(depth)
			for i := range hops {
				hops[i].after = 2 * time.Second
			}
			arrivals := arrivalsAtTheEnd(t, hops, unavailable, ours)
			assert.Greater(t, arrivals, 3)
			assert.LessOrEqual(t, arrivals, 1+2*depth)
		})
	}
}

func TestEachHopWithoutNewServerAddsItsCallersRetries(t *testing.T) {
	for bare := range 16 {
		bubble(t, fmt.Sprintf("%04b", bare), func(t *testing.T) {
			hops, bound := webHops(4), 3
			for i := range hops {
				hops[i].budget.BaseDelay, hops[i].budget.Allowance.Disabled = ms, true
				// The last service makes no calls, so it needs none.
				if hops[i].bare = bare>>i&1 == 1; hops[i].bare && i < 3 {
					bound += 2
				}
			}
			assert.Equal(t, bound, arrivalsAtTheEnd(t, hops, unavailable, ours))
		})
	}
}

func TestOneFaultAnywhereIsRescued(t *testing.T) {
	for name, fault := range map[string]retrytest.Fault{"failure": unavailable, "hang": retrytest.Hang()} {
		for depth := 1; depth <= 8; depth++ {
			for at := range depth {
				bubble(t, fmt.Sprintf("%s at %d of %d", name, at+1, depth), func(t *testing.T) {
					hops := webHops(depth)
					for i := range hops {
						hops[i].before, hops[i].after, hops[i].rebuild = time.Duration(at%2)*10*ms, time.Duration(at%3)*5*ms, i%2 == 0
					}
					services := chain(t, hops...)
					services[at].Script(rig.Get, fault)
					assert.NoError(t, get(t.Context(), services[0]))
					assert.Len(t, services[at].Arrivals(rig.Get), 2)
				})
			}
		}
	}
}

func TestAcrossHops(t *testing.T) {
	for _, rebuild := range []bool{false, true} {
		bubble(t, "a hint too long for the middle is obeyed at the top", func(t *testing.T) {
			hops := webHops(4)
			hops[0].budget = policy.ScheduledJob()
			hops[1].rebuild, hops[1].after = rebuild, 20*ms
			services := chain(t, hops...)
			services[3].Script(rig.Get, retrytest.PushBack(time.Minute))
			require.NoError(t, get(t.Context(), services[0]))
			arrivals := services[3].Arrivals(rig.Get)
			require.Len(t, arrivals, 2)
			assert.InDelta(t, 66*time.Second, arrivals[1].Time.Sub(arrivals[0].Time), float64(6*time.Second))
			assert.Equal(t, []string{"retry/hint", "stop/ok"}, services[0].reasons())
		})
	}
	bubble(t, "attempts spent beneath count at the top, which still rescues the call", func(t *testing.T) {
		services := chain(t, webHops(2)...)
		services[1].Script(rig.Get, unavailable, retrytest.Hang())
		require.NoError(t, get(t.Context(), services[0]))
		assert.Equal(t, [][]string{nil, {"2"}}, headerOf(services[0].Arrivals(rig.Get), "grpc-previous-rpc-attempts"))
		assert.Equal(t, [][]string{nil, nil, {"1"}}, headerOf(services[1].Arrivals(rig.Get), "retry-upstream"))
	})
	for _, rebuilt := range []error{errDown, context.DeadlineExceeded} {
		bubble(t, "a hint is kept beside the count of attempts", func(t *testing.T) {
			services := chain(t, webHops(2)...)
			services[1].Script(rig.Get, unavailable, retrytest.PushBack(3*time.Second))
			services[0].service.OnGet = onGet(func(ctx context.Context) error {
				if get(ctx, services[1]) != nil {
					return rebuilt
				}
				return nil
			})
			require.NoError(t, get(t.Context(), services[0]))
			arrivals := services[1].Arrivals(rig.Get)
			require.Len(t, arrivals, 3)
			assert.GreaterOrEqual(t, arrivals[2].Time.Sub(arrivals[1].Time), 3*time.Second)
		})
	}
	bubble(t, "a stream that opened as a retry may retry beneath once it has responded", func(t *testing.T) {
		services := chain(t, webHops(2)...)
		services[0].Script(rig.Watch, unavailable)
		services[1].Script(rig.Get, unavailable)
		services[0].service.OnWatch = onWatch(func(s watchServer) error {
			return errors.Join(s.Send(new(testsvc.WatchResponse)), get(s.Context(), services[1]))
		})
		_, err := watch(t.Context(), services[0], 1)
		assert.NoError(t, err)
	})
	bubble(t, "a call that failed before a stream's progress does not stop its resume", func(t *testing.T) {
		services := chain(t, webHops(2)...)
		services[1].Always(rig.Get, unavailable)
		services[0].service.OnWatch = func(req *testsvc.WatchRequest, s watchServer) error {
			assert.Error(t, get(s.Context(), services[1]))
			return feed(1, time.Hour)(req, s)
		}
		assert.NoError(t, shapes[rig.Watch](t.Context(), services[0], resume))
	})
	bubble(t, "a failed optional dependency leaves no pushback on a success", func(t *testing.T) {
		services := chain(t, webHops(2)...)
		services[1].Always(rig.Get, unavailable)
		services[0].service.OnGet = onGet(func(ctx context.Context) error {
			assert.Error(t, get(ctx, services[1]))
			return nil
		})
		var header, trailer metadata.MD
		require.NoError(t, get(t.Context(), services[0], grpc.Header(&header), grpc.Trailer(&trailer)))
		assert.Empty(t, trailer)
		assert.Equal(t, metadata.Pairs("content-type", "application/grpc"), header)
	})
	bubble(t, "a handler's own failure is retried, also after a call of its own was rescued", func(t *testing.T) {
		services := chain(t, webHops(2)...)
		services[1].Script(rig.Get, unavailable)
		services[0].service.OnGet = onGet(inTurn(func(ctx context.Context) error { return errors.Join(get(ctx, services[1]), errDown) }, fail(nil)))
		assert.NoError(t, get(t.Context(), services[0]))
	})
	bubble(t, "work that outlives a retry may retry again", func(t *testing.T) {
		services := chain(t, webHops(2)...)
		services[0].Script(rig.Get, unavailable)
		services[1].Script(rig.Get, unavailable)
		later := make(chan error)
		services[0].service.OnGet = onGet(func(ctx context.Context) error {
			time.AfterFunc(time.Minute, func() { later <- get(context.WithoutCancel(ctx), services[1]) })
			return nil
		})
		require.NoError(t, get(t.Context(), services[0]))
		assert.NoError(t, <-later)
	})
}

func TestUnrepeatableWrites(t *testing.T) {
	for name, c := range map[string]struct {
		safety policy.Safety
		write  retrytest.Fault
		runs   int
	}{
		"Unsafe":                     {policy.Unsafe, retrytest.Pass(), 1},
		"Unsafe and hung":            {policy.Unsafe, retrytest.Hang(), 1},
		"Confirmed with no such ack": {policy.Confirmed, retrytest.Pass(), 1},
		"Keyed":                      {policy.Keyed, retrytest.Pass(), 3},
	} {
		bubble(t, "a handler that fails after a write that is "+name, func(t *testing.T) {
			services := chain(t, hop{budget: web()}, hop{budget: web(), rebuild: true}, hop{budget: web(safety(c.safety))})
			services[2].Always(rig.Charge, c.write)
			services[1].service.OnGet = onGet(func(ctx context.Context) error {
				_ = charge(ctx, services[2])
				return errDown
			})
			require.Error(t, get(t.Context(), services[0]))
			assert.Len(t, services[2].Arrivals(rig.Charge), c.runs)
		})
		bubble(t, "a Do that fails after a write that is "+name, func(t *testing.T) {
			f := start(t, web(safety(c.safety)))
			f.Always(rig.Charge, c.write)
			require.Error(t, policy.Do(t.Context(), web(), func(ctx context.Context) error {
				_ = charge(ctx, f)
				return errDown
			}))
			assert.Len(t, f.Arrivals(rig.Charge), c.runs)
		})
	}
	bubble(t, "a write that never left is no bar", func(t *testing.T) {
		services := chain(t, hop{budget: web()}, hop{budget: web(safety(policy.Unsafe))})
		services[1].server.Stop()
		services[0].service.OnGet = onGet(inTurn(func(ctx context.Context) error {
			return charge(ctx, services[1], interceptor.NoRetry())
		}, fail(nil)))
		assert.NoError(t, get(t.Context(), services[0]))
	})
}

func TestThePromiseHoldsForEachPathOfAFanOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ledger, top := setup{server: signals(t)}.start(t, web()), setup{server: signals(t)}.start(t, web())
		ledger.Always(rig.Get, unavailable)
		var paths [2]*fixture
		for i := range paths {
			paths[i] = setup{server: signals(t)}.start(t, web())
			paths[i].service.OnGet = onGet(func(ctx context.Context) error { return get(ctx, ledger) })
		}
		top.service.OnGet = onGet(func(ctx context.Context) error {
			inParallel(len(paths), func(i int) { assert.Error(t, get(ctx, paths[i])) })
			return errDown
		})
		assert.Error(t, get(t.Context(), top))
		assert.Len(t, ledger.Arrivals(rig.Get), 6)
	})
}
