package integration_test

import (
	"context"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// This file holds ordinary traffic that looks like the trigger of one of our rules, and must not suffer for it.

var errOverQuota = status.Error(codes.ResourceExhausted, "over quota")

// failures makes n calls, the given time apart, and returns how many failed.
func failures(n int, apart time.Duration, call func(i int) error) int {
	var failed atomic.Int32
	inParallel(n, func(i int) {
		if clock.Sleep(context.Background(), time.Duration(i)*apart); call(i) != nil {
			failed.Add(1)
		}
	})
	return int(failed.Load())
}

// byID returns a handler that is told the number which getOf sent.
func byID(handle func(ctx context.Context, id int) error) func(context.Context, *testsvc.GetRequest) (*testsvc.GetResponse, error) {
	return func(ctx context.Context, req *testsvc.GetRequest) (*testsvc.GetResponse, error) {
		id, err := strconv.Atoi(req.GetId())
		if err != nil {
			return nil, err
		}
		return new(testsvc.GetResponse), handle(ctx, id)
	}
}

func outagesIn(t *testing.T, log *jsonLog) int { return len(log.lines(t, "dependency is down")) }

func TestAServerThatHasCaughtUpRunsRetries(t *testing.T) {
	for name, wait := range map[string]func(context.Context, time.Duration){
		"whose handlers ignored their callers' leaving": func(_ context.Context, d time.Duration) { time.Sleep(d) },
		"whose handlers left with their callers":        clock.Sleep,
	} {
		bubble(t, name, func(t *testing.T) {
			f := setup{server: signals(t)}.start(t, web())
			unlocked := time.Now().Add(1550 * ms)
			f.service.OnGet = onGet(func(ctx context.Context) error {
				if wait(ctx, max(time.Until(unlocked), 0)); ctx.Err() == nil {
					time.Sleep(50 * ms)
				}
				return ctx.Err()
			})
			assert.Zero(t, failures(20, 0, func(int) error { return get(t.Context(), f) }))
		})
	}
}

func TestWatchesOutliveAbandonedReads(t *testing.T) {
	for way := range followers {
		for name, handlersRunFor := range map[string]time.Duration{
			"that have ended": 0, "that stall the server for longer than Total": 30 * time.Second, "that never end": clock.Never,
		} {
			bubble(t, way+", "+name, func(t *testing.T) {
				retrier := newRetrier(t, web(longLived))
				w := &watcher{retrier: retrier}
				breakAt := time.Now().Add(5 * time.Second)
				w.server = rig.Serve(t, &rig.Service{
					OnGet: onGet(func(ctx context.Context) error {
						clock.Sleep(t.Context(), max(handlersRunFor, time.Second))
						return hang(ctx)
					}),
					OnWatch: func(req *testsvc.WatchRequest, s watchServer) error {
						err := s.Send(&testsvc.WatchResponse{Sequence: req.GetAfter() + 1})
						if err != nil || req.GetAfter() > 0 {
							return err
						}
						time.Sleep(time.Until(breakAt))
						return errDown
					},
				}, signals(t)...)
				w.TestServiceClient = w.server.Client(t, newClient(t, retrier).DialOptions()...)
				impatient := w.server.Client(t)
				time.AfterFunc(time.Second, func() { inParallel(5, func(int) { assert.Error(t, get(within(t, time.Second), impatient)) }) })
				w.followAll(t, way, 50, 2)
				assert.Less(t, time.Since(breakAt), min(handlersRunFor, time.Minute)+3*time.Second)
			})
		}
	}
}

func TestAKeepWhoseReadIsRefusedByAStalledServerWaitsForIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		retrier := newRetrier(t, web())
		f := setup{server: signals(t)}.start(t, retrier)
		thaw := time.Now().Add(30 * time.Second)
		f.service.OnCharge = onCharge(func(context.Context) error { time.Sleep(time.Until(thaw)); return errDown })
		inParallel(5, func(int) { assert.Error(t, charge(within(t, time.Second), f, interceptor.NoRetry())) })
		runs, err := keep(t.Context(), t, retrier, progressThenFail, func(ctx context.Context, _ func()) error { return get(ctx, f) })
		require.NoError(t, err)
		assert.WithinRange(t, time.Now(), thaw, thaw.Add(2*time.Second))
		assert.Less(t, runs, 50, "it asks about once a second")
	})
}

func TestASlowConfirmedWriteOnANewConnectionIsAwaitedUnderWithin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{server: append(signals(t), wiring.Deduplicating(t, idempotency.NewMemoryStore())...)}.start(t, policy.Within(5*time.Second))
		f.service.OnCharge = onCharge(func(context.Context) error { time.Sleep(2 * time.Second); return nil })
		assert.Zero(t, failures(20, 3*time.Second, func(int) error { return charge(t.Context(), f) }))
		assert.Len(t, f.Arrivals(rig.Charge), 20)
	})
}

func TestRetriesCollectTheRepliesOfSlowDeduplicatedWrites(t *testing.T) {
	for name, c := range map[string]struct {
		writes int
		warm   bool
	}{"five": {5, false}, "twenty": {20, false}, "any number, once the server has acknowledged a key": {200, true}} {
		bubble(t, name, func(t *testing.T) {
			f := setup{server: append(signals(t), wiring.Deduplicating(t, idempotency.NewMemoryStore())...)}.start(t, web())
			if c.warm {
				require.NoError(t, charge(t.Context(), f))
			}
			var runs atomic.Int32
			f.service.OnCharge = onCharge(func(context.Context) error { runs.Add(1); time.Sleep(3800 * ms); return nil })
			assert.Zero(t, failures(c.writes, 0, func(int) error { return charge(t.Context(), f) }))
			assert.EqualValues(t, c.writes, runs.Load())
		})
	}
}

func TestAFewBadRequestsAreNoOutage(t *testing.T) {
	bubble(t, "on a page of 50 reads, of which two hang", func(t *testing.T) {
		var log jsonLog
		f := log.setup().start(t, web(maxPause(300*ms)))
		f.service.OnGet = byID(func(ctx context.Context, id int) error {
			if id < 2 {
				return hang(ctx)
			}
			time.Sleep(400 * ms)
			return nil
		})
		for range 30 {
			began := time.Now()
			assert.Equal(t, 2, failures(50, 0, func(id int) error { return getOf(t.Context(), f, id) }))
			time.Sleep(10*time.Second - time.Since(began))
		}
		assert.Zero(t, outagesIn(t, &log))
	})
	for name, bad := range map[string]func(context.Context) error{"fail": fail(errDown), "hang": hang} {
		bubble(t, "in batches of 100 messages, of which three "+name, func(t *testing.T) {
			var log jsonLog
			f := log.setup().start(t, policy.MessageHandler())
			f.service.OnGet = byID(func(ctx context.Context, id int) error {
				if time.Sleep(500 * ms); id < 3 {
					return bad(ctx)
				}
				return nil
			})
			for range 20 {
				inParallel(100, func(id int) {
					if began := time.Now(); getOf(t.Context(), f, id) == nil {
						assert.Equal(t, 500*ms, time.Since(began))
					}
				})
			}
			assert.Zero(t, outagesIn(t, &log))
		})
	}
	bubble(t, "from a tenant over its quota, who makes most of the calls", func(t *testing.T) {
		var log jsonLog
		f := log.setup().start(t, web(maxPause(300*ms)))
		f.service.OnGet = byID(func(_ context.Context, id int) error {
			if id%10 > 0 {
				return errOverQuota
			}
			return nil
		})
		assert.Equal(t, 270, failures(300, 200*ms, func(id int) error { return getOf(t.Context(), f, id) }))
		assert.Zero(t, outagesIn(t, &log))
	})
}

func TestSlowCallsAreNotHeldForLongAfterAShortOutage(t *testing.T) {
	failed := func(t *testing.T, dial ...grpc.DialOption) int {
		down := time.Now().Add(time.Millisecond)
		client := rig.Serve(t, &rig.Service{OnGet: onGet(func(ctx context.Context) error {
			if time.Since(down) < 1500*ms {
				return errDown
			}
			clock.Sleep(ctx, 4*time.Second)
			return ctx.Err()
		})}).Client(t, dial...)
		return failures(400, 50*ms, func(int) error { return get(within(t, 10*time.Second), client) })
	}
	synctest.Test(t, func(t *testing.T) {
		assert.LessOrEqual(t, failed(t, newClient(t, policy.MessageHandler()).DialOptions()...), failed(t))
	})
}

func TestOneTenantsRefusalsLeaveTheOthersTheirRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{server: signals(t)}.start(t, policy.Within(5*time.Second))
		var failedOnce sync.Map
		f.service.OnGet = byID(func(_ context.Context, id int) error {
			if id%2 == 0 {
				return errOverQuota
			}
			if _, again := failedOnce.LoadOrStore(id, true); id%10 == 1 && !again {
				return errDown
			}
			return nil
		})
		assert.Equal(t, 1000, failures(2000, 10*ms, func(id int) error { return getOf(t.Context(), f, id) }))
		assert.Less(t, len(f.Arrivals(rig.Get)), 2000+200+150, "the tenant gets few retries")
	})
}

func TestEveryBurstThatAServerShedsIsRescued(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{server: signals(t)}.start(t, policy.Within(5*time.Second))
		var inHand atomic.Int32
		f.service.OnGet = onGet(func(context.Context) error {
			if inHand.Add(1) > 20 {
				inHand.Add(-1)
				return errOverQuota
			}
			time.Sleep(10 * ms)
			inHand.Add(-1)
			return nil
		})
		for burst := range 20 {
			assert.Zero(t, failures(50, 0, func(int) error { return get(t.Context(), f) }), burst)
		}
	})
}

func TestAHedgedAttemptThatExitsItsGoroutineIsNoSuccess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		exit := func(context.Context, string, any, any, *grpc.ClientConn, grpc.UnaryInvoker, ...grpc.CallOption) error {
			runtime.Goexit()
			return nil
		}
		f := setup{dial: []grpc.DialOption{grpc.WithChainUnaryInterceptor(exit)}}.start(t, web(hedged))
		f.Always(rig.Get, retrytest.Pass())
		err := get(t.Context(), f)
		assert.Equal(t, codes.Internal, status.Code(err))
		assert.ErrorContains(t, err, "runtime.Goexit")
	})
}

func TestATenantThatNoRetryHelpsLeavesTheTokensToABurst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, policy.Within(5*time.Second))
		var shed sync.Map
		f.service.OnGet = byID(func(_ context.Context, id int) error {
			if id < 0 {
				return errOverQuota
			}
			if _, again := shed.LoadOrStore(id, true); !again {
				return status.Error(codes.ResourceExhausted, "the server is full")
			}
			return nil
		})
		assert.Equal(t, 200, failures(200, 100*ms, func(int) error { return getOf(t.Context(), f, -1) }))
		assert.Zero(t, failures(40, 0, func(id int) error { return getOf(t.Context(), f, id) }))
	})
}
