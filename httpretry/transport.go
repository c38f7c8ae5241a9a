package httpretry

import (
	"context"
	"errors"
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
// the body for as long as its own context lasts, with no gap longer than IdleTimeout. If retries end on a status, the
// caller gets that last response and no error. If they end on a retryable failure of the network, the error reads as
// net/http's does, and holds a [*policy.Error].
type Transport struct {
	engine engine.Client
	base   http.RoundTripper
	// check is the function of WithResponseCheck, or nil.
	check          func(*http.Response) Verdict
	withoutHeaders bool

	// firstHost is the first that was called, and otherHosts are the rest.
	firstHost  atomic.Pointer[host]
	otherHosts memo.Map[*host]
	// confirmations has an entry for each URL that a Confirmed request has gone to. One rule may cover many handlers,
	// so a rule's answers prove nothing.
	confirmations memo.Map[*engine.Confirmation]
}

// A host is what a Transport knows about one of the hosts that it calls.
type host struct {
	// name is set only for the first.
	name string
	// retrier has a circuit breaker of its own, so that a dead host does not pause the calls to another.
	retrier *policy.Retrier
	dials   engine.DialFailures
}

// host lets the first host use the Retrier itself. Most Transports have no other, and it then shares its outages
// with a Do on the same Retrier.
func (t *Transport) host(name string) *host {
	if t.firstHost.Load() == nil {
		t.firstHost.CompareAndSwap(nil, &host{name: name, retrier: t.engine.Retrier})
	}
	if first := t.firstHost.Load(); first.name == name {
		return first
	}
	return t.otherHosts.Get(name, func(string) *host { return &host{retrier: engine.WithOwnGate(t.engine.Retrier)} })
}

// NewTransport returns a Transport for a [policy.Budget], a [*policy.Set] or a [*policy.Retrier]. It makes each
// attempt through base, or through [http.DefaultTransport] if that is nil. base must not retry, and must pass on
// each request's context. An error names the setting that is wrong.
//
// A Transport that is built on a Retrier shares its policy, allowance, log and observers, as interceptor.New does.
func NewTransport(p policy.Policy, base http.RoundTripper, opts ...Option) (*Transport, error) {
	if base == nil {
		base = http.DefaultTransport
	}
	s := settings{transport: &Transport{base: base}, forRetrier: []policy.Option{policy.WithMethodCheck()}}
	for _, o := range opts {
		if o == nil {
			return nil, errors.New("an Option is nil")
		}
		o.apply(&s)
	}
	retrier, err := policy.NewRetrier(p, s.forRetrier...)
	if err != nil {
		return nil, err
	}
	s.transport.engine.Retrier = retrier
	return s.transport, nil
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
	if req.URL == nil {
		c.body.closeIfUnsent()
		return nil, errors.New("the request has no URL")
	}
	c.host, c.start = t.host(req.URL.Host), time.Now()
	if t.engine.Observing() {
		if p, err := c.beginPreview(enclosing); err != nil {
			c.body.closeIfUnsent()
			return nil, err
		} else if p != nil {
			return c.observe(p)
		}
	}
	defer c.body.closeIfUnsent()
	if err := engine.Begin(req.Context(), &c.state, &t.engine, c, c.describe(enclosing), c.start); err != nil {
		return nil, err
	}
	defer c.end()

	run := engine.Retry[*attempt, *httpCall]
	if c.state.Budget().HedgeAfter > 0 {
		run = engine.Hedge[*attempt, *httpCall]
	}
	last, err := run(&c.state, c, c.start)
	engine.Remember(&c.state, c, err)
	// A response would pass for the server's last word on a write that may yet succeed.
	undecided := errors.Is(err, errUndecided) && errors.As(err, new(*policy.Error))
	// A caller that has stopped waiting gets the reason, since it could not read the body.
	if last != nil && last.response != nil && !undecided && (err == nil || req.Context().Err() == nil) {
		return last.handOver(), nil
	}
	// If the context ended during a wait, the last attempt's error is not why the call has ended.
	if ended := req.Context().Err(); last != nil && (ended == nil || errors.Is(last.baseErr, ended) || errors.Is(last.baseErr, context.Cause(req.Context()))) {
		return nil, forCaller(err, last.baseErr)
	}
	return nil, forCaller(err, nil)
}
