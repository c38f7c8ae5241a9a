package httpretry

import (
	"cmp"
	"io"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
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

// beginPreview returns nil if the request is to be enforced after all.
func (c *httpCall) beginPreview(enclosing *attempt) *engine.Preview {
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
	var w watch
	trace := w.trace(guard{})
	c.watchForRetries(&w, p)
	req := c.request.WithContext(httptrace.WithClientTrace(c.request.Context(), trace))
	if c.body.reopened {
		if body, err := req.GetBody(); err == nil {
			defer c.body.closeIfUnsent()
			req.Body = body
		}
	}
	resp, err := c.transport.base.RoundTrip(req)

	r := c.result(&w, nil)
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

// errUnseen stands for a response that the base transport kept to itself and retried. A trace does not show its status.
var errUnseen = policy.HTTPError(&http.Response{StatusCode: http.StatusServiceUnavailable})

// watchForRetries tells p whenever the base transport asks the same host again after a response.
func (c *httpCall) watchForRetries(w *watch, p *engine.Preview) {
	var answered atomic.Pointer[time.Time]
	w.hooks.GotFirstResponseByte = func() {
		w.gotResponse()
		answered.Store(new(time.Now()))
	}
	w.hooks.GetConn = func(target string) {
		w.getConn(target)
		if at := answered.Swap(nil); at != nil && !w.hasStrayed() {
			p.Retried(c.result(w, errUnseen), *at, time.Now())
		}
	}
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
