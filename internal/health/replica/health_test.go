package replica

import (
	"flag"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
)

func threeReplicas() (replicas [3]*Replica) {
	set := NewSet(nil)
	for i := range replicas {
		replicas[i] = set.Add(strconv.Itoa(i))
		replicas[i].SetReady(true)
	}
	return replicas
}

// attempt makes one attempt at a replica for each outcome.
func attempt(to *Replica, outcomes ...health.Reading) {
	for _, outcome := range outcomes {
		route := new(Route)
		route.GoTo(to)
		route.End(outcome)
	}
}

// failProbe waits for the replica's next probe and fails it. It returns how many milliseconds it waited.
func failProbe(to *Replica) (waited int) {
	route := &Route{Directions: Directions{Probing: Willing}}
	for ; !route.TryProbe(to); waited++ {
		time.Sleep(time.Millisecond)
	}
	route.End(health.Failed)
	return waited
}

func TestTheIntervalBetweenProbes(t *testing.T) {
	doubling := []int{100, 200, 400, 800, 1600, 3200, 5000, 5000}
	for name, c := range map[string]struct {
		// before runs before each probe, counted from zero.
		before func(probe int, other, third *Replica)
		want   []int
	}{
		"doubles while the others succeed": {
			func(_ int, other, _ *Replica) { attempt(other, health.Succeeded, health.Abandoned) }, doubling,
		},
		"doubles while only another that is set aside fails": {
			func(probe int, other, third *Replica) {
				if probe > 0 {
					attempt(third, health.Succeeded)
					attempt(other, slices.Repeat([]health.Reading{health.Failed}, failuresToSetAside)...)
				}
			},
			[]int{100, 200, 250, 500, 1000, 2000, 4000, 5000},
		},
		"grows by a quarter while the others fail too, and still reaches the longest": {
			func(_ int, other, _ *Replica) { attempt(other, health.Failed, health.Succeeded) },
			[]int{100, 125, 156, 195, 244, 305, 381, 477, 596, 745, 931, 1164, 1455, 1819, 2274, 2842, 3553, 4441, 5000, 5000},
		},
		"doubles again once the others are well": {
			func(probe int, other, _ *Replica) {
				if probe == 0 {
					attempt(other, health.Failed, health.Succeeded)
				}
			},
			[]int{100, 125, 250, 500},
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				replicas := threeReplicas()
				attempt(replicas[2], health.Succeeded)
				attempt(replicas[0], slices.Repeat([]health.Reading{health.Failed}, failuresToSetAside)...)
				require.True(t, replicas[0].Aside())
				var got []int
				for probe := range c.want {
					c.before(probe, replicas[1], replicas[2])
					got = append(got, failProbe(replicas[0]))
				}
				assert.InDeltaSlice(t, c.want, got, 1, "%v", got)
			})
		})
	}
}

func TestARefusalInServiceBringsTheNextProbeForward(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replicas := threeReplicas()
		sick, other, well := replicas[0], replicas[1], replicas[2]
		for _, r := range []*Replica{sick, other} {
			attempt(well, health.Succeeded)
			attempt(r, slices.Repeat([]health.Reading{health.Failed}, failuresToSetAside)...)
		}
		for range 10 {
			failProbe(sick)
		}
		probe := func() bool { return (&Route{Directions: Directions{Probing: Willing}}).TryProbe(sick) }

		time.Sleep(firstInterval / 2)
		attempt(well, health.Refused)
		assert.False(t, probe(), "probes stay the first interval apart")
		time.Sleep(firstInterval)
		attempt(other, health.Refused)
		assert.False(t, probe(), "a replica that is set aside carries no extra load")
		attempt(well, health.Refused)
		assert.Zero(t, failProbe(sick))
		assert.Equal(t, 5000, failProbe(sick), "the interval is long again once the refusals end")

		time.Sleep(firstInterval)
		attempt(well, health.Refused)
		require.True(t, probe())
		time.Sleep(time.Second)
		attempt(well, health.Refused)
		assert.False(t, probe(), "one probe is out at a time")
	})
}

var flakyRuns = flag.Int("flaky-runs", underrace.Shrink(300, 5), "how many seeded runs to make against flaky replicas")

func TestEquallyFlakyReplicasKeepEqualShares(t *testing.T) {
	const bound = 1.5
	var imbalances []float64
	synctest.Test(t, func(*testing.T) {
		for seed := range uint64(*flakyRuns) {
			imbalances = append(imbalances, flakyImbalance(rand.New(rand.NewPCG(seed, 1))))
		}
	})
	slices.Sort(imbalances)
	n := len(imbalances)
	within, _ := slices.BinarySearch(imbalances, bound)
	t.Logf("median %.2f, p99 %.2f, p99.9 %.2f, worst %.2f", imbalances[n/2], imbalances[n*99/100], imbalances[n*999/1000], imbalances[n-1])
	assert.Zero(t, n-within, "runs of %d that reached %v", n, bound)
}

// flakyImbalance is the scenario "all fail 30%" without gRPC: 200 calls a second for 30 s, of up to three
// attempts each, dealt in turn. It returns the arrivals at the busiest replica over those at the idlest.
func flakyImbalance(dice *rand.Rand) float64 {
	var (
		replicas = threeReplicas()
		arrivals [len(replicas)]int
		next     int
	)
	choose := func(route *Route) int {
		best := next
		for range replicas {
			i := next
			next = (next + 1) % len(replicas)
			if route.TryProbe(replicas[i]) {
				return i
			}
			if route.Rank(replicas[i]) < route.Rank(replicas[best]) {
				best = i
			}
			if route.Rank(replicas[best]) == Best {
				break
			}
		}
		route.GoTo(replicas[best])
		return best
	}
	for range 6000 {
		directions := Directions{Probing: Willing}
		for range 3 {
			route := &Route{Directions: directions}
			arrivals[choose(route)]++
			if dice.Float64() >= 0.3 {
				route.End(health.Succeeded)
				break
			}
			route.End(health.Failed)
			directions = Directions{Probing: Never, Tried: route.TriedSoFar()}
		}
		time.Sleep(time.Second / 200)
	}
	return float64(slices.Max(arrivals[:])) / float64(slices.Min(arrivals[:]))
}
