package integration_test

import (
	"context"
	"runtime"
	"slices"
	"testing"
	"time"
	"weak"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func underAnSDK(dial ...grpc.DialOption) setup {
	return setup{options: []interceptor.Option{interceptor.WithOuterRetries()}, dial: dial}
}

// sdkCharge sends one request object until it succeeds, or n times.
func sdkCharge(ctx context.Context, f *fixture, n int, opts ...grpc.CallOption) (err error) {
	req := &testsvc.ChargeRequest{Account: "a", AmountCents: 100}
	for range n {
		if _, err = f.Charge(ctx, req, opts...); err == nil {
			break
		}
		time.Sleep(25 * ms)
	}
	return err
}

func TestAnOuterRetry(t *testing.T) {
	bubble(t, "has the same key and one attempt", func(t *testing.T) {
		f := underAnSDK().start(t, web())
		f.Always(rig.Charge, unavailable)
		assert.Equal(t, 5, gaveUp(t, sdkCharge(t.Context(), f, 3), policy.Escalate, policy.ReasonAttemptsUsed).Attempts)
		assert.Equal(t, [][]string{nil, {"1"}, {"2"}, {"3"}, {"4"}}, headerOf(f.Arrivals(rig.Charge), "grpc-previous-rpc-attempts"))
		assert.Equal(t, 1, distinct(keysOf(f.Arrivals(rig.Charge))))
		assert.Empty(t, f.layers)
	})
	bubble(t, "is a call of its own without the option", func(t *testing.T) {
		f := start(t, web())
		f.Always(rig.Charge, unavailable)
		require.Error(t, sdkCharge(t.Context(), f, 3))
		assert.Equal(t, 3, distinct(keysOf(f.Arrivals(rig.Charge))))
	})
	bubble(t, "is paid from the allowance", func(t *testing.T) {
		f := underAnSDK().start(t, web(func(b *policy.Budget) { b.Allowance = policy.Allowance{Tokens: 10, PerSecond: 0.001} }))
		f.Always(rig.Charge, unavailable)
		err := sdkCharge(t.Context(), f, 100)
		gaveUp(t, err, policy.Escalate, policy.ReasonThrottled)
		assert.Equal(t, codes.Unavailable, status.Code(err), "the loop may go on, since tokens come back")
		assert.Len(t, f.Arrivals(rig.Charge), 1+10)
	})
	bubble(t, "waits for what is left of a hint", func(t *testing.T) {
		f := underAnSDK().start(t, web(func(b *policy.Budget) { b.MaxAttempts = 1 }))
		f.Script(rig.Charge, retrytest.PushBack(2*time.Second))
		require.NoError(t, sdkCharge(t.Context(), f, 2))
		arrivals := f.Arrivals(rig.Charge)
		assert.InDelta(t, 2.2, arrivals[1].Time.Sub(arrivals[0].Time).Seconds(), 0.2)
	})
	bubble(t, "of an Unsafe write that was never sent is sent", func(t *testing.T) {
		f := underAnSDK().start(t, web(safety(policy.Unsafe)))
		f.server.Stop()
		time.AfterFunc(12*time.Second, f.server.Start)
		require.NoError(t, sdkCharge(t.Context(), f, 2000))
		assert.Len(t, f.Arrivals(rig.Charge), 1)
	})
	bubble(t, "with a new credential keeps the key, and is free", func(t *testing.T) {
		f := underAnSDK().start(t, web(safety(policy.Confirmed)))
		f.Script(rig.Charge, retrytest.Fail(codes.Unauthenticated))
		require.NoError(t, sdkCharge(t.Context(), f, 2))
		assert.Len(t, f.Arrivals(rig.Charge), 2)
		assert.Equal(t, 1, distinct(keysOf(f.Arrivals(rig.Charge))))
		assert.InDelta(t, 1, f.records()[1].AllowanceLevel, 0)
	})
	bubble(t, "by go-grpc-middleware", func(t *testing.T) {
		f := underAnSDK(grpc.WithUnaryInterceptor(retry.UnaryClientInterceptor(retry.WithMax(3)))).start(t, web())
		f.Always(rig.Charge, unavailable)
		require.Error(t, charge(t.Context(), f))
		assert.Len(t, f.Arrivals(rig.Charge), 5)
		assert.Equal(t, 1, distinct(keysOf(f.Arrivals(rig.Charge))))
	})
	bubble(t, "in a handler is no loop of the handler's, and keeps its derived key", func(t *testing.T) {
		bottom := underAnSDK().start(t, web())
		bottom.Script(rig.Charge, unavailable, unavailable, unavailable)
		top := setup{server: signals(t, interceptor.WithScope(idempotency.OneTenant))}.start(t, web())
		top.service.OnCharge = onCharge(func(ctx context.Context) error {
			assert.NoError(t, sdkCharge(ctx, bottom, 2))
			return charge(ctx, bottom)
		})
		require.NoError(t, charge(t.Context(), top))
		keys := keysOf(bottom.Arrivals(rig.Charge))
		assert.Equal(t, []string{keys[0], keys[0], keys[0], keys[0], keys[4]}, keys)
		assert.NotEqual(t, keys[0], keys[4], "a second, equal write has its own")
		assert.Empty(t, bottom.layers)
	})
}

func TestAnOuterRetryIsRefused(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*policy.Budget)
		fault  retrytest.Fault
		reason policy.Reason
		code   codes.Code
	}{
		"Unsafe":                    {safety(policy.Unsafe), retrytest.RunThenHang(), policy.ReasonUnsafe, codes.DeadlineExceeded},
		"Unsafe, after Internal":    {safety(policy.Unsafe), retrytest.Fail(codes.Internal), policy.ReasonUnsafe, codes.Internal},
		"Confirmed, unacknowledged": {safety(policy.Confirmed), retrytest.LoseReply(), policy.ReasonUnsafe, codes.Unavailable},
		"the server said stop":      {safety(policy.Keyed), retrytest.PushBack(-1), policy.ReasonServerStop, codes.Unavailable},
		"retries are off":           {retriesOff, unavailable, policy.ReasonRetriesOff, codes.Unavailable},
	} {
		bubble(t, name, func(t *testing.T) {
			f := underAnSDK().start(t, web(c.change))
			f.Always(rig.Charge, c.fault)
			var delivery interceptor.Delivery
			err := sdkCharge(t.Context(), f, 11, interceptor.RecordDelivery(&delivery))
			assert.Equal(t, 1, gaveUp(t, err, policy.Stop, c.reason).Attempts)
			assert.Equal(t, c.code, status.Code(err))
			assert.True(t, delivery.MayHaveRun())
			require.Len(t, f.Arrivals(rig.Charge), 1)
			assert.Equal(t, f.Arrivals(rig.Charge)[0].Key, delivery.Key())

			err = sdkCharge(t.Context(), f, 12)
			gaveUp(t, err, policy.Stop, c.reason)
			assert.Equal(t, codes.Unknown, status.Code(err))
			assert.Len(t, f.Arrivals(rig.Charge), 2)
		})
	}
	bubble(t, "for two minutes, if it would repeat a write and its loop retries even Unknown", func(t *testing.T) {
		unsafe, keyed := underAnSDK().start(t, web(safety(policy.Unsafe))), underAnSDK().start(t, web())
		unsafe.Always(rig.Charge, unavailable)
		keyed.service.OnCharge = onCharge(withTrailer(errDown, "idempotency-rerun", "never"))
		for _, f := range []*fixture{unsafe, keyed} {
			require.Error(t, sdkCharge(t.Context(), f, int(2*time.Minute/(25*ms))))
			assert.Len(t, f.Arrivals(rig.Charge), 1)
		}
	})
	bubble(t, "otherwise for two minutes after a stop", func(t *testing.T) {
		f, began := underAnSDK().start(t, web()), time.Now()
		f.Script(rig.Charge, retrytest.PushBack(-1))
		require.NoError(t, sdkCharge(t.Context(), f, 8000))
		assert.InDelta(t, 120, time.Since(began).Seconds(), 0.1)
		assert.Equal(t, 1, distinct(keysOf(f.Arrivals(rig.Charge))))
	})
	bubble(t, "if two loops share an object, so that nobody knows whose key it needs", func(t *testing.T) {
		f, req := underAnSDK().start(t, web()), new(testsvc.ChargeRequest)
		f.Script(rig.Charge, slices.Repeat([]retrytest.Fault{retrytest.RunThenHang()}, 6)...)
		inParallel(2, func(int) {
			_, err := f.Charge(t.Context(), req)
			assert.Error(t, err)
			time.Sleep(time.Second)
			_, err = f.Charge(t.Context(), req)
			assert.ErrorContains(t, err, "stop (unsafe)")
		})
		assert.Len(t, f.Arrivals(rig.Charge), 6)
	})
	bubble(t, "beneath a retry", func(t *testing.T) {
		f := underAnSDK().start(t, web())
		f.Always(rig.Charge, unavailable)
		gaveUp(t, sdkCharge(asRetryAbove(t.Context()), f, 3), policy.Stop, policy.ReasonRetryAbove)
		assert.Len(t, f.Arrivals(rig.Charge), 1)
	})
	bubble(t, "for each of many loops at once", func(t *testing.T) {
		f := underAnSDK().start(t, web(safety(policy.Unsafe)))
		f.Always(rig.Charge, unavailable)
		inParallel(500, func(i int) {
			if i%100 == 0 {
				runtime.GC()
			}
			assert.Error(t, sdkCharge(t.Context(), f, 5))
		})
		assert.Len(t, f.Arrivals(rig.Charge), 500)
	})
}

func TestWhatIsNoOuterRetry(t *testing.T) {
	type request = *testsvc.ChargeRequest
	for name, c := range map[string]struct {
		first retrytest.Fault
		then  func(request) (request, []grpc.CallOption)
	}{
		"an equal request":     {unavailable, func(request) (request, []grpc.CallOption) { return new(testsvc.ChargeRequest), nil }},
		"a changed request":    {unavailable, func(r request) (request, []grpc.CallOption) { r.AmountCents++; return r, nil }},
		"another key":          {unavailable, func(r request) (request, []grpc.CallOption) { return r, []grpc.CallOption{idempotency.Key("new")} }},
		"two minutes later":    {unavailable, func(r request) (request, []grpc.CallOption) { time.Sleep(121 * time.Second); return r, nil }},
		"after a success":      {retrytest.Pass(), func(r request) (request, []grpc.CallOption) { return r, nil }},
		"after a final answer": {retrytest.Fail(codes.FailedPrecondition), func(r request) (request, []grpc.CallOption) { return r, nil }},
	} {
		bubble(t, name, func(t *testing.T) {
			f := underAnSDK().start(t, web(safety(policy.Confirmed)))
			f.Script(rig.Charge, c.first)
			req := new(testsvc.ChargeRequest)
			_, _ = f.Charge(t.Context(), req) // It ends as c.first says.
			req, opts := c.then(req)
			_, err := f.Charge(t.Context(), req, opts...)
			require.NoError(t, err)
			assert.Equal(t, 2, distinct(keysOf(f.Arrivals(rig.Charge))))
		})
	}
	bubble(t, "a poller's read is not refused for ever", func(t *testing.T) {
		f := underAnSDK().start(t, web())
		f.Script(rig.Get, retrytest.PushBack(-1))
		req, began := new(testsvc.GetRequest), time.Now()
		for range 200 {
			if _, err := f.Get(t.Context(), req); err == nil {
				break
			}
			time.Sleep(time.Second)
		}
		assert.Equal(t, 121*time.Second, time.Since(began))
	})
	t.Run("the same object for another server", func(t *testing.T) {
		client, req := newClient(t, web(safety(policy.Unsafe)), interceptor.WithOuterRetries()), new(testsvc.ChargeRequest)
		for _, want := range []error{errDown, nil} {
			server := rig.ServeTCP(t, &rig.Service{OnCharge: onCharge(fail(want))})
			conn, err := grpc.NewClient(server.Address(), client.DialOptions(grpc.WithTransportCredentials(insecure.NewCredentials()))...)
			require.NoError(t, err)
			_, err = testsvc.NewTestServiceClient(conn).Charge(t.Context(), req)
			assert.ErrorIs(t, err, want)
			require.NoError(t, conn.Close())
		}
	})
	bubble(t, "the rerun of a Do", func(t *testing.T) {
		f := underAnSDK().start(t, web(func(b *policy.Budget) { b.MaxAttempts = 1 }))
		f.Script(rig.Charge, unavailable)
		req := new(testsvc.ChargeRequest)
		require.NoError(t, policy.Do(t.Context(), web(), func(ctx context.Context) error {
			_, err := f.Charge(ctx, req)
			return err
		}))
		assert.Equal(t, 1, distinct(keysOf(f.Arrivals(rig.Charge))))
	})
}

func TestAFailedRequestIsNotKeptAlive(t *testing.T) {
	f := underAnSDK().start(t, web(safety(policy.Unsafe)))
	f.Always(rig.Charge, unavailable)
	failed := func() weak.Pointer[testsvc.ChargeRequest] {
		req := &testsvc.ChargeRequest{Account: "a"}
		_, err := f.Charge(t.Context(), req)
		require.Error(t, err)
		return weak.Make(req)
	}()
	assert.Eventually(t, func() bool { runtime.GC(); return failed.Value() == nil }, 10*time.Second, 10*ms)
}
