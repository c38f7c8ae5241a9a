package policy

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/wire"
)

// An interruption is what ended a wait early. The zero value is none.
type interruption struct {
	// err is context.Canceled or context.DeadlineExceeded.
	err error
	// cause is what Abort was given.
	cause error
}

// giveUp ends a call that failed. It builds the caller's error, and tells the handler or the Do around the
// call whether they may be retried in their place.
func (c *Call) giveUp(v verdict, interrupted interruption, now time.Time) Step {
	c.endWait(now.Sub(c.start))
	c.Release()
	h := &c.history
	if errors.Is(interrupted.err, context.Canceled) {
		h.reading = health.Abandoned
	}
	if h.collects && c.tally.made > 1 && v.decision == Escalate {
		c.retrier.allowance.Failures.Stuck(now)
	}
	pushback := c.pushback(v, now.Sub(c.start))
	c.run.Pushback().Add(pushback, now)
	c.done, c.result = true, h.err
	if h.kind.retryable() {
		e := &Error{
			Decision: v.decision, Reason: v.reason, Attempts: c.tally.counted(), RetryAfter: pushback.Hint, Err: h.err,
			interrupted: interrupted.err, cause: cmp.Or(interrupted.cause, causeOf(c.ctx)), pushback: pushback,
			timedOut: h.kind == timedOut, neverSent: !h.maybeSent && h.forbidden == "",
			stalled: h.stalled && h.forbidden != ReasonRetriesOff,
		}
		if h.kind == timedOut {
			e.earlier = h.lastAnswer
		}
		c.result = e
	}
	c.recordEnd(h.attempt, v, h.err, now)
	return Step{Action: Done, Err: c.result}
}

// failInWait is giveUp for a call that ends while waiting to retry. Its last line in the log said that it would be
// retried, so failInWait logs another to correct that.
func (c *Call) failInWait(v verdict, interrupted interruption, now time.Time) Step {
	c.log(c.history.attempt, v, c.history.err, now)
	return c.giveUp(v, interrupted, now)
}

// pushback returns what a failed call says to the layer above. docs/protocol.md has the same table.
func (c *Call) pushback(v verdict, at time.Duration) wire.Pushback {
	var p wire.Pushback
	if c.schedule.hintEnd > at {
		p = wire.After(c.schedule.hintEnd - at)
	}
	outOfTime := v.reason == ReasonTimeUsed || v.reason == ReasonHintTooLong || v.reason == ReasonCanceled
	switch {
	case c.history.forbidden != "":
		p.Stop = true
	case v.reason == ReasonRetryAbove && c.run.RetryIsHidden():
		// A Do around the call cannot see that retry, and would add its own.
		p.Stop = true
	case v.reason == ReasonNotRetryable, v.reason == ReasonMessageSize:
		// The call got its answer, so the attempts that failed before it are no reason to stop.
		p.Stop = c.history.kind == notRetryableAfterRetries
	case v.reason == ReasonCommitted, v.reason == ReasonBufferFull, v.reason == ReasonUncopyable:
		// The stream did get through. A layer above that has made progress by it may go on, and any other
		// counts these attempts.
		if c.tally.made > 1 {
			p.Spent = c.tally.made
		}
	case c.tally.skipped > 0, v.reason == ReasonThrottled, v.reason == ReasonUnreachable:
		// Many calls are failing, and a retry from above would only get round the allowance.
		p.Stop = true
	case c.tally.made <= 1:
		// No retry was made here, so a layer above may make one.
	case outOfTime && c.tally.used() < c.limits.attempts:
		// A layer above may have more time, and can make the attempts that are left.
		p.Spent = c.tally.made
	default:
		p.Stop = true
	}
	return p
}
