// Package layer keeps retries to one layer. A [Run] stands for one execution of a handler, or of the function given
// to Do or Keep, and lives in that code's context. Runs nest: a Do inside a handler has the handler's Run around it.
//
// A Run tells the calls made inside it whether they may retry, and collects what they did. Each feature has its own
// part, in its own file:
//
//   - [Request] is what a server keeps for the request that it is serving.
//   - [Writes] counts the writes that running the code again would repeat.
//   - [Pushback] gathers what failed calls say about retrying them from above.
//   - [Loop] and [Keeper] are what a Do and a Keep share with the calls inside them.
package layer

import (
	"context"
	"sync/atomic"

	"github.com/retrybudget/retrybudget/internal/run/keys"
)

// Terms are what a Run adds to those of the Runs around it.
type Terms struct {
	// Retry says that the run is someone's retry, so the calls inside it get one attempt each.
	Retry bool
	// Hidden says that the Runs around this one do not know of that retry, as with a handler's hand-written loop.
	Hidden bool
	// KeepsPushback stops the pushback of the calls made inside from reaching the Runs around this one.
	// A Do sets it because it acts on that pushback itself, and an optional call because it does not matter.
	KeepsPushback bool
	// InAttempt is set for a call that an inner interceptor makes during an attempt on the same dependency.
	InAttempt bool
	// Keys derives the idempotency keys of the calls made inside.
	Keys *keys.Deriver
	// Loop is set for a run of a Do or a Keep.
	Loop *Loop
}

// A Run is the context of one execution. A call that must only pass on a retry signal, or keep its pushback
// to itself, gets one too. It is safe for concurrent use. The methods that look at the Runs around it take
// a nil Run for none.
type Run struct {
	context.Context
	parent *Run
	terms  Terms
	// request is nil unless this is the Run of a server's handler.
	request *Request

	ended, responded atomic.Bool
	// retry is terms.Retry, until nobody above is waiting to retry the run.
	retry atomic.Bool

	writes   writeCounts
	pushback gatheredPushback
}

type runKey struct{}

// Begin starts a Run inside the one that ctx has, if any.
func Begin(ctx context.Context, terms Terms) *Run {
	r := new(Run)
	r.begin(ctx, terms)
	return r
}

func (r *Run) begin(ctx context.Context, terms Terms) {
	r.Context, r.parent, r.terms = ctx, From(ctx), terms
	if terms.Retry {
		r.retry.Store(true)
	}
}

// From returns the innermost Run of ctx, or nil.
func From(ctx context.Context) *Run {
	r, _ := ctx.Value(runKey{}).(*Run)
	return r
}

// Value makes the Run its own context entry, which saves an allocation.
func (r *Run) Value(key any) any {
	if _, ours := key.(runKey); ours {
		return r
	}
	if r.request != nil {
		if ctx := r.request.early.guarded.Load(); ctx != nil {
			return (*ctx).Value(key)
		}
	}
	return r.Context.Value(key)
}

// End lets work that outlives the run retry again: nobody above is waiting for it.
func (r *Run) End() {
	if r.ended.Store(true); r.terms.Retry {
		r.retry.Store(false)
	}
}

// Responded says that a handler has begun its response, or that a Keep has made progress. Nobody will run it again
// from the start, so it is no longer a retry, and the stop signals of the calls that failed before are dropped.
func (r *Run) Responded() {
	// A stream calls this for every message, so it writes only what has changed.
	if !r.responded.Load() {
		r.retry.Store(false)
		r.responded.Store(true)
	}
	r.pushback.keepOnlyHints()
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

// ExpectsRepeats reports whether a call made here may repeat a failed one although the handler has no retry loop.
// That is so in a Keep, the rerun of a Do and an inner interceptor, and of optional calls, whose failures are ignored.
func (r *Run) ExpectsRepeats() bool {
	for ; r != nil && r.request == nil; r = r.parent {
		if r.terms.Retry || r.terms.InAttempt || r.keeper() != nil || r.terms.optional() {
			return true
		}
	}
	return false
}

// Optional reports whether the handler can do without the calls made here.
func (r *Run) Optional() bool {
	for ; r != nil && r.request == nil; r = r.parent {
		if r.terms.optional() {
			return true
		}
	}
	return false
}

func (t *Terms) optional() bool { return t.KeepsPushback && t.Loop == nil }

// Keys returns the innermost Deriver, or nil.
func (r *Run) Keys() *keys.Deriver {
	switch r = r.deriving(); {
	case r == nil:
		return nil
	case r.keeper() != nil:
		return r.keeper().Keys.Deriver()
	default:
		return r.terms.Keys
	}
}

// deriving returns the innermost Run that derives keys, or nil.
func (r *Run) deriving() *Run {
	for r != nil && r.terms.Keys == nil && r.keeper() == nil {
		r = r.parent
	}
	return r
}

// Owner returns the Run, r or one around it, that has d as its Deriver. A Keep takes a new Deriver each time that it
// makes progress, so d may be one that it no longer has. A Keep on the way is therefore taken for the owner.
func (r *Run) Owner(d *keys.Deriver) *Run {
	for r != nil && r.terms.Keys != d && r.keeper() == nil {
		r = r.parent
	}
	return r
}
