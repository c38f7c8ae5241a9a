package layer

import (
	"context"
	"time"

	"github.com/retrybudget/retrybudget/internal/health/stall"
	"github.com/retrybudget/retrybudget/internal/run/loops"
)

// RequestTerms are what a server has read from a request.
type RequestTerms struct {
	Stream bool
	// Reserve is how long before the context's deadline retries must end, so that the answer reaches the caller in time.
	Reserve time.Duration
	// EarlyStop is set only if the context has a deadline.
	EarlyStop EarlyStop
	// AnswerBy, if not zero, is when retries must end while the handler has not responded. It is for an HTTP caller's
	// timeout, which cannot be the context's deadline since it does not cover the response's body.
	AnswerBy time.Time
	// HTTPKey is the Idempotency-Key of an HTTP request.
	HTTPKey string
}

// A Request is what a server keeps for one request. It holds the handler's Run, so that the two take one allocation.
type Request struct {
	Run Run
	// Stall is the request as the server's stall detector sees it.
	Stall stall.Request

	terms RequestTerms
	calls loops.Memory
	early earlyStopState
}

// Serve starts the Run of a server's handler.
func Serve(ctx context.Context, terms Terms, request RequestTerms) *Request {
	q := &Request{terms: request}
	q.Run.begin(ctx, terms)
	q.Run.request = q
	return q
}

// Request returns the request that the Run is part of. It is nil if no server of ours has seen one, and the methods
// that a call uses accept that.
func (r *Run) Request() *Request {
	for ; r != nil; r = r.parent {
		if r.request != nil {
			return r.request
		}
	}
	return nil
}

// HTTPKey returns RequestTerms.HTTPKey.
func (q *Request) HTTPKey() string {
	if q == nil {
		return ""
	}
	return q.terms.HTTPKey
}

// Watched returns Stall, or nil if the server does not watch for stalls.
func (q *Request) Watched() *stall.Request {
	if q == nil || !q.Stall.Begun() {
		return nil
	}
	return &q.Stall
}

// Calls returns what is remembered of the handler's calls, in order to find a retry loop among them. It is nil for
// a stream and once the handler has responded or ended, since repeating a call is ordinary there.
func (q *Request) Calls() *loops.Memory {
	if q == nil || q.terms.Stream || !q.awaitsAnswer() {
		return nil
	}
	return &q.calls
}

func (q *Request) awaitsAnswer() bool { return !q.Run.responded.Load() && !q.Run.ended.Load() }

// RetryBy returns when the retries of a call with the given deadline must end, so that the server around
// it still has time to answer. ok is false if no server keeps a reserve, or if the call was detached from
// the request's deadline.
func (r *Run) RetryBy(deadline time.Time) (by time.Time, ok bool) {
	for ; r != nil; r = r.parent {
		var reserve time.Duration
		if r.request != nil {
			reserve = r.request.terms.Reserve
		}
		switch own, _ := r.Deadline(); {
		case own.After(deadline) && reserve == 0:
			// The call's deadline is earlier than this run's, so go on with the run's. Say that a handler has 5 s, a
			// detached Do inside it 60 s, and the call 1 s. The call's 1 s fits within the handler's 5 s, and only the
			// Do's 60 s shows that the handler's deadline no longer applies.
			deadline = own
		case !deadline.After(own) && reserve > 0 && !r.ended.Load():
			return own.Add(-reserve), true
		}
	}
	return time.Time{}, false
}

// AnswerBy returns the RequestTerms.AnswerBy that is in force, if any.
func (r *Run) AnswerBy() (by time.Time, ok bool) {
	for q := r.Request(); q != nil; q = q.Run.parent.Request() {
		if !q.terms.AnswerBy.IsZero() && q.awaitsAnswer() {
			return q.terms.AnswerBy, true
		}
	}
	return time.Time{}, false
}
