package httpretry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/health/replica"
	"github.com/retrybudget/retrybudget/internal/wire"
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
	// key and previous are those of the attempt's Plan.
	key      string
	previous int
	// sentOnce says that net/http must not send the request again if it may have run.
	sentOnce bool
	route    replica.Route
	watch    watch

	// settled is set by whichever comes first: the response's headers, the timeout or Cancel.
	settled atomic.Bool
	// response is nil unless the headers came first, and again once it has been discarded.
	response   *http.Response
	body       responseBody
	handedOver bool
	// baseErr is what the base transport returned, unless it was we who ended the attempt.
	baseErr error
}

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

// passesAgain reports whether req is really attempt a, passing through a second Transport. Middleware between the two
// may have chosen another host, but a request that it has made for itself would lack our header.
func (a *attempt) passesAgain(req *http.Request) bool {
	if a == nil || req.URL == nil || req.Method != a.request.Method || req.URL.Path != a.request.URL.Path {
		return false
	}
	return req.URL.Host == a.request.URL.Host || req.Header[canonical(wire.TimeoutMs)] != nil
}

// NewAttempt prepares a request of its own for the attempt, since a RoundTripper must not change its caller's.
func (c *httpCall) NewAttempt(plan engine.Plan) *attempt {
	if c.state.Budget().HedgeAfter == 0 {
		c.latest.Discard()
	}
	a := &attempt{call: c, earlier: c.latest, deadline: plan.Deadline, key: plan.Key, previous: plan.Previous}
	c.latest = a
	a.Context, a.cancel = context.WithCancelCause(c.state.Context())
	header := attemptHeader(c.request.Header, plan, !c.transport.withoutHeaders)
	var g guard
	if a.sentOnce = c.mustBeSentOnce(); a.sentOnce {
		// Hiding the key is better than the guard, which cannot tell that nothing was written, and so stops that resend too.
		// But any other base transport may look for the key by its usual name.
		_, plain := c.transport.base.(*http.Transport)
		if plain {
			hideKey(header)
		}
		// Middleware may yet add a key.
		if invites := invitesResend(c.request.Method, header); invites || !plain {
			g = guard{stop: a.cancel, byKey: plan.Key != "" || !invites}
		}
	}
	a.request = c.request.WithContext(httptrace.WithClientTrace(a, a.watch.trace(g)))
	a.request.Header = header
	return a
}

// mustBeSentOnce reports whether the request's Safety forbids net/http to repeat it. A caller's mark allows that,
// as it does without us, unless the policy holds the request to be Unsafe even with a key.
func (c *httpCall) mustBeSentOnce() bool {
	if c.state.MayRepeat() {
		return false
	}
	if !isMarked(c.request.Header) {
		return true
	}
	withKey := c.forPolicy()
	withKey.HasKey = true
	return c.host.retrier.Begin(c.request.Context(), withKey, c.start).Budget().Safety == policy.Unsafe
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

// Send makes the attempt through the base transport.
func (c *httpCall) Send(a *attempt) engine.Result {
	// A deadline of ours would also cut off the response's body. And where the caller's comes as soon, a timer would
	// race with it, and hide its cause.
	if deadline, ok := a.Deadline(); !ok || a.deadline.Before(deadline) {
		defer time.AfterFunc(time.Until(a.deadline), func() { a.interrupt(errTimedOut) }).Stop()
	}
	if c.body.exists() {
		body, err := c.body.open(a)
		lent := c.body.lent
		if err != nil {
			if a.Err() == nil {
				err = policy.Permanent(fmt.Errorf("GetBody: %w", err))
			}
			return engine.Result{Failure: policy.Failure{Err: err, NeverSent: true}}
		}
		if a.request.Body = body; c.body.canRepeat() {
			a.request.GetBody = lent.again
		}
		// Over HTTP/1.1, net/http does not return while a Read of the body is blocked. Closing the body ends that Read.
		if _, mayBlock := body.(*upload); mayBlock {
			defer context.AfterFunc(a, func() { lent.close() })()
		}
	}
	resp, err := c.transport.base.RoundTrip(a.request) //nolint:bodyclose // the attempt keeps it, for Discard or the caller
	var verdict Verdict
	switch {
	case err != nil:
	case resp == nil:
		err = errNoResponse
	default:
		a.keep(resp)
		verdict = a.askCheck()
	}
	if interrupted := a.settled.Swap(true); interrupted || err != nil {
		if interrupted {
			<-a.Done() // The cause is set just after the flag.
		}
		defer a.Discard()
		return c.failure(a, err)
	}
	c.host.dials.Succeeded()
	if a.body.source == nil {
		a.cancel(nil)
	}
	return c.judge(a, verdict)
}

var errNoResponse = errors.New("the base transport returned neither a response nor an error")

func (c *httpCall) result(w *watch, err error) engine.Result {
	r := engine.Result{Failure: policy.Failure{Err: err}, Peer: w.peer()}
	if !c.body.canRepeat() {
		r.Committed = policy.ReasonUncopyable
	}
	return r
}

// failure gathers the facts about an attempt that got no response in time.
func (c *httpCall) failure(a *attempt, err error) engine.Result {
	if cause := context.Cause(a); errors.Is(cause, errBroken) || errors.Is(cause, errTimedOut) || err == nil {
		err = cmp.Or(cause, context.Canceled)
	} else {
		a.baseErr = err
	}
	neverSent := a.watch.neverSent(a.sentOnce)
	r := c.result(&a.watch, classified(err, neverSent))
	if r.NeverSent = neverSent; !neverSent {
		c.mayBeRunning.Store(true)
	} else if c.request.Context().Err() == nil {
		r.DownFor = c.host.dials.Failed(time.Now(), c.state.Budget().Total)
	}
	// What net/http has sent again counts against MaxAttempts, or the two would multiply. A send on a stale connection
	// does not count. But if the last one broke too, it is the server that drops the requests, and all of them do.
	sends, stale := a.watch.unanswered()
	if r.InnerAttempts = sends - stale; r.Peer != nil && a.Err() == nil {
		r.InnerAttempts = sends
	}
	if a.sentOnce || r.InnerAttempts < 2 {
		r.InnerAttempts = 0
	}
	return r
}
