// Package layer keeps retries to one layer. A Run stands for one execution of a handler, or of the
// function given to Do. It tells the calls made inside what they may do, and hears what they did.
package layer

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/health/pause"
	"github.com/retrybudget/retrybudget/internal/health/stall"
	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/run/loops"
	"github.com/retrybudget/retrybudget/internal/wire"
)

// Terms are what a Run adds to those of the Runs around it.
type Terms struct {
	// Retry says that the run is someone's retry.
	Retry bool
	// Hidden says that the Runs around this one do not know of that retry.
	Hidden bool
	// KeepsPushback stops the pushback of the calls made inside from reaching the Runs around this one.
	// A Do sets it because it acts on that pushback itself, and an optional call because it does not matter.
	KeepsPushback bool
	// Serves says that the run is a server's handler, and that Retry comes from its request's headers.
	Serves bool
	// Streams says that the request it serves is a stream.
	Streams bool
	// InAttempt is set for a call that an inner interceptor makes during an attempt on the same dependency.
	InAttempt bool
	// Reserve is how long before the context's deadline retries must end.
	Reserve time.Duration
	// EarlyStop is set only if the context has a deadline.
	EarlyStop EarlyStop
	// AnswerBy, if not zero, is when retries must end while the run has not responded. It is for an HTTP caller's
	// timeout, which cannot be the context's deadline since it does not cover the response's body.
	AnswerBy time.Time
	// HTTPKey is the Idempotency-Key of the HTTP request that the run serves.
	HTTPKey string
	// Keys derives the keys of the calls made inside.
	Keys *keys.Deriver
	// Gate is that of a Do or a Keep, and Ticket is set if the run follows a pause there.
	Gate   *pause.Gate
	Ticket *pause.Ticket
	// Keeper is set for a run of a Keep, in place of Keys.
	Keeper *Keeper
}

// A Run is the context of one execution. A call that must only pass on a retry signal, or keep its pushback
// to itself, gets one too. It is safe for concurrent use. The methods that look at the Runs around it take
// a nil Run for none.
type Run struct {
	context.Context
	parent *Run
	terms  Terms
	ended  atomic.Bool
	// retry is terms.Retry, until nobody above is waiting to retry the run.
	retry     atomic.Bool
	responded atomic.Bool
	writes    atomic.Int32
	// recorded and keyPassedOn say what became of the key of the request that the run serves.
	recorded, keyPassedOn atomic.Bool
	// calledDependency is set once a call inside has gone to the dependency of terms.Gate.
	calledDependency atomic.Bool
	// Stall is begun only in the Run of a server's request. It lives here to save an allocation.
	Stall stall.Request
	// calls is used only there too.
	calls loops.Memory
	early earlyStopState

	mu sync.Mutex
	// pushback is what the failed calls made inside have said, and hintEnd is when the last of their hints runs out.
	pushback wire.Pushback
	hintEnd  time.Time
}

type runKey struct{}

// Begin starts a Run inside the one that ctx has, if any.
func Begin(ctx context.Context, terms Terms) *Run {
	r := &Run{Context: ctx, parent: From(ctx), terms: terms}
	r.retry.Store(terms.Retry)
	return r
}

// From returns the innermost Run of ctx, or nil.
func From(ctx context.Context) *Run {
	r, _ := ctx.Value(runKey{}).(*Run)
	return r
}

// Value makes the Run its own context entry, which saves an allocation.
func (r *Run) Value(key any) any {
	if key == (runKey{}) {
		return r
	}
	if ctx := r.early.sent.Load(); ctx != nil {
		return (*ctx).Value(key)
	}
	return r.Context.Value(key)
}

// End lets work that outlives the run retry again: nobody above is waiting for it.
func (r *Run) End() {
	r.ended.Store(true)
	r.retry.Store(false)
}

// Responded says that a handler has begun its response, or that a Keep has made progress. The run is
// then no longer a retry, and the calls that failed before did not hold it up. Their hints stand.
func (r *Run) Responded() {
	r.retry.Store(false)
	r.responded.Store(true)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pushback = wire.Pushback{}
}

// HasResponded reports whether Responded was called.
func (r *Run) HasResponded() bool { return r.responded.Load() }

// BeneathRetry reports whether a layer above is retrying.
func (r *Run) BeneathRetry() bool {
	for ; r != nil; r = r.parent {
		if r.retry.Load() {
			return true
		}
	}
	return false
}

// RetryIsHidden reports whether this very Run has Terms.Hidden.
func (r *Run) RetryIsHidden() bool { return r != nil && r.terms.Hidden }

// RetryBy returns when the retries of a call with the given deadline must end, so that the server around
// it still has time to answer. ok is false if no server keeps a reserve, or if the call was detached from
// the request's deadline.
func (r *Run) RetryBy(deadline time.Time) (by time.Time, ok bool) {
	for ; r != nil; r = r.parent {
		switch own, _ := r.Deadline(); {
		case own.After(deadline) && r.terms.Reserve == 0:
			// Compare the outer runs with this run's deadline, so that a short timeout on the call cannot hide
			// a context that was cut off from theirs.
			deadline = own
		case !deadline.After(own) && r.terms.Reserve > 0 && !r.ended.Load():
			return own.Add(-r.terms.Reserve), true
		}
	}
	return time.Time{}, false
}

// AnswerBy returns the Terms.AnswerBy that is in force, if any.
func (r *Run) AnswerBy() (by time.Time, ok bool) {
	for ; r != nil; r = r.parent {
		if !r.terms.AnswerBy.IsZero() && !r.responded.Load() && !r.ended.Load() {
			return r.terms.AnswerBy, true
		}
	}
	return time.Time{}, false
}

// HTTPKey returns the Terms.HTTPKey of the request that the Run is part of, or "".
func (r *Run) HTTPKey() string {
	if r = r.serving(); r == nil {
		return ""
	}
	return r.terms.HTTPKey
}

// serving returns the Run of the handler that r is part of, or nil.
func (r *Run) serving() *Run {
	for r != nil && !r.terms.Serves {
		r = r.parent
	}
	return r
}

// Request returns the request that the server around the Run watches for a stall, or nil.
func (r *Run) Request() *stall.Request {
	for ; r != nil; r = r.parent {
		if r.Stall.Begun() {
			return &r.Stall
		}
	}
	return nil
}

// InHandler reports whether a server has read the retry signals of the request that the Run is part of.
func (r *Run) InHandler() bool { return r.serving() != nil }

// Calls returns what is remembered of the calls made for the request that the Run is part of. It is nil if there
// is no such request, or if that is a stream, has responded or has ended.
func (r *Run) Calls() *loops.Memory {
	if r = r.serving(); r == nil || r.terms.Streams || r.responded.Load() || r.ended.Load() {
		return nil
	}
	return &r.calls
}

// ExpectsRepeats reports whether a call made here may repeat a failed one with no loop of the handler's. That is
// so in a Keep, the rerun of a Do and an inner interceptor, and of optional calls, whose failures are ignored.
func (r *Run) ExpectsRepeats() bool {
	for ; r != nil && !r.terms.Serves; r = r.parent {
		optional := r.terms.KeepsPushback && r.terms.Gate == nil
		if r.terms.Retry || r.terms.InAttempt || r.terms.Keeper != nil || optional {
			return true
		}
	}
	return false
}

// Keys returns the innermost Deriver, or nil.
func (r *Run) Keys() *keys.Deriver {
	switch r = r.deriving(); {
	case r == nil:
		return nil
	case r.terms.Keeper != nil:
		return r.terms.Keeper.Keys.Deriver()
	default:
		return r.terms.Keys
	}
}

// deriving returns the innermost Run that derives keys, or nil.
func (r *Run) deriving() *Run {
	for r != nil && r.terms.Keys == nil && r.terms.Keeper == nil {
		r = r.parent
	}
	return r
}

// Owner returns the Run, r or one around it, that has d as its Deriver. A Keep's Deriver changes as it
// goes, so a Keep on the way is taken for the owner.
func (r *Run) Owner(d *keys.Deriver) *Run {
	for r != nil && r.terms.Keys != d && r.terms.Keeper == nil {
		r = r.parent
	}
	return r
}

// AddPushback records what a failed call has to say to the layers above.
func (r *Run) AddPushback(p wire.Pushback, now time.Time) {
	for ; r != nil; r = r.parent {
		r.mu.Lock()
		r.pushback = r.pushback.Merge(p)
		if end := now.Add(p.Hint); p.Hinted && end.After(r.hintEnd) {
			r.hintEnd = end
		}
		r.mu.Unlock()
		if r.terms.KeepsPushback {
			return
		}
	}
}

// Pushback returns what the run's failed calls said, with what is left of their hints.
// longestHint is the longest of those hints as it was given.
func (r *Run) Pushback(now time.Time) (p wire.Pushback, longestHint time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	p = r.pushback
	p.Hint = max(r.hintEnd.Sub(now), 0)
	p.Hinted = p.Hint > 0
	return p, r.pushback.Hint
}

// A Hazard says whose rerun would repeat a write.
type Hazard int

const (
	// RerunSafe means that running any enclosing handler or Do again will not duplicate the write.
	RerunSafe Hazard = iota
	// RepeatsOutsideDo means that the write's key lasts only as long as one Do. That Do may run its
	// function again, but a rerun of the handler around it would duplicate the write.
	RepeatsOutsideDo
	// RepeatsAlways means that any rerun would duplicate the write.
	RepeatsAlways
)

// CountWrite adds n to the writes of each Run whose rerun would repeat them. A write is counted
// before it is sent, since the run may end while it is in flight, and taken back if it proves safe.
func (r *Run) CountWrite(hazard Hazard, n int32) {
	for ; r != nil && hazard != RerunSafe; r = r.parent {
		// For RepeatsOutsideDo, count only in the runs outside that Do. They are the ones with no Deriver.
		if hazard == RepeatsAlways || r.deriving() == nil {
			if r.writes.Add(n); n > 0 {
				r.scheduleEarlyStop()
			}
		}
	}
}

// NoteRecorded says that a store keeps the request's result, and answers its duplicates.
func (r *Run) NoteRecorded() {
	for ; r != nil; r = r.parent {
		r.recorded.Store(true)
	}
}

// Recorded reports whether NoteRecorded was called on the Run or inside it.
func (r *Run) Recorded() bool { return r.recorded.Load() }

// NoteKeyPassedOn says that a write's key is the request's own, or is derived from it.
func (r *Run) NoteKeyPassedOn() {
	for ; r != nil; r = r.parent {
		r.keyPassedOn.Store(true)
	}
}

// KeyPassedOn reports whether NoteKeyPassedOn was called on the Run or inside it.
func (r *Run) KeyPassedOn() bool { return r.keyPassedOn.Load() }

// Unrepeatable reports whether the run may have sent a write that its rerun would repeat.
func (r *Run) Unrepeatable() bool { return r != nil && r.writes.Load() > 0 }
