// Package unserved finds the gRPC request that a call is made for, if that has reached its handler past no Server
// of ours. It stands apart from package engine because it needs grpc-go itself.
package unserved

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/descriptor"
	"github.com/retrybudget/retrybudget/internal/wire/memo"
)

// A servedStream is what grpc-go puts in a handler's context, and the deduplicator in its place.
// Its Context ends with the request, even if the handler has detached its own.
type servedStream interface {
	Method() string
	Context() context.Context
}

// shapes says which of the methods that this process serves are streams.
var shapes memo.Map[engine.Unserved]

// Find describes the request that a call with this context is made for.
func Find(ctx context.Context) engine.Unserved {
	stream, ok := grpc.ServerTransportStreamFromContext(ctx).(servedStream)
	if !ok || layer.From(ctx).Request() != nil {
		return engine.Unserved{}
	}
	request := stream.Context()
	if request.Err() != nil {
		return engine.Unserved{Found: true}
	}
	u := shapes.Get(stream.Method(), shape)
	u.Found, u.Done = true, request.Done()
	u.IsRetry, u.ByEnvoy = wire.ReadRetrySignals(func(name string) []string { return metadata.ValueFromIncomingContext(ctx, name) })
	return u
}

// shape takes a method that has no descriptor for a stream, as a proxy serves it.
func shape(method string) engine.Unserved {
	m := descriptor.Method(method)
	responds := m == nil || m.IsStreamingServer()
	return engine.Unserved{Responds: responds, Stream: responds || m.IsStreamingClient()}
}
