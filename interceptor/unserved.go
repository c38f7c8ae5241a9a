package interceptor

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/engine/descriptor"
	"github.com/retrybudget/retrybudget/internal/engine/layer"
	"github.com/retrybudget/retrybudget/internal/engine/wire"
)

// A servedStream is what grpc-go puts in a handler's context, and the deduplicator in its place.
// Its Context ends with the request, even if the handler has detached its own.
type servedStream interface {
	Method() string
	Context() context.Context
}

// unserved describes the request that the call is made for, if that has reached its handler past no [Server].
func (c *call) unserved() engine.Unserved {
	if layer.From(c.ctx).InHandler() {
		return engine.Unserved{}
	}
	stream, ok := grpc.ServerTransportStreamFromContext(c.ctx).(servedStream)
	if !ok {
		return engine.Unserved{}
	}
	c.report(c.ctx, engine.LayerMissingServer,
		"this call is made by a gRPC handler, whose callers cannot be told to stop retrying; "+
			"install interceptor.NewServer, before any interceptor that makes calls (one from grpc.UnaryInterceptor always runs first)")
	request := stream.Context()
	if request.Err() != nil {
		return engine.Unserved{}
	}

	u, byEnvoy := c.client.handlerShapes.Get(stream.Method(), handlerShape), false
	u.Done = request.Done()
	u.IsRetry, byEnvoy = wire.ReadRetrySignals(func(name string) []string { return metadata.ValueFromIncomingContext(c.ctx, name) })
	if byEnvoy {
		c.report(c.ctx, engine.LayerEnvoy, engine.EnvoyAdvice)
	}
	return u
}

// handlerShape takes a method that has no descriptor for a stream, as a proxy serves it.
func handlerShape(method string) engine.Unserved {
	m := descriptor.Method(method)
	responds := m == nil || m.IsStreamingServer()
	return engine.Unserved{Responds: responds, Stream: responds || m.IsStreamingClient()}
}
