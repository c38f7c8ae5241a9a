package httpretry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/health/replica"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/policy"
)

// An attempt is one try of a request. To save allocations it is its own context.
type attempt struct {
	context.Context
	cancel  context.CancelCauseFunc
	call    *httpCall
	earlier *attempt

	request  *http.Request
	deadline time.Time
	isRetry  bool
	route    replica.Route
	watch    watch

	// settled is set by whichever comes first: the response's headers, the timeout or Cancel.
	settled atomic.Bool
	// response is nil unless the headers came first, and again once it has been discarded.
	response   *http.Response
	body       responseBody
	handedOver bool
}

var (
	errTimedOut = fmt.Errorf("no response within the attempt's timeout: %w", context.DeadlineExceeded)
	errBroken   = fmt.Errorf("the connection or the stream broke before any response: %w", io.ErrUnexpectedEOF)
)

type attemptKey struct{}

func attemptFrom(ctx context.Context) *attempt {
	// A request that is made with a response's context, once that has come, is no part of the attempt.
	if a, _ := ctx.Value(attemptKey{}).(*attempt); a != nil && !a.settled.Load() {
		return a
	}
	return nil
}

func (a *attempt) Value(key any) any {
	if key == (attemptKey{}) {
		return a
	}
	return a.Context.Value(key)
}

// passesAgain reports whether req is really attempt a, passing through a second Transport.
func (a *attempt) passesAgain(req *http.Request) bool {
	return a != nil && req.URL != nil && req.Method == a.request.Method && req.URL.Path == a.request.URL.Path
}

// NewAttempt prepares a request of its own for the attempt, since a RoundTripper must not change its caller's.
func (c *httpCall) NewAttempt(plan engine.Plan) *attempt {
	if c.state.Budget().HedgeAfter == 0 {
		c.latest.discard()
	}
	a := &attempt{call: c, earlier: c.latest, deadline: plan.Deadline, isRetry: plan.Previous > 0}
	c.latest = a
	a.Context, a.cancel = context.WithCancelCause(c.state.Context())
	a.request = c.request.WithContext(httptrace.WithClientTrace(a, a.watch.trace(a.cancel)))
	a.request.Header = attemptHeader(c.request.Header, plan)
	// With no GetBody, net/http says why it wanted to send the request again. See turnedAway.
	if match.Repeats(c.state.Budget().Safety, false) {
		a.request.GetBody = nil
	}
	return a
}

// Route is unused, since no balancer of ours steers an HTTP request.
func (a *attempt) Route() *replica.Route { return &a.route }

// Cancel spares an attempt that has its response, which the caller may yet read.
func (a *attempt) Cancel() { a.interrupt(context.Canceled) }

func (a *attempt) interrupt(cause error) {
	if !a.settled.Swap(true) {
		a.cancel(cause)
	}
}

// Send makes the attempt through the base transport. It uses a timer in place of a deadline, which would also
// cut off the response's body.
func (c *httpCall) Send(a *attempt) engine.Result {
	timer := time.AfterFunc(time.Until(a.deadline), func() { a.interrupt(errTimedOut) })
	defer timer.Stop()
	if c.body.exists() {
		body, err := c.body.open(a)
		if err != nil {
			if a.Err() == nil {
				err = policy.Permanent(fmt.Errorf("GetBody: %w", err))
			}
			return engine.Result{Failure: policy.Failure{Err: err, NeverSent: true}}
		}
		a.request.Body = body
		// Over HTTP/1.1, net/http does not return while a Read of the body is blocked. Closing the body ends that Read.
		defer context.AfterFunc(a, func() { _ = body.Close() })()
	}
	resp, err := c.transport.base.RoundTrip(a.request)
	if err == nil && resp == nil {
		err = errors.New("the base transport returned neither a response nor an error")
	}
	if interrupted := a.settled.Swap(true); interrupted || err != nil {
		if interrupted {
			<-a.Done() // The cause is set just after the flag.
		}
		if err == nil && resp.Body != nil {
			_ = resp.Body.Close() // It came too late, and its context has ended.
		}
		return c.failure(a, err)
	}

	a.keep(resp)
	c.dialFailures().Succeeded()
	// HTTPError gets no headers, since signalsIn may know a more exact form of Retry-After.
	r := c.result(a, policy.HTTPError(&http.Response{StatusCode: resp.StatusCode}))
	r.Trailer = signalsIn(resp.Header)
	r.Overloaded = len(r.Trailer[wire.EnvoyRateLimited])+len(r.Trailer[wire.EnvoyOverloaded]) > 0
	return r
}

func (c *httpCall) result(a *attempt, err error) engine.Result {
	r := engine.Result{Failure: policy.Failure{Err: err}, Peer: a.watch.peer()}
	if !c.body.canRepeat() {
		r.Committed = policy.ReasonUncopyable
	}
	return r
}

// failure gathers the facts about an attempt that got no response.
func (c *httpCall) failure(a *attempt, err error) engine.Result {
	switch cause := context.Cause(a); {
	case errors.Is(cause, errBroken), errors.Is(cause, errTimedOut), err == nil:
		err = cause
	case errors.Is(err, io.EOF), errors.Is(err, net.ErrClosed), errors.Is(err, io.ErrClosedPipe):
		// Elsewhere these need not mean a failure of the network, so the classifier cannot know them.
		err = fmt.Errorf("%w: %w", errBroken, err)
	}
	turnedAway := a.watch.turnedAway(err)
	if found := cannotResendText.FindStringSubmatch(err.Error()); found != nil {
		err = errors.New(found[1]) // The rest asks for a GetBody, which the caller may well have given.
	}
	r := c.result(a, err)
	if r.NeverSent = a.watch.neverConnected(); r.NeverSent && c.request.Context().Err() == nil {
		r.DownFor = c.dialFailures().Failed(time.Now(), c.state.Budget().Total)
	}
	r.NeverSent = r.NeverSent || turnedAway
	a.cancel(err)
	return r
}
