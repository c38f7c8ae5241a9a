package policy

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/health/pause"
)

// This file reports the results of a call's attempts to the gate, which is the dependency's circuit breaker.

// tellGateOfFailure takes in the reading of attempt a, which c.history holds.
func (c *Call) tellGateOfFailure(a attempt, f *Failure, now time.Time) {
	switch reading := c.history.reading; {
	case c.credited == a.id:
		// This is a stream that was already counted as a success, so its later failure is no sign of an outage.
	case c.inner.CalledDependency():
		// The calls inside this Do or Keep have reported their own results, which must not be counted twice.
	case reading.ServerInTrouble():
		c.countTowardsOutage(a, f.Err, now)
	case reading.ServerIsThere():
		c.tellGateOfAnswer(now)
	case reading == health.Closed:
		// The program has closed the connection. Each waiting Do must run to find that out, and none of them can reach
		// the server, so the gate need not space them out as it does probes.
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
	return cmp.Or(c.holds.ticket, c.run.AtGate(c.retrier.gate).Ticket())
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
