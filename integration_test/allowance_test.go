package integration_test

import (
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
)

func TestCallsThatTimeOutTwiceEmptyTheAllowance(t *testing.T) {
	hangTwice := func(t *testing.T, f *fixture, calls int) (rescued int) {
		f.Script(rig.Get, slices.Repeat([]retrytest.Fault{retrytest.Hang()}, 2*calls)...)
		var succeeded atomic.Int32
		inParallel(calls, func(int) {
			if get(t.Context(), f) == nil {
				succeeded.Add(1)
			}
		})
		return int(succeeded.Load())
	}
	bubble(t, "four calls leave it usable, and a success starts the count again", func(t *testing.T) {
		f := start(t, web())
		for range 3 {
			assert.Equal(t, 4, hangTwice(t, f, 4))
		}
	})
	bubble(t, "five calls empty it, and a blip 10 s later is rescued", func(t *testing.T) {
		f := start(t, web())
		assert.Zero(t, hangTwice(t, f, 5))
		time.Sleep(10 * time.Second)
		f.Script(rig.Get, retrytest.Hang())
		assert.NoError(t, get(t.Context(), f))
	})
	bubble(t, "hedges and attempts that never left do not count", func(t *testing.T) {
		f := start(t, web(hedged))
		f.Always(rig.Get, retrytest.Hang())
		inParallel(5, func(int) { assert.Error(t, get(t.Context(), f, interceptor.Total(50*ms))) })
		f.server.Stop()
		synctest.Wait()
		inParallel(5, func(int) { assert.Error(t, charge(t.Context(), f, grpc.WaitForReady(true))) })
		for _, r := range f.records() {
			assert.Greater(t, r.AllowanceLevel, 0.7)
		}
	})
	bubble(t, "calls that are a minute apart do not count", func(t *testing.T) {
		f := start(t, web())
		f.Always(rig.Get, retrytest.Hang())
		for range 10 {
			gaveUp(t, get(t.Context(), f), policy.Escalate, policy.ReasonAttemptsUsed)
			time.Sleep(time.Minute)
		}
	})
}

// outage fails 100 calls a second for 5 s, which empties the allowance, and ends with the last of them.
func outage(t *testing.T, f *fixture) {
	t.Helper()
	f.Always(rig.Get, unavailable)
	var wg sync.WaitGroup
	for range 500 {
		wg.Go(func() { assert.Error(t, get(t.Context(), f)) })
		time.Sleep(10 * ms)
	}
	wg.Wait()
	began := time.Now()
	gaveUp(t, get(t.Context(), f), policy.Escalate, policy.ReasonThrottled)
	require.Zero(t, time.Since(began), "sustained throttling escalates at once")
	f.Always(rig.Get, retrytest.Pass())
}

func TestAllowance(t *testing.T) {
	for name, fault := range map[string]retrytest.Fault{
		"Unavailable": unavailable, "a timeout": retrytest.Hang(), "ResourceExhausted": retrytest.Fail(codes.ResourceExhausted),
	} {
		bubble(t, "one call a minute is always rescued from "+name, func(t *testing.T) {
			f := setup{server: signals(t)}.start(t, web())
			for range 200 {
				f.Script(rig.Get, fault)
				require.NoError(t, get(t.Context(), f))
				time.Sleep(time.Minute)
			}
		})
	}
	for _, pause := range []time.Duration{10 * time.Second, time.Minute} {
		bubble(t, "a blip "+pause.String()+" after an outage is rescued", func(t *testing.T) {
			f := start(t, web())
			outage(t, f)
			time.Sleep(pause)
			f.Script(rig.Get, unavailable)
			require.NoError(t, get(t.Context(), f))
			reasons := f.reasons()
			assert.Equal(t, []string{"retry/retryable", "retry/no_token", "stop/ok"}, reasons[len(reasons)-3:])
		})
	}
	bubble(t, "first attempts are never held back, and never-sent retries are free", func(t *testing.T) {
		f := start(t, web())
		outage(t, f)
		require.NoError(t, get(t.Context(), f))
		f.server.Stop()
		time.Sleep(ms)
		time.AfterFunc(50*ms, f.server.Start)
		inParallel(100, func(int) { assert.NoError(t, get(t.Context(), f)) })
	})
	for name, c := range map[string]struct {
		change  func(*policy.Budget)
		retries int
	}{
		"last attempts get the lower half":            {func(*policy.Budget) {}, 50},
		"low criticality does not get the lower half": {func(b *policy.Budget) { b.Criticality = policy.Low }, 25},
		"Tokens sets its size":                        {func(b *policy.Budget) { b.Allowance.Tokens = 10 }, 10},
		"Disabled lets every retry through":           {func(b *policy.Budget) { b.Allowance.Disabled = true }, 200},
	} {
		bubble(t, name, func(t *testing.T) {
			f := start(t, web(c.change))
			f.Always(rig.Get, unavailable)
			inParallel(100, func(int) { assert.Error(t, get(t.Context(), f)) })
			assert.Len(t, f.Arrivals(rig.Get), 100+c.retries)
			sent := slices.DeleteFunc(f.records(), func(r policy.Record) bool { return r.Skipped })
			assert.Len(t, sent, 100+c.retries)
		})
	}
	for name, c := range map[string]struct {
		fault retrytest.Fault
		level float64
	}{
		"Unavailable":       {unavailable, 1},
		"a hint":            {retrytest.PushBack(ms), 1},
		"a timeout":         {retrytest.Hang(), 49.2 / 50},
		"ResourceExhausted": {retrytest.Fail(codes.ResourceExhausted), 1},
	} {
		bubble(t, "refund after "+name, func(t *testing.T) {
			f := start(t, web())
			f.Script(rig.Get, c.fault)
			require.NoError(t, get(t.Context(), f))
			assert.InDelta(t, c.level, f.records()[1].AllowanceLevel, 1e-9)
		})
	}
	bubble(t, "an Update keeps it", func(t *testing.T) {
		f := start(t, web())
		outage(t, f)
		require.NoError(t, f.retry.Update(web(func(b *policy.Budget) { b.MaxAttempts = 4 })))
		f.Script(rig.Get, unavailable)
		gaveUp(t, get(t.Context(), f), policy.Escalate, policy.ReasonThrottled)
	})
}
