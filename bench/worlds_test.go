package bench

import (
	"flag"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/world"
	"github.com/retrybudget/retrybudget/policy"
)

var (
	worldCount = flag.Int("worlds", 30, "how many worlds TestWorlds runs")
	firstSeed  = flag.Uint64("seed", 1, "the seed of the first world, or of the one that TestReplay runs")
	onlyTables = flag.String("tables", "", "run only the tables whose names match this expression")
	plotPath   = flag.String("plot", "", "where TestWorlds draws the worlds of the table grpc, as SVG")
)

// headline names the table that has the peers in it. Its last library is ours.
const headline = "grpc"

// A league is one table. The first of its libraries makes no retries, and the others are compared with it.
type league struct {
	name      string
	libraries []library
	// includes chooses the worlds that the table is about. Nil is all of them.
	includes func(world.World) bool
	// bounded fails the test if our harm is over the bound.
	bounded bool
}

func leagues() []league {
	within, pausing := policy.Within(world.LongestDeadline), web
	pausing.MaxPause = 300 * time.Millisecond
	webBudgets := []library{oursOverGRPC("WebRequest", web), oursOverGRPC("WebRequest, MaxPause", pausing)}
	// A preset is for users who know their latencies. This median is a thirtieth of the shortest attempt timeout.
	quick := func(w world.World) bool { return w.Median <= 50*time.Millisecond }
	return []league{
		{name: headline, bounded: true, libraries: []library{noRetries, grpcGo, grpcThrottled, grpcMiddle, oursOverGRPC("Within", within)}},
		{name: "presets", bounded: true, includes: quick, libraries: []library{
			noRetries, oursOverGRPC("MessageHandler", policy.MessageHandler()),
			oursOverGRPC("ScheduledJob", policy.ScheduledJob()), oursOverGRPC("CommandLine", policy.CommandLine()),
		}},
		{name: "web", includes: quick, libraries: append([]library{noRetries, onlyTimeout(web.AttemptTimeout)}, webBudgets...)},
		{name: "do", bounded: true, includes: func(w world.World) bool { return w.Work == world.Reads }, libraries: []library{noRetries, oursByDo("Within, by Do", within)}},
		{name: "http", libraries: []library{plainHTTP, oursOverHTTP("Within, over HTTP", within)}},
	}
}

func chosenLeagues(t *testing.T) (chosen []league) {
	pattern, err := regexp.Compile(*onlyTables)
	require.NoError(t, err)
	for _, l := range leagues() {
		if pattern.MatchString(l.name) {
			chosen = append(chosen, l)
		}
	}
	require.NotEmpty(t, chosen, "no table's name matches -tables")
	return chosen
}

// TestWorlds prints the tables of the worlds in docs/benchmarks.md, and the worlds in which we lose.
func TestWorlds(t *testing.T) {
	rig.CollectLessOften()
	// A deduplicator in a world that has collapsed would bury the tables in its warnings.
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(quiet)
	for _, l := range chosenLeagues(t) {
		t.Run(l.name, func(t *testing.T) {
			var worlds []world.World
			for n := range uint64(*worldCount) {
				if w := world.Draw(*firstSeed + n); l.includes == nil || l.includes(w) {
					worlds = append(worlds, w)
				}
			}
			standings := l.play(t, worlds)
			fmt.Printf("\n%s: %d worlds\n\n%s", l.name, len(worlds), standingsTable(standings))
			for _, s := range standings {
				if s.ours {
					s.report(t, l.bounded)
				}
			}
			if l.name == headline {
				fmt.Print(duels(standings, worlds))
			}
			if l.name == headline && *plotPath != "" {
				require.NoError(t, os.WriteFile(*plotPath, []byte(plot(standings[1:])), 0o600))
			}
		})
	}
}

// report prints the worlds that harm one of our libraries. At most one in a hundred may, and none severely.
func (s *standing) report(t *testing.T, bounded bool) {
	for _, loss := range s.losses {
		fmt.Printf("\n%s: %s\n", s.name, loss)
	}
	assert.Zero(t, s.repeated, "%s repeated a write", s.name)
	if bounded {
		assert.LessOrEqual(t, len(s.losses), (s.worlds+99)/100, "%s is harmed in too many worlds", s.name)
		assert.Zero(t, s.severe, "%s is harmed severely", s.name)
	}
}

// play runs each library in each world, on all processors.
func (l league) play(t *testing.T, worlds []world.World) []standing {
	results := make([][]world.Result, len(worlds))
	var (
		next atomic.Int64
		wg   sync.WaitGroup
	)
	for range runtime.GOMAXPROCS(0) {
		wg.Go(func() {
			for i := next.Add(1) - 1; i < int64(len(worlds)); i = next.Add(1) - 1 {
				t.Run(fmt.Sprint(worlds[i].Seed), func(t *testing.T) {
					for _, lib := range l.libraries {
						results[i] = append(results[i], lib.visit(t, worlds[i], policy.Observer{}))
					}
				})
			}
		})
	}
	wg.Wait()
	require.False(t, t.Failed())

	standings := make([]standing, len(l.libraries))
	for j, lib := range l.libraries {
		standings[j].name, standings[j].ours = lib.name, lib.ours
		for i, w := range worlds {
			standings[j].add(w, results[i][j], results[i][0])
		}
	}
	return standings
}

func (lib library) visit(t *testing.T, w world.World, o policy.Observer) (result world.Result) {
	synctest.Test(t, func(t *testing.T) { result = lib.run(t, w, o) })
	return result
}
