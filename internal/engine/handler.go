package engine

import (
	"context"
	"errors"

	"github.com/retrybudget/retrybudget/internal/engine/keys"
	"github.com/retrybudget/retrybudget/internal/engine/layer"
	"github.com/retrybudget/retrybudget/internal/engine/loops"
	"github.com/retrybudget/retrybudget/policy"
)

// This file finds the retries that a handler makes or serves without a Run's knowing: those of its own loop,
// and those of its caller if it has no Server.

// An Unserved is the request that a call is made for, if no Server has seen it. The zero value is none.
type Unserved struct {
	// Done is the Done channel of the request's own context, which must not have ended.
	Done <-chan struct{}
	// IsRetry is what the request's retry signals say.
	IsRetry bool
	// Stream says that the request is a stream, and Responds that it can respond before it ends.
	Stream, Responds bool
}

// inHandler is a call's part in the request that it is made for.
type inHandler struct {
	// calls is nil outside a handler.
	calls *loops.Memory
	// mayLoop says that a call which repeats this one would be a retry by the handler.
	mayLoop bool
	repeat  loops.Repeat
}

// joinHandler reports whether the call is a retry, or is made for one, that around does not know of.
func joinHandler[T Target](ctx context.Context, c *Call, target T, around *layer.Run, req *Request) (hiddenRetry bool) {
	h, u := &c.handler, req.Unserved
	if h.calls = around.Calls(); u.Done != nil && (!u.Stream || u.IsRetry) {
		h.calls = c.client.unserved.For(u.Done)
	}
	// A stream is no longer a retry once it has responded. Without a Server that is out of sight, so take
	// the first answer to any of its calls for it.
	hiddenRetry = u.IsRetry && (!u.Responds || !h.calls.AnyAnswered())

	knownRetry := req.IsRetry || req.ByMiddleware || req.InAttempt
	canCompare := !c.stream && !req.OwnCredentials && req.KeyChoice.Mode != keys.Fresh
	h.mayLoop = h.calls != nil && !u.Stream && canCompare && !knownRetry && !around.ExpectsRepeats()
	if !h.mayLoop || c.operation != nil {
		return hiddenRetry
	}
	if h.repeat = loops.Find(h.calls, c.method, c.askedKeys, target); !h.repeat.Found() {
		return hiddenRetry
	}
	if !h.calls.MayBePolling(c.method) {
		c.client.ReportSecondLayer(ctx, c.method, LayerHandlerLoop,
			"a handler repeats a call that gave up; each repeat gets one attempt, but ignores Safety and may have a new key; "+
				"remove the loop, or use WithOuterRetries if it is an SDK's")
	}
	return true
}

// Remember keeps what a later call needs to know if it repeats this one, which has a single request and has
// ended with err. Call it before End.
func Remember[T Target](c *Call, target T, err error) {
	e, gaveUp := errors.AsType[*policy.Error](err)
	switch h := &c.handler; {
	case !gaveUp:
		h.calls.Answered(c.method, h.repeat)
	// A budget of one attempt leaves retries to another layer, so a loop around it is no second one.
	case h.mayLoop && e.Reason != policy.ReasonCanceled && c.budget.MaxAttempts > 1:
		loops.GaveUp(h.calls, c.method, c.askedKeys, target)
	}
	if c.client.Outer != nil {
		rememberOperation(c, target, err, e)
	}
}
