package engine

import (
	"net"
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/run/loops"
	"github.com/retrybudget/retrybudget/internal/wire/memo"
	"github.com/retrybudget/retrybudget/policy"
)

// A Client is what a transport remembers about one dependency. It is safe for concurrent use.
type Client struct {
	Retrier *policy.Retrier
	// Outer, if not nil, has a request object that is sent again after a failure taken for a retry.
	Outer *Operations

	methods  memo.Map[*keySupport]
	found    layersFound
	unserved loops.Table
	// verdicts is nil until an observed call has failed.
	verdicts atomic.Pointer[verdicts]
	// sawRerunRepeat is set once an answer has said that a rerun would repeat a write, where the method's Safety did
	// not lead us to ask. Until then, calls that are not Keyed need not look in methods.
	sawRerunRepeat atomic.Bool
	// These say that an attempt has reached a server through our balancer, and through another.
	sawFailover, sawOtherBalancer atomic.Bool
}

// noteBalancer takes in whether failover steered an attempt that has reached a server.
func (cl *Client) noteBalancer(steered bool) {
	raise(&cl.sawFailover, steered)
	raise(&cl.sawOtherBalancer, !steered)
}

// neverInterrupts reports whether the Client has shown that it has neither reason to cancel a unary attempt: failover,
// which moves attempts, or a retry interceptor inside ours, whose waits must be cut short.
func (cl *Client) neverInterrupts() bool {
	return cl.sawOtherBalancer.Load() && !cl.sawFailover.Load() && !cl.found[LayerInner].Load() && !cl.found[LayerMiddleware].Load()
}

// keySupport is what the answers to a method have shown about its server's use of keys.
// No flag is ever cleared, since replicas may differ.
type keySupport struct {
	// acknowledged is set once an answer acknowledged a key.
	acknowledged atomic.Bool
	// passesKeysOn is set once an answer said that the server's own writes depend on the key.
	passesKeysOn atomic.Bool
	// succeeded is set once a success has come with its trailers in sight.
	succeeded atomic.Bool
	// distrustLeft is above zero while a recent success has said that a rerun would repeat a write.
	distrustLeft atomic.Int32
	// stoppedLate is when a failure last said the same, too late for the caller of the handler around it to hear.
	stoppedLate atomic.Pointer[time.Time]
	// local is set once an answer said that its server's store is local to the process. firstPeer is the
	// first such server.
	local     atomic.Bool
	firstPeer atomic.Pointer[net.Addr]
	// balanced is set once our balancer has sent the method to a replica. There may be others by the next call.
	balanced atomic.Bool
	// These keep each warning about the method to one line in the log.
	warnedOfNoAck, warnedOfOrder, warnedOfSpread atomic.Bool
}

func newKeySupport(string) *keySupport { return new(keySupport) }

// An Endpoint names what an HTTP request is for. Its Method will not do, since one rule may cover many handlers.
type Endpoint interface{ EndpointName() string }

// keySupport returns what is known of the call's method or endpoint.
func (c *Driver) keySupport() *keySupport {
	if c.support == nil {
		name := c.method
		if c.endpoint != nil {
			name = c.endpoint.EndpointName()
		}
		c.support = c.client.methods.Get(name, newKeySupport)
	}
	return c.support
}

// keyMatters reports whether the server may deduplicate, so that a write must keep its key. It does once an
// answer has mentioned keys. For a unary call, assume so until one succeeds: a failure with no such mention
// may have come from a proxy. This library deduplicates no streams, so nothing is assumed for them.
func (s *keySupport) keyMatters(stream bool) bool {
	return s.acknowledged.Load() || s.passesKeysOn.Load() || !stream && !s.succeeded.Load()
}

// distrustFor is how many successes in a row outweigh one that said a rerun would repeat a write. One is too
// few, since a handler may write only now and then. But a server that has been mended must get its retries back.
const distrustFor = 100

// noteRerun takes in what a success said about sending its request again.
func (s *keySupport) noteRerun(repeats bool) {
	switch left := s.distrustLeft.Load(); {
	case repeats && left != distrustFor:
		s.distrustLeft.Store(distrustFor)
	case !repeats && left > 0:
		s.distrustLeft.CompareAndSwap(left, left-1) // Losing this race only prolongs the distrust.
	}
}

// raise sets a flag if on is true.
func raise(flag *atomic.Bool, on bool) {
	if on {
		store(flag, true)
	}
}

// store reads first, since a write on every call would make the processors fight over the cache line.
func store(flag *atomic.Bool, value bool) {
	if flag.Load() != value {
		flag.Store(value)
	}
}
