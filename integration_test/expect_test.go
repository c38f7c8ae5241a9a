package integration_test

import (
	"context"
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
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
)

// This file holds the library to what docs/tutorial.md tells a newcomer to expect.

// startBank returns a client under Within(5 s), whose server deduplicates durably and takes so long over a charge.
func startBank(t *testing.T, s policy.Safety, takes time.Duration) (f *fixture, charges *atomic.Int32) {
	once, err := idempotency.UnaryServerInterceptor(retrytest.NewDurableStore(), idempotency.OneTenant)
	require.NoError(t, err)
	budget := policy.Within(5 * time.Second)
	budget.DefaultSafety = s
	f, charges = setup{server: append(signals(t), grpc.ChainUnaryInterceptor(once))}.start(t, budget), new(atomic.Int32)
	f.service.OnCharge = onCharge(func(ctx context.Context) error {
		select {
		case <-time.After(takes):
			charges.Add(1)
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	return f, charges
}

func TestWhatANewcomerExpectsOfALostReply(t *testing.T) {
	for s, code := range map[policy.Safety]codes.Code{policy.Keyed: codes.OK, policy.Unsafe: codes.Unavailable} {
		bubble(t, string(s), func(t *testing.T) {
			f, charges := startBank(t, s, 0)
			f.Script(rig.Charge, retrytest.LoseReply())
			assert.Equal(t, code, status.Code(charge(t.Context(), f)))
			assert.EqualValues(t, 1, charges.Load())
		})
	}
	bubble(t, "a read", func(t *testing.T) {
		f, _ := startBank(t, policy.Confirmed, 0)
		f.Script(rig.Get, retrytest.LoseReply(), retrytest.LoseReply())
		require.NoError(t, get(t.Context(), f))
		arrivals := f.Arrivals(rig.Get)
		require.Len(t, arrivals, 3)
		assert.InEpsilon(t, 100*ms, arrivals[1].Time.Sub(arrivals[0].Time), 0.31)
		assert.InEpsilon(t, 500*ms, arrivals[2].Time.Sub(arrivals[1].Time), 0.31)
	})
}

func TestWhatANewcomerExpectsOfASlowAnswer(t *testing.T) {
	bubble(t, "4 s", func(t *testing.T) {
		f, _ := startBank(t, policy.Keyed, 4*time.Second)
		require.NoError(t, charge(t.Context(), f))
		assert.Len(t, f.Arrivals(rig.Charge), 1)
	})
	bubble(t, "7 s", func(t *testing.T) {
		f, charges := startBank(t, policy.Keyed, 7*time.Second)
		began := time.Now()
		assert.Equal(t, codes.DeadlineExceeded, status.Code(charge(t.Context(), f, idempotency.Key("order-7"))))
		assert.Equal(t, 4950*ms, time.Since(began))
		assert.Len(t, f.Arrivals(rig.Charge), 1)

		require.NoError(t, charge(t.Context(), f, idempotency.Key("order-7")))
		assert.Equal(t, 7*time.Second, time.Since(began))
		assert.EqualValues(t, 1, charges.Load())
	})
}

func TestWhatANewcomerExpectsOfAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, policy.Within(5*time.Second))
		f.Always(rig.Get, unavailable)
		var (
			calls  sync.WaitGroup
			atOnce atomic.Int32
		)
		for range 1000 {
			calls.Go(func() {
				began := time.Now()
				if assert.Equal(t, codes.Unavailable, status.Code(get(t.Context(), f))) && time.Since(began) == 0 {
					atOnce.Add(1)
				}
			})
			time.Sleep(10 * ms)
		}
		calls.Wait()
		assert.InDelta(t, 1050, len(f.Arrivals(rig.Get)), 2)
		assert.Greater(t, atOnce.Load(), int32(500))

		f.Always(rig.Get, retrytest.Pass())
		assert.NoError(t, get(t.Context(), f))
	})
}

func TestWhatANewcomerExpectsOfAServerThatCannotBeReached(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, policy.Within(5*time.Second))
		require.NoError(t, get(t.Context(), f))
		f.server.Stop()
		synctest.Wait()
		failsAfter := func() time.Duration {
			began := time.Now()
			assert.Equal(t, codes.Unavailable, status.Code(get(t.Context(), f)))
			return time.Since(began)
		}
		assert.InDelta(t, 3.6, failsAfter().Seconds(), 0.2, "it waits in case the server is only restarting")
		time.Sleep(2 * time.Second)
		assert.Zero(t, failsAfter())
	})
}
