package httpretry

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"hash/maphash"
	"net/http"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/engine/unserved"
	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/policy"
)

// An httpCall is one request with all its attempts. It is the engine's Target and its Transport.
type httpCall struct {
	transport *Transport
	host      *host
	request   *http.Request
	start     time.Time
	body      requestBody
	state     engine.Driver
	// latest is the last attempt that was made. Each leads to the one before it.
	latest *attempt
	// mayBeRunning is set once an attempt has ended in a way that leaves its server free to go on with the request.
	// isRunning is set once a 409 has said that it does.
	mayBeRunning, isRunning atomic.Bool
}

// forPolicy returns what chooses the request's budget, apart from its key.
func (c *httpCall) forPolicy() policy.Request {
	req := c.request
	// Bodies from GetBody may share one file, so only requests with no body are hedged.
	r := policy.Request{Method: cmp.Or(req.Method, http.MethodGet), Path: cmp.Or(req.URL.Path, "/"), Concurrent: !c.body.exists()}
	if req.URL.RawPath != "" {
		r.EscapedPath = req.URL.EscapedPath()
	}
	return r
}

// describe tells the engine about the request. enclosing is the attempt whose context it has, or nil.
func (c *httpCall) describe(enclosing *attempt) engine.Request {
	req, ctx := c.request, c.request.Context()
	r := engine.Request{
		Request:          c.forPolicy(),
		KeyInvitesResend: !c.body.exists(),
		KeyOnlyIfKeyed:   c.transport.withoutHeaders,
		Retrier:          c.host.retrier,
		Endpoint:         c,
		Unserved:         unserved.Find(ctx),
		InAttempt:        enclosing != nil && enclosing.call.transport == c.transport,
		IsRetry:          enclosing != nil && enclosing.previous > 0,
	}
	if r.HeaderKeys = valuesInAnyCase(req.Header, wire.Key); len(r.HeaderKeys) > 0 {
		r.HasKey, r.InboundKeys = true, metadata.ValueFromIncomingContext(ctx, wire.Key)
	}
	// A write that is redirected is still the same write, though net/http knows nothing of the key that we gave it.
	if from := req.Response; from != nil && from.Request != nil && from.Request.Method == req.Method {
		if key := from.Request.Header.Get(canonical(wire.Key)); key != "" {
			r.KeyChoice = keys.Choice{Mode: keys.Given, Value: key}
		}
	}
	// A reverse proxy copies the signals of the request that it serves. NewHandler would have read them already.
	if !r.IsRetry && hasRetrySignal(req.Header) && layer.From(ctx).Request() == nil {
		r.IsRetry, _ = wire.ReadRetrySignals(func(name string) []string { return req.Header[canonical(name)] })
	}
	return r
}

// end frees every response but the one that the caller has been given.
func (c *httpCall) end() {
	for a := c.latest; a != nil; a = a.earlier {
		a.Discard()
	}
	c.state.End()
}

// Wait sits out a Wait step. Meanwhile it reads ahead in the last response, which frees that connection for
// the retry. The response itself is kept, since the caller gets it if no retry follows after all.
func (c *httpCall) Wait(step policy.Step) error {
	ctx := c.state.Context()
	start := time.Now()
	ahead := c.latest.readAhead()
	if step.Delay > 0 {
		clock.Sleep(cmp.Or(step.Wake, ctx), step.Delay)
	}
	ahead.await(ctx, drainGrace-time.Since(start))
	return nil
}

// Message is only for interceptor.WithOuterRetries, as is Address.
func (c *httpCall) Message() any    { return nil }
func (c *httpCall) Address() string { return c.request.URL.Host }

// Fingerprint is part of a derived key, and docs/protocol.md specifies it.
func (c *httpCall) Fingerprint() []byte {
	uri := c.request.URL.RequestURI()
	sum := sha256.New()
	sum.Write(append(binary.BigEndian.AppendUint64(nil, uint64(len(uri))), uri...))
	if err := c.body.copyTo(c.request.Context(), sum); err != nil {
		return nil
	}
	return sum.Sum(nil)
}

func (c *httpCall) Digest() (uint64, bool) {
	sum := c.Fingerprint()
	return maphash.Bytes(seed, sum), sum != nil
}

var seed = maphash.MakeSeed()

// Destination adds up the hashes of the headers, so that their order does not matter.
func (c *httpCall) Destination() uint64 {
	sum := maphash.Comparable(seed, [2]string{c.request.URL.Host, c.request.Host})
	for name, values := range c.request.Header {
		for _, value := range values {
			sum += maphash.Comparable(seed, [2]string{name, value})
		}
	}
	return sum
}

func (c *httpCall) Confirmation() *engine.Confirmation {
	req := c.request
	return c.transport.confirmations.Get(req.Method+" "+req.Host+" "+req.URL.String(), engine.NewConfirmation)
}

// EndpointName names the handler that the request is for, as well as a client can. One rule may cover many handlers,
// and one handler many paths, so a segment that has a digit is taken for an id unless it is a version such as v2.
func (c *httpCall) EndpointName() string {
	host := cmp.Or(c.request.Host, c.request.URL.Host)
	// A rule for a whole path, such as /orders/{id}/pay, says better than we can guess which requests share a handler.
	if rule := c.state.Budget().Method; !strings.HasSuffix(rule, "*") && !strings.HasSuffix(rule, "...}") {
		return host + " " + rule
	}
	segments := strings.Split(c.request.URL.Path, "/")
	for i, s := range segments {
		if strings.ContainsAny(s, "0123456789") && !versionSegment.MatchString(s) {
			segments[i] = "{}"
		}
	}
	return host + " " + c.request.Method + " " + strings.Join(segments, "/")
}

var versionSegment = regexp.MustCompile(`^v\d{1,2}([a-z.]+\d?)?$`)
