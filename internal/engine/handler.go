package engine

import (
	"errors"

	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/internal/run/loops"
	"github.com/retrybudget/retrybudget/policy"
)

// This file finds the retries that a handler makes or serves without a Run's knowing: those of its own loop,
// and those of its caller if it has no Server.

// An Unserved is the request that a call is made for, if no Server has seen it. The zero value is none.
type Unserved struct {
	// Found says that there is such a request.
	Found bool
	// Done is the Done channel of the request's own context, or nil if that has ended.
	Done <-chan struct{}
	// IsRetry and ByEnvoy are what the request's retry signals say.
	IsRetry, ByEnvoy bool
	// Stream says that the request is a stream, and Responds that it can respond before it ends.
	Stream, Responds bool
}

// inHandler is a call's part in the request that it is made for.
type inHandler struct {
	// calls is nil outside a handler.
	calls *loops.Memory
	// method is what calls knows the call by. For HTTP that is the verb alone.
	method string
	// mayLoop says that a call which repeats this one would be a retry by the handler.
	mayLoop bool
	repeat  loops.Repeat
}

// joinHandler reports whether the call is a retry, or is made for one, that around does not know of.
func joinHandler[T Target](c *Driver, target T, around *layer.Run, req *Request) (hiddenRetry bool) {
	h, u := &c.handler, req.Unserved
	h.method = req.Method
	if h.calls = around.Request().Calls(); u.Done != nil && (!u.Stream || u.IsRetry) {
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
	h.repeat = loops.Find(h.calls, h.method, c.askedKeys, target)
	return hiddenRetry || h.repeat.Found()
}

// reportHandler tells the log of the layers that joinHandler has met. It needs the call's budget for their names.
func (c *Driver) reportHandler(u Unserved) {
	if u.Found {
		c.ReportSecondLayer(LayerMissingServer,
			"this call is made by a gRPC handler, whose callers cannot be told to stop retrying; "+
				"install interceptor.NewServer, before any interceptor that makes calls (one from grpc.UnaryInterceptor always runs first)")
	}
	if u.ByEnvoy {
		c.ReportSecondLayer(LayerEnvoy, envoyAdvice)
	}
	if h := &c.handler; h.repeat.Found() && !h.calls.MayBePolling(h.method) {
		c.ReportSecondLayer(LayerHandlerLoop,
			"a handler repeats a call that gave up; each repeat gets one attempt, but ignores Safety and may have a new key; "+
				"remove the loop, or use WithOuterRetries if it is an SDK's")
	}
}

// Remember keeps what a later call needs to know if it repeats this one, which has a single request and has
// ended with err. Call it before End.
func Remember[T Target](c *Driver, target T, err error) {
	e, gaveUp := errors.AsType[*policy.Error](err)
	switch h := &c.handler; {
	case !gaveUp:
		h.calls.Answered(h.method, h.repeat)
	// A budget of one attempt leaves retries to another layer, so a loop around it is no second one.
	case h.mayLoop && e.Reason != policy.ReasonCanceled && c.budget.MaxAttempts > 1:
		loops.GaveUp(h.calls, h.method, c.askedKeys, target)
	}
	if c.client.Outer != nil {
		rememberOperation(c, target, err, e)
	}
}
