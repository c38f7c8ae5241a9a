package integration_test

import (
	"context"
	"log/slog"
	"runtime"
	"testing"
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

// Under WithOuterRetries, a heartbeat and an SDK's retry loop both send one request object again and again.
// These tests show that the heartbeat recovers from a failure, and that the loop still repeats no write.

// failedBeats sends one request object every 10 s for an hour, and returns how many of the 360 calls failed.
func failedBeats(ctx context.Context, f *fixture) (failed int) {
	req := new(testsvc.ChargeRequest)
	for range 360 {
		next := time.Now().Add(10 * time.Second)
		if _, err := f.Charge(ctx, req); err != nil {
			failed++
		}
		time.Sleep(time.Until(next))
	}
	return failed
}

// beatsInTwoMinutes counts the beat that fails and the twelve after it.
const beatsInTwoMinutes = 13

func TestAHeartbeatRecoversTwoMinutesAfterAFailure(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*policy.Budget)
		fault  retrytest.Fault
		// keyKept says that the first beat to get through has the key of the one that failed.
		keyKept bool
	}{
		"Unsafe":                    {safety(policy.Unsafe), unavailable, false},
		"Confirmed, unacknowledged": {safety(policy.Confirmed), unavailable, false},
		"Unsafe, and told to stop":  {safety(policy.Unsafe), retrytest.PushBack(-1), false},
		"Keyed, and told to stop":   {safety(policy.Keyed), retrytest.PushBack(-1), true},
		"retries are off":           {retriesOff, unavailable, true},
	} {
		bubble(t, name, func(t *testing.T) {
			f := underAnSDK().start(t, web(c.change))
			f.Script(rig.Charge, c.fault)
			require.Equal(t, beatsInTwoMinutes, failedBeats(t.Context(), f))
			keys := keysOf(f.Arrivals(rig.Charge))
			assert.Equal(t, c.keyKept, keys[0] != "" && keys[0] == keys[1])
		})
	}
	bubble(t, "the allowance is empty", func(t *testing.T) {
		f := underAnSDK().start(t, web(func(b *policy.Budget) { b.Allowance = policy.Allowance{Tokens: 2, PerSecond: 1e-6} }))
		f.Script(rig.Charge, unavailable, unavailable, unavailable, unavailable)
		gaveUp(t, sdkCharge(t.Context(), f, 5), policy.Escalate, policy.ReasonThrottled)
		require.Len(t, f.Arrivals(rig.Charge), 3, "the last fault is left for the heartbeat")
		assert.Equal(t, beatsInTwoMinutes, failedBeats(t.Context(), f))
	})
	bubble(t, "the server said never to rerun it", func(t *testing.T) {
		f, fails := underAnSDK().start(t, web()), withTrailer(errDown, "idempotency-rerun", "never")
		f.service.OnCharge = onCharge(func(ctx context.Context) error {
			if len(f.Arrivals(rig.Charge)) > 1 {
				return nil
			}
			return fails(ctx)
		})
		assert.Equal(t, beatsInTwoMinutes, failedBeats(t.Context(), f))
	})
	bubble(t, "a slow heartbeat waits for eleven refusals instead", func(t *testing.T) {
		f, req := underAnSDK().start(t, web(safety(policy.Unsafe))), new(testsvc.ChargeRequest)
		f.Script(rig.Charge, unavailable)
		for beat := range 20 {
			_, err := f.Charge(t.Context(), req)
			assert.Equal(t, beat > 11, err == nil, "beat %d: %v", beat, err)
			time.Sleep(time.Minute)
		}
	})
	bubble(t, "a longer hint delays recovery until it ends", func(t *testing.T) {
		f := underAnSDK().start(t, web())
		f.Script(rig.Charge, retrytest.PushBack(5*time.Minute))
		assert.Equal(t, 30, failedBeats(t.Context(), f))
	})
}

// patientSDK sends req, with a fixed back-off, for as long as it fails with Unavailable.
func patientSDK(ctx context.Context, f *fixture, req *testsvc.ChargeRequest, backoff time.Duration) error {
	for {
		if _, err := f.Charge(ctx, req); status.Code(err) != codes.Unavailable {
			return err
		}
		time.Sleep(backoff)
	}
}

func TestALoopWithALongBackOffRepeatsNoWrite(t *testing.T) {
	for _, backoff := range []time.Duration{10 * time.Second, time.Minute, 119 * time.Second} {
		bubble(t, backoff.String(), func(t *testing.T) {
			f := underAnSDK().start(t, web(safety(policy.Unsafe)))
			f.Script(rig.Charge, unavailable)
			assert.Equal(t, codes.Unknown, status.Code(patientSDK(t.Context(), f, new(testsvc.ChargeRequest), backoff)))
			assert.Len(t, f.Arrivals(rig.Charge), 1)
		})
	}
	bubble(t, "if it shares its object with a loop that ends first", func(t *testing.T) {
		f, req := underAnSDK().start(t, web(safety(policy.Unsafe))), new(testsvc.ChargeRequest)
		f.service.OnCharge = onCharge(func(context.Context) error {
			time.Sleep(time.Second) // Both first calls are in flight together.
			return errDown
		})
		inParallel(2, func(i int) {
			backoff := time.Minute + time.Duration(i)*time.Second
			assert.Equal(t, codes.Unknown, status.Code(patientSDK(t.Context(), f, req, backoff)))
		})
		assert.Len(t, f.Arrivals(rig.Charge), 2)
	})
}

// Run this with -cpu 8 and -mutexprofile to see whether successful calls wait for one another.
func BenchmarkSuccessBesideAFailedOperation(b *testing.B) {
	client, err := interceptor.New(web(safety(policy.Unsafe)), interceptor.WithOuterRetries(), interceptor.WithLogger(slog.New(slog.DiscardHandler)))
	require.NoError(b, err)
	unary, failing := client.UnaryClientInterceptor(), new(testsvc.GetRequest)
	invoker := func(_ context.Context, _ string, req, _ any, _ *grpc.ClientConn, _ ...grpc.CallOption) error {
		if req == failing {
			return errDown
		}
		return nil
	}
	require.Error(b, unary(b.Context(), rig.Get, failing, new(testsvc.GetResponse), nil, invoker))
	b.ReportAllocs()
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		req, reply := new(testsvc.GetRequest), new(testsvc.GetResponse)
		for pb.Next() {
			if err := unary(context.Background(), rig.Get, req, reply, nil, invoker); err != nil {
				b.Error(err)
			}
		}
	})
	runtime.KeepAlive(failing)
}
