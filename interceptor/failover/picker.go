package failover

import (
	"errors"
	"sync"

	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/health/replica"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
)

// maxPicks bounds how often the child is asked for one attempt. A child that picks at random must be asked
// many times before it is all but sure to name the one healthy replica of three.
const maxPicks = 64

var errPinLost = status.Error(codes.Unavailable,
	"the write may have run on a replica that is now out of reach, and the other replicas are not known to share its idempotency keys")

type picker struct {
	child balancer.Picker
	links *sync.Map
}

// A candidate is one of the child's picks.
type candidate struct {
	balancer.PickResult
	replica *replica.Replica
}

func (p *picker) Pick(info balancer.PickInfo) (balancer.PickResult, error) {
	route := replica.RouteFrom(info.Ctx, info.FullMethodName)
	if address, ok := route.Pin(); ok {
		return p.pickPinned(route, info, address)
	}
	first, err := p.ask(info)
	switch {
	case first.replica == nil:
		return first.PickResult, err
	case route != nil:
		return p.choose(route, info, first).PickResult, nil
	case first.replica.Aside():
		return p.pickForOutsider(info, first), nil
	default:
		return first.PickResult, nil
	}
}

// ask gives a candidate with no replica if the child fails, or picks a connection that has just shut down.
func (p *picker) ask(info balancer.PickInfo) (c candidate, err error) {
	if c.PickResult, err = p.child.Pick(info); err != nil {
		return c, err
	}
	if l, ok := p.links.Load(c.SubConn); ok {
		c.replica = l.(*link).replica
	}
	return c, nil
}

// choose asks the child again until it names a replica that the attempt has no reason to avoid, or one that
// is due a probe. If it names neither, the attempt goes to the best that it did name.
func (p *picker) choose(route *replica.Route, info balancer.PickInfo, best candidate) candidate {
	// Discarded picks are held until the end. A policy that counts requests then takes those replicas for
	// busy and moves on, where it would otherwise keep offering the idle one that is set aside.
	var discarded []func(balancer.DoneInfo)
	probing := route.TryProbe(best.replica)
	for n := 1; n < maxPicks && !probing && route.Rank(best.replica) != replica.Best && best.replica.HasSiblings(); n++ {
		// An error here, such as a drop to shed load, is no reason to fail a call that has a pick already.
		next, _ := p.ask(info)
		if next.replica != nil {
			if probing = route.TryProbe(next.replica); probing || route.Rank(next.replica) < route.Rank(best.replica) {
				best, next = next, best
			}
		}
		if next.Done != nil {
			discarded = append(discarded, next.Done)
		}
	}
	for _, release := range discarded {
		release(balancer.DoneInfo{})
	}
	if !probing {
		route.GoTo(best.replica)
	}
	return best
}

// pickForOutsider steers a call that has no Route. No interceptor will say how it went, so that is read from
// its end. Such calls must be able to bring a replica back, since they may be the only ones.
func (p *picker) pickForOutsider(info balancer.PickInfo, first candidate) balancer.PickResult {
	route := new(replica.Route)
	chosen := p.choose(route, info, first)
	if !chosen.replica.Aside() {
		return chosen.PickResult
	}
	release := chosen.Done
	chosen.Done = func(done balancer.DoneInfo) {
		route.End(readOutsider(done))
		if release != nil {
			release(done)
		}
	}
	return chosen.PickResult
}

// readOutsider has no budget to say which errors are retryable, so it takes all but the final ones for that.
func readOutsider(done balancer.DoneInfo) health.Reading {
	if done.Err == nil && done.BytesSent {
		return health.Succeeded
	}
	final := fault.IsFinal(done.Err)
	return health.Read(health.Facts{NeverSent: !done.BytesSent, Retryable: !final, FinalCode: final, RefusalCode: fault.IsRefusal(done.Err)})
}

// pickPinned goes round the child, which could not be relied on to name one replica among many.
func (p *picker) pickPinned(route *replica.Route, info balancer.PickInfo, address string) (balancer.PickResult, error) {
	err := errPinLost
	for sc, value := range p.linksTo(route.Last).Range {
		switch l := value.(*link); {
		case l.replica.Address != address:
		case l.is(connectivity.Ready):
			route.GoTo(l.replica)
			return balancer.PickResult{SubConn: sc.(balancer.SubConn)}, nil
		case l.is(connectivity.Idle), l.is(connectivity.Connecting):
			err = balancer.ErrNoSubConnAvailable // grpc-go picks again when the connection's state changes.
		}
	}
	if errors.Is(err, errPinLost) {
		route.LosePin()
	} else if c, _ := p.ask(info); c.Done != nil {
		// A child that is idle reconnects only when it is asked for a pick.
		c.Done(balancer.DoneInfo{})
	}
	return balancer.PickResult{}, err
}

// linksTo returns the connections among which to look for a replica, which may be nil. Under a parent such as
// wrr_locality, the parent chooses a zone for each attempt, and the replica may belong to another zone's balancer.
func (p *picker) linksTo(r *replica.Replica) *sync.Map {
	if r == nil || r.Owner().Closed() {
		return p.links
	}
	return &r.Owner().(*failoverBalancer).links
}
