package interceptor

import (
	"context"
	"fmt"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/policy"
)

func (t target) report(ctx context.Context, layer engine.Layer, advice string) {
	t.client.engine.ReportSecondLayer(ctx, t.method, layer, advice)
}

// passesAgain reports whether a call is really attempt a, passing through a Client once more.
// A call that an inner interceptor makes for itself has the context of a, but not its options.
func (a *attempt) passesAgain(t target, opts []grpc.CallOption) bool {
	if a == nil || a.cc != t.cc || a.method != t.method || !slices.ContainsFunc(opts, a.isOwnOption) {
		return false
	}
	a.report(a, engine.LayerOurs, "installed twice on one connection; the inner copy does nothing, so remove it")
	return true
}

func (a *attempt) isOwnOption(opt grpc.CallOption) bool {
	p, ok := opt.(grpc.PeerCallOption)
	return ok && p.PeerAddr == &a.got.peer
}

// underMiddleware reports whether the call is a retry by go-grpc-middleware.
func (c *grpcCall) underMiddleware() bool {
	name, outgoing := middlewareSignal(c.ctx)
	if !c.signalsRetry(name, outgoing) {
		return false
	}
	// A handler that copies its metadata onward shows the retry of another process. WithOuterRetries makes
	// the retries of this one our own.
	if !slices.Equal(outgoing, metadata.ValueFromIncomingContext(c.ctx, name)) && c.client.engine.Outer == nil {
		c.report(c.ctx, engine.LayerMiddleware, "its retries get one attempt each, but have new keys and ignore Safety; remove it")
	}
	return true
}

// middlewareSignal returns the outgoing header in which go-grpc-middleware says that it is retrying, if any.
func middlewareSignal(ctx context.Context) (name string, values []string) {
	for _, name := range wire.MiddlewareAttempts {
		if values := metadata.ValueFromOutgoingContext(ctx, name); wire.IsRetrySignal(values) {
			return name, values
		}
	}
	return "", nil
}

// innerAttempts returns how many attempts another layer made inside a, or 0.
// That happens in a chain built by hand, which has no guard and leaves grpc-go's retry on, and on a connection that
// was dialled while the policy observed.
func (c *grpcCall) innerAttempts(a *attempt, err error) (n int) {
	if all := a.attemptsOfGRPC.Load(); all > max(a.finishes.Load(), 1) {
		return int(all)
	}
	if _, scanErr := fmt.Sscanf(err.Error(), "max retries exhausted: failed after %d attempts", &n); scanErr == nil {
		c.report(c.ctx, engine.LayerGRPC, "its attempts count against the budget; use DialOptions, or add grpc.WithDisableRetry")
		return n
	}
	if c.cc != nil && c.cc.GetMethodConfig(c.method).RetryPolicy != nil {
		c.report(c.ctx, engine.LayerGRPC, "the service config has a retryPolicy, which DialOptions turns off unless the policy observes; move it to the budget")
	}
	all := a.finishes.Load()
	for f := a.unguarded.Load(); f != nil && a.sends.Load() == 0; f = f.earlier {
		if f.finish < all && a.wouldRetry(f.err) {
			n = int(all-f.finish) + 1
		}
	}
	if n > 0 {
		c.report(c.ctx, engine.LayerInner, "its re-sends count against the budget; remove it, or use DialOptions to block them")
	}
	return n
}

// wouldRetry reports whether sending the attempt again after err is a retry. The answer's trailers are out
// of sight here, so it assumes that they hold a hint.
func (a *attempt) wouldRetry(err error) bool {
	return a.client.engine.Retrier.Retryable(a, a.method, policy.Failure{Err: err, Pushback: policy.Pushback{Hinted: true}})
}

// guardUnary is the innermost interceptor. It counts what is really sent, and blocks a re-send of the
// same method after a retryable failure. Others pass, such as one after a credential was refreshed.
func guardUnary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	a := guarded(ctx, cc, method)
	if a == nil {
		return invoker(ctx, method, req, reply, cc, opts...)
	}
	if err := a.block(ctx); err != nil {
		return err
	}
	before := a.sends.Load()
	err := invoker(ctx, method, req, reply, cc, opts...)
	// If DialOptions was applied twice, the inner guard has counted this send.
	if a.sends.CompareAndSwap(before, before+1) {
		a.noteFailure(err)
	}
	return err
}

func guardStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	a := guarded(ctx, cc, method)
	if a == nil {
		return streamer(ctx, desc, cc, method, opts...)
	}
	if err := a.block(ctx); err != nil {
		return nil, err
	}
	before := a.sends.Load()
	cs, err := streamer(ctx, desc, cc, method, append(slices.Clip(opts), grpc.OnFinish(a.noteFailure))...)
	a.sends.CompareAndSwap(before, before+1)
	return cs, err
}

func guarded(ctx context.Context, cc *grpc.ClientConn, method string) *attempt {
	if a := attemptFrom(ctx); a != nil && a.cc == cc && a.method == method {
		return a
	}
	return nil
}

func (a *attempt) noteFailure(err error) {
	if err != nil {
		failure := err // a copy, so that a success does not put err on the heap
		a.failure.Store(&failure)
	}
}

// block returns the retryable failure that a re-send follows, if any. It also cancels the attempt, since the
// other layer would go on sleeping and re-sending for the rest of the timeout.
func (a *attempt) block(ctx context.Context) error {
	failure := a.failure.Load()
	if failure == nil {
		return nil
	}
	if !a.wouldRetry(*failure) {
		a.failure.CompareAndSwap(failure, nil)
		return nil
	}
	layer := engine.LayerInner
	if _, signal := middlewareSignal(ctx); signal != nil {
		layer = engine.LayerMiddleware
	}
	a.report(ctx, layer, "its re-sends are blocked; remove it")
	if a.interrupt(*failure); a.cancel == nil {
		// The other layer's context cannot be cancelled, so give it the error that it would then have got.
		return status.FromContextError(context.Canceled).Err()
	}
	return *failure
}
