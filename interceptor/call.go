package interceptor

import (
	"cmp"
	"context"
	"hash/maphash"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/wire/message"
	"github.com/retrybudget/retrybudget/policy"
)

// A target is where a call goes.
type target struct {
	client *Client
	cc     *grpc.ClientConn
	method string
}

// A grpcCall is the gRPC side of a unary or a streaming call. It does not change once begin has returned.
type grpcCall struct {
	target
	ctx     context.Context
	opts    []grpc.CallOption
	options callOptions
	// total is the budget's.
	total time.Duration
}

// A shape is what begin needs to know about the kind of call.
type shape struct {
	// request is nil for a stream.
	request any
	// canHedge says that each attempt can be given a reply of its own, and canResume that it is a server stream.
	canHedge, canResume bool
	clientStream        bool
}

// begin reads the call's options and metadata, and begins state with them. enclosing is the attempt whose
// context the call is made in, or nil.
func (c *grpcCall) begin(state *engine.Driver, enclosing *attempt, s shape, now time.Time) error {
	req := engine.Request{Request: policy.Request{Method: c.method, Concurrent: s.canHedge}, Stream: s.request == nil, ClientStream: s.clientStream}
	err := c.options.read(c.opts, &req)
	c.options.deliveries.callBegan()
	if err == nil && c.options.resume != nil && !s.canResume {
		err = errResumeShape
	}
	if err == nil {
		c.takeMetadata(enclosing, &req)
		req.InAttempt = enclosing != nil && enclosing.client == c.client && !enclosing.responded.Load()
		err = engine.Begin(c.ctx, state, &c.client.engine, requestTo{c.target, c.ctx, s.request}, req, now)
	}
	if err != nil {
		c.options.deliveries.callEnded("", false)
		return err
	}
	c.ctx, c.total = state.Context(), state.Budget().Total
	return nil
}

func (c *grpcCall) end(state *engine.Driver) {
	c.options.deliveries.callEnded(state.Key(), state.MaybeSent())
	state.End()
}

// requestTo is a call's engine.Target.
type requestTo struct {
	target
	ctx     context.Context
	request any
}

func (r requestTo) Message() any           { return r.request }
func (r requestTo) Digest() (uint64, bool) { return message.Digest(r.request) }
func (r requestTo) Fingerprint() []byte    { return keys.Fingerprint(r.request) }

func (r requestTo) Confirmation() *engine.Confirmation {
	return r.client.conns.get(r.cc).confirmations.Get(r.method, engine.NewConfirmation)
}

func (r requestTo) Address() string {
	if r.cc == nil {
		return ""
	}
	return r.cc.Target()
}

var destinationSeed = maphash.MakeSeed()

// Destination adds up the hashes of the metadata's entries, so that their order does not matter.
func (r requestTo) Destination() uint64 {
	sum := maphash.Comparable(destinationSeed, r.cc)
	md, _ := metadata.FromOutgoingContext(r.ctx)
	for name, values := range md {
		for _, value := range values {
			sum += maphash.Comparable(destinationSeed, [2]string{name, value})
		}
	}
	return sum
}

// Wait sits out a Wait step. It also waits for a connection that is down, since a retry into that would be wasted.
func (c grpcCall) Wait(step policy.Step) error {
	if err := sleep(cmp.Or(step.Wake, c.ctx), c.cc, step.Delay); err != nil {
		return err
	}
	if !c.options.failFast && c.cc != nil && step.ConnectWait > 0 {
		awaitConnection(c.ctx, c.cc, step.ConnectWait)
	}
	return nil
}

// An ending is what the unary or the stream code saw of the end of an attempt.
type ending struct {
	err       error
	got       *received
	neverSent bool
}

// result gathers the facts about how attempt a ended.
func (c *grpcCall) result(a *attempt, e ending) engine.Result {
	e.got.undoEarlyStop(e.err == nil)
	r := engine.Result{Header: e.got.header, Trailer: e.got.trailer}
	if e.got.opened() {
		r.Peer = e.got.peer.Addr
	}
	if e.err != nil {
		r.Err, r.NeverSent = a.realError(e.err), e.neverSent
		r.Overloaded, r.InnerAttempts = shedByProxy(e.got, e.err), c.innerAttempts(a, e.err)
	}
	switch {
	case !r.NeverSent:
		c.client.conns.find(c.cc).dialled()
	case c.cc == nil, c.ctx.Err() != nil, a.route.PinLost():
		// The attempt says nothing about the connection.
	case c.cc.GetState() == connectivity.Ready:
		r.Dropped = droppedByBalancer(e.err)
	default:
		r.DownFor = c.client.conns.get(c.cc).dialFailures.Failed(time.Now(), c.total)
	}
	return r
}
