package policy

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/health/pause"
)

// This file holds what a call's attempts tell the gate about the dependency being down or back.

// tellGateOfFailure takes in the reading of attempt a, which c.history holds.
func (c *Call) tellGateOfFailure(a attempt, f *Failure, now time.Time) {
	switch reading := c.history.reading; {
	case c.credited == a.id:
		// This is a stream that did find the dependency there.
	case c.inner.CalledDependency():
		// The calls inside a Do or a Keep have spoken for themselves.
	case reading.ServerInTrouble():
		c.countTowardsOutage(a, f.Err, now)
	case reading.ServerIsThere():
		c.tellGateOfAnswer(now)
	case reading == health.Closed:
		// Each waiting Do must run to find out that the connection is closed, and none would reach the server.
		c.ticket().Withdraw()
	}
	c.leaveGate()
}

func (c *Call) countTowardsOutage(a attempt, err error, now time.Time) {
	r, dependency := c.retrier, c.budget.Dependency
	failure := pause.Failure{Err: err, Began: c.start.Add(a.start), CallBegan: c.mark, ForRetry: c.run.BeneathRetry()}
	wentDown := r.gate.Failed(c.ticket(), failure, now, func(since time.Time) pause.OnBack {
		return func(ctx context.Context, at time.Time) {
			r.announce(ctx, DependencyChange{Dependency: dependency, DownFor: max(at.Sub(since), 0)})
		}
	})
	if wentDown {
		r.announce(c.ctx, DependencyChange{Dependency: dependency, Down: true})
	}
}

// tellGateOfAnswer ends an outage, since an attempt has found the dependency there.
func (c *Call) tellGateOfAnswer(now time.Time) {
	if !c.inner.CalledDependency() {
		c.retrier.tellGateOfAnswer(c.ctx, c.ticket(), now)
	}
	c.leaveGate()
}

func (r *Retrier) tellGateOfAnswer(ctx context.Context, ticket *pause.Ticket, now time.Time) {
	if onBack := r.gate.Answered(ticket); onBack != nil {
		onBack(ctx, now)
	}
}

// ticket returns the one that the call's attempt was let through on, or nil. It may be that of a Do around the call.
func (c *Call) ticket() *pause.Ticket {
	return cmp.Or(c.holds.ticket, c.run.AtGate(&c.retrier.gate).Ticket())
}

func (c *Call) leaveGate() {
	c.holds.ticket.Leave()
	c.holds.ticket = nil
}

func (r *Retrier) announce(ctx context.Context, change DependencyChange) {
	if name := slog.String("dependency", change.Dependency); change.Down {
		r.Logger().LogAttrs(ctx, slog.LevelWarn, "dependency is down", name)
	} else {
		r.Logger().LogAttrs(ctx, slog.LevelInfo, "dependency is back", name, slog.Int64("downMs", change.DownFor.Milliseconds()))
	}
	for _, o := range r.observers {
		if o.OnDependency != nil {
			o.OnDependency(ctx, change)
		}
	}
}
