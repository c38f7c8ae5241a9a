package integration_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func observe(b *policy.Budget) { b.Observe, b.DefaultSafety = true, policy.Confirmed }

// changes collects what an observing client counts.
type changes struct {
	mu   sync.Mutex
	seen []policy.Change
}

func (c *changes) observer() policy.Observer {
	return policy.Observer{OnObserved: func(_ context.Context, o policy.Observation) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.seen = append(c.seen, o.Change)
	}}
}

// take returns the changes since it was last called, as in "[timeout retry]".
func (c *changes) take() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer func() { c.seen = nil }()
	return fmt.Sprint(c.seen)
}

func (s setup) observing(t *testing.T, more ...func(*policy.Budget)) (*fixture, *changes) {
	c := new(changes)
	s.options = append(s.options, interceptor.WithObserver(c.observer()))
	return s.start(t, web(append(more, observe)...)), c
}

// watchOne reads a watch of one message to its end.
func watchOne(ctx context.Context, c testsvc.TestServiceClient, opts ...grpc.CallOption) error {
	stream, err := c.Watch(ctx, &testsvc.WatchRequest{Until: 1}, opts...)
	for err == nil {
		_, err = stream.Recv()
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

type anyCall = func(context.Context, testsvc.TestServiceClient, ...grpc.CallOption) error

var callsByMethod = map[string]anyCall{rig.Get: get, rig.Charge: charge, rig.Watch: watchOne}

func TestAnObservedCallIsSentAsItIsAndCounted(t *testing.T) {
	for name, c := range map[string]struct {
		fault         retrytest.Fault
		code          codes.Code
		read, written string
	}{
		"a quick success":         {retrytest.Pass(), codes.OK, "[]", "[]"},
		"a slow success":          {retrytest.Pass().After(9 * time.Second), codes.OK, "[timeout]", "[timeout]"},
		"a retryable failure":     {unavailable, codes.Unavailable, "[retry]", "[]"},
		"a final failure":         {retrytest.Fail(codes.NotFound), codes.NotFound, "[]", "[]"},
		"a late final failure":    {retrytest.Fail(codes.NotFound).After(2 * time.Second), codes.NotFound, "[retry]", "[]"},
		"a stop signal":           {retrytest.PushBack(-1), codes.Unavailable, "[]", "[]"},
		"a hint that is too long": {retrytest.PushBack(time.Minute), codes.Unavailable, "[]", "[]"},
	} {
		for method, call := range callsByMethod {
			bubble(t, name+method, func(t *testing.T) {
				f, seen := setup{}.observing(t, func(b *policy.Budget) { b.HedgeAfter = 10 * ms })
				f.Always(method, c.fault)
				err, alone := call(t.Context(), f), call(t.Context(), f.server.Client(t))
				assert.Equal(t, c.code, status.Code(err))
				assert.Equal(t, fmt.Sprintf("%T %[1]v", alone), fmt.Sprintf("%T %[1]v", err))

				arrivals := f.Arrivals(method)
				require.Len(t, arrivals, 2)
				assert.Equal(t, arrivals[1].Metadata, arrivals[0].Metadata)
				assert.Zero(t, arrivals[0].Deadline)
				assert.Equal(t, map[bool]string{true: c.written, false: c.read}[method == rig.Charge], seen.take())
				assert.Len(t, f.records(), 1)
			})
		}
	}
}

func TestObserving(t *testing.T) {
	bubble(t, "counts a hang that the policy would have cut short and retried", func(t *testing.T) {
		f, seen := setup{}.observing(t)
		f.Always(rig.Get, retrytest.Hang())
		assert.Equal(t, codes.DeadlineExceeded, status.Code(get(within(t, 4*time.Second), f)))
		assert.Equal(t, "[retry]", seen.take())
		assert.Equal(t, 4*time.Second, f.records()[0].Duration)
		assert.Equal(t, policy.OutcomeFailed, f.records()[0].Outcome)
		assert.Error(t, get(within(t, time.Second), f))
		assert.Equal(t, "[]", seen.take(), "this caller leaves no time for a retry")
	})
	bubble(t, "counts a write that was never sent, and tells its Delivery", func(t *testing.T) {
		f, seen := setup{}.observing(t)
		f.server.Stop()
		var d interceptor.Delivery
		assert.Error(t, charge(t.Context(), f, interceptor.RecordDelivery(&d)))
		assert.Equal(t, "[retry]", seen.take())
		assert.False(t, d.MayHaveRun())
	})
	bubble(t, "never pauses, spends no token, and learns which servers deduplicate", func(t *testing.T) {
		f, seen := setup{server: wiring.Deduplicating(t, retrytest.NewDurableStore())}.observing(t, func(b *policy.Budget) { b.MaxPause = time.Second })
		f.Always(rig.Get, unavailable)
		for range 100 {
			began := time.Now()
			assert.Error(t, get(t.Context(), f))
			assert.Zero(t, time.Since(began))
			time.Sleep(100 * ms)
		}
		assert.Len(t, f.Arrivals(rig.Get), 100)
		require.NoError(t, charge(t.Context(), f))
		last := f.records()[100]
		assert.Equal(t, "durable", last.Store)
		assert.InDelta(t, 1, last.AllowanceLevel, 0)

		seen.take()
		f.Script(rig.Charge, unavailable, unavailable)
		assert.Error(t, charge(t.Context(), f))
		assert.Equal(t, "[retry]", seen.take())
		require.NoError(t, f.retry.Update(web(safety(policy.Confirmed))))
		assert.NoError(t, charge(t.Context(), f))
	})
	bubble(t, "still sends a key that the program has chosen", func(t *testing.T) {
		f, _ := setup{}.observing(t)
		require.NoError(t, charge(t.Context(), f, idempotency.Key("order-7")))
		assert.Equal(t, []string{"order-7"}, keysOf(f.Arrivals(rig.Charge)))
	})
	bubble(t, "still sends the keys of named work, so that a switch repeats no write", func(t *testing.T) {
		f, _ := setup{}.observing(t, safety(policy.Keyed))
		switchTo := func(observing bool) {
			require.NoError(t, f.retry.Update(web(func(b *policy.Budget) { b.Observe = observing })))
		}
		write := onCharge(func(ctx context.Context) error { return errors.Join(charge(ctx, f), errDown) })
		handler := rig.Serve(t, &rig.Service{OnCharge: write}, wiring.Deduplicating(t, retrytest.NewDurableStore())...).Client(t)
		gateway := rig.Serve(t, &rig.Service{OnCharge: write},
			signals(t, interceptor.WithScope(idempotency.OneTenant), interceptor.ObserveWhile(func() bool { return true }))...).Client(t)
		for _, observing := range []bool{false, true, true, false} {
			switchTo(observing)
			ctx := metadata.AppendToOutgoingContext(t.Context(), "idempotency-key", "order-7")
			assert.Error(t, charge(ctx, handler))
			assert.Error(t, charge(metadata.AppendToOutgoingContext(t.Context(), "idempotency-key", "order-8"), gateway))
			assert.NoError(t, policy.Do(t.Context(), web(observe), func(ctx context.Context) error { return charge(ctx, f) }, policy.WithKey("orders", "9")))
		}
		keys := keysOf(f.Arrivals(rig.Charge))
		assert.Equal(t, slices.Repeat(keys[:3], 4), keys)

		assert.NoError(t, policy.Do(t.Context(), web(), inTurn(func(ctx context.Context) error {
			defer switchTo(true)
			return errors.Join(charge(ctx, f, idempotency.Step("a")), errDown)
		}, func(ctx context.Context) error { return charge(ctx, f, idempotency.Step("a")) })))
		keys = keysOf(f.Arrivals(rig.Charge))[12:]
		assert.Equal(t, keys[0], keys[1], "the rerun of a Do that has no name")
	})
	bubble(t, "keeps an enforced Do from repeating a write that has no key", func(t *testing.T) {
		f, _ := setup{}.observing(t, safety(policy.Keyed))
		err := policy.Do(t.Context(), web(), func(ctx context.Context) error { return errors.Join(charge(ctx, f), errDown) })
		gaveUp(t, err, policy.Stop, policy.ReasonUnsafe)
		assert.Equal(t, []string{""}, keysOf(f.Arrivals(rig.Charge)))
	})
	bubble(t, "runs a Do or a Keep once, with no timeout", func(t *testing.T) {
		var seen changes
		r, err := policy.NewRetrier(web(observe), policy.WithObserver(seen.observer()))
		require.NoError(t, err)
		assert.NoError(t, r.Do(t.Context(), func(ctx context.Context) error {
			time.Sleep(time.Minute)
			_, hasDeadline := ctx.Deadline()
			assert.False(t, hasDeadline)
			return nil
		}))
		assert.Same(t, errDown, r.Do(t.Context(), inTurn(fail(errDown), fail(nil))))
		assert.Same(t, errDown, r.Keep(t.Context(), func(context.Context, func()) error { time.Sleep(time.Hour); return errDown }))
		assert.Equal(t, "[timeout retry retry]", seen.take())
	})
	bubble(t, "counts only the waits of a stream that the policy would time", func(t *testing.T) {
		f, seen := setup{}.observing(t)
		upload, err := f.Upload(t.Context())
		require.NoError(t, err)
		time.Sleep(time.Minute)
		_, err = upload.CloseAndRecv()
		require.NoError(t, err)
		assert.Equal(t, "[]", seen.take())

		f.Always(rig.Watch, retrytest.Pass().After(time.Minute))
		for idle, want := range map[time.Duration]string{0: "[]", time.Hour: "[]", time.Second: "[timeout]"} {
			require.NoError(t, f.retry.Update(web(observe, func(b *policy.Budget) { b.LongLived, b.IdleTimeout = true, idle })))
			require.NoError(t, watchOne(t.Context(), f))
			assert.Equal(t, want, seen.take())
		}
		require.NoError(t, f.retry.Update(web(observe, func(b *policy.Budget) { b.IdleTimeout = time.Second })))
		require.NoError(t, watchOne(t.Context(), f))
		assert.Equal(t, "[timeout]", seen.take(), "a call counts once")
	})
}

const retriedByGRPC = `{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 5, "initialBackoff": "0.01s", "maxBackoff": "0.01s",
	"backoffMultiplier": 1, "retryableStatusCodes": ["UNAVAILABLE", "ABORTED"]}}]}`

func TestObservingLeavesOtherLayersWorking(t *testing.T) {
	options := []retry.CallOption{retry.WithMax(5), retry.WithCodes(codes.Unavailable, codes.Aborted)}
	middleware := []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(retry.UnaryClientInterceptor(options...)), grpc.WithChainStreamInterceptor(retry.StreamClientInterceptor(options...)),
	}
	// grpc-go shows us the code only if the request has been sent by then.
	aborted := retrytest.Fail(codes.Aborted).After(ms)
	type dialer func(*interceptor.Client) []grpc.DialOption
	for layer, dial := range map[string]dialer{
		"grpc-go": func(c *interceptor.Client) []grpc.DialOption {
			return c.DialOptions(grpc.WithDefaultServiceConfig(retriedByGRPC))
		},
		"middleware inside":  func(c *interceptor.Client) []grpc.DialOption { return c.DialOptions(middleware...) },
		"middleware outside": func(c *interceptor.Client) []grpc.DialOption { return append(middleware[:2:2], c.DialOptions()...) },
		"middleware in a chain built by hand": func(c *interceptor.Client) []grpc.DialOption {
			return append([]grpc.DialOption{
				grpc.WithChainUnaryInterceptor(c.UnaryClientInterceptor()), grpc.WithChainStreamInterceptor(c.StreamClientInterceptor()),
			}, middleware...)
		},
	} {
		for name, c := range map[string]struct {
			method string
			faults []retrytest.Fault
			lost   bool
		}{
			"a read that we would retry too":   {rig.Get, []retrytest.Fault{unavailable, unavailable}, false},
			"a stream that we would retry too": {rig.Watch, []retrytest.Fault{unavailable}, false},
			"more attempts than ours":          {rig.Get, []retrytest.Fault{unavailable, unavailable, unavailable, unavailable}, true},
			"a code that we do not retry":      {rig.Get, []retrytest.Fault{aborted}, true},
			"a stream with such a code":        {rig.Watch, []retrytest.Fault{aborted}, true},
			"a write":                          {rig.Charge, []retrytest.Fault{unavailable, unavailable}, true},
		} {
			bubble(t, layer+", "+name, func(t *testing.T) {
				f, seen := setup{}.observing(t)
				f.Script(c.method, c.faults...)
				assert.NoError(t, callsByMethod[c.method](t.Context(), f.server.Client(t, dial(f.retry)...)))
				assert.Len(t, f.Arrivals(c.method), len(c.faults)+1)
				assert.Equal(t, map[bool]int{true: 1}[c.lost], strings.Count(seen.take(), "retry_lost"))
				assert.Len(t, f.layers, 1)
			})
		}
	}

	bubble(t, "a handler's own loop", func(t *testing.T) {
		f, seen := setup{}.observing(t)
		for method, lost := range map[string]int{rig.Get: 0, rig.Charge: 1} {
			loop := onGet(func(ctx context.Context) (err error) {
				for range 3 {
					if err = callsByMethod[method](ctx, f); err == nil {
						break
					}
				}
				return err
			})
			f.Script(method, unavailable, unavailable)
			gateway := rig.Serve(t, &rig.Service{OnGet: loop}, signals(t, interceptor.ObserveWhile(func() bool { return true }))...)
			assert.NoError(t, get(t.Context(), gateway.Client(t)))
			assert.Equal(t, lost, strings.Count(seen.take(), "retry_lost"))
		}
		assert.Equal(t, []string{"handler-loop"}, f.layers)
	})
	bubble(t, "equal calls that nobody retries are not counted", func(t *testing.T) {
		f, seen := setup{}.observing(t)
		f.Always(rig.Charge, unavailable)
		for range 3 {
			assert.Error(t, charge(t.Context(), f))
		}
		assert.Equal(t, "[]", seen.take())
	})
	bubble(t, "after the switch, grpc-go's attempts count against the budget", func(t *testing.T) {
		f, _ := setup{dial: []grpc.DialOption{grpc.WithDefaultServiceConfig(strings.Replace(retriedByGRPC, "5", "2", 1))}}.observing(t)
		require.NoError(t, f.retry.Update(web(func(b *policy.Budget) { b.MaxAttempts = 4 })))
		f.Script(rig.Get, unavailable)
		require.NoError(t, get(t.Context(), f))
		assert.Equal(t, []string{"grpc-go"}, f.layers, "a retry that succeeds is reported too")

		f.Always(rig.Get, retrytest.Fail(codes.ResourceExhausted))
		f.Script(rig.Get, unavailable, retrytest.Fail(codes.ResourceExhausted), unavailable)
		gaveUp(t, get(t.Context(), f), policy.Escalate, policy.ReasonAttemptsUsed)
		assert.Len(t, f.Arrivals(rig.Get), 2+4)
	})
}

func TestAnObservingServer(t *testing.T) {
	var observing atomic.Bool
	bubble(t, "sends no signal and refuses nothing, until it is switched", func(t *testing.T) {
		observing.Store(true)
		down := start(t, web())
		down.Always(rig.Get, unavailable)
		relay := &rig.Service{
			OnGet:    onGet(func(ctx context.Context) error { return get(ctx, down) }),
			OnCharge: onCharge(func(context.Context) error { time.Sleep(time.Minute); return nil }),
		}
		gateway := rig.Serve(t, relay, signals(t, interceptor.ObserveWhile(observing.Load))...).Client(t)
		pushback := func() []string {
			var trailer metadata.MD
			assert.Error(t, get(t.Context(), gateway, grpc.Trailer(&trailer)))
			return trailer["grpc-retry-pushback-ms"]
		}
		assert.Empty(t, pushback())
		for range 10 {
			assert.Equal(t, codes.DeadlineExceeded, status.Code(charge(asRetry(within(t, time.Second)), gateway)))
		}
		observing.Store(false)
		assert.Equal(t, []string{"-1"}, pushback())
	})
	_, err := interceptor.NewServer(interceptor.ObserveWhile(nil))
	assert.ErrorContains(t, err, "ObserveWhile")
}
