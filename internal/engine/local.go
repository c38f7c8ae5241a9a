package engine

import (
	"log/slog"
	"net"
	"reflect"
	"slices"

	"github.com/retrybudget/retrybudget/internal/health/replica"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/policy"
)

// This file keeps a Keyed write safe on replicas that each have a store of their own. There, only the
// replica that ran the write would know its key again.

// An exposure says whether the replica of a call's last attempt may have a record of its key.
type exposure uint8

const (
	notExposed exposure = iota
	// exposedAndAnswered means that it may, if its store is local. It has answered, so we would have heard of that.
	exposedAndAnswered
	// exposedAndSilent means that it may, and that no answer came to say what kind of store it has.
	exposedAndSilent
	// pinned means that an attempt has been sent back to it, and so must every further one.
	pinned
)

// noteExposure takes in an attempt of a Keyed unary call that may have reached a server.
func (c *Driver) noteExposure(s *keySupport, to *replica.Replica, r *Result) {
	if to == nil {
		c.warnIfSpread(s, r.Peer)
		return
	}
	store(&s.balanced, true)
	switch {
	case c.exposure == pinned:
		// Whatever this attempt says, the one that pinned the call may still be on its way to the handler.
	case slices.Equal(r.Trailer[wire.Local], []string{wire.LocalFree}):
		c.exposure = notExposed
	case len(r.Trailer) > 0:
		c.exposure = exposedAndAnswered
	default:
		c.exposure = exposedAndSilent
	}
}

// boundToReplica reports whether one replica may be alone in knowing the call's key.
func (c *Driver) boundToReplica() bool {
	switch c.exposure {
	case exposedAndAnswered:
		return c.keySupport().local.Load()
	case exposedAndSilent, pinned:
		return c.keySupport().mayBeLocal()
	default:
		return false
	}
}

// pin reports whether the next attempt must return to the last one's replica.
func (c *Driver) pin() bool {
	bound := c.boundToReplica()
	if bound {
		c.exposure = pinned
	}
	return bound
}

// rerunMayStray reports whether a rerun could send the call's write to a replica that does not know its key.
// A rerun is a new call, and remembers no replica.
func (c *Driver) rerunMayStray() bool {
	s := c.keySupport()
	return s.balanced.Load() && (c.boundToReplica() || !c.maybeSent && s.local.Load())
}

// strayIsOnlySuspected reports whether the one thing against a rerun is that no replica has said what store it has.
// That is so when a new process's first write goes unanswered.
func (c *Driver) strayIsOnlySuspected() bool {
	return c.budget.Safety == policy.Keyed && !c.unrepeatable && c.keyHazard == layer.RerunSafe && !c.keySupport().local.Load()
}

// mayBeLocal is true of a method until an answer has shown how its server treats keys.
func (s *keySupport) mayBeLocal() bool {
	shown := s.acknowledged.Load() || s.succeeded.Load() // These are read first, since local is set before them.
	return s.local.Load() || !shown
}

// warnIfSpread is for a balancer that we cannot steer.
func (c *Driver) warnIfSpread(s *keySupport, peer net.Addr) {
	if peer == nil || !s.local.Load() || s.warnedOfSpread.Load() {
		return
	}
	first := s.firstPeer.Load()
	if first == nil {
		s.firstPeer.Store(new(peer))
		return
	}
	// DeepEqual spares a call the allocations of String, and unlike == it takes an address of any type.
	if !reflect.DeepEqual(*first, peer) && !s.warnedOfSpread.Swap(true) {
		c.warn("several peers serve a Keyed method, each with a store of its own: a retry that reaches another peer repeats the write",
			slog.String("advice", "give the replicas one store, or dial with failover.DialOption and let inner interceptors pass on the context that they get"))
	}
}
