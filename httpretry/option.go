package httpretry

import (
	"log/slog"
	"net/http"

	"github.com/retrybudget/retrybudget/policy"
)

// An Option configures a [Transport]. For the other settings of a [policy.Retrier], build the Transport on one.
type Option interface{ apply(*settings) }

type settings struct {
	transport  *Transport
	forRetrier []policy.Option
}

type option func(*settings)

func (o option) apply(s *settings) { o(s) }

func forRetrier(o policy.Option) Option {
	return option(func(s *settings) { s.forRetrier = append(s.forRetrier, o) })
}

// WithLogger sends the decision log to logger. The default, and nil, is whatever slog.Default returns at the time.
func WithLogger(logger *slog.Logger) Option { return forRetrier(policy.WithLogger(logger)) }

// WithObserver adds an observer.
func WithObserver(o policy.Observer) Option { return forRetrier(policy.WithObserver(o)) }

// WithResponseCheck has check judge each response, for an API whose statuses do not tell the whole story.
// check may read the first 64 KiB of the body, and the caller still gets all of it. That reading counts against the
// attempt's timeout, so look at the status first if the body may be slow. check must not change the response or keep
// it, and may be called from several goroutines at once. It is not called while the policy observes.
func WithResponseCheck(check func(*http.Response) Verdict) Option {
	return option(func(s *settings) { s.transport.check = check })
}

// WithoutRetryHeaders sends none of our headers, which mean nothing to a third party. The exception is the
// Idempotency-Key of a Keyed request, whose retries are safe only with it. Do not use this for a service that has
// [NewHandler], which needs the headers to keep retries to one layer.
func WithoutRetryHeaders() Option {
	return option(func(s *settings) { s.transport.withoutHeaders = true })
}
