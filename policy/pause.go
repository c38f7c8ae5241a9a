package policy

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/health/allowance"
	"github.com/retrybudget/retrybudget/internal/health/pause"
	"github.com/retrybudget/retrybudget/internal/wire/match"
)

// This file holds the two waits that depend on other calls: a pause while the dependency is down, and a
// retry's wait for a token that another retry may give back.

// pollEvery is how often a call looks again if its driver cannot be woken.
const pollEvery = 50 * time.Millisecond

// probesPerDeadline is how many probes should fit within the deadline of a call that is waiting for them.
const probesPerDeadline = 20

// holds is what a call has in the queues that it shares with other calls.
type holds struct {
	// ticket is the call's place at the gate, from the start of a pause until the result of the attempt after it.
	ticket *pause.Ticket
	// claim is the call's request for a token, and then the token, until it is refunded or lost.
	claim *allowance.Claim
	// waker ends the Wake of the last Wait step. It is a pointer so that a Call stays comparable.
	waker *context.CancelFunc

	// The wait that is under way began at since, and is over by end.
	kind       waitKind
	since, end time.Duration
	// paused is the length of the call's earlier pauses together.
	paused time.Duration
	// keep is the time that waits for a token leave for the attempt. The first of them settles it.
	keep time.Duration
}

type waitKind uint8

const (
	notWaiting waitKind = iota
	inPause
	forToken
)

// Release gives up the call's places in the queues that it shares with other calls. Done has that effect too.
// Defer it, so that a panic in an attempt or a hook does not leave other calls waiting for this one.
func (c *Call) Release() {
	c.leaveGate()
	c.closeClaim()
	c.stopWaking()
}

func (c *Call) stopWaking() {
	if h := &c.holds; h.waker != nil {
		(*h.waker)()
		h.waker = nil
	}
}

// wakeable returns a Wait step that wake ends early. wake is nil if the driver does not heed Step.Wake.
func (c *Call) wakeable() (step Step, wake func()) {
	c.stopWaking()
	if !c.wakes {
		return Step{Action: Wait, Delay: pollEvery}, nil
	}
	ctx, cancel := context.WithCancel(c.ctx)
	c.holds.waker = &cancel
	return Step{Action: Wait, Delay: clock.Never, Wake: ctx}, cancel
}

func (c *Call) beginWait(kind waitKind, at, longest time.Duration) {
	c.holds.kind, c.holds.since, c.holds.end = kind, at, at+longest
}

func (c *Call) endWait(at time.Duration) {
	h := &c.holds
	switch h.kind {
	case notWaiting:
		return
	case inPause:
		h.paused += at - h.since
	case forToken:
	}
	c.waited += at - h.since
	h.kind = notWaiting
	c.stopWaking()
}

// mustPause reports whether the dependency is down and the call is one that waits for it. A call made inside
// a probe does not, since it would be waiting for itself.
func (c *Call) mustPause() bool {
	gate := &c.retrier.gate
	return c.budget.MaxPause > 0 && gate.Closed() && !c.run.AtGate(gate).LetThrough()
}

// A passage is how a call came through the gate.
type passage uint8

const (
	// held means that it has not: it must wait, or it has ended.
	held passage = iota
	// unhindered is for a call that did not pause, or that no other call was waiting for.
	unhindered
	// inTurn is for a probe that others wait for, and for a call that was released after an outage.
	inTurn
)

// passGate is asked before each attempt but a hedge. If the call is held, step is what it must do instead.
func (c *Call) passGate(now time.Time) (step Step, how passage) {
	h, at := &c.holds, now.Sub(c.start)
	if h.kind != inPause && !c.beginPause(at, now) {
		return Step{}, unhindered
	}
	// A call that is alone keeps at least half its time for the attempt.
	urge, urgentAt := pause.Patient, min(h.end, h.since+c.timeLeft(h.since)/2)
	switch {
	case at >= h.end:
		urge = pause.GoIfAloneOrOpen
	case at >= urgentAt:
		urge, urgentAt = pause.GoIfAlone, h.end
	}
	step, wake := c.wakeable()
	answer := h.ticket.Ask(urge, wake, now)
	if c.tally.started == 0 {
		c.history.err, c.history.kind, c.history.reading = answer.Err, retryableError, health.Failed
	}

	switch err := c.ctx.Err(); {
	case errors.Is(err, context.Canceled):
		return c.giveUp(stop(ReasonCanceled), interruption{err: err}, now), held
	case err != nil || at >= c.schedule.callerEnd:
		return c.outlasted(interruption{err: context.DeadlineExceeded}, now), held
	case at >= c.schedule.totalEnd, !answer.Go && at >= h.end, c.tally.started > 0 && c.timeLeft(at) == 0:
		return c.outlasted(interruption{}, now), held
	case !answer.Go:
		step.Delay = min(step.Delay, answer.AskIn, urgentAt-at)
		return step, held
	}
	c.endWait(at)
	if answer.Alone {
		return Step{}, unhindered
	}
	return Step{}, inTurn
}

// beginPause takes a place at the gate, if the call must.
func (c *Call) beginPause(at time.Duration, now time.Time) bool {
	h := &c.holds
	if h.ticket != nil || c.history.collects || !c.mustPause() {
		return false
	}
	longest := min(max(c.budget.MaxPause-h.paused, 0), c.timeLeft(at))
	terms := pause.Terms{Rank: c.rank(at), Spacing: mostSpacing, Timeout: c.limits.timeout, Polls: !c.wakes}
	// A retry adds to the load on a server that is down, so it probes at the slowest pace.
	if c.tally.made == 0 {
		terms.Spacing = c.budget.spacing()
	}
	// Calls go on pausing until a probe has found the dependency back. Those with near deadlines cannot spare a second.
	terms.Spacing = min(terms.Spacing, max(c.schedule.callerEnd/probesPerDeadline, leastSpacing))
	if h.ticket = c.retrier.gate.Join(terms, now); h.ticket == nil {
		return false
	}
	c.endWait(at)
	c.closeClaim()
	c.beginWait(inPause, at, longest)
	return true
}

func (c *Call) rank(at time.Duration) pause.Rank {
	switch {
	case c.schedule.callerEnd-at < c.limits.timeout:
		return pause.Hurried
	case c.tally.used()+1 >= c.limits.attempts, c.run.BeneathRetry(), match.Repeats(c.budget.Safety, false):
		return pause.LastChance
	case c.tally.made > 0:
		return pause.Retry
	default:
		return pause.FirstAttempt
	}
}

// outlasted ends a call whose pause has run out. The attempt that it waited to make is recorded as skipped.
func (c *Call) outlasted(interrupted interruption, now time.Time) Step {
	c.endWait(now.Sub(c.start))
	c.Release()
	c.tally.skipped++
	c.history.attempt = attempt{number: c.tally.used()}
	c.record(c.history.attempt, escalate(ReasonDependencyDown), c.history.err, now)
	return c.giveUp(escalate(ReasonDependencyDown), interrupted, now)
}

// askForToken returns a Wait step if the answer is to wait.
func (c *Call) askForToken(share allowance.Share, now time.Time) (Step, allowance.Ruling) {
	h, at := &c.holds, now.Sub(c.start)
	if h.kind != forToken {
		c.closeClaim()
		h.claim = c.payer().Claim(share, c.history.nextPrice.refundable())
		// Stop waiting while there is still time for a whole attempt, or half the time if that is less.
		h.keep = cmp.Or(h.keep, min(c.limits.timeout, c.timeLeft(at)/2))
		c.beginWait(forToken, at, max(c.timeLeft(at)-h.keep, 0))
	}
	step, wake := c.wakeable()
	answer := h.claim.Ask(now, at < h.end, wake)
	if answer != allowance.Wait {
		c.endWait(at)
	}
	step.Delay = min(step.Delay, h.end-at)
	return step, answer
}

func (c *Call) closeClaim() {
	c.holds.claim.Close()
	c.holds.claim = nil
}
