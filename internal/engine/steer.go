package engine

import (
	"log/slog"
	"time"

	"github.com/retrybudget/retrybudget/internal/health/replica"
	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/policy"
)

// Steer gives the attempt of a Send step its directions. Only a balancer of ours reads them.
func (c *Driver) Steer(route *replica.Route, step policy.Step, now time.Time) {
	d := replica.Directions{Method: c.method, Probing: replica.Never, StillSending: c.clientStream}
	if !c.stream || !c.budget.LongLived {
		d.Timeout = step.Deadline.Sub(now)
	}
	if c.lastRoute == nil && c.mayBeMoved() {
		d.MoveWithin = c.timeForMove(d.Timeout, now)
	}
	switch {
	case c.lastRoute != nil:
		d.Tried, d.Last = c.lastRoute.TriedSoFar(), c.lastRoute.Replica()
		d.Pinned, c.retried = c.pin(), true
	case d.MoveWithin > 0 && !c.stream, c.canMoveOn(d.Timeout):
		d.Probing = replica.Willing
	default:
		d.Probing = replica.Reluctant
	}
	d.Attempt = route.Attempt
	route.Directions, c.lastRoute = d, route
	if c.stream {
		c.steerWithinKeep(route)
	}
}

// steerWithinKeep has a rerun's stream avoid the replicas that the earlier runs tried, as a resume would.
func (c *Driver) steerWithinKeep(route *replica.Route) {
	k := c.Keeper()
	if k == nil {
		return
	}
	if k.Earlier != nil && k.Earlier.Method == c.method && route.Tried == nil {
		route.Tried, route.Probing = k.Earlier.Tried, replica.Never
	}
	k.Latest.Store(route)
}

// canMoveOn reports whether the call would be retried on another replica if its first attempt hung for
// all of timeout. A stream may have no timeout to tell it so.
func (c *Driver) canMoveOn(timeout time.Duration) bool {
	// An attempt that the call's deadline has cut short leaves no time for another, unless that is a hedge.
	if cutShort := timeout < c.budget.AttemptTimeout || timeout >= c.budget.Total; cutShort && c.budget.HedgeAfter == 0 {
		return false
	}
	if c.stream || c.budget.MaxAttempts == 1 || c.run.BeneathRetry() || match.Repeats(c.budget.Safety, c.deduplicated()) {
		return false
	}
	return c.budget.Safety != policy.Keyed || !c.keySupport().mayBeLocal()
}

// mayBeMoved reports whether failover may end the call's first attempt in favour of a retry. Nobody asked for that,
// so it needs more than Safety does: a write must be known to be recognised on every replica.
func (c *Driver) mayBeMoved() bool {
	switch b := c.budget; {
	case c.clientStream, b.MaxAttempts == 1, b.RetriesOff, b.HedgeAfter > 0, c.stream && b.Safety != policy.Idempotent, c.run.BeneathRetry():
		return false
	case b.Safety == policy.Keyed:
		return c.acknowledged() && !c.keySupport().mayBeLocal() && !c.serverMayWriteUnrepeatably()
	default:
		return b.Safety == policy.Idempotent && !c.serverMayWriteUnrepeatably() || c.deduplicated()
	}
}

// timeForMove returns for how long an attempt can be moved and still leave the next one at least as long.
func (c *Driver) timeForMove(timeout time.Duration, now time.Time) time.Duration {
	if deadline, ok := c.ctx.Deadline(); ok {
		if by, ok := c.run.RetryBy(deadline); ok {
			timeout = min(timeout, by.Sub(now))
		}
	}
	if by, ok := c.run.AnswerBy(); ok {
		timeout = min(timeout, by.Sub(now))
	}
	return timeout / 2
}

// AnnounceChanges tells the log and the observers of replicas that were set aside or brought back.
// Unlike the Driver's other methods, it may be used from any goroutine.
func (c *Driver) AnnounceChanges(route *replica.Route) {
	for _, change := range route.TakeChanges() {
		level, message := slog.LevelInfo, "replica brought back"
		if change.SetAside {
			level, message = slog.LevelWarn, "replica set aside"
		}
		c.client.Retrier.Logger().LogAttrs(c.ctx, level, message,
			slog.String("dependency", c.budget.Dependency), slog.String("peer", change.Address))
		for _, o := range c.client.Retrier.Observers() {
			if o.OnReplica != nil {
				o.OnReplica(c.ctx, policy.ReplicaChange{Dependency: c.budget.Dependency, Peer: change.Address, SetAside: change.SetAside})
			}
		}
	}
}
