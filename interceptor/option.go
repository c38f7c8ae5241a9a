package interceptor

import (
	"context"
	"log/slog"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/policy"
)

// An Option configures a [Client].
type Option interface{ apply(*config) }

type config struct {
	forRetrier []policy.Option
	outer      *engine.Operations
}

// A retrierOption is an Option that only needs passing on to the Client's Retrier.
type retrierOption struct{ option policy.Option }

func (o retrierOption) apply(c *config) { c.forRetrier = append(c.forRetrier, o.option) }

// WithLogger sends the decision log to logger. The default, and nil, is whatever slog.Default returns
// at the time. Fields that go-grpc-middleware's logging package put in the context are added.
func WithLogger(logger *slog.Logger) Option { return retrierOption{policy.WithLogger(logger)} }

// WithMiddlewareLogger sends the decision log to a go-grpc-middleware logger instead. That interface
// cannot say which levels it drops, so a record is built for every success too.
func WithMiddlewareLogger(logger logging.Logger) Option {
	if logger == nil {
		return WithLogger(nil)
	}
	return WithLogger(slog.New(middlewareHandler{logger: logger}))
}

// WithoutLogLimit is [policy.WithoutLogLimit] for a Client.
func WithoutLogLimit() Option { return retrierOption{policy.WithoutLogLimit()} }

// WithObserver adds an observer.
func WithObserver(o policy.Observer) Option {
	return retrierOption{policy.WithObserver(o)}
}

// WithClassifier is [policy.WithClassifier] for a Client. classify is also asked whenever an inner
// interceptor tries to send a failed attempt again.
func WithClassifier(classify func(err error, retryable bool) bool) Option {
	return retrierOption{policy.WithClassifier(classify)}
}

// WithCorrelationID is [policy.WithCorrelationID] for a Client.
func WithCorrelationID(id func(context.Context) string) Option {
	return retrierOption{policy.WithCorrelationID(id)}
}

// WithOuterRetries is for a connection whose SDK retries by itself and cannot be told not to. Such a loop sends the
// same request object again. With this option, a unary call whose object has failed at the same target in the last
// two minutes, and has not changed since, is a retry of that call.
//
// The retry has the same key and one attempt, which the allowance pays for, and it waits for what is left of a
// server's hint. If Safety, the server or the policy forbids a retry, it is not sent, and fails with the earlier
// status. After ten such refusals the code is Unknown, to end a loop that has no limit. After Unauthenticated the
// server is taken to have done nothing, so the retry keeps its key and is free whatever its Safety.
//
// Refusals end, so that a heartbeat which reuses its object recovers from a failure. If a retry would repeat a
// write, the object counts as new again once a call has been given Unknown and two minutes have passed since the
// failure. So a loop that retries even Unknown for longer than that does repeat the write. Any other refusal, say for
// a stop signal or an empty allowance, ends two minutes after the failure, or with the server's hint if that is
// later. The next call is then sent as a first attempt, with the same key.
//
// Do not use a request object again for a new operation. If the last one failed, the new one is taken for its
// retry, and a server that deduplicates does not run it. A success, or a final answer such as NotFound, ends the
// operation. A call is also new if its caller gives it another key, or if it is made in another handler or another
// run of a Do. Other metadata, or progress in a Keep, does not make it new, since SDKs change headers between their
// tries.
//
// If two calls with one object fail side by side, neither write is retried, because their keys cannot be told
// apart.
func WithOuterRetries() Option { return outerOption{} }

type outerOption struct{}

func (outerOption) apply(c *config) { c.outer = new(engine.Operations) }
