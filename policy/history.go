package policy

import (
	"cmp"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
)

// This file writes a failed attempt into the call's history: what kind of failure it was, and what a retry would cost.

// remember classifies the failure of attempt a, and notes all that later decisions need from it.
func (c *Call) remember(a attempt, f *Failure, now time.Time) {
	h, at, pushback := &c.history, now.Sub(c.start), f.allPushback()
	wentIdle := fault.IsSilence(f.Err)
	// Apart from an IdleTimeout, we tell a timeout by the clock and not by the error. At a deadline grpc-go may give
	// any code, and may return before the context is done.
	outOfTime := at >= min(clock.Add(a.end, f.Idle), c.schedule.callerEnd) || wentIdle
	// A "moved" attempt is one that failover cancelled in order to retry it on another replica. It is always retryable,
	// whatever the classifier says, or failover would have ended a call that might yet have succeeded.
	switch retryable := f.report.Moved || c.retrier.retryable(c.budget, f, outOfTime); {
	case retryable && (outOfTime || f.timedOut || f.report.Moved):
		h.kind = timedOut
	case retryable:
		h.kind = retryableError
	case pushback.Spent > 0:
		h.kind = notRetryableAfterRetries
	default:
		h.kind = notRetryable
	}
	if h.err = f.Err; !outOfTime {
		h.lastAnswer = f.Err
	} else if !wentIdle {
		c.countTimeout(a, f, now)
	}
	h.reading, h.stalled = c.read(a, f, at), f.report.Stalled
	if f.report.Reading = h.reading; h.refusal != nil && h.reading == health.Refused {
		c.retrier.refusals.RefusedAgain(h.refusal, now)
	}
	c.noteFailure(a, f, now)
	h.maybeSent, h.collects = h.maybeSent || !f.NeverSent, f.Collectable && !f.NeverSent && h.kind == timedOut
	h.forbidden = cmp.Or(c.forbids(f), h.forbidden)

	switch {
	case f.NeverSent && a.price.refundable():
		h.nextPrice = tokenCarriedOver
	case f.report.Moved:
		h.nextPrice = free // It takes the place of an attempt that no server is working on.
	// An attempt that was never sent added no load. A stream that was silent for a second or more can fail that way at
	// most once a second, so its retries need no token to limit them.
	case f.NeverSent, wentIdle && at-a.start >= clock.Steady:
		h.nextPrice = free
	// A retry that only waits for the reply of a write which is still running adds no work, so it is free while the
	// bucket is over half full. If calls keep giving up on such writes, the server is probably stalled. giveUp then has
	// the bucket emptied, and these retries need a token again.
	case h.collects && f.report.Acknowledged && c.retrier.allowance.Failures.Level(now) > 0.5:
		h.nextPrice = free
	case outOfTime:
		h.nextPrice = tokenForfeited
	default:
		h.nextPrice = priceAfter(f, h.reading)
	}
	if h.nextPrice != tokenCarriedOver {
		h.refusal = h.lastRefusal()
		c.closeClaim()
	}

	if pushback.Hinted {
		c.schedule.hintEnd = max(c.schedule.hintEnd, clock.Add(at, pushback.Hint))
	}
	// Spent includes the attempt that we sent ourselves, which is counted already.
	c.tally.made += max(pushback.Spent, 1) - 1
	c.schedule.totalEnd = clock.Add(c.schedule.totalEnd, f.Idle)
}

// countTimeout tells the allowance when a call has timed out twice, which is a sign of a stalled server.
// A hedge does not count, since it waits through the same trouble as the attempt beside it. Nor does an
// attempt that never left the client, or one whose retry may only collect the reply of a slow write.
func (c *Call) countTimeout(a attempt, f *Failure, now time.Time) {
	if a.hedge || f.NeverSent || f.Collectable {
		return
	}
	if c.tally.timedOut++; c.tally.timedOut == 2 {
		c.retrier.allowance.Failures.Stuck(now)
	}
}
