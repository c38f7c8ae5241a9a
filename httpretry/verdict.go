package httpretry

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/policy"
)

// This file decides whether a response is a failure, and whether another attempt could end differently.

// A Verdict is what the function of [WithResponseCheck] makes of a response. The zero value leaves that to the status
// and the headers. A retry that a Verdict asks for is still subject to the budget, the allowance and a server's stop.
type Verdict struct {
	retry, stop, unprocessed bool
	wait                     time.Duration
}

// Retry asks for a retry if the request's Safety allows one, whatever the status.
func Retry() Verdict { return Verdict{retry: true} }

// RetryAfter is [Retry] with a shortest wait. A wait of zero or less gives the usual back-off.
func RetryAfter(wait time.Duration) Verdict { return Verdict{retry: true, wait: wait} }

// Unprocessed is [RetryAfter] for a request that the server refused before it had any effect, so that even an Unsafe
// one is retried. Say it only where the API promises that: a mistake repeats a write.
func Unprocessed(wait time.Duration) Verdict {
	return Verdict{retry: true, unprocessed: true, wait: wait}
}

// DoNotRetry gives the response to the caller, whatever its status.
func DoNotRetry() Verdict { return Verdict{stop: true} }

// apply returns the error that stands for a response with this status, or nil for a success.
func (v Verdict) apply(status int) error {
	// HTTPError gets no headers, since signalsIn knows more forms of Retry-After.
	err := policy.HTTPError(&http.Response{StatusCode: status})
	if v.retry && err == nil {
		err = fmt.Errorf("HTTP %d, which the response check took for a failure", status)
	}
	switch {
	case v.stop:
		return policy.Permanent(err)
	case v.wait > 0:
		return policy.RetryAfter(err, v.wait)
	case v.retry:
		return policy.Temporary(err)
	default:
		return err
	}
}

// askCheck shows the attempt's response to the user's check. What that reads of the body is kept for the caller.
func (a *attempt) askCheck() Verdict {
	check := a.call.transport.check
	if check == nil {
		return Verdict{}
	}
	shown := *a.response
	if shown.Body = http.NoBody; a.body.source != nil {
		shown.Body = io.NopCloser(io.LimitReader(peeker{&a.body}, drainLimit))
	}
	return check(&shown)
}

// vendorsVerdict reads the headers by which Stripe, OpenAI and others say whether a failure is worth a retry.
func vendorsVerdict(resp *http.Response) Verdict {
	if resp.StatusCode < wire.FirstErrorStatus {
		return Verdict{}
	}
	says := func(word string) bool {
		return strings.EqualFold(resp.Header.Get("Stripe-Should-Retry"), word) || strings.EqualFold(resp.Header.Get("X-Should-Retry"), word)
	}
	return Verdict{stop: says("false"), retry: says("true")}
}

// judge returns the result of an attempt that has its response. v is the check's verdict.
func (c *httpCall) judge(a *attempt, v Verdict) engine.Result {
	resp, signals := a.response, signalsIn(a.response.Header)
	vendors := vendorsVerdict(resp)
	running := v == Verdict{} && !vendors.stop && c.conflictsWithItself(a)
	switch {
	case running && signals[wire.RetryAfter] == nil:
		v = RetryAfter(c.pollInterval(a))
	case running:
		v = Retry()
	case v == Verdict{}:
		v = vendors
	}
	err := v.apply(resp.StatusCode)
	if running {
		c.isRunning.Store(true)
	}
	if err != nil && c.isRunning.Load() {
		err = fmt.Errorf("%w: %w", errUndecided, err)
	}
	// Any of these may come from a proxy that has given up on a server which is still at work.
	if resp.StatusCode >= http.StatusInternalServerError && !v.unprocessed {
		c.mayBeRunning.Store(true)
	}
	r := c.result(&a.watch, err)
	r.Trailer, r.Unprocessed = signals, v.unprocessed
	r.Overloaded = len(signals[wire.EnvoyRateLimited])+len(signals[wire.EnvoyOverloaded]) > 0
	return r
}

// conflictsWithItself reports whether a's response is the 409 that an API which deduplicates gives while the key's first
// request is still running. That is no refusal.
func (c *httpCall) conflictsWithItself(a *attempt) bool {
	if a.response.StatusCode != http.StatusConflict || a.key == "" || a.response.Header.Get(wire.Replayed) != "" {
		return false
	}
	unanswered, _ := a.watch.unanswered()
	return c.mayBeRunning.Load() || unanswered > 0
}

var errUndecided = errors.New("the outcome is unknown, since an earlier attempt may still be running")

// pollInterval spreads the attempts that follow a over the time that is left. The usual back-off would spend them all
// in the first moments of a slow write.
func (c *httpCall) pollInterval(a *attempt) time.Duration {
	b := c.state.Budget()
	end := c.start.Add(b.Total)
	if deadline, ok := c.request.Context().Deadline(); ok && deadline.Before(end) {
		end = deadline
	}
	return min(time.Until(end)/time.Duration(max(b.MaxAttempts-a.previous, 1)), b.AttemptTimeout)
}
