package httpretry

import (
	"cmp"
	"io"
	"net/http"
	"net/http/httptrace"
	"time"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/policy"
)

// maxHashedBody bounds what observing reads of a request's body for its own ends.
const maxHashedBody = 64 << 10

// An observedTarget has its digest taken before the request is sent. Afterwards the base transport may still be
// reading the body, and a second one from GetBody may share its file.
type observedTarget struct {
	*httpCall
	digest    uint64
	hasDigest bool
}

func (t observedTarget) Digest() (uint64, bool) { return t.digest, t.hasDigest }

// beginPreview returns nil and no error if the request is to be enforced after all.
func (c *httpCall) beginPreview(enclosing *attempt) (*engine.Preview, error) {
	ctx, target, req := c.request.Context(), observedTarget{httpCall: c}, c.describe(enclosing)
	// The digest only serves to find a handler's retry loop.
	inHandler := req.Unserved.Found || layer.From(ctx).Request() != nil
	if size := c.request.ContentLength; inHandler && (!c.body.exists() || size > 0 && size <= maxHashedBody) {
		target.digest, target.hasDigest = c.Digest()
	}
	return engine.BeginPreview(ctx, &c.transport.engine, target, req, 0)
}

// observe passes the request on unchanged, because its policy has Observe, and tells p how it went.
func (c *httpCall) observe(p *engine.Preview) (*http.Response, error) {
	var w retryWatch
	req := c.request.WithContext(httptrace.WithClientTrace(c.request.Context(), w.trace(c.request)))
	if key, add := p.Key(); add {
		req.Header = attemptHeader(req.Header, engine.Plan{Key: key}, false)
		if p.Budget().Safety != policy.Keyed {
			hideKey(req.Header) // net/http would take the key for leave to send the request again.
		}
	}
	if c.body.reopened {
		if body, err := req.GetBody(); err == nil {
			defer c.body.closeIfUnsent()
			req.Body = body
		}
	}
	resp, err := c.transport.base.RoundTrip(req)

	// A plain Transport sends a request again only if that is safe, and goes on doing so under any policy. One that wraps
	// a whole client also follows redirects, which a trace cannot tell from retries.
	_, plain := c.transport.base.(*http.Transport)
	if redirected := resp != nil && resp.Request != nil && resp.Request.Response != req.Response; !plain && !redirected {
		for _, retry := range w.retries() {
			p.Retried(c.result(&w.watch, errUnseen), retry.failed, retry.began)
			p.ReportSecondLayer(engine.LayerInner,
				"the base transport sent a request again; if it retries, that cannot be blocked, so remove it before you enforce the policy")
		}
	}
	r := c.result(&w.watch, nil)
	if err != nil || resp == nil {
		r.NeverSent = w.neverSent(false)
		r.Err = classified(cmp.Or(err, errNoResponse), r.NeverSent)
		p.End(r)
		return resp, err
	}
	r.Err, r.Trailer = vendorsVerdict(resp).apply(resp.StatusCode), signalsIn(resp.Header)
	p.End(r)
	if resp.Request == req {
		resp.Request = c.request
	}
	// The body of a 101 response can be written to as well, which a wrapper would hide.
	if p.Budget().IdleTimeout > 0 && resp.Body != nil && resp.Body != http.NoBody && resp.StatusCode != http.StatusSwitchingProtocols {
		resp.Body = observedBody{resp.Body, p}
	}
	return resp, nil
}

// errUnseen stands for a failure that the base transport kept to itself and retried. A trace does not show its status.
var errUnseen = policy.HTTPError(&http.Response{StatusCode: http.StatusServiceUnavailable})

// A retryWatch also notes each time that the base transport asks the same host again. The watch's mu guards it.
type retryWatch struct {
	watch
	// failed is when the latest send was written or answered, and zero if there has been none since the last retry.
	failed time.Time
	seen   []baseRetry
}

type baseRetry struct{ failed, began time.Time }

// maxBaseRetries is more than any policy allows, so later ones would change no count.
const maxBaseRetries = 16

func (w *retryWatch) trace(req *http.Request) *httptrace.ClientTrace {
	hooks := w.watch.trace(guard{})
	stamp := func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.failed = time.Now()
	}
	hooks.WroteHeaders = func() { w.wroteHeaders(); stamp() }
	hooks.GotFirstResponseByte = func() { w.gotResponse(); stamp() }
	resendable := invitesResend(req.Method, req.Header)
	hooks.GetConn = func(target string) {
		w.getConn(target)
		w.mu.Lock()
		defer w.mu.Unlock()
		// net/http goes on replacing stale connections when the policy is enforced.
		byNetHTTP := resendable && w.reused && w.sends > w.answers
		if !w.failed.IsZero() && !byNetHTTP && !w.strayed && len(w.seen) < maxBaseRetries {
			w.seen = append(w.seen, baseRetry{w.failed, time.Now()})
		}
		w.failed = time.Time{}
	}
	return hooks
}

func (w *retryWatch) retries() []baseRetry {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.seen
}

// An observedBody notices a Read that IdleTimeout would have ended.
type observedBody struct {
	io.ReadCloser
	preview *engine.Preview
}

func (b observedBody) Read(p []byte) (int, error) {
	began := time.Now()
	n, err := b.ReadCloser.Read(p)
	if n > 0 {
		b.preview.Awaited(time.Since(began))
	}
	return n, err
}
