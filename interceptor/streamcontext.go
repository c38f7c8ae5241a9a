package interceptor

import (
	"context"

	"github.com/retrybudget/retrybudget/internal/health/replica"
)

// Context has the lifetime of the stream, and the values of the attempt, which grpc.PreparedMsg needs. It leaves
// out what we added for that attempt: a call made on it is not a retry, and needs a key of its own.
func (s *stream) Context() context.Context {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx == nil {
		if s.ctx, s.cancel = context.WithCancel(s.call.ctx); s.done {
			s.cancel()
		}
	}
	return streamContext{s.ctx, withoutMetadata(context.WithoutCancel(s.opened.streamCtx))}
}

type streamContext struct {
	context.Context
	values context.Context
}

func (c streamContext) Value(key any) any {
	if key != (attemptKey{}) && key != (replica.RouteKey{}) {
		if v := c.values.Value(key); v != nil {
			return v
		}
	}
	return c.Context.Value(key)
}
