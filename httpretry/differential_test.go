package httpretry_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/policy"
)

// These tests send the same request through plain net/http and through a Transport that retries nothing.

// An outcome is all that a caller and a server can see of one request.
type outcome struct {
	Status, Body, Proto string
	Length              int64
	Header, Trailer     http.Header
	Err                 errorFacts
	// Received has each request as the server got it.
	Received []string
}

// errorFacts are the answers to the questions that callers ask of an error.
type errorFacts struct {
	Text                                     string
	Timeout, Temporary, InnerIsNetError      bool
	Canceled, Deadline, Cause, EOF, ShortEOF bool
	Refused, OpError, Certificate            bool
}

var (
	errCause = errors.New("the caller's own cause")
	port     = regexp.MustCompile(`127\.0\.0\.1:\d+`)
)

func factsOf(err error) errorFacts {
	if err == nil {
		return errorFacts{}
	}
	f := errorFacts{
		Text: port.ReplaceAllString(err.Error(), "host"), Canceled: errors.Is(err, context.Canceled), Deadline: errors.Is(err, context.DeadlineExceeded),
		Cause: errors.Is(err, errCause), EOF: errors.Is(err, io.EOF), ShortEOF: errors.Is(err, io.ErrUnexpectedEOF), Refused: errors.Is(err, syscall.ECONNREFUSED),
		OpError: errors.As(err, new(*net.OpError)), Certificate: errors.As(err, new(*tls.CertificateVerificationError)),
	}
	if inURL, is := errors.AsType[*url.Error](err); is {
		f.Timeout, f.Temporary = inURL.Timeout(), inURL.Temporary()
		_, f.InnerIsNetError = inURL.Err.(net.Error) //nolint:errorlint // many callers ask in this way
	}
	return f
}

// ourHeaders are those that docs/http.md lists for a first attempt.
var ourHeaders = regexp.MustCompile(`(?im)^(Retry-Timeout-Ms|Idempotency-Key): .*\r\n`)

// An experiment is one request, and the server and the network that it meets.
type experiment struct {
	method   string
	body     func() io.Reader
	handlers []http.HandlerFunc
	// prepare may change the request, the server's base transport and the client.
	prepare func(t *testing.T, r *http.Request, s *tcpServer, c *http.Client) *http.Request
	// textVaries is set where net/http's own text depends on a race.
	textVaries bool
}

func (e experiment) run(t *testing.T, v protocol, p policy.Policy) (o outcome) {
	t.Helper()
	var mu sync.Mutex
	var received []string
	var handlers []http.HandlerFunc
	var s *tcpServer
	for _, handler := range e.handlers {
		handlers = append(handlers, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			var text strings.Builder
			fmt.Fprintln(&text, r.Method, r.RequestURI, r.ContentLength, r.TransferEncoding, r.Close, r.Trailer, string(body))
			_ = r.Header.Write(&text)
			mu.Lock()
			received = append(received, port.ReplaceAllString(ourHeaders.ReplaceAllString(text.String(), ""), "host"))
			s.read.Store(true)
			mu.Unlock()
			handler(w, r)
		})
	}
	mu.Lock()
	s = v.serve(t, handlers...)
	mu.Unlock()
	c := &http.Client{Transport: s.base()}
	if p != nil {
		c = &newClient(t, p, s.base(), s.URL).Client
	}
	var body io.Reader
	if e.body != nil {
		body = e.body()
	}
	req, err := http.NewRequestWithContext(t.Context(), e.method, s.URL+"/a%2Fb?q=1", body)
	require.NoError(t, err)
	if e.prepare != nil {
		req = e.prepare(t, req, s, c)
	}
	resp, err := c.Do(req)
	var text []byte
	if err == nil {
		text, err = io.ReadAll(resp.Body)
		require.NoError(t, resp.Body.Close())
	}
	s.Close()
	mu.Lock() // Close does not wait for the handlers of HTTP/2.
	defer mu.Unlock()
	o.Received = slices.Clone(received)
	if resp != nil {
		resp.Header.Del("Date")
		o.Status, o.Body, o.Proto, o.Length, o.Header, o.Trailer = resp.Status, string(text), resp.Proto, resp.ContentLength, resp.Header, resp.Trailer
	}
	if o.Err = factsOf(err); e.textVaries {
		o.Err.Text = ""
	}
	return o
}

var bodies = map[string]func() io.Reader{
	"no body":          nil,
	"an empty body":    func() io.Reader { return strings.NewReader("") },
	"a string":         order,
	"bytes":            func() io.Reader { return bytes.NewReader([]byte("bytes")) },
	"a buffer":         func() io.Reader { return bytes.NewBufferString("buffer") },
	"a large body":     func() io.Reader { return strings.NewReader(strings.Repeat("x", 100_000)) },
	"a reader":         func() io.Reader { return io.MultiReader(order()) },
	"an empty reader":  func() io.Reader { return io.MultiReader() },
	"a closing string": func() io.Reader { return io.NopCloser(order()) },
}

func only(handlers ...http.HandlerFunc) []http.HandlerFunc { return handlers }

type preparation = func(*testing.T, *http.Request, *tcpServer, *http.Client) *http.Request

func onRequest(change func(*http.Request)) preparation {
	return func(_ *testing.T, r *http.Request, _ *tcpServer, _ *http.Client) *http.Request { change(r); return r }
}

func onBase(change func(*testing.T, *http.Transport)) preparation {
	return func(t *testing.T, r *http.Request, s *tcpServer, _ *http.Client) *http.Request {
		change(t, s.base())
		return r
	}
}

// onceReceived ends the request's context with cause when the server has the request, or has had the time to answer it.
func onceReceived(cause error, after time.Duration) preparation {
	return func(t *testing.T, r *http.Request, s *tcpServer, _ *http.Client) *http.Request {
		ctx, cancel := context.WithCancelCause(t.Context())
		go func() {
			for !s.read.Load() && ctx.Err() == nil {
				time.Sleep(ms)
			}
			time.Sleep(after)
			cancel(cause)
		}()
		return r.WithContext(ctx)
	}
}

// patience is long enough for a request to arrive on a busy machine.
const patience = time.Second

func withDeadline(t *testing.T, r *http.Request, _ *tcpServer, _ *http.Client) *http.Request {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return r.WithContext(ctx)
}

func withStalePool(how staleness) preparation {
	return func(t *testing.T, r *http.Request, s *tcpServer, _ *http.Client) *http.Request {
		p := new(pool)
		s.base().DialContext = p.dial
		fill(t, s, 3)
		p.spoil(how)
		return r
	}
}

// neverAnswer is hang for a test that must not see a response. A handler that returns when its caller leaves
// completes its answer, which may reach a client that is still closing its connection.
func neverAnswer(w http.ResponseWriter, r *http.Request) {
	hang(w, r)
	panic(http.ErrAbortHandler)
}

func halfAnswer(then http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, "half")
		w.(http.Flusher).Flush()
		then(w, r)
	}
}

func experiments() map[string]experiment {
	dialTo := func(address func(*testing.T) string) preparation {
		return onBase(func(t *testing.T, base *http.Transport) {
			to := address(t)
			base.TLSHandshakeTimeout = 50 * ms
			base.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
				return new(net.Dialer).DialContext(ctx, network, to)
			}
		})
	}
	silentAddress := func(t *testing.T) string {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		t.Cleanup(func() { _ = l.Close() })
		return l.Addr().String()
	}
	all := map[string]experiment{
		"a 503":                 {handlers: only(down)},
		"no content":            {handlers: only(answer(204, ""))},
		"trailers":              {handlers: only(halfAnswer(func(w http.ResponseWriter, _ *http.Request) { w.Header().Set(http.TrailerPrefix+"Sum", "7") }))},
		"a redirect loop":       {handlers: only(answer(307, "", "Location", "/again"))},
		"an abort":              {handlers: only(abort)},
		"an abort in the body":  {handlers: only(halfAnswer(abort))},
		"a cancellation":        {handlers: only(neverAnswer), prepare: onceReceived(nil, 0)},
		"a cause":               {handlers: only(neverAnswer), prepare: onceReceived(errCause, 0)},
		"a cause in the body":   {handlers: only(halfAnswer(neverAnswer)), prepare: onceReceived(errCause, patience)},
		"a deadline":            {handlers: only(neverAnswer), prepare: withDeadline},
		"a deadline, in a body": {handlers: only(halfAnswer(neverAnswer)), prepare: withDeadline},
		"the client's Timeout": {handlers: only(neverAnswer), textVaries: true, prepare: func(_ *testing.T, r *http.Request, _ *tcpServer, c *http.Client) *http.Request {
			c.Timeout = patience
			return r
		}},
		"the base's header timeout": {handlers: only(neverAnswer), prepare: onBase(func(_ *testing.T, b *http.Transport) { b.ResponseHeaderTimeout = patience })},
		"a refused dial":            {handlers: only(ok), prepare: dialTo(closedAddress)},
		"a silent TLS handshake":    {handlers: only(ok), prepare: dialTo(silentAddress)},
		"an unknown certificate":    {handlers: only(ok), prepare: onBase(func(_ *testing.T, b *http.Transport) { b.TLSClientConfig.ServerName = "other.test" })},
		"a bad header":              {handlers: only(ok), prepare: onRequest(func(r *http.Request) { r.Header.Set("Bad", "a\nb") })},
		"Expect and Close":          {handlers: only(ok), prepare: onRequest(func(r *http.Request) { r.Header.Set("Expect", "100-continue"); r.Close = true })},
	}
	for name, e := range maps.Clone(all) {
		e.method, e.body = http.MethodPost, order
		all[name+" for a POST"] = e
	}
	for kind, body := range bodies {
		for _, method := range []string{http.MethodPost, http.MethodPut} {
			all[method+" of "+kind] = experiment{method: method, body: body, handlers: only(ok)}
			for _, code := range []int{302, 307} {
				all[fmt.Sprint(method, " of ", kind, " meets ", code)] = experiment{method: method, body: body, handlers: only(answer(code, "", "Location", "/b"), ok)}
			}
		}
	}
	return all
}

func compare(t *testing.T, v protocol, e experiment) {
	t.Helper()
	t.Parallel()
	var alone, ours outcome
	var both sync.WaitGroup
	both.Go(func() { alone = e.run(t, v, nil) })
	ours = e.run(t, v, within(attempts(1)))
	both.Wait()
	assert.Equal(t, alone, ours)
}

func TestNothingDiffersFromNetHTTP(t *testing.T) {
	for name, e := range experiments() {
		eachProtocol(t, name, func(t *testing.T, v protocol) { compare(t, v, e) })
	}
	for name, how := range map[string]staleness{"forgotten": forgotten, "unwritable": unwritable} {
		for method, body := range map[string]func() io.Reader{http.MethodGet: nil, http.MethodPut: order, http.MethodPost: order} {
			t.Run(method+" meets a pool that is "+name, func(t *testing.T) {
				compare(t, 1, experiment{method: method, body: body, handlers: only(ok), prepare: withStalePool(how)})
			})
		}
	}
}

// A tap keeps what is written to a connection.
type tap struct {
	net.Conn
	written *bytes.Buffer
}

func (c tap) Write(p []byte) (int, error) {
	c.written.Write(p)
	return c.Conn.Write(p)
}

func TestTheBytesOnTheWireAreTheSame(t *testing.T) {
	server := httptest.NewServer(ok)
	defer server.Close()
	for kind, body := range bodies {
		var wire [2]bytes.Buffer
		for i := range wire {
			base := &http.Transport{DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
				conn, err := new(net.Dialer).DialContext(ctx, network, address)
				return tap{conn, &wire[i]}, err
			}}
			c := newClient(t, within(), base, server.URL)
			if i == 0 {
				c.Transport = base
			}
			var content io.Reader
			if body != nil {
				content = body()
			}
			require.NoError(t, c.send(t.Context(), "POST /a", content, "x-as-typed", "1").err)
			c.CloseIdleConnections()
		}
		assert.Equal(t, wire[0].String(), ourHeaders.ReplaceAllString(wire[1].String(), ""), kind)
	}
}
