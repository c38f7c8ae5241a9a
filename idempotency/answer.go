package idempotency

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/internal/wire"
)

// An answer is all that a handler has to say.
type answer struct {
	reply           any
	err             error
	header, trailer metadata.MD
}

// forbidRetry makes "do not retry" the only pushback. interceptor.NewServer sees it, and adds none.
func (a *answer) forbidRetry() {
	a.header, a.trailer = a.header.Copy(), a.trailer.Copy()
	for _, md := range [...]metadata.MD{a.header, a.trailer} {
		md.Delete(wire.PushbackMs)
		md.Delete(wire.Spent)
		md.Delete(wire.Stalled)
	}
	a.trailer.Set(wire.PushbackMs, wire.DoNotRetry)
}

// replayed returns the answer with the trailer that says it comes from a record.
func (a answer) replayed() answer {
	a.trailer = metadata.Join(a.trailer, metadata.Pairs(wire.Replayed, "true"))
	return a
}

func (a answer) send(ctx context.Context) (any, error) {
	// These fail only if the caller has gone.
	_ = grpc.SetHeader(ctx, a.header)
	_ = grpc.SetTrailer(ctx, a.trailer)
	return a.reply, a.err
}
