package layer

import (
	"cmp"
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/health/replica"
	"github.com/retrybudget/retrybudget/internal/run/keys"
)

// A Keeper is what the Run of a Keep's function has beyond that of a Do's.
type Keeper struct {
	// IdleTimeout is for the streams inside whose own budget has none.
	IdleTimeout time.Duration
	Keys        *keys.Stretch
	// OnAnswer is called, on any goroutine, when a stream inside has shown that its server is there.
	OnAnswer func()

	// Earlier is the route of the last stream of the runs before, or nil. Latest is that of this run's last.
	Earlier *replica.Route
	Latest  atomic.Pointer[replica.Route]

	// Delivered is set once a stream inside has given a response, and Quiet once one has been waited on for a
	// while, and has not timed out.
	Delivered, Quiet atomic.Bool
	// settled counts those of the Run's writes whose calls have ended.
	settled atomic.Int32
}

// NewKeeper returns the Keeper for a first run. outer is the Run around the Keep, or nil.
func NewKeeper(outer *Run) *Keeper { return &Keeper{Keys: keys.NewStretch(outer.Keys())} }

// Rerun returns the Keeper for the run after that of k.
func (k *Keeper) Rerun() *Keeper {
	return &Keeper{Keys: k.Keys.Rerun(), Earlier: cmp.Or(k.Latest.Load(), k.Earlier)}
}

// Keeper returns that of the innermost Keep that is still running, or nil.
func (r *Run) Keeper() *Keeper {
	for ; r != nil; r = r.parent {
		if r.terms.Keeper != nil && !r.ended.Load() {
			return r.terms.Keeper
		}
	}
	return nil
}

// SettleWrite says that a write which CountWrite has counted is over, so that progress can leave it behind.
func (r *Run) SettleWrite(hazard Hazard) {
	for ; r != nil && hazard == RepeatsAlways; r = r.parent {
		if k := r.terms.Keeper; k != nil {
			k.settled.Add(1)
		}
	}
}

// Progress says that a rerun of this Run, which must have a Keeper, would start after all that has ended in it.
func (r *Run) Progress() {
	if r.ended.Load() {
		return
	}
	r.Responded()
	k := r.terms.Keeper
	r.writes.Add(-k.settled.Swap(0))
	k.Keys.Progress()
}
