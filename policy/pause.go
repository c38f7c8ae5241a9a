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

// This file holds the two waits that depend on other calls.
//
// The first is a pause. The "gate" (package pause) is the dependency's circuit breaker. While the dependency is down, a
// call that has a MaxPause waits at the gate instead of failing, and one call at a time is sent as a probe.
//
// The second is the wait of a retry that found no token, while another retry may still succeed and give one back.

// pollEvery is how often a call looks again if its driver cannot be woken.
const pollEvery = 50 * time.Millisecond

// probesPerDeadline is how many probes should fit within the deadline of a call that is waiting for them. For example,
// a call with a deadline of 2 s may probe 100 ms after the last probe, instead of a second after it.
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
	// keep is how much time the call saves for the attempt itself when it waits for a token. It is set at the first
	// such wait, since halving the time left at every wait would leave the attempt almost none.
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

// wakeable returns a Wait step, and a function that another call can use to end that wait early. If the driver does not
// heed Step.Wake, wake is nil and the step lasts for pollEvery.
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

// mustPause reports whether the dependency is down and the call's budget says to wait for it. A call does not pause if
// it is part of a probe, as when the probe is a Do whose function makes the call. The gate is waiting for that probe's
// result, so each would wait for the other.
func (c *Call) mustPause() bool {
	gate := c.retrier.gate
	return c.budget.MaxPause > 0 && gate.Closed() && !c.run.AtGate(gate).LetThrough()
}

// A passage says whether the gate let a call send its attempt, and how.
type passage uint8

const (
	// held means that the call may not send: it must go on waiting, or it has ended.
	held passage = iota
	// unhindered is for a call that did not pause, or that no other call was waiting for.
	unhindered
	// inTurn is for a probe that others wait for, and for a call that was released after an outage.
	inTurn
)

// passGate asks the circuit breaker whether the call may send, and begins or continues a pause if not. The call asks
// before each attempt except a hedge. If the call is held, step is what it must do instead.
func (c *Call) passGate(now time.Time) (step Step, how passage) {
	h, at := &c.holds, now.Sub(c.start)
	if h.kind != inPause && !c.beginPause(at, now) {
		return Step{}, unhindered
	}
	// If no other call has come to the gate, this one waits for at most half its time, so that its attempt has the
	// other half.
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
	// Calls go on pausing after the dependency has recovered, until a probe finds that out. A call with a near deadline
	// could run out of time in the second between two probes, so it probes sooner.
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

// askForToken asks the allowance for the next retry's token. The step is of use only if the answer is allowance.Wait,
// which means that there is no token now but another retry may give one back.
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
