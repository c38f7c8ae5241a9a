package integration_test

import (
	"context"
	"errors"
	"flag"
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

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// takeDown fails five calls over one second, which is the least that shows a dependency to be down.
func takeDown(t testing.TB, call func() error) {
	t.Helper()
	for i := range 5 {
		if i > 0 {
			time.Sleep(250 * ms)
		}
		require.Error(t, call())
	}
}

// down returns a fixture whose Get fails, and whose Client knows that it is down. Five Gets have arrived.
func (s setup) down(t *testing.T, p policy.Policy) *fixture {
	t.Helper()
	f := s.start(t, p)
	f.Always(rig.Get, unavailable)
	takeDown(t, func() error { return get(t.Context(), f, interceptor.NoRetry()) })
	return f
}

// backIn mends the fixture's Get after d.
func (f *fixture) backIn(d time.Duration) {
	time.AfterFunc(d, func() { f.Always(rig.Get, retrytest.Pass()) })
}

func TestWhenADependencyIsDown(t *testing.T) {
	// pauses reports whether, after the answers, a call is held back.
	pauses := func(t *testing.T, apart time.Duration, answers ...retrytest.Fault) bool {
		f := start(t, web(maxPause(time.Second)))
		f.Script(rig.Get, answers...)
		for range answers {
			time.Sleep(apart)
			_ = get(t.Context(), f, interceptor.NoRetry())
		}
		began := time.Now()
		require.NoError(t, get(t.Context(), f))
		return time.Since(began) > 0
	}
	u, internal := unavailable, retrytest.Fail(codes.Internal)
	for name, c := range map[string]struct {
		apart   time.Duration
		answers []retrytest.Fault
		down    bool
	}{
		"five failures over a second are an outage":               {250 * ms, []retrytest.Fault{u, u, u, u, u}, true},
		"timeouts and stops count toward an outage":               {250 * ms, []retrytest.Fault{retrytest.Hang(), u, retrytest.PushBack(-1), u, u}, true},
		"four failures are no outage":                             {time.Second, []retrytest.Fault{u, u, u, u}, false},
		"failures within less than a second are no outage":        {100 * ms, []retrytest.Fault{u, u, u, u, u, u, u, u}, false},
		"failures with another answer between them are no outage": {time.Second, []retrytest.Fault{u, u, u, internal, u, u, u}, false},
		"failures a minute apart are no outage":                   {time.Minute, []retrytest.Fault{u, u, u, u, u, u}, false},
	} {
		bubble(t, name, func(t *testing.T) { assert.Equal(t, c.down, pauses(t, c.apart, c.answers...)) })
	}
	bubble(t, "an outage is forgotten after a minute with no call", func(t *testing.T) {
		f := setup{}.down(t, web(maxPause(100*ms)))
		f.Always(rig.Get, retrytest.Pass().After(time.Second))
		time.Sleep(time.Minute)
		inParallel(50, func(int) { assert.NoError(t, get(t.Context(), f)) })
	})
	bubble(t, "it is logged once each way", func(t *testing.T) {
		var log jsonLog
		f := log.setup().down(t, web(maxPause(4*time.Second)))
		time.AfterFunc(1950*ms, func() { f.Always(rig.Get, retrytest.Pass().After(200*ms)) })
		inParallel(50, func(int) { assert.NoError(t, get(t.Context(), f)) })
		lines := log.lines(t, "dependency is")
		assert.Equal(t, []any{"dependency is down", "dependency is back"}, column(lines, "msg"))
		assert.Equal(t, []any{"WARN", "INFO"}, column(lines, "level"))
		assert.InDelta(t, 3200, lines[1]["downMs"], 1)
	})
}

func TestOnlyTheDependencyCanSayHowItIs(t *testing.T) {
	for name, act := range map[string]func(*testing.T, *fixture, *policy.Retrier){
		"a request that cannot be encoded": func(t *testing.T, f *fixture, _ *policy.Retrier) {
			_, err := f.Get(t.Context(), &testsvc.GetRequest{Id: "\xff"})
			require.Error(t, err)
		},
		"a connection that is closed": func(t *testing.T, f *fixture, _ *policy.Retrier) {
			f.Always(rig.Get, retrytest.Hang())
			time.AfterFunc(time.Second, func() { _ = f.conn.Close() })
			require.Error(t, get(t.Context(), f))
		},
		"a failed stream that nobody has read": func(t *testing.T, f *fixture, _ *policy.Retrier) {
			f.Always(rig.Chat, unavailable)
			_, err := f.Chat(t.Context())
			require.NoError(t, err)
			time.Sleep(5 * time.Second)
		},
		"a Do that does without the call": func(t *testing.T, f *fixture, r *policy.Retrier) {
			require.NoError(t, r.Do(t.Context(), func(ctx context.Context) error {
				assert.Error(t, get(policy.Optional(ctx), f))
				return nil
			}))
		},
	} {
		bubble(t, "it is not back because of "+name, func(t *testing.T) {
			var log jsonLog
			retrier, err := policy.NewRetrier(web(maxPause(time.Second)), policy.WithLogger(log.logger()))
			require.NoError(t, err)
			act(t, setup{}.down(t, retrier), retrier)
			assert.Equal(t, []any{"dependency is down"}, column(log.lines(t, "dependency is"), "msg"))
		})
	}
	bubble(t, "it is not down because one caller is in a hurry", func(t *testing.T) {
		f := start(t, web(maxPause(300*ms)))
		f.Always(rig.Get, retrytest.Pass().After(400*ms))
		takeDown(t, func() error { return get(within(t, ms), f) })
		inParallel(20, func(int) { assert.NoError(t, get(t.Context(), f)) })
	})
}

func TestAPauseThatRunsOut(t *testing.T) {
	slow := func(b *policy.Budget) { b.BaseDelay = time.Second }
	// crowd keeps another call waiting, so that the one under test is not alone.
	crowd := func(t *testing.T, f *fixture) {
		var wg sync.WaitGroup
		wg.Go(func() { assert.Error(t, get(t.Context(), f, interceptor.NoRetry())) })
		t.Cleanup(wg.Wait)
		synctest.Wait()
	}
	bubble(t, "says that the call was never sent, and why", func(t *testing.T) {
		f := setup{}.down(t, web(slow, maxPause(300*ms)))
		crowd(t, f)
		var delivery interceptor.Delivery
		began := time.Now()
		err := charge(t.Context(), f, interceptor.RecordDelivery(&delivery))

		assert.Equal(t, 300*ms, time.Since(began))
		assert.Zero(t, gaveUp(t, err, policy.Escalate, policy.ReasonDependencyDown).Attempts)
		assert.Equal(t, codes.Unavailable, status.Code(err))
		assert.ErrorContains(t, err, "never sent: rpc error: code = Unavailable")
		assert.False(t, delivery.MayHaveRun())
		assert.Empty(t, f.Arrivals(rig.Charge))
		last := f.records()[len(f.records())-1]
		assert.Equal(t, []any{true, 1, 0, 300 * ms}, []any{last.Skipped, last.Attempt, last.Retries, last.Waited})
	})
	bubble(t, "at the caller's deadline, has its code", func(t *testing.T) {
		f := setup{}.down(t, web(slow, maxPause(time.Hour)))
		crowd(t, f)
		err := get(within(t, 200*ms), f)
		gaveUp(t, err, policy.Escalate, policy.ReasonDependencyDown)
		assert.Equal(t, codes.DeadlineExceeded, status.Code(err))
	})
	for name, call := range map[string]func(context.Context, *fixture) error{
		"a hedged call": func(ctx context.Context, f *fixture) error { return get(ctx, f) },
		"a stream":      func(ctx context.Context, f *fixture) error { _, err := watch(ctx, f, 1); return err },
	} {
		bubble(t, "ends "+name, func(t *testing.T) {
			f := setup{}.down(t, web(slow, hedged, maxPause(300*ms)))
			crowd(t, f)
			gaveUp(t, call(t.Context(), f), policy.Escalate, policy.ReasonDependencyDown)
		})
	}
	bubble(t, "tells the layer above to stop, before its deadline", func(t *testing.T) {
		below := setup{}.down(t, web(slow, maxPause(time.Hour)))
		crowd(t, below)
		top := setup{server: signals(t)}.start(t, web(func(b *policy.Budget) { b.AttemptTimeout = 500 * ms }))
		top.service.OnGet = onGet(func(ctx context.Context) error { return get(ctx, below) })
		assert.Equal(t, 1, gaveUp(t, get(t.Context(), top), policy.Stop, policy.ReasonServerStop).Attempts)
	})
}

func TestAClientThatMakesOneCallAtATime(t *testing.T) {
	for name, b := range map[string]policy.Budget{
		"with a short pause": web(maxPause(ms)), "with a long one": web(maxPause(time.Hour)), "with jobs": policy.ScheduledJob(),
		"with no back-off": web(maxPause(time.Second), func(b *policy.Budget) { b.BaseDelay = 0 }),
	} {
		for _, deadline := range []time.Duration{20 * ms, time.Hour} {
			bubble(t, "is slowed but never refused, "+name+" and a deadline of "+deadline.String(), func(t *testing.T) {
				f := setup{}.down(t, b)
				for range 100 {
					sent, began := len(f.Arrivals(rig.Get)), time.Now()
					require.Error(t, get(within(t, deadline), f))
					require.Greater(t, len(f.Arrivals(rig.Get)), sent)
					require.Positive(t, time.Since(began))
				}
				f.Always(rig.Get, retrytest.Pass())
				assert.NoError(t, get(within(t, deadline), f))
			})
		}
	}
}

func TestProbes(t *testing.T) {
	for baseDelay, apart := range map[time.Duration]time.Duration{0: 10 * ms, 200 * ms: 200 * ms, 3 * time.Second: time.Second} {
		bubble(t, "are "+apart.String()+" apart", func(t *testing.T) {
			b := policy.ScheduledJob()
			b.BaseDelay = baseDelay
			f := setup{}.down(t, b)
			f.backIn(10*apart + ms)
			inParallel(50, func(int) { assert.NoError(t, get(t.Context(), f)) })
			arrivals := f.Arrivals(rig.Get)
			for i := 5; i < 16; i++ {
				assert.Equal(t, apart, arrivals[i].Time.Sub(arrivals[i-1].Time))
			}
			assert.Len(t, arrivals, 5+10+50)
		})
	}
	bubble(t, "go one at a time, and are not hedged", func(t *testing.T) {
		f := setup{}.down(t, web(hedged, maxPause(4*time.Second)))
		f.Always(rig.Get, retrytest.Hang())
		time.AfterFunc(3*time.Second, func() { assert.Len(t, f.Arrivals(rig.Get), 5+2) })
		inParallel(50, func(int) { assert.Error(t, get(t.Context(), f)) })
	})
	bubble(t, "are not calls that a failure would end, while there are others", func(t *testing.T) {
		unsafe := policy.ScheduledJob()
		unsafe.Method, unsafe.Safety = rig.Charge, policy.Unsafe
		set, err := policy.NewSet(policy.ScheduledJob(), unsafe)
		require.NoError(t, err)
		f := setup{}.down(t, set)
		f.Always(rig.Charge, unavailable)
		time.AfterFunc(10500*ms, func() { f.Always(rig.Get, retrytest.Pass()); f.Always(rig.Charge, retrytest.Pass()) })
		inParallel(40, func(i int) {
			call := []func(context.Context, testsvc.TestServiceClient, ...grpc.CallOption) error{get, charge}[i%2]
			assert.NoError(t, call(t.Context(), f))
		})
	})
	bubble(t, "have time to succeed, though the oldest calls are about to run out of it", func(t *testing.T) {
		f := setup{}.down(t, web(maxPause(time.Hour)))
		// Call 400 begins at 8 s. If the server came back in the same instant, that call could still find it down.
		time.AfterFunc(8*time.Second-ms, func() { f.Always(rig.Get, retrytest.Pass().After(time.Second)) })
		var wg sync.WaitGroup
		for i := range 500 {
			wg.Go(func() {
				if err := get(t.Context(), f); i >= 400 {
					assert.NoError(t, err)
				}
			})
			time.Sleep(20 * ms)
		}
		wg.Wait()
	})
	for calls, outlast := range map[int]bool{10: false, 100: true} {
		bubble(t, "that are answered use attempts, here of "+strconv.Itoa(calls)+" calls", func(t *testing.T) {
			f := start(t, policy.ScheduledJob())
			f.Always(rig.Get, unavailable)
			f.backIn(time.Minute)
			inParallel(calls, func(int) { assert.Equal(t, outlast, get(t.Context(), f) == nil) })
		})
	}
	bubble(t, "that cannot connect use no attempt, so a few jobs outlast a long restart", func(t *testing.T) {
		f := setup{dial: []grpc.DialOption{quickRedial}}.start(t, policy.ScheduledJob())
		f.server.Stop()
		time.AfterFunc(2*time.Minute, f.server.Start)
		inParallel(3, func(int) { assert.NoError(t, charge(t.Context(), f)) })
		assert.Equal(t, [][]string{nil, nil, nil}, headerOf(f.Arrivals(rig.Charge), "retry-upstream"))
	})
	bubble(t, "that cannot connect still end with Total", func(t *testing.T) {
		f := start(t, web(maxPause(time.Hour)))
		f.server.Stop()
		for range 10 {
			began := time.Now()
			var e *policy.Error
			require.ErrorAs(t, get(t.Context(), f), &e)
			assert.Equal(t, codes.Unavailable, status.Code(e))
			assert.LessOrEqual(t, e.Attempts, 3)
			assert.LessOrEqual(t, time.Since(began), 5*time.Second)
		}
	})
	bubble(t, "do not wait for the calls that they make themselves", func(t *testing.T) {
		refresh := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if method == rig.Charge {
				if err := get(ctx, testsvc.NewTestServiceClient(cc)); err != nil {
					return err
				}
			}
			return invoke(ctx, method, req, reply, cc, opts...)
		}
		retrier, err := policy.NewRetrier(policy.ScheduledJob())
		require.NoError(t, err)
		f := setup{dial: []grpc.DialOption{grpc.WithChainUnaryInterceptor(refresh)}}.down(t, retrier)
		f.Always(rig.Get, retrytest.Pass())
		began := time.Now()
		assert.NoError(t, charge(t.Context(), f))

		f.Always(rig.Get, unavailable)
		takeDown(t, func() error { return get(t.Context(), f, interceptor.NoRetry()) })
		f.Always(rig.Get, retrytest.Pass())
		assert.NoError(t, retrier.Do(t.Context(), func(ctx context.Context) error { return get(ctx, f) }))
		assert.Equal(t, 3*time.Second, time.Since(began))
	})
	bubble(t, "that are quiet streams let the others go", func(t *testing.T) {
		b := policy.ScheduledJob()
		b.LongLived = true
		f := setup{}.down(t, b)
		f.Always(rig.Watch, retrytest.Hang())
		ctx := within(t, 8*time.Second)
		inParallel(50, func(int) { _, _ = watch(ctx, f, 1) })
		assert.Len(t, f.Arrivals(rig.Watch), 50)
	})
	bubble(t, "that are long uploads let the others go", func(t *testing.T) {
		f := setup{}.down(t, policy.ScheduledJob())
		ctx := within(t, 12*time.Second)
		inParallel(50, func(int) {
			for stream, err := f.Upload(ctx); err == nil; time.Sleep(300 * ms) {
				err = stream.Send(new(testsvc.UploadRequest))
			}
		})
		assert.Len(t, f.Arrivals(rig.Upload), 50)
	})
	bubble(t, "of a patient call path hold a hurried one no longer than its own timeout", func(t *testing.T) {
		set, err := policy.NewSet(web(maxPause(300*ms)), policy.ScheduledJob())
		require.NoError(t, err)
		f := setup{}.down(t, set)
		f.Script(rig.Get, retrytest.Hang())
		f.Always(rig.Get, retrytest.Pass())
		go func() { _ = get(policy.WithCallPath(t.Context(), policy.PathScheduledJob), f) }()
		time.Sleep(3 * time.Second)
		inParallel(20, func(int) { assert.NoError(t, get(t.Context(), f)) })
	})
	bubble(t, "that ignore their timeout hold the others no longer than that", func(t *testing.T) {
		retrier, err := policy.NewRetrier(web(maxPause(time.Hour)))
		require.NoError(t, err)
		f := setup{}.down(t, retrier)
		f.Always(rig.Get, retrytest.Pass())
		go func() { _ = retrier.Do(t.Context(), ignoreContext(t)) }()
		time.Sleep(200 * ms)
		began := time.Now()
		assert.NoError(t, get(t.Context(), f))
		assert.Less(t, time.Since(began), 2*time.Second)
	})
}

func TestADriverThatCannotBeWoken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		retrier, err := policy.NewRetrier(policy.MessageHandler())
		require.NoError(t, err)
		f := setup{}.down(t, retrier)
		f.backIn(3*time.Second - ms)
		began := time.Now()
		inParallel(20, func(i int) {
			if i%2 == 0 {
				assert.NoError(t, get(t.Context(), f))
				return
			}
			call := retrier.Begin(t.Context(), policy.Request{}, time.Now())
			step := call.Next(time.Now())
			assert.Equal(t, policy.Wait, step.Action)
			for step.Action != policy.Done && i > 1 { // The first walks away.
				switch {
				case step.Action == policy.Wait:
					time.Sleep(step.Delay)
					step = call.Next(time.Now())
				case time.Since(began) < 3*time.Second:
					step = call.Report(step, errDown, time.Now())
				default:
					step = call.Report(step, nil, time.Now())
				}
			}
		})
		assert.LessOrEqual(t, time.Since(began), 4500*ms)
	})
}

// letGo pauses n calls of Do, which then take 10 ms each. It returns the most that ran at once.
func letGo(t *testing.T, n int, paused func()) (peak int64) {
	retrier, err := policy.NewRetrier(policy.ScheduledJob())
	require.NoError(t, err)
	var (
		mu                 sync.Mutex
		back               atomic.Bool
		running, succeeded int64
		wg                 sync.WaitGroup
	)
	work := func(context.Context) error {
		if !back.Load() {
			return errDown
		}
		mu.Lock()
		running++
		peak = max(peak, running)
		assert.LessOrEqual(t, running, succeeded+1, "each success lets two go")
		mu.Unlock()
		time.Sleep(10 * ms)
		mu.Lock()
		defer mu.Unlock()
		running--
		succeeded++
		return nil
	}
	for range 2 {
		require.Error(t, retrier.Do(context.Background(), work))
	}
	for range n {
		wg.Go(func() { assert.NoError(t, retrier.Do(context.Background(), work)) })
	}
	synctest.Wait()
	paused()
	back.Store(true)
	wg.Wait()
	return peak
}

var pausedCalls = flag.Int("paused", 5000, "how many calls pause and are let go")

func TestPausedCallsAreLetGoGradually(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		calls := *pausedCalls
		before := runtime.NumGoroutine()
		assert.EqualValues(t, 1000, letGo(t, calls, func() {
			assert.LessOrEqual(t, runtime.NumGoroutine(), before+calls+10, "a pause starts no goroutine")
		}))
	})
}

func TestPausingOverTCP(t *testing.T) {
	t.Parallel()
	var faults retrytest.Injector
	server := rig.ServeTCP(t, new(rig.Service), append(signals(t), faults.ServerOptions()...)...)
	b := policy.ScheduledJob()
	b.BaseDelay, b.DefaultSafety = 50*ms, policy.Unsafe
	client := server.Client(t, newClient(t, b).DialOptions(quickRedial)...)
	server.Stop()
	takeDown(t, func() error { return get(t.Context(), client, interceptor.NoRetry()) })

	time.AfterFunc(time.Second, server.Start)
	inParallel(200, func(i int) {
		_, err := upload(t.Context(), client, 3, 10)
		assert.NoError(t, errors.Join(err, charge(t.Context(), client)), i)
	})
	assert.Len(t, faults.Arrivals(rig.Charge), 200)
	assert.Len(t, faults.Arrivals(rig.Upload), 200)
}
