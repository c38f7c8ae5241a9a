package integration_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/scenario"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
)

func maxPause(d time.Duration) func(*policy.Budget) { return func(b *policy.Budget) { b.MaxPause = d } }

func TestScenarios(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		scenario.Scenario
		mostLoad, leastSuccess float64
	}{
		{scenario.Outage, 1.02, 0},
		{scenario.Flaky, 1.5, 0.965},
		{scenario.Blip, 1.2, 0.999},
		{scenario.Burst, 3, 0.99},
		{scenario.Overload, 1.16, 0.66},
		{scenario.Fleet, 1.15, 0},
	} {
		for name, stack := range map[string]scenario.Stack{
			"alone": wiring.Stack(t, web(), false), "with NewServer": wiring.Stack(t, web(), true), "with MaxPause too": wiring.Stack(t, web(maxPause(300*ms)), true),
		} {
			if c.Clients > 1 && name == "alone" {
				continue // no client can know of the others
			}
			bubble(t, c.Name+" "+name, func(t *testing.T) {
				if c.Calls > scenario.Burst.Calls {
					underrace.Skip(t)
				}
				got := c.Run(t, stack)
				t.Logf("load %.3f, success %.4f", got.Load, got.Success)
				assert.LessOrEqual(t, got.Load, c.mostLoad)
				assert.GreaterOrEqual(t, got.Success, c.leastSuccess)
			})
		}
	}
}

func TestRecoveryFromAStall(t *testing.T) {
	underrace.Skip(t)
	t.Parallel()
	const second = time.Second
	for _, c := range []struct {
		freeze, maxPause time.Duration
		clients          int
		most             time.Duration
	}{
		// With no retries, the first freeze takes 12.5 s and the second 32.5 s.
		{5 * second, 0, 1, 13200 * ms}, {5 * second, 0, 50, 13200 * ms}, {5 * second, 0, 200, 13200 * ms},
		{5 * second, 300 * ms, 1, 3 * second}, {5 * second, 300 * ms, 50, 5 * second}, {5 * second, 300 * ms, 200, 8 * second},
		{10 * second, 0, 50, 33200 * ms}, {10 * second, 300 * ms, 50, 8 * second},
	} {
		bubble(t, fmt.Sprintf("of %v, %d clients, MaxPause %v", c.freeze, c.clients, c.maxPause), func(t *testing.T) {
			took, recovered := scenario.Stall(t, wiring.Stack(t, web(maxPause(c.maxPause)), true), c.freeze, c.clients)
			t.Log(took)
			require.True(t, recovered)
			assert.LessOrEqual(t, took, c.most)
		})
	}
}

func TestAnOutageThatEnds(t *testing.T) {
	t.Parallel()
	for name, withServer := range map[string]bool{"alone": false, "with NewServer": true} {
		bubble(t, "a short pause sheds the load, "+name, func(t *testing.T) {
			underrace.Skip(t)
			got := scenario.Return.Run(t, wiring.Stack(t, web(maxPause(300*ms)), withServer))
			t.Logf("%+v", got)
			assert.LessOrEqual(t, got.Load, 0.2)
			assert.Less(t, got.LastFailure, scenario.BackAt+500*ms)
		})
		bubble(t, "jobs outlast it, "+name, func(t *testing.T) {
			got := scenario.JobReturn.Run(t, wiring.Stack(t, policy.ScheduledJob(), withServer))
			t.Logf("%+v", got)
			assert.GreaterOrEqual(t, got.Success, 0.99)
			assert.LessOrEqual(t, got.Load, 1.2)
		})
		bubble(t, "workers do not spin, "+name, func(t *testing.T) {
			arrivals := scenario.Workers(t, wiring.Stack(t, policy.MessageHandler(), withServer))
			t.Log(arrivals)
			assert.LessOrEqual(t, arrivals, 300)
		})
	}
}
