package retrytest

import (
	"context"

	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/internal/wire"
)

// IsRetry reports whether the request that a gRPC handler is serving is a retry, or is made for one further up the
// chain. It also knows the retries of grpc-go, go-grpc-middleware and Envoy.
func IsRetry(ctx context.Context) bool {
	md, _ := metadata.FromIncomingContext(ctx)
	return Arrival{Metadata: md}.IsRetry()
}

// IsRetry is the function [IsRetry] for a request that an [Injector] has recorded.
func (a Arrival) IsRetry() bool {
	retry, _ := wire.ReadRetrySignals(a.Metadata.Get)
	return retry
}

// Replayed reports whether an answer came from the deduplicator's record, and not from a run of the handler for this
// attempt. Get the trailer with the call option grpc.Trailer.
func Replayed(trailer metadata.MD) bool { return len(trailer.Get(wire.Replayed)) > 0 }
