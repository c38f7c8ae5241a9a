package policy

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/health/allowance"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
)

// This file holds what a call's attempts tell later calls about the dependency's health.

// recentWindow is how many attempts back a success still shows that some replica is well.
const recentWindow = 3

// recent remembers whether any of the last few attempts succeeded. The zero value has seen none.
type recent struct {
	// left is how many more failures it takes to push the last success out of the window.
	left atomic.Int32
}

func (r *recent) succeeded() {
	// Read first, since a write on every call would make the processors fight over the cache line.
	if r.left.Load() != recentWindow {
		r.left.Store(recentWindow)
	}
}

// failed adds a failure, and reports whether one of the attempts before it succeeded.
func (r *recent) failed() bool {
	for {
		if left := r.left.Load(); left == 0 || r.left.CompareAndSwap(left, left-1) {
			return left > 0
		}
	}
}

// noteSuccess reports an attempt that succeeded, or a stream that has shown its server to be there. allowed is the
// attempt's timeForAnswer. The caller then tells the allowance and the circuit breaker, which need more to be known.
func (r *Retrier) noteSuccess(peer net.Addr, began time.Time, allowed time.Duration, now time.Time) {
	r.noteAnswer(peer, began)
	r.strain.Note(health.Succeeded, began, allowed, now.Sub(began))
}

// noteAnswer records that an attempt found a server that works.
func (r *Retrier) noteAnswer(peer net.Addr, began time.Time) {
	r.recent.succeeded()
	r.peers.Answered(peer, began)
}

// read gathers the facts about the failure of attempt a, which c.history has classified.
func (c *Call) read(a attempt, f *Failure, at time.Duration) health.Reading {
	allowed, canceled := a.end-a.start, errors.Is(c.ctx.Err(), context.Canceled)
	// Reading a stream until the caller leaves is a common way to end it. A deadline that had passed before the call
	// began is no more the server's fault.
	blameless := c.schedule.callerEnd == 0 || c.credited == a.id || f.Idle >= clock.Steady
	// An observed attempt has no timeout of its own, and beneath an HTTP request no deadline either. Its time is then
	// what the policy would have given it, or a server that hangs would only ever be seen to have callers who leave.
	patience := allowed
	if c.budget.Observe && c.mode != kept {
		patience = min(allowed, c.cutOffAt(0)-a.start)
	}
	return health.Read(health.Facts{
		CallerLeft:   canceled || blameless && at >= c.schedule.callerEnd,
		TimeNearlyUp: !blameless && at-a.start-f.Idle >= patience-patience/10,
		NeverSent:    f.NeverSent, Unanswered: f.Unanswered, Dropped: f.Dropped, Moved: f.report.Moved,
		Retryable: c.history.kind.retryable(), OutOfTime: c.history.kind == timedOut,
		Hurried:   allowed < min(c.limits.timeout/10, time.Second),
		FinalCode: fault.IsFinal(f.Err), RefusalCode: fault.IsRefusal(unwrapOwn(f.Err)), CanceledCode: status.Code(f.Err) == codes.Canceled,
	})
}

// noteFailure passes on the reading of attempt a, which c.history holds.
func (c *Call) noteFailure(a attempt, f *Failure, now time.Time) {
	h := &c.history
	h.timedOutAt = nil
	began := c.start.Add(a.start)
	c.retrier.strain.Note(h.reading, began, c.timeForAnswer(a), now.Sub(began))
	switch h.reading {
	case health.Answered:
		c.retrier.noteAnswer(a.peer, began)
	case health.Refused, health.Failed:
		h.othersWell = c.retrier.recent.failed()
	case health.TimedOut, health.Hurried:
		h.othersWell, h.timedOutAt = c.retrier.recent.failed(), c.retrier.peers.TimedOut(a.peer, now)
	default:
	}
	c.tellGateOfFailure(a, f, now)
}

// timeForAnswer returns the time against which the duration of attempt a is judged for strain. It is zero, which
// leaves the attempt out, for a Keep, for an observed call, and for a Do whose calls have been judged already.
func (c *Call) timeForAnswer(a attempt) time.Duration {
	if c.mode == kept || c.budget.Observe || c.inner.CalledDependency() {
		return 0
	}
	return c.budget.timeForAnswer(a.end - a.start)
}

// timeForAnswer is zero for a stream that may stay quiet, since its wait says nothing of a queue.
func (b *Budget) timeForAnswer(allowed time.Duration) time.Duration {
	if b.LongLived {
		return 0
	}
	return allowed
}

// refundFor returns the bucket that gets back the token of attempt a, which has succeeded, or nil. A retry after a
// timeout usually earns no refund, since it may have added to an overload. But if the peer that timed out is dead
// and another has answered, there was no overload to add to.
func (c *Call) refundFor(a attempt) *allowance.Bucket {
	if a.price.refundable() || a.price == tokenForfeited && !a.hedge && a.peer != nil && c.history.timedOutAt.Dead() {
		return c.payer()
	}
	return nil
}
