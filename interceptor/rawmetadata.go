package interceptor

import (
	"context"

	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/internal/wire"
)

// This file lets a call that carries none of our headers find that out in one step. Package metadata offers only a
// copy of the whole map, or a search for one name that goes through all of it when the name is missing. Five such
// searches were half of what NewServer cost.

// These are the context keys under which package metadata keeps its values.
var (
	incomingKey = keyAskedBy(metadata.ValueFromIncomingContext)
	outgoingKey = keyAskedBy(metadata.ValueFromOutgoingContext)
)

// A keyRecorder is an empty context that remembers the last key that it was asked for.
type keyRecorder struct {
	context.Context
	key any
}

func (r *keyRecorder) Value(key any) any {
	r.key = key
	return nil
}

func keyAskedBy(lookUp func(context.Context, string) []string) any {
	r := &keyRecorder{Context: context.Background()}
	lookUp(r, "")
	return r.key
}

func hasOutgoingMetadata(ctx context.Context) bool { return ctx.Value(outgoingKey) != nil }

// mayHaveRetrySignals is false only if the request being served has none.
func mayHaveRetrySignals(ctx context.Context) bool {
	md, ok := ctx.Value(incomingKey).(metadata.MD)
	for name := range md {
		if wire.NamesRetrySignal(name) {
			return true
		}
	}
	return !ok
}
