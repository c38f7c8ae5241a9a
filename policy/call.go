package policy

import (
	"context"
	"errors"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/health/pause"
	"github.com/retrybudget/retrybudget/internal/run/first"
	"github.com/retrybudget/retrybudget/internal/run/layer"
)

// A Call is the state machine of one call. It reads no clock and never sleeps: its driver takes each
// [Step] and tells it the time. It is not safe for concurrent use.
type Call struct {
	retrier *Retrier
	ctx     context.Context
	// run is the handler or the Do that the call is made in, or nil.
	run *layer.Run
	// These two are for a Do or a Keep. hazard is RepeatsAlways if the budget is Unsafe or Confirmed. The function then
	// counts as a write that must not be repeated, so no handler or Do around it may run again. inner is what the
	// function's latest run shares with the calls inside it.
	hazard layer.Hazard
	inner  *layer.Loop
	budget *Budget
	method string
	start  time.Time

	limits   limits
	mode     mode
	schedule schedule
	tally    tally
	history  history
	holds    holds
	// mark is the dependency's count of answers when the call began, or last resumed. The circuit breaker compares it
	// with the present count, to see whether any call has had an answer since.
	mark pause.Mark
	// wakes is Request.Wakes, and after is Request.After until the first step.
	wakes bool
	after *Failure
	// responded is the id of the attempt that last gave the caller a response, or zero.
	responded int
	// credited is the id of the attempt that last counted as a success for the dependency, or zero.
	credited int

	// notes are written by our own engine.
	notes first.Notes
	// countedLate is set once an observed call has been reported as ChangeTimeout.
	countedLate bool

	done   bool
	result error

	// These are kept only for the records.
	waited time.Duration
	// firstResponse is how long the attempt that was last credited took to get that far.
	firstResponse time.Duration
	correlationID string
}

// Begin starts a call. Its first step is [Call.Next].
func (r *Retrier) Begin(ctx context.Context, req Request, now time.Time) *Call {
	// Begin is short enough to be inlined, which lets a Call live on its driver's stack.
	c := new(Call)
	c.begin(ctx, r, req, now)
	return c
}

func (c *Call) begin(ctx context.Context, r *Retrier, req Request, now time.Time) {
	c.retrier, c.ctx, c.run, c.start, c.wakes = r, ctx, layer.From(ctx), now, req.Wakes
	c.adopt(req)
	if req.Path != "" {
		req.Method = c.budget.Method
	}
	c.method = req.Method
	c.mark = r.gate.Mark()
	c.run.AtGate(r.gate).NoteCall()
	r.warnIfUnmet(ctx, c.budget, req)
	if req.After != nil && !c.budget.Observe {
		c.after = req.After
		return
	}
	if b := c.budget; req.Concurrent && !b.Observe && b.HedgeAfter > 0 && b.Safety == Idempotent && c.limits.attempts > 1 && !c.run.BeneathRetry() {
		c.mode = hedged
	}
}

// adopt gives the call the budget that is in force now.
func (c *Call) adopt(req Request) {
	c.adoptBudget(c.retrier.set.Load().lookupRequest(callPathOf(c.ctx), req), req)
}

func (c *Call) adoptBudget(b *Budget, req Request) {
	c.budget, c.limits = b, limits{
		attempts: lower(min(b.MaxAttempts, c.retrier.ceiling), req.MaxAttempts),
		total:    lower(b.Total, req.Total),
		timeout:  lower(b.AttemptTimeout, req.AttemptTimeout),
	}
}

func lower[T int | time.Duration](limit, asked T) T {
	if asked > 0 {
		return min(limit, asked)
	}
	return limit
}

// Budget returns the call's budget as [Set.Lookup] does, with what the Request and the environment
// lowered. HedgeAfter is zero unless the call is hedged.
func (c *Call) Budget() Budget {
	b := *c.budget
	b.MaxAttempts, b.Total, b.AttemptTimeout = c.limits.attempts, c.limits.total, c.limits.timeout
	if c.mode != hedged {
		b.HedgeAfter = 0
	}
	return b
}

// Next returns the step that is due. Call it first, and after each Wait; a hedged call also needs it
// after each Send, to learn when the next attempt is due. Calling it early is harmless.
func (c *Call) Next(now time.Time) Step {
	switch at := now.Sub(c.start); {
	case c.done:
		return Step{Action: Done, Err: c.result}
	case c.after != nil:
		return c.beginAsRetry(now)
	case c.tally.started == 0:
		firstEnd := c.planDeadlines()
		if c.budget.Observe {
			return c.send(attempt{start: at}, firstEnd)
		}
		if step, how := c.passGate(now); how == held {
			return step
		}
		return c.send(attempt{start: at}, firstEnd)
	case c.tally.running == 0:
		return c.afterWait(now)
	case at < c.schedule.nextAttempt:
		return Step{Action: Wait, Delay: c.schedule.nextAttempt - at}
	case c.mayHedge(now):
		return c.send(attempt{start: at, hedge: true, price: tokenForfeited}, c.retryEnd())
	default:
		// A hedge that is refused uses up no attempt, so the running one can still be retried.
		c.mode, c.schedule.nextAttempt = oneAtATime, clock.Never
		return Step{Action: Wait, Delay: clock.Never}
	}
}

// planDeadlines fills in the schedule, and returns when the first attempt must end at the latest.
func (c *Call) planDeadlines() (firstEnd time.Duration) {
	s := &c.schedule
	s.totalEnd, s.callerEnd, s.retryEnd = c.limits.total, clock.Never, clock.Never
	deadline, ok := c.ctx.Deadline()
	if !ok {
		return clock.Never
	}
	s.callerEnd = timeToDeadline(c.ctx, c.start)
	s.retryEnd = s.callerEnd
	if by, ok := c.run.RetryBy(deadline); ok {
		s.retryEnd = min(s.callerEnd, by.Sub(c.start))
		// With retries off, the caller must hear "do not retry" before it times out and retries.
		if c.retrier.retriesOff() {
			// Give the first attempt at least half the remaining time. Otherwise a deadline shorter than
			// the reserve would expire it before it is sent.
			return max(s.retryEnd, s.callerEnd/2)
		}
	}
	return s.callerEnd
}

// timeToDeadline returns clock.Never for a context that has none.
func timeToDeadline(ctx context.Context, now time.Time) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return max(deadline.Sub(now), 0)
	}
	return clock.Never
}

// send returns the step for attempt a, which ends at its timeout, at the end of Total, or at latestEnd.
func (c *Call) send(a attempt, latestEnd time.Duration) Step {
	previous := c.tally.made
	c.tally.made++
	c.tally.started++
	c.tally.running++
	a.id, a.number = c.tally.started, c.tally.used()
	a.end = min(clock.Add(a.start, c.limits.timeout), c.schedule.totalEnd, latestEnd)
	if c.mode == kept {
		a.end = clock.Never
	} else if c.budget.Observe {
		a.end = c.schedule.callerEnd
	}
	c.schedule.nextAttempt = clock.Never
	if c.mode == hedged && c.tally.used() < c.limits.attempts {
		c.schedule.nextAttempt = clock.Add(a.start, c.budget.HedgeAfter)
	}
	return Step{Action: Send, Previous: previous, Deadline: c.start.Add(a.end), attempt: a}
}

// Report takes the result of the attempt that a Send step asked for, and returns Wait or Done.
// Report each attempt once, also those that a hedged call's end cut short. A driver that knows more
// about a failure than its error calls [Call.Fail] instead.
func (c *Call) Report(sent Step, err error, now time.Time) Step {
	if err != nil {
		return c.Fail(sent, Failure{Err: err}, now)
	}
	if c.tally.running--; c.done {
		return c.superseded(c.ended(sent, now), nil, now)
	}
	c.responded = sent.attempt.id
	c.Established(sent, now)
	c.done = true
	c.Release()
	a := c.ended(sent, now)
	c.record(a, stop(ReasonOK), nil, now)
	c.recordEnd(a, stop(ReasonOK), nil, now)
	return Step{Action: Done}
}

// ended returns the attempt of a Send step that is being reported.
func (c *Call) ended(sent Step, now time.Time) attempt {
	a := sent.reported()
	if a.took = now.Sub(c.start) - a.start; c.credited == a.id {
		a.took = c.firstResponse
	}
	return a
}

// Fail is [Call.Report] for an attempt that failed, with all that the driver knows about it.
func (c *Call) Fail(sent Step, f Failure, now time.Time) Step {
	a := c.ended(sent, now)
	f = f.normalized()
	f.Idle = max(min(f.Idle, now.Sub(c.start)-a.start), 0)
	// A hedged call is decided once one attempt has responded, though that one is still running.
	if c.tally.running--; c.done || c.tally.running > 0 && c.responded != 0 && c.responded != a.id {
		return c.superseded(a, f.Err, now)
	}
	wasProbe := c.holds.ticket != nil
	c.remember(a, &f, now)
	if f.Committed == "" && c.responded == a.id {
		f.Committed = ReasonCommitted
	}
	if c.budget.Observe {
		return c.endObserved(a, &f, now)
	}
	c.relieve(a, &f, wasProbe, now)
	return c.follow(a, c.decide(&f, now), now)
}

// superseded records an attempt that lost to another of a hedged call.
func (c *Call) superseded(a attempt, err error, now time.Time) Step {
	c.record(a, stop(ReasonSuperseded), err, now)
	if !c.done {
		return Step{Action: Wait, Delay: clock.Never}
	}
	return Step{Action: Done, Err: c.result}
}

// follow records the verdict on an attempt that failed or was skipped, and returns the step for it.
func (c *Call) follow(a attempt, v verdict, now time.Time) Step {
	c.history.attempt = a
	if v.decision != Retry {
		c.record(a, v, c.history.err, now)
		return c.giveUp(v, interruption{}, now)
	}
	at, step := now.Sub(c.start), Step{Action: Wait, Delay: v.delay}
	c.schedule.nextAttempt = clock.Add(at, v.delay)
	if v.reason == ReasonHedged {
		v.delay = 0 // The call waits for another attempt to end, and the record should not show that as a delay.
	}
	if c.tally.running == 0 {
		c.waited += v.delay
		// Keep a tenth of the time for one more attempt, so that the caller gets the dial error and not a timeout.
		// A call that is about to pause waits at the gate instead.
		if !c.mustPause() {
			step.ConnectWait = min(connectWait, (c.timeLeft(at)-v.delay)/10*9)
		}
	}
	c.record(a, v, c.history.err, now)
	return step
}

// Retryable reports whether the last failure that needed a decision was retryable, even if something else
// kept it from being retried. A driver can judge a server's health by it.
func (c *Call) Retryable() bool { return c.history.kind.retryable() }

// Responded says that an attempt has given the caller a response. It counts as a success for the
// allowance. If it fails after all, the call is Done, unless Failure.Resume lets it go on. A stream calls
// it on its first response, since its Report may be hours away. Others need not.
func (c *Call) Responded(sent Step) {
	c.responded = sent.attempt.id
	c.Established(sent, c.start.Add(sent.attempt.start))
}

// Established says that a stream's attempt has stayed open long enough to show that its server is there,
// though it has nothing to say. Like [Call.Responded] it counts as a success, so that other calls do not wait
// for this one. But the attempt can still be retried.
func (c *Call) Established(sent Step, now time.Time) {
	if a := sent.reported(); c.credited != a.id {
		c.credited, c.firstResponse = a.id, now.Sub(c.start)-a.start
		if c.budget.Observe {
			c.countIfLate(now)
		}
		if c.history.refusal != nil {
			c.retrier.refusals.Rescued(c.history.refusal, now)
		}
		c.retrier.noteSuccess(a.peer, c.start.Add(a.start), c.timeForAnswer(a), now)
		// The refund is judged only now, since a peer that has just answered is no longer taken for dead.
		c.retrier.allowance.Succeeded(c.refundFor(a))
		c.closeClaim()
		c.tellGateOfAnswer(now)
	}
}

// awaited reports whether other calls may be waiting for the result of the running attempt. That is so if it follows a
// pause, since it may be the probe, or a failure, since it may hold a token that a success would give back.
func (c *Call) awaited() bool { return c.holds.ticket != nil || c.tally.started > 1 }

// Abort ends the call as if its context had been cancelled with cause, and returns Done. Call it in
// place of Next if a wait has become pointless, say because the connection was closed.
func (c *Call) Abort(cause error, now time.Time) Step {
	switch {
	case c.done:
	case c.history.err == nil:
		c.done, c.result = true, errors.Join(context.Canceled, cause)
		c.Release()
	default:
		c.giveUp(stop(ReasonCanceled), interruption{context.Canceled, cause}, now)
	}
	return Step{Action: Done, Err: c.result}
}
