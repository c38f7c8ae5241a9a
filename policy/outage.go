package policy

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/engine/pause"
)

// This file holds what a call's attempts tell the gate about the dependency being down or back.

// tellGateOfFailure takes in the failure of attempt a, which c.history has classified.
func (c *Call) tellGateOfFailure(a attempt, f *Failure, now time.Time) {
	// A healthy server can miss a deadline that is far shorter than the budget's.
	hurried := c.history.kind == timedOut && a.end-a.start < min(c.limits.timeout/10, time.Second)
	switch {
	case f.Dropped, hurried, errors.Is(c.ctx.Err(), context.Canceled):
		// The failure is the client's own doing.
	case c.credited == a.id:
		// This is a stream that did find the dependency there.
	case c.inner.CalledDependency():
		// The calls inside a Do or a Keep have spoken for themselves.
	case c.history.kind.retryable():
		c.countTowardsOutage(a, f.Err, now)
	case !f.NeverSent && !f.Unanswered:
		c.tellGateOfAnswer(now)
	case status.Code(f.Err) == codes.Canceled:
		// The connection is closed. Each waiting Do must run to find that out, and none would reach the server.
		c.ticket().Withdraw()
	}
	c.leaveGate()
}

func (c *Call) countTowardsOutage(a attempt, err error, now time.Time) {
	r, dependency := c.retrier, c.budget.Dependency
	wentDown := r.gate.Failed(c.ticket(), err, c.start.Add(a.start), now, func(since time.Time) pause.OnBack {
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
		if onBack := c.retrier.gate.Answered(c.ticket()); onBack != nil {
			onBack(c.ctx, now)
		}
	}
	c.leaveGate()
}

// ticket returns the one that the call's attempt was let through on, or nil. It may be that of a Do around the call.
func (c *Call) ticket() *pause.Ticket { return cmp.Or(c.holds.ticket, c.run.TicketAt(&c.retrier.gate)) }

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
