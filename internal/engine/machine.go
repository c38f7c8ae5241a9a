package engine

import (
	"context"
	"net"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/run/first"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/policy"
)

// This file drives policy's state machine, which a call builds only when it needs one. Package first says why.

// inPolicy is implemented in policy/shortway.go and policy/forengine.go.
var inPolicy = first.Way.(interface {
	Begin(context.Context, *policy.Retrier, *layer.Run, policy.Request, time.Time) (*policy.Budget, first.Attempt)
	Succeeded(context.Context, *policy.Retrier, *policy.Budget, first.Attempt, net.Addr, time.Time)
	Lengthen(context.Context, *policy.Retrier, *policy.Budget, first.Attempt, string) (*policy.Call, policy.Step)
	WithOwnGate(*policy.Retrier) *policy.Retrier
	AllowanceLevel(*policy.Retrier) float64
	Notes(*policy.Call) *first.Notes
	Observing(*policy.Retrier) bool
	WouldRetry(c *policy.Call, f policy.Failure, hung bool, now time.Time) bool
	Count(*policy.Call, policy.Change)
})

// AllowanceLevel returns how full r's allowance is now, from 0 to 1.
func AllowanceLevel(r *policy.Retrier) float64 { return inPolicy.AllowanceLevel(r) }

// WithOwnGate returns a Retrier that shares all with r but the circuit breaker.
func WithOwnGate(r *policy.Retrier) *policy.Retrier { return inPolicy.WithOwnGate(r) }

// beginMachine settles the call's budget. It takes the short way if policy allows that.
func (c *Driver) beginMachine(req policy.Request, now time.Time) {
	if c.budget, c.first = inPolicy.Begin(c.ctx, c.retrier, c.run, req, now); c.budget == nil {
		req.Wakes = true
		// The two share one allocation.
		long := &struct {
			machine policy.Call
			budget  policy.Budget
		}{machine: *c.retrier.Begin(c.ctx, req, now)}
		long.budget = long.machine.Budget()
		c.machine, c.budget = &long.machine, &long.budget
	}
}

// Next is [policy.Call.Next]. On the short way it is asked only for the first step, which is always to send.
func (c *Driver) Next(now time.Time) policy.Step {
	if c.machine == nil {
		return policy.Step{Action: policy.Send, Deadline: c.first.Start.Add(c.first.Allowed)}
	}
	return c.machine.Next(now)
}

// succeed is [policy.Call.Report] for a success.
func (c *Driver) succeed(sent *policy.Step, now time.Time) policy.Step {
	if c.machine == nil {
		inPolicy.Succeeded(c.ctx, c.retrier, c.budget, c.first, sent.Peer, now)
		return policy.Step{Action: policy.Done}
	}
	return c.machine.Report(*sent, nil, now)
}

// fail is [policy.Call.Fail]. This is where the short way ends.
func (c *Driver) fail(sent policy.Step, f policy.Failure, now time.Time) policy.Step {
	if peer := sent.Peer; c.machine == nil {
		c.machine, sent = inPolicy.Lengthen(c.ctx, c.retrier, c.budget, c.first, c.method)
		sent.Peer = peer
	}
	return c.machine.Fail(sent, f, now)
}

// establish is [policy.Call.Established], and with responded also [policy.Call.Responded].
func (c *Driver) establish(sent policy.Step, responded bool) {
	if c.machine == nil {
		inPolicy.Succeeded(c.ctx, c.retrier, c.budget, c.first, sent.Peer, clock.NowAfter(c.first.Start))
		c.first.Established, c.first.Responded = true, c.first.Responded || responded
	} else if c.machine.Established(sent, time.Now()); responded {
		c.machine.Responded(sent)
	}
	if k := c.Keeper(); k != nil {
		k.OnAnswer()
	}
}

// Release is [policy.Call.Release]. A call on the short way holds no place in any queue.
func (c *Driver) Release() {
	if c.machine != nil {
		c.machine.Release()
	}
}

// AfterWait returns the step that follows a wait. err is the result of [Transport.Wait].
func (c *Driver) AfterWait(err error, now time.Time) policy.Step {
	if err != nil {
		return c.machine.Abort(err, now)
	}
	return c.machine.Next(now)
}
