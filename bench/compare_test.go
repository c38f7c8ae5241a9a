package bench

import (
	"flag"
	"fmt"
	"math"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/scenario"
	"github.com/retrybudget/retrybudget/policy"
)

var chartFile = flag.String("chart", "", "draw the chart into this file")

// An experiment gives one figure for a library.
type experiment struct {
	measure
	run    func(*testing.T, scenario.Stack) float64
	budget policy.Budget
	// plain and pausing are where our figure must lie, without and with a MaxPause.
	plain, pausing span
}

type span struct{ least, most float64 }

func atMost(most float64) span   { return span{0, most} }
func atLeast(least float64) span { return span{least, math.Inf(1)} }

func load(s scenario.Scenario, b policy.Budget, title string, plain, pausing float64) experiment {
	return experiment{
		measure{name: s.Name, title: title, unit: "load on the server; less is better", format: "%.2f×"},
		func(t *testing.T, stack scenario.Stack) float64 { return s.Run(t, stack).Load }, b, atMost(plain), atMost(pausing),
	}
}

func success(s scenario.Scenario, b policy.Budget, title string, plain, pausing float64) experiment {
	return experiment{
		measure{name: s.Name, title: title, unit: "calls that succeed; more is better", format: "%.1f%%"},
		func(t *testing.T, stack scenario.Stack) float64 { return 100 * s.Run(t, stack).Success }, b, atLeast(plain), atLeast(pausing),
	}
}

func stall(freeze time.Duration, clients int, title string, plain, pausing float64) experiment {
	return experiment{
		measure{name: fmt.Sprintf("stall of %.0f s, %d", freeze.Seconds(), clients), title: title, unit: "time to recover; less is better", format: "%.1f s"},
		func(t *testing.T, stack scenario.Stack) float64 {
			recovery, recovered := scenario.Stall(t, stack, freeze, clients)
			if !recovered {
				return math.Inf(1)
			}
			return recovery.Seconds()
		}, web, atMost(plain), atMost(pausing),
	}
}

// TestCompare is a test because the virtual clock needs one. It prints the tables of docs/benchmarks.md.
func TestCompare(t *testing.T) {
	var results []measure
	for _, e := range []experiment{
		success(scenario.Flaky, web, "30% of answers fail", 96.5, 96.5),
		success(scenario.Blip, web, "", 99.9, 99.9),
		success(scenario.Burst, web, "200 calls meet a 150 ms blip", 99, 99),
		load(scenario.Outage, web, "The server is down", 1.02, 0.2),
		load(scenario.Overload, web, "", 1.16, 1.16),
		load(scenario.Fleet, web, "", 1.15, 1.15),
		{
			measure{name: "chain", title: "Down, four hops away", unit: "arrivals for one call; less is better", format: "%.0f"},
			func(t *testing.T, stack scenario.Stack) float64 { return float64(scenario.Chain(t, stack)) }, web, span{1, 3}, span{1, 3},
		},
		load(scenario.Return, web, "", 1.02, 0.2),
		{
			measure{name: scenario.Return.Name, unit: "failures go on for; less is better", format: "%.2f s"},
			func(t *testing.T, stack scenario.Stack) float64 {
				return max(scenario.Return.Run(t, stack).LastFailure-scenario.BackAt, 0).Seconds()
			}, web, atMost(0.5), atMost(0.5),
		},
		success(scenario.JobReturn, policy.ScheduledJob(), "Jobs meet a 30 s outage", 6, 99),
		load(scenario.JobReturn, policy.ScheduledJob(), "", 1.2, 1.2),
		{
			measure{name: "workers", unit: "arrivals; less is better", format: "%.0f"},
			func(t *testing.T, stack scenario.Stack) float64 { return float64(scenario.Workers(t, stack)) },
			policy.MessageHandler(), atMost(32000), span{1, 300},
		},
		stall(5*time.Second, 1, "", 13.2, 3), stall(5*time.Second, 50, "The server freezes for 5 s", 13.2, 5), stall(5*time.Second, 200, "", 13.2, 8),
		stall(10*time.Second, 50, "", 33.2, 8),
	} {
		t.Run(e.name, func(t *testing.T) {
			for _, c := range contendersFor(e.budget) {
				synctest.Test(t, func(t *testing.T) { e.values = append(e.values, e.run(t, c.Stack)) })
			}
			for i, want := range []span{e.plain, e.pausing} {
				assert.GreaterOrEqual(t, e.values[i], want.least)
				assert.LessOrEqual(t, e.values[i], want.most)
			}
			e.contenders = names(contendersFor(e.budget))
			results = append(results, e.measure)
		})
	}
	all := names(contendersFor(web))
	fmt.Print(table(all, results))
	t.Run("replicas", func(t *testing.T) { results = append(results, compareOnReplicas(t)...) })
	if *chartFile != "" {
		require.NoError(t, os.WriteFile(*chartFile, []byte(chart(results)), 0o644))
	}
}
