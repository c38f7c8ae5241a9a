package layer

import (
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/health/replica"
	"github.com/retrybudget/retrybudget/internal/run/keys"
)

// A Keeper holds the state that one run of a Keep's function needs and a run of a Do's does not.
type Keeper struct {
	// IdleTimeout is for the streams inside whose own budget has none.
	IdleTimeout time.Duration
	Keys        *keys.Stretch
	// OnAnswer is called, on any goroutine, when a stream inside has shown that its server is there.
	OnAnswer func()

	// Earlier is the trail of the last stream of the runs before, or nil. Latest is the route of this run's last.
	Earlier *Trail
	Latest  atomic.Pointer[replica.Route]

	// Delivered is set once a stream inside has given a response, and Quiet once one has been waited on for a
	// while, and has not timed out.
	Delivered, Quiet atomic.Bool
	// settled counts those of the Run's writes whose calls have ended.
	settled atomic.Int32
}

// A Trail is a copy of what a rerun needs from a stream's route. The route itself refers to its stream, and so to the
// Keeper of that run. Holding it would keep every run of a watch in memory, back to the first.
type Trail struct {
	Method string
	Tried  []string
}

// NewKeeper returns the Keeper for a first run. outer is the Run around the Keep, or nil.
func NewKeeper(outer *Run) *Keeper { return &Keeper{Keys: keys.NewStretch(outer.Keys())} }

// Rerun returns the Keeper for the run after that of k.
func (k *Keeper) Rerun() *Keeper {
	next := &Keeper{Keys: k.Keys.Rerun(), Earlier: k.Earlier}
	if route := k.Latest.Load(); route != nil {
		next.Earlier = &Trail{Method: route.Method, Tried: route.TriedSoFar()}
	}
	return next
}

// Keeper returns that of the innermost Keep that is still running, or nil.
func (r *Run) Keeper() *Keeper {
	for ; r != nil; r = r.parent {
		if k := r.keeper(); k != nil && !r.ended.Load() {
			return k
		}
	}
	return nil
}

// keeper returns this very Run's Keeper, or nil.
func (r *Run) keeper() *Keeper {
	if r.terms.Loop == nil {
		return nil
	}
	return r.terms.Loop.Keeper
}

// Progress says that the function of run, which has this Keeper, has moved its cursor. A rerun would start from there,
// so the writes that have ended no longer count against one, and the writes that follow need new keys.
func (k *Keeper) Progress(run *Run) {
	if run.ended.Load() {
		return
	}
	run.Responded()
	run.writes.unrepeatable.Add(-k.settled.Swap(0))
	k.Keys.Progress()
}
