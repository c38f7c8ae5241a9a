package policy

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/health/allowance"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
	"github.com/retrybudget/retrybudget/internal/wire/match"
)

// This file holds the rules that stop a retry or a hedge. (Which errors are retryable at all is in
// classify.go, and what gives a call its attempts back is in renew.go.) They are asked at three moments:
//
//   - decide, when an attempt has failed. A rule about the failure itself belongs in mayRetry, and one about
//     time or the allowance in fit.
//   - afterWait, when the wait before a retry is over, for what may have changed meanwhile. It may begin one
//     of the waits in pause.go.
//   - mayHedge, when a hedge is due.
//
// A call that is itself the retry of an outer loop meets the first two before it is sent: see beginAsRetry.

// A verdict is a decision, its reason, and the wait before a retry.
type verdict struct {
	decision Decision
	reason   Reason
	delay    time.Duration
}

func stop(reason Reason) verdict     { return verdict{decision: Stop, reason: reason} }
func escalate(reason Reason) verdict { return verdict{decision: Escalate, reason: reason} }

// decide says what follows the failure f, which c.history already holds.
func (c *Call) decide(f *Failure, now time.Time) verdict {
	switch {
	case errors.Is(c.ctx.Err(), context.Canceled):
		return stop(ReasonCanceled)
	case !c.history.kind.retryable() && tooLarge(f.Err):
		return stop(ReasonMessageSize)
	case !c.history.kind.retryable():
		return stop(ReasonNotRetryable)
	}
	v := c.mayRetry(f, now)
	if v.decision != Retry && c.tally.running > 0 && f.Committed == "" {
		// No new attempt may be sent, but one that is still running may yet succeed.
		return verdict{decision: Retry, reason: ReasonHedged, delay: clock.Never}
	}
	return v
}

// mayRetry decides on a failure that is retryable. The first rule that applies gives the reason.
func (c *Call) mayRetry(f *Failure, now time.Time) verdict {
	switch {
	// With retries off, say so: that is why no Keep around the stream opens it again.
	case f.Committed != "" && c.history.forbidden != ReasonRetriesOff:
		return stop(f.Committed)
	case c.couldRepeatWrite(f):
		return stop(ReasonUnsafe)
	case c.history.forbidden != "":
		return stop(c.history.forbidden)
	case c.run.BeneathRetry():
		return stop(ReasonRetryAbove)
	case c.tally.used() >= c.limits.attempts:
		return escalate(ReasonAttemptsUsed)
	case f.DownFor >= c.limits.total:
		return escalate(ReasonUnreachable)
	case c.wouldLengthenQueue(f, now), c.wouldBeRefusedAgain(f, now):
		return escalate(ReasonThrottled)
	}

	v, hinted := verdict{decision: Retry, reason: ReasonRetryable}, f.allPushback().Hinted
	switch {
	case c.history.relief == steady, c.history.relief == brief:
		v.reason = ReasonResume
	case hinted:
		v.reason = ReasonHint
	case f.NeverSent:
		v.reason = ReasonNeverSent
	case c.history.kind == timedOut:
		v.reason = ReasonTimeout
	}
	// A hint replaces the back-off. A call that failover has moved sends its next attempt at once, and so does a hedged
	// one, unless it has no connection.
	if c.history.relief != noRelief {
		v.delay = c.delayAfterRelief(now.Sub(c.start))
	} else if !hinted && !f.report.Moved && (c.mode != hedged || f.NeverSent) {
		v.delay = c.backoff(max(c.tally.used(), 1), now.Sub(c.start))
	}
	return c.fit(v, now)
}

// wouldLengthenQueue reports whether a retry after an error would add to servers that are already falling behind. The
// allowance cannot prevent that, since such a retry succeeds and gets its token back while other calls time out behind
// it.
//
// Several failures are exempt. A retry after a timeout gets no refund, so the allowance does limit it. A server that
// refuses work or gives a hint is controlling its own load. When a connection breaks, the requests queued on it are
// gone too. And long-lived work would end for good if it were not retried.
func (c *Call) wouldLengthenQueue(f *Failure, now time.Time) bool {
	return c.history.reading == health.Failed && !f.Unanswered && !f.allPushback().Hinted && !c.history.longLived && !c.budget.Allowance.Disabled &&
		!c.mustPause() && c.retrier.strain.Strained(now)
}

// wouldBeRefusedAgain reports whether retries after this kind of refusal keep being refused too, as when a tenant is
// over its quota. They should not spend tokens that could rescue other calls. They are still allowed while the bucket
// is at least 90% full, since only a retry can show that the cause has gone.
func (c *Call) wouldBeRefusedAgain(f *Failure, now time.Time) bool {
	const top = 0.9
	return c.history.reading == health.Refused && !c.history.longLived && c.payer().Level(now) < top && c.retrier.refusals.Hopeless(f.Err, now)
}

// couldRepeatWrite reports whether a retry could make a write take effect twice. For an Idempotent or a Keyed method
// that is so only if f.Unrepeatable says it: the first is safe to repeat, and the second relies on its key.
func (c *Call) couldRepeatWrite(f *Failure) bool {
	return f.Unrepeatable || !f.NeverSent && !f.report.Unprocessed && match.Repeats(c.budget.Safety, f.Deduplicated)
}

// forbids returns the reason if f holds someone's word that no further attempt may be sent, or else "".
func (c *Call) forbids(f *Failure) Reason {
	switch {
	case f.Pushback.Stop:
		return ReasonServerStop
	case f.Pushback.RetriesFailing && c.history.kind.retryable() && !f.NeverSent && !c.history.othersWell && !c.waitsOutStall(f):
		// The server says only that the retries which reach it are failing, and another replica may be healthy. But
		// none of our recent attempts has succeeded, so assume that all replicas are failing.
		return ReasonServerStop
	case c.history.kind.retryable() && c.retrier.retriesOff():
		return ReasonRetriesOff
	case f.beneath.Stop:
		return ReasonRetryBelow
	case f.Dropped:
		return ReasonDropped
	default:
		return ""
	}
}

// fit lengthens a retry's wait to the server's hint, and checks it against the time and the allowance.
func (c *Call) fit(v verdict, now time.Time) verdict {
	at := now.Sub(c.start)
	left := c.timeLeft(at)
	if hint := c.schedule.hintEnd - at; hint > 0 {
		if hint >= left {
			return escalate(ReasonHintTooLong)
		}
		v.delay = max(v.delay, c.jitterHint(hint, left))
	}
	switch {
	case v.delay >= left:
		return escalate(ReasonTimeUsed)
	case c.history.nextPrice.needsToken() && !c.mustPause() && c.payer().InOutage(now, c.lastRetryShare()):
		// The allowance has been empty for a while, so waiting for a token would only delay the failure.
		return escalate(ReasonThrottled)
	}
	return v
}

// afterWait takes the step that follows a wait, when no attempt is running.
func (c *Call) afterWait(now time.Time) Step {
	at := now.Sub(c.start)
	switch err := c.ctx.Err(); {
	case errors.Is(err, context.Canceled):
		return c.giveUp(stop(ReasonCanceled), interruption{err: err}, now)
	case c.retrier.retriesOff():
		c.history.forbidden = ReasonRetriesOff
		return c.failInWait(stop(ReasonRetriesOff), interruption{}, now)
	case c.holds.kind == inPause:
		// passGate judges the time.
	case err != nil || at >= c.schedule.callerEnd:
		return c.failInWait(escalate(ReasonTimeUsed), interruption{err: context.DeadlineExceeded}, now)
	case c.timeLeft(at) == 0:
		return c.failInWait(escalate(ReasonTimeUsed), interruption{}, now)
	case at < c.schedule.nextAttempt:
		return Step{Action: Wait, Delay: c.schedule.nextAttempt - at}
	}

	switch step, how := c.passGate(now); how {
	case held:
		return step
	case inTurn:
		// The gate paces these retries, and the outage has emptied the allowance.
		c.history.nextPrice = free
	case unhindered:
	}

	share, isLast := allowance.UpperHalf, c.tally.used()+1 >= c.limits.attempts
	if isLast {
		share = c.lastRetryShare()
	}
	answer := allowance.Granted
	if c.history.nextPrice.needsToken() {
		var step Step
		if step, answer = c.askForToken(share, now); answer == allowance.Wait {
			return step
		}
	}
	if answer == allowance.Granted {
		return c.send(attempt{start: at, price: c.history.nextPrice}, c.retryEnd())
	}

	if c.history.collects && c.mustPause() {
		c.history.collects = false
		return c.afterWait(now) // With no token, it takes its turn at the gate like any other.
	}

	// There is no token and none to wait for, so this attempt is skipped. The call waits for its next one, if it
	// has one: by then other calls may have succeeded and earned some.
	c.Release()
	c.tally.skipped++
	v := escalate(ReasonThrottled)
	if !isLast {
		v = c.fit(verdict{decision: Retry, reason: ReasonNoToken, delay: c.backoff(c.tally.used(), at)}, now)
	}
	return c.follow(attempt{number: c.tally.used()}, v, now)
}

// mayHedge reports whether a hedge that is due may be sent, and takes its token if so.
func (c *Call) mayHedge(now time.Time) bool {
	return c.responded == 0 && !c.retrier.retriesOff() && !c.mustPause() &&
		c.ctx.Err() == nil && c.timeLeft(now.Sub(c.start)) > 0 && c.retrier.allowance.Failures.TakeSpare(now)
}

// beginAsRetry is the first step of a call that a loop outside the driver is making as a retry: see Request.After. The
// call counts that loop's earlier attempts as its own, and may make one more. The loop has already waited for its own
// back-off, so the call waits only for what is left of the server's hint.
func (c *Call) beginAsRetry(now time.Time) Step {
	f, h := *c.after, &c.history
	f.report = new(health.Report)
	c.after = nil
	c.planDeadlines()
	earlier := max(f.Pushback.Spent, 1)
	c.tally.made, c.tally.started, c.limits.attempts = earlier, earlier, earlier+1
	h.err, h.kind, h.maybeSent = cmp.Or(f.Err, errUnexplained), retryableError, !f.NeverSent
	h.reading = health.Read(health.Facts{Retryable: true, NeverSent: f.NeverSent, RefusalCode: fault.IsRefusal(unwrapOwn(f.Err))})
	h.forbidden = c.forbids(&f)
	if !f.NeverSent {
		h.nextPrice, h.refusal = priceAfter(&f, h.reading), h.lastRefusal()
	}
	c.schedule.hintEnd, f.Pushback.Hinted = f.Pushback.Hint, true

	v := c.mayRetry(&f, now)
	if v.decision != Retry {
		return c.follow(attempt{number: earlier + 1}, v, now)
	}
	c.schedule.nextAttempt, c.waited = v.delay, v.delay
	return c.afterWait(now)
}

// priceAfter returns what a retry costs after a failure that reached a server in time.
func priceAfter(f *Failure, reading health.Reading) price {
	// A server that refuses work is in control of its load, so a retry that it then accepts has done it no harm.
	if reading != health.Refused && !f.allPushback().Hinted && (f.Overloaded || overloaded(f.Err)) {
		return tokenForfeited
	}
	return tokenRefundable
}

// payer returns the bucket that the next retry pays from.
func (c *Call) payer() *allowance.Bucket { return c.retrier.allowance.After(c.history.refusal != nil) }

// lastRetryShare returns the part of the allowance that the call's last retry may use. Earlier retries
// leave the lower half alone, since the call has another chance if they are skipped.
func (c *Call) lastRetryShare() allowance.Share {
	if c.budget.Criticality == Low {
		return allowance.UpperHalf
	}
	return allowance.Whole
}

// timeLeft returns how long retries may still go on.
func (c *Call) timeLeft(at time.Duration) time.Duration {
	return max(min(c.schedule.totalEnd, c.retryEnd()), at) - at
}

// retryEnd returns when retries must be over. The limit that an HTTP handler sets is read each time, since it
// lapses once the handler has answered.
func (c *Call) retryEnd() time.Duration {
	if by, ok := c.run.AnswerBy(); ok {
		return min(c.schedule.retryEnd, by.Sub(c.start))
	}
	return c.schedule.retryEnd
}
