package httpretry

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/wire/memo"
	"github.com/retrybudget/retrybudget/policy"
)

// A Transport is an [http.RoundTripper] that retries the requests to one dependency from one allowance.
// Make one for each dependency and keep it. It is safe for concurrent use.
//
// GET, HEAD, OPTIONS, PUT and DELETE are Idempotent. Any other request is Unsafe, and so is retried only if it
// never left the client, unless its caller has set Idempotency-Key or the policy says otherwise.
// A body is sent again through GetBody. A request that has a body and no GetBody gets one attempt.
//
// An attempt's timeout covers the upload, and ends when the response's headers arrive. The caller can then read
// the body for as long as its own context lasts. If retries end on a status, the caller gets that last response
// and no error. If they end on a retryable failure of the network, the error holds a [*policy.Error].
type Transport struct {
	engine engine.Client
	base   http.RoundTripper
	hosts  memo.Map[*engine.DialFailures]
	// durableAcks says, for each URL that a Confirmed request has gone to, whether its last success was
	// acknowledged as durable. One rule may cover many handlers, so a rule's answers prove nothing.
	durableAcks memo.Map[*atomic.Bool]
}

// An Option configures a [Transport]. For the other settings of a [policy.Retrier], build the Transport on one.
type Option interface{ forRetrier() policy.Option }

type option struct{ policy.Option }

func (o option) forRetrier() policy.Option { return o.Option }

// WithLogger sends the decision log to logger. The default, and nil, is whatever slog.Default returns at the time.
func WithLogger(logger *slog.Logger) Option { return option{policy.WithLogger(logger)} }

// WithObserver adds an observer.
func WithObserver(o policy.Observer) Option { return option{policy.WithObserver(o)} }

// NewTransport returns a Transport for a [policy.Budget], a [*policy.Set] or a [*policy.Retrier]. It makes each
// attempt through base, or through [http.DefaultTransport] if that is nil. base must not retry, and must pass on
// each request's context. An error names the setting that is wrong.
//
// A Transport that is built on a Retrier shares its policy, allowance, log and observers, as interceptor.New does.
func NewTransport(p policy.Policy, base http.RoundTripper, opts ...Option) (*Transport, error) {
	forRetrier := []policy.Option{policy.WithMethodCheck()}
	for _, o := range opts {
		if o == nil {
			return nil, errors.New("an Option is nil")
		}
		forRetrier = append(forRetrier, o.forRetrier())
	}
	retrier, err := policy.NewRetrier(p, forRetrier...)
	if err != nil {
		return nil, err
	}
	if base == nil {
		base = http.DefaultTransport
	}
	return &Transport{engine: engine.Client{Retrier: retrier}, base: base}, nil
}

// Update replaces the policy at once, as [policy.Retrier.Update] does. It lets policyfile.Watch reload a Transport.
func (t *Transport) Update(p policy.Policy) error { return t.engine.Retrier.Update(p) }

// CloseIdleConnections closes those of the base transport, if it can.
func (t *Transport) CloseIdleConnections() {
	(&http.Client{Transport: t.base}).CloseIdleConnections()
}

// RoundTrip sends req, and sends it again as the policy allows. Each redirect is a call of its own.
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	enclosing := attemptFrom(req.Context())
	if enclosing.passesAgain(req) {
		enclosing.call.state.ReportSecondLayer(engine.LayerOurs, "one Transport wraps another; the inner one does nothing, so remove it")
		return t.base.RoundTrip(req)
	}
	c := &httpCall{transport: t, request: req, body: requestBody{request: req}}
	defer c.body.closeIfUnsent()
	if req.URL == nil {
		return nil, errors.New("the request has no URL")
	}
	now := time.Now()
	if err := engine.Begin(req.Context(), &c.state, &t.engine, c, c.describe(enclosing), now); err != nil {
		return nil, err
	}
	defer c.end()

	run := engine.Retry[*attempt, *httpCall]
	if c.state.Budget().HedgeAfter > 0 {
		run = engine.Hedge[*attempt, *httpCall]
	}
	last, err := run(&c.state, c, now)
	engine.Remember(&c.state, c, err)
	// A caller that has stopped waiting gets the reason, since it could not read the body.
	if last != nil && last.response != nil && (err == nil || req.Context().Err() == nil) {
		return last.handOver(), nil
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = timeoutError{err}
	}
	return nil, err
}

// A timeoutError lets url.Error.Timeout see a timeout, since that method does not unwrap.
type timeoutError struct{ error }

func (e timeoutError) Timeout() bool { return true }
func (e timeoutError) Unwrap() error { return e.error }
