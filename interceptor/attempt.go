package interceptor

import (
	"context"
	"slices"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/health/replica"
)

// An attempt is one try of a call. To save allocations it is its own context, and holds its own call options
// and the values that grpc-go writes through them.
type attempt struct {
	context.Context
	target
	// cancel is nil for a unary attempt that has no context of its own: see engine.Plan.ByCallersDeadline.
	cancel context.CancelFunc
	key    string

	route replica.Route

	// got is written by grpc-go as the attempt finishes.
	got     received
	options [6]grpc.CallOption

	// interruption is why this package cancelled the attempt.
	interruption atomic.Pointer[error]
	// failure is the error of the last send that the guard saw.
	failure atomic.Pointer[error]
	// sends counts the sends through guardUnary or guardStream, and finishes grpc-go's calls of onFinish.
	sends, finishes atomic.Int32
	// attemptsOfGRPC counts those that grpc-go has made for the sends, if the connection has an attemptCounter.
	attemptsOfGRPC atomic.Int32
	// unguarded is the last of the failures that grpc-go reported and no guard saw.
	unguarded atomic.Pointer[finishedWith]
	isRetry   bool
	// responded is set once a stream has given its caller a response. Calls made in its context are then
	// no longer part of an attempt.
	responded atomic.Bool
}

// A finishedWith is the error that an attempt's nth finish came with. It is kept to be classified later:
// grpc-go may report it on a goroutine of its own, where a panic in the user's classifier would be fatal.
type finishedWith struct {
	finish  int32
	err     error
	earlier *finishedWith
}

// maxKeptFinishes bounds what an inner interceptor that re-sends without end can make an attempt keep.
const maxKeptFinishes = 16

type attemptKey struct{}

func attemptFrom(ctx context.Context) *attempt {
	a, _ := ctx.Value(attemptKey{}).(*attempt)
	return a
}

func (a *attempt) Value(key any) any {
	switch key.(type) {
	case attemptKey:
		return a
	case replica.RouteKey:
		return &a.route
	default:
		return a.Context.Value(key)
	}
}

// Route returns what links the attempt to package failover.
func (a *attempt) Route() *replica.Route { return &a.route }

// prepare sets up a to follow plan, and returns its call options.
func (c *grpcCall) prepare(ctx context.Context, cancel context.CancelFunc, a *attempt, plan engine.Plan) []grpc.CallOption {
	a.Context, a.cancel, a.got = withMetadata(ctx, plan), cancel, nothingReceived()
	a.target, a.key, a.isRetry = c.target, plan.Key, plan.Previous > 0
	return append(appendForwarded(a.options[:0], c.opts), grpc.Peer(&a.got.peer), grpc.OnFinish(a.onFinish))
}

// Cancel ends the attempt's context.
func (a *attempt) Cancel() {
	if a.cancel != nil {
		a.cancel()
	}
}

func (a *attempt) onFinish(err error) {
	n := a.finishes.Add(1)
	if err == nil {
		return
	}
	if a.sends.Load() == 0 && n <= maxKeptFinishes {
		a.unguarded.Store(&finishedWith{n, err, a.unguarded.Load()})
	}
	// Closing a connection frees its streams, even those that nobody reads or cancels.
	if a.cc != nil && a.cc.GetState() == connectivity.Shutdown {
		a.interrupt(err)
	}
}

// neverSent reports whether there is proof that the attempt never left the client.
// An unset peer alone is no proof: it also stays unset when an inner interceptor drops our options, or a
// server sends two replies. But in those cases grpc-go does not call our OnFinish either.
func (a *attempt) neverSent() bool {
	return a.finishes.Load() >= max(a.sends.Load(), 1) && !a.got.opened()
}

// turnedAwayTexts are grpc-go's words for a stream that HTTP/2 promises the server has not processed.
var turnedAwayTexts = []string{"the connection is draining", "stream terminated by RST_STREAM with error code: REFUSED_STREAM"}

// turnedAway reports whether a stream that opened and failed with err is as good as never sent. A server that
// only relays those words sends them in trailers, so with none they are our own transport's.
func (a *attempt) turnedAway(got *received, err error) bool {
	inWords := func(err error) bool { return slices.Contains(turnedAwayTexts, status.Convert(err).Message()) }
	if err == nil || got.header != nil || len(got.trailer) > 0 || !inWords(err) {
		return false
	}
	// An inner interceptor may have sent the stream before. With no guard to count that, the first finish tells.
	only := a.unguarded.Load()
	return a.sends.Load() == 1 || a.sends.Load() == 0 && only != nil && only.finish == 1 && inWords(only.err)
}

// interrupt cancels the attempt, and makes err its result.
func (a *attempt) interrupt(err error) {
	a.interruption.CompareAndSwap(nil, &err)
	a.Cancel()
}

// realError returns the real reason for a failure, which the attempt may have seen only as a cancellation.
func (a *attempt) realError(err error) error {
	if cause := a.interruption.Load(); cause != nil {
		return *cause
	}
	return err
}
