package policy

import (
	"context"

	"github.com/retrybudget/retrybudget/internal/run/layer"
)

// Optional returns a context for calls that the work can do without, such as a lookup in a cache.
//
// A call that has used up its retries normally keeps the handler or the [Do] around it from being retried,
// in case it is why they fail. A call under this context does not, so do not fail because of it. It is retried
// as usual, and if it sends a write that a rerun would repeat, that still forbids the rerun.
func Optional(ctx context.Context) context.Context {
	return layer.Begin(ctx, layer.Terms{KeepsPushback: true})
}
