package interceptor

import (
	"context"
	"slices"

	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/engine/unserved"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/internal/wire"
)

// takeMetadata moves the keys and the retry signals from the call's outgoing metadata into req. Each
// attempt sets them anew, and gRPC would otherwise send both values.
func (c *grpcCall) takeMetadata(enclosing *attempt, req *engine.Request) {
	req.Unserved = unserved.Find(c.ctx)
	req.IsRetry = enclosing != nil && enclosing.isRetry && !enclosing.responded.Load()
	if !hasOutgoingMetadata(c.ctx) {
		return
	}
	keys := metadata.ValueFromOutgoingContext(c.ctx, wire.Key)
	previous := metadata.ValueFromOutgoingContext(c.ctx, wire.PreviousAttempts)
	upstream := metadata.ValueFromOutgoingContext(c.ctx, wire.Upstream)
	if keys != nil || previous != nil || upstream != nil {
		c.ctx = withoutMetadata(c.ctx)
	}
	// An inner interceptor that makes a call of its own passes on the attempt's metadata, but that key is not for it.
	if enclosing != nil && enclosing.key != "" {
		keys = slices.DeleteFunc(keys, func(key string) bool { return key == enclosing.key })
	}
	if len(keys) == 0 && enclosing == nil {
		keys = c.gatewayKey()
	}
	if len(keys) > 0 {
		req.HeaderKeys, req.InboundKeys = keys, metadata.ValueFromIncomingContext(c.ctx, wire.Key)
	}
	req.ByMiddleware, req.IsRetry = c.underMiddleware(), req.IsRetry || c.signalsRetry(wire.Upstream, upstream)
}

// gatewayKey returns the key of the HTTP request that grpc-gateway is turning into this call, since the gateway
// drops that header. Its calls are known by the host that it puts in their metadata.
//
// No other call of an HTTP handler gets the key. The gateway passes on the caller's credentials, so the server can
// keep apart two tenants who chose the same key. A handler that calls in its own name needs a Scope for that.
func (c *grpcCall) gatewayKey() []string {
	key := layer.From(c.ctx).Request().HTTPKey()
	if key == "" || metadata.ValueFromOutgoingContext(c.ctx, "x-forwarded-host") == nil {
		return nil
	}
	return []string{key}
}

// signalsRetry reports whether the outgoing values of a retry signal make this call a retry. Those that a
// handler has copied from its request do not, if a Server has read them: it also knows when they cease to hold.
func (c *grpcCall) signalsRetry(name string, outgoing []string) bool {
	return wire.IsRetrySignal(outgoing) &&
		(!slices.Equal(outgoing, metadata.ValueFromIncomingContext(c.ctx, name)) || layer.From(c.ctx).Request() == nil)
}

// withMetadata adds what an attempt carries.
func withMetadata(ctx context.Context, plan engine.Plan) context.Context {
	if pairs := plan.AppendHeaders(make([]string, 0, 6)); len(pairs) > 0 {
		return metadata.AppendToOutgoingContext(ctx, pairs...)
	}
	return ctx
}

// withoutMetadata takes out all that withMetadata may have added.
func withoutMetadata(ctx context.Context) context.Context {
	md, ok := metadata.FromOutgoingContext(ctx)
	if !ok {
		return ctx
	}
	delete(md, wire.Key)
	delete(md, wire.PreviousAttempts)
	delete(md, wire.Upstream)
	return metadata.NewOutgoingContext(ctx, md)
}
