package integration_test

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
)

func TestARetryWaitsForTokensThatMayComeBack(t *testing.T) {
	const calls = 300
	comeBack := slices.Repeat([]retrytest.Fault{retrytest.PushBack(time.Second)}, calls)
	for name, change := range map[string]func(*policy.Budget){
		"WebRequest":      func(*policy.Budget) {},
		"two attempts":    func(b *policy.Budget) { b.MaxAttempts = 2 },
		"low criticality": func(b *policy.Budget) { b.Criticality = policy.Low },
		"a pause":         maxPause(300 * ms),
	} {
		bubble(t, "none of a burst fails under "+name, func(t *testing.T) {
			f := setup{server: signals(t)}.start(t, web(change))
			f.Script(rig.Get, comeBack...)
			f.Always(rig.Get, retrytest.Pass().After(200*ms))
			inParallel(calls, func(int) { assert.NoError(t, get(t.Context(), f)) })
			assert.Len(t, f.Arrivals(rig.Get), 2*calls)
		})
	}
	bubble(t, "a stream's retry waits for them", func(t *testing.T) {
		f := start(t, web())
		f.Script(rig.Watch, comeBack...)
		f.Always(rig.Watch, retrytest.Pass().After(200*ms))
		inParallel(calls, func(int) {
			_, err := watch(t.Context(), f, 1)
			assert.NoError(t, err)
		})
	})
	bubble(t, "it waits no longer than they are in flight", func(t *testing.T) {
		f, began := start(t, web()), time.Now()
		f.Always(rig.Get, unavailable.After(200*ms))
		inParallel(calls, func(int) { assert.Error(t, get(t.Context(), f)) })
		assert.Len(t, f.Arrivals(rig.Get), calls+50)
		assert.Less(t, time.Since(began), 1500*ms)
	})
	bubble(t, "it does not wait past its own time", func(t *testing.T) {
		f := start(t, policy.ScheduledJob())
		f.Script(rig.Get, comeBack...)
		f.Always(rig.Get, retrytest.Pass().After(time.Minute))
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		inParallel(calls, func(i int) {
			if began := time.Now(); i < 50 {
				_ = get(ctx, f)
			} else {
				assert.Error(t, get(within(t, 5*time.Second), f))
				assert.LessOrEqual(t, time.Since(began), 5*time.Second)
			}
		})
	})
	bubble(t, "it does not wait until too little time is left for its attempt", func(t *testing.T) {
		f := start(t, web())
		f.Script(rig.Get, comeBack...)
		f.Always(rig.Get, retrytest.Pass().After(time.Second))
		inParallel(calls, func(int) { _ = get(t.Context(), f) })
		for _, r := range f.records() {
			require.NotEqual(t, "DeadlineExceeded", r.StatusCode)
		}
	})
	bubble(t, "it does not wait for the token of a retry that panics", func(t *testing.T) {
		retrier, err := policy.NewRetrier(web(func(b *policy.Budget) { b.Allowance.Tokens, b.MaxAttempts = 2, 2 }))
		require.NoError(t, err)
		var panics atomic.Int32
		began := time.Now()
		inParallel(5, func(int) {
			defer func() {
				if recover() != nil {
					panics.Add(1)
				}
			}()
			gaveUp(t, retrier.Do(t.Context(), inTurn(fail(errDown), func(context.Context) error {
				time.Sleep(100 * ms)
				panic("a bug")
			})), policy.Escalate, policy.ReasonThrottled)
		})
		assert.EqualValues(t, 2, panics.Load())
		assert.Less(t, time.Since(began), 300*ms)
	})
}
