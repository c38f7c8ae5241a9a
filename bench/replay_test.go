package bench

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retrybudget/retrybudget/internal/testkit/world"
	"github.com/retrybudget/retrybudget/policy"
)

// TestReplay tells what happens in one world. It runs ours twice, since a story is of no use unless the next run
// would tell the same one.
func TestReplay(t *testing.T) {
	w := world.Draw(*firstSeed)
	fmt.Println(w)
	for _, l := range chosenLeagues(t) {
		fmt.Printf("\n== %s: success and load, in all and by tenths of the run\n", l.name)
		for _, lib := range l.libraries {
			var s story
			got := lib.visit(t, w, s.observer())
			fmt.Printf("\n%s: %.1f%%, %.2f×\n", lib.name, got.Success(), got.Load())
			var success, load strings.Builder
			for _, tenth := range got.Tenths {
				fmt.Fprintf(&success, "%6.0f%%", tenth.Success())
				fmt.Fprintf(&load, "%6.2f×", tenth.Load())
			}
			fmt.Printf("%s\n%s\n%s", &success, &load, &s)
			if lib.ours {
				assert.InDelta(t, got.Success(), lib.visit(t, w, policy.Observer{}).Success(), 1, "%s ends differently in a second run", lib.name)
			}
		}
	}
}

// A story is what all of our clients in a world tell their observer.
type story struct {
	mu        sync.Mutex
	decisions map[string]int
	events    []string
}

// mostEvents keeps a story to one screen.
const mostEvents = 30

// bubbleStart is where the clock of every synctest bubble starts.
var bubbleStart = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

func (s *story) observer() policy.Observer {
	s.decisions = make(map[string]int)
	note := func(event string) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.events = append(s.events, fmt.Sprintf("at %.2f s a client %s", time.Since(bubbleStart).Seconds(), event))
	}
	return policy.Observer{
		OnAttempt: func(_ context.Context, r policy.Record) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.decisions[fmt.Sprintf("%s: %s (%s)", r.StatusCode, r.Decision, r.Reason)]++
		},
		OnReplica: func(_ context.Context, c policy.ReplicaChange) {
			note(map[bool]string{true: "sets aside ", false: "brings back "}[c.SetAside] + c.Peer)
		},
		OnDependency: func(_ context.Context, c policy.DependencyChange) {
			note(map[bool]string{true: "finds the dependency down", false: "finds the dependency back"}[c.Down])
		},
	}
}

func (s *story) String() string {
	var b strings.Builder
	for _, decision := range slices.Sorted(maps.Keys(s.decisions)) {
		fmt.Fprintf(&b, "%7d %s\n", s.decisions[decision], decision)
	}
	for _, event := range s.events[:min(len(s.events), mostEvents)] {
		fmt.Fprintf(&b, "        %s\n", event)
	}
	if more := len(s.events) - mostEvents; more > 0 {
		fmt.Fprintf(&b, "        and %d more events\n", more)
	}
	return b.String()
}
