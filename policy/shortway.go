package policy

import (
	"context"
	"log/slog"
	"net"
	"time"

	"github.com/retrybudget/retrybudget/internal/run/first"
	"github.com/retrybudget/retrybudget/internal/run/layer"
)

// shortWay is the fast path for a call whose first attempt succeeds, which then needs no Call. Package first explains
// how it is used. It has no rule of its own: each method does what a Call would have done, through the same functions.
type shortWay struct{}

// Begin stands in for Retrier.Begin and the first Call.Next. It returns a nil budget if the call needs the state
// machine from the start: to pause, to hedge, to lower its budget, or to tell someone of a success.
func (shortWay) Begin(ctx context.Context, r *Retrier, run *layer.Run, req Request, now time.Time) (*Budget, first.Attempt) {
	path := callPathOf(ctx)
	b := r.set.Load().lookupRequest(path, req)
	switch {
	case req.After != nil, req.MaxAttempts != 0, req.Total != 0, req.AttemptTimeout != 0, path != "" && path != b.CallPath:
	case b.HedgeAfter > 0, b.RetriesOff, b.Observe, b.MaxAttempts > r.ceiling, b.MaxPause > 0 && r.gate.Closed():
	case len(r.observers) > 0, r.Logger().Enabled(ctx, slog.LevelDebug):
	default:
		run.AtGate(r.gate).NoteCall()
		return b, first.Attempt{Run: run, Start: now, Allowed: min(b.AttemptTimeout, timeToDeadline(ctx, now)), Mark: r.gate.Mark()}
	}
	return nil, first.Attempt{}
}

// Succeeded stands in for Call.Established, and for the Report of a success.
func (shortWay) Succeeded(ctx context.Context, r *Retrier, b *Budget, a first.Attempt, peer net.Addr, now time.Time) {
	if !a.Established {
		r.noteSuccess(peer, a.Start, b.timeForAnswer(a.Allowed), now)
		r.allowance.Succeeded(nil)
		r.tellGateOfAnswer(ctx, a.Run.AtGate(r.gate).Ticket(), now)
	}
	r.summarizeLog(ctx, b, now)
}

// Lengthen returns the state machine of a call that took the short way, and the Send step of its first attempt.
func (shortWay) Lengthen(ctx context.Context, r *Retrier, b *Budget, a first.Attempt, method string) (*Call, Step) {
	c := &Call{retrier: r, ctx: ctx, run: a.Run, start: a.Start, wakes: true, method: method, mark: a.Mark}
	c.adoptBudget(b, Request{})
	c.planDeadlines()
	sent := c.send(attempt{}, a.Allowed)
	if a.Established {
		c.credited = sent.attempt.id
	}
	if a.Responded {
		c.responded = sent.attempt.id
	}
	return c, sent
}
