package replica

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/health"
)

// maxTried bounds what a call remembers, since a stream may resume without end.
const maxTried = 8

// Probing says whether an attempt may be sent to a replica that is set aside, to see if it has recovered.
type Probing uint8

const (
	// Reluctant is for a call that would not be retried elsewhere, and so would fail if the replica is still sick. It
	// serves as a probe only if no Willing call has come in the 500 ms since the probe was due.
	Reluctant Probing = iota
	// Willing is for the first attempt of a call that can be retried elsewhere.
	Willing
	// Never is for retries and hedges.
	Never
)

// Directions say where an attempt should go.
type Directions struct {
	Method string
	// Tried holds the addresses that the call's earlier attempts went to, the latest last.
	Tried []string
	// Pinned says that the attempt must go to the latest of them, or nowhere.
	Pinned bool
	// Last is the replica of the attempt before, if that was of this very call.
	Last    *Replica
	Probing Probing
	// Timeout is how long the attempt may wait for an answer, or zero if that has no limit. A stream may last longer.
	Timeout time.Duration
	// StillSending says that the attempt is a stream from the client, whose server may be waiting for more of it.
	StillSending bool
	// MoveWithin is for how long the attempt may be taken from a silent replica, or zero if no other could replace it.
	MoveWithin time.Duration
	// Attempt is what a move cancels.
	Attempt interface{ Cancel() }
}

// A Route links one attempt to the balancer. Its Directions are set before the attempt is sent, and its
// methods are then safe for concurrent use. The zero value suits a call that is not ours.
type Route struct {
	Directions

	mu                        sync.Mutex
	pick                      pick
	responded, ended, pinLost bool
	moved                     bool
	waiter                    waiter
}

// RouteKey is the context key under which an attempt holds its *Route.
type RouteKey struct{}

// RouteFrom returns the Route of an attempt at method, or nil. A call of another method has only borrowed
// the context of an attempt, say to fetch a credential.
func RouteFrom(ctx context.Context, method string) *Route {
	if r, _ := ctx.Value(RouteKey{}).(*Route); r != nil && r.Method == method {
		return r
	}
	return nil
}

// Pin returns the address that the attempt must go to, if there is one.
func (r *Route) Pin() (address string, ok bool) {
	if r == nil || !r.Pinned {
		return "", false
	}
	return r.Tried[len(r.Tried)-1], true
}

// A Rank says how much an attempt would rather avoid a replica. Lower is better.
type Rank int

// Best is a replica that the attempt has no reason to avoid.
const Best Rank = 0

// Rank prefers any healthy replica to one that is set aside, and then the one that was tried longest ago.
func (r *Route) Rank(to *Replica) Rank {
	rank := Rank(slices.Index(r.Tried, to.Address) + 1)
	if to.Aside() {
		rank += maxTried + 1
	}
	return rank
}

// TryProbe sends the attempt to a replica that is set aside, if a probe is due and the attempt suits.
func (r *Route) TryProbe(to *Replica) bool {
	if r.Probing == Never || !to.Aside() {
		return false
	}
	var lateBy time.Duration
	if r.Probing == Reluctant {
		lateBy = overdue
	}
	limit := longestInterval
	if r.isAwaited() {
		// An attempt that times out is reported a moment after its deadline.
		limit = clock.Add(r.Timeout, firstInterval)
	}
	probe := to.claimProbe(lateBy, limit)
	if probe != 0 {
		r.begin(pick{replica: to, probe: probe})
	}
	return probe != 0
}

// GoTo notes that the attempt goes to a replica.
func (r *Route) GoTo(to *Replica) { r.begin(pick{replica: to}) }

// begin replaces any earlier pick: grpc-go picks again if the connection that it got has just closed.
func (r *Route) begin(p pick) {
	p.at, p.method = p.replica.set.now(), r.Method
	r.mu.Lock()
	earlier := r.pick
	r.pick = p
	r.mu.Unlock()
	if r.isAwaited() {
		if earlier.replica != nil {
			earlier.replica.stopAwaiting(r)
		}
		p.replica.await(r, p)
	}
	if earlier.probe != 0 {
		earlier.end(health.Abandoned, 0)
	}
}

// isAwaited reports whether the attempt belongs on its replica's waitList.
func (r *Route) isAwaited() bool { return r.Timeout > 0 && !r.StillSending }

// move ends an attempt that is waiting at a silent replica.
func (r *Route) move() {
	r.mu.Lock()
	r.moved = true
	r.mu.Unlock()
	r.Attempt.Cancel()
}

// Moved reports whether the attempt was cancelled so that its call can try another replica.
func (r *Route) Moved() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.moved
}

// LosePin notes that the attempt was not sent, because the replica that it is pinned to is gone.
func (r *Route) LosePin() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pinLost = true
}

// PinLost reports whether LosePin was called.
func (r *Route) PinLost() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.pinLost
}

// Replica returns where the attempt went. It is nil if the balancer is not ours, or has not picked.
func (r *Route) Replica() *Replica {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.pick.replica
}

// TriedSoFar returns Directions.Tried for the call's next attempt.
func (r *Route) TriedSoFar() []string {
	to := r.Replica()
	if to == nil {
		return r.Tried
	}
	tried := slices.DeleteFunc(slices.Clone(r.Tried), func(address string) bool { return address == to.Address })
	return append(tried[max(len(tried)-maxTried+1, 0):], to.Address)
}

// Responded tells the replica that a stream has had its first response. That counts as a success, since the
// stream's End may be hours away.
func (r *Route) Responded() {
	r.mu.Lock()
	p := r.pick
	r.responded = true
	r.mu.Unlock()
	if p.replica != nil {
		p.replica.stopAwaiting(r)
		p.answered(health.Succeeded, r.Timeout)
	}
}

// End tells the replica how the attempt went. Only the first call counts. It reports whether there is a replica,
// which there is not under any other balancer than ours.
func (r *Route) End(reading health.Reading) (steered bool) {
	r.mu.Lock()
	p, responded, again := r.pick, r.responded, r.ended
	r.ended = true
	r.mu.Unlock()
	switch {
	case p.replica == nil, again:
	case responded:
		p.endAfterResponse(reading)
	case r.isAwaited():
		p.replica.stopAwaiting(r)
		fallthrough
	default:
		p.end(reading, r.Timeout)
	}
	return p.replica != nil
}

// TakeChanges returns the changes to the attempt's Set that nobody has taken yet.
func (r *Route) TakeChanges() []Change {
	if to := r.Replica(); to != nil {
		return to.set.takeChanges()
	}
	return nil
}
