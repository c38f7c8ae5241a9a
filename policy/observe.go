package policy

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/clock"
)

// This file holds what a call does under Budget.Observe. It makes one attempt with no timeout, and asks the rules of
// decide.go what they would have done. What it learns of the dependency's health is real, but it takes no tokens.

// countIfLate is called when an observed call has its answer.
func (c *Call) countIfLate(now time.Time) {
	if c.mode != kept && now.Sub(c.start) > c.cutOffAt(c.notes.Idle) {
		c.countChange(ChangeTimeout)
	}
}

// cutOffAt returns when the policy would have ended the latest attempt. idle is the time that did not count.
func (c *Call) cutOffAt(idle time.Duration) time.Duration {
	return clock.Add(min(clock.Add(c.notes.Began, c.limits.timeout), c.limits.total), idle)
}

// endObserved ends an observed call with the error that its attempt a got.
func (c *Call) endObserved(a attempt, f *Failure, now time.Time) Step {
	if !c.notes.IsOuterRetry && c.wouldRetry(*f, false, now) {
		c.countChange(ChangeRetry)
	}
	c.run.Pushback().Add(f.beneath, now) // The calls inside a Do may be enforced.
	c.done, c.result, c.history.attempt = true, f.Err, a
	c.record(a, stop(ReasonObserving), f.Err, now)
	c.recordEnd(a, stop(ReasonObserving), f.Err, now)
	return Step{Action: Done, Err: f.Err}
}

var errWouldTimeOut = status.Error(codes.DeadlineExceeded, "the attempt would have timed out")

// wouldRetry reports whether enforcing would have followed the failure f with another attempt, given a token.
// hung says that another layer's timeout ended the attempt, so that without that layer it would have gone on.
func (c *Call) wouldRetry(f Failure, hung bool, now time.Time) bool {
	enforced, at := *c, now.Sub(c.start)
	cutOff := c.cutOffAt(f.Idle)
	timesOut := (hung || at >= cutOff) && c.mode != kept && f.Committed == ""
	switch {
	case timesOut:
		// Whatever the server said later would not have been heard.
		at = cutOff
		f = Failure{Err: errWouldTimeOut, NeverSent: f.NeverSent, Deduplicated: f.Deduplicated, Unrepeatable: f.Unrepeatable, Idle: f.Idle}.normalized()
	case errors.Is(c.ctx.Err(), context.Canceled):
		return false
	}
	if !c.retrier.retryable(c.budget, &f, timesOut) {
		return false
	}
	if hung && at >= c.schedule.callerEnd && now.Sub(c.start) >= c.schedule.callerEnd {
		// The other layer is outside this one, and its timeout was the call's deadline.
		enforced.schedule.callerEnd, enforced.schedule.retryEnd = clock.Never, clock.Never
	}
	enforced.history = history{kind: retryableError, othersWell: c.history.othersWell}
	enforced.history.forbidden = enforced.forbids(&f)
	pushback := f.allPushback()
	enforced.tally.made = c.notes.Earlier + max(pushback.Spent, 1)
	enforced.schedule.totalEnd, enforced.schedule.hintEnd = clock.Add(c.limits.total, f.Idle), clock.Add(at, pushback.Hint)
	// A watch goes on from its cursor with its time renewed, however long it has run.
	if f.Resume != nil {
		f.Committed, enforced.schedule.totalEnd = "", clock.Add(at, c.limits.total)
	}
	return enforced.mayRetry(&f, c.start.Add(at)).decision == Retry
}

// countChange reports a change, once for each call. A stream may be late for several of its messages.
func (c *Call) countChange(change Change) {
	if change == ChangeTimeout && c.countedLate {
		return
	}
	c.countedLate = c.countedLate || change == ChangeTimeout
	for _, o := range c.retrier.observers {
		if o.OnObserved != nil {
			o.OnObserved(c.ctx, Observation{Dependency: c.budget.Dependency, Method: c.method, Change: change})
		}
	}
}
