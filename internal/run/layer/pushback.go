package layer

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/wire"
)

type gatheredPushback struct {
	// any lets a stream's every message pass without the lock while no call has failed.
	any atomic.Bool

	mu sync.Mutex
	// merged is what the failed calls have said, and hintEnd is when the last of their hints runs out.
	merged  wire.Pushback
	hintEnd time.Time
}

func (g *gatheredPushback) keepOnlyHints() {
	if !g.any.Load() {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.merged = wire.Pushback{}
	g.any.Store(false)
}

// Pushback is the part of a Run that gathers what its failed calls say to the layers above: "we have retried already,
// so do not", or "wait this long first".
type Pushback struct{ run *Run }

// Pushback works for a nil Run too, which gathers nothing.
func (r *Run) Pushback() Pushback { return Pushback{r} }

// Add records what one failed call says, in this Run and in those around it.
func (p Pushback) Add(said wire.Pushback, now time.Time) {
	for r := p.run; r != nil; r = r.parent {
		g := &r.pushback
		g.mu.Lock()
		g.merged = g.merged.Merge(said)
		if end := now.Add(said.Hint); said.Hinted && end.After(g.hintEnd) {
			g.hintEnd = end
		}
		g.any.Store(true)
		g.mu.Unlock()
		if r.terms.KeepsPushback {
			return
		}
	}
}

// Gathered returns the strictest of what the calls said, with what is left of their hints.
// longestHint is the longest of those hints as it was given.
func (p Pushback) Gathered(now time.Time) (all wire.Pushback, longestHint time.Duration) {
	g := &p.run.pushback
	g.mu.Lock()
	defer g.mu.Unlock()
	all = g.merged
	all.Hint = max(g.hintEnd.Sub(now), 0)
	all.Hinted = all.Hint > 0
	return all, g.merged.Hint
}
