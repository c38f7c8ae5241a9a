package httpretry_test

import (
	"context"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
)

var web = wiring.Web

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	rig.CollectLessOften()
	goleak.VerifyTestMain(m)
}

const ms = time.Millisecond

// quick is for the real clock. Its waits are short, and its timeouts too long for a busy machine to reach.
func quick(b *policy.Budget) {
	b.BaseDelay, b.AttemptTimeout, b.Total = ms, 30*time.Second, time.Minute
}

func keyed(b *policy.Budget) { b.DefaultSafety = policy.Keyed }

// An arrival is a request as the server got it.
type arrival struct {
	header http.Header
	path   string
	at     time.Time
}

// A script answers with the next of its handlers each time, and with the last from then on.
type script struct {
	handlers []http.HandlerFunc

	mu       sync.Mutex
	arrivals []arrival
}

func (s *script) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	handler := s.handlers[min(len(s.arrivals), len(s.handlers)-1)]
	s.arrivals = append(s.arrivals, arrival{r.Header.Clone(), r.URL.Path, time.Now()})
	s.mu.Unlock()
	handler(w, r)
}

func (s *script) arrived() []arrival {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.arrivals)
}

// headers returns one header of each arrival.
func (s *script) headers(name string) (values []string) {
	for _, a := range s.arrived() {
		values = append(values, strings.Join(a.header.Values(name), ","))
	}
	return values
}

// answer takes a name and then a value for each header.
func answer(code int, body string, headers ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		for pair := range slices.Chunk(headers, 2) {
			w.Header().Add(pair[0], pair[1])
		}
		w.WriteHeader(code)
		_, _ = io.WriteString(w, body)
	}
}

var (
	ok   = answer(http.StatusOK, "done")
	down = answer(http.StatusServiceUnavailable, "try later")
)

func hang(_ http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	<-r.Context().Done()
}

// abort closes an HTTP/1.1 connection, and resets an HTTP/2 stream.
func abort(_ http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	panic(http.ErrAbortHandler)
}

// A journal keeps what an observer is told.
type journal struct {
	mu      sync.Mutex
	records []policy.Record
	layers  []string
}

func (j *journal) observer() policy.Observer {
	locked := func(f func()) { j.mu.Lock(); defer j.mu.Unlock(); f() }
	return policy.Observer{
		OnAttempt:     func(_ context.Context, r policy.Record) { locked(func() { j.records = append(j.records, r) }) },
		OnSecondLayer: func(_ context.Context, l policy.SecondLayer) { locked(func() { j.layers = append(j.layers, l.Name) }) },
	}
}

func (j *journal) reasons() (reasons []policy.Reason) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, r := range j.records {
		reasons = append(reasons, r.Reason)
	}
	return reasons
}

// A client is an http.Client on a Transport, for one server.
type client struct {
	http.Client
	journal
	transport *httpretry.Transport
	url       string
}

func newClient(t *testing.T, p policy.Policy, base http.RoundTripper, url string, opts ...httpretry.Option) *client {
	t.Helper()
	c := &client{url: url}
	var err error
	c.transport, err = httpretry.NewTransport(p, base, append(opts, httpretry.WithObserver(c.observer()))...)
	require.NoError(t, err)
	c.Transport = c.transport
	t.Cleanup(c.CloseIdleConnections)
	return c
}

// A reply is a response that has been read.
type reply struct {
	status int
	body   string
	header http.Header
	err    error
}

// send takes a request such as "GET /a", and a name and then a value for each header.
func (c *client) send(ctx context.Context, request string, body io.Reader, headers ...string) reply {
	method, path, _ := strings.Cut(request, " ")
	req, err := http.NewRequestWithContext(ctx, method, c.url+path, body)
	if err != nil {
		return reply{err: err}
	}
	for pair := range slices.Chunk(headers, 2) {
		req.Header[pair[0]] = append(req.Header[pair[0]], pair[1])
	}
	return c.read(req)
}

func (c *client) read(req *http.Request) reply {
	resp, err := c.Do(req)
	if err != nil {
		return reply{err: err}
	}
	defer resp.Body.Close() //nolint:errcheck // the body has been read
	text, err := io.ReadAll(resp.Body)
	return reply{resp.StatusCode, string(text), resp.Header, err}
}

func order() io.Reader { return strings.NewReader(`{"cents":100}`) }

// dial returns a client of handler, over pipes.
func dial(t *testing.T, p policy.Policy, handler http.Handler, opts ...httpretry.Option) *client {
	t.Helper()
	return newClient(t, p, rig.ServeHTTP(t, handler), "http://api.test", opts...)
}

// overPipes returns a client of a server that follows a script.
func overPipes(t *testing.T, p policy.Policy, handlers ...http.HandlerFunc) (*client, *script) {
	t.Helper()
	s := &script{handlers: handlers}
	return dial(t, p, s), s
}

// A tcpServer follows a script, on loopback TCP with TLS.
type tcpServer struct {
	*httptest.Server
	script
	conns atomic.Int32
	// read is for a handler to set once it has read a whole request.
	read atomic.Bool
}

type connKey struct{}

// A protocol is the major version of HTTP.
type protocol int

func eachProtocol(t *testing.T, name string, test func(t *testing.T, version protocol)) {
	t.Helper()
	t.Run(name+" over HTTP/1.1", func(t *testing.T) { test(t, 1) })
	t.Run(name+" over HTTP/2", func(t *testing.T) { test(t, 2) })
}

func (v protocol) serve(t *testing.T, handlers ...http.HandlerFunc) *tcpServer {
	t.Helper()
	s := &tcpServer{script: script{handlers: handlers}}
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.ProtoMajor != int(v) {
			t.Errorf("the request came over %s", r.Proto)
		}
		s.ServeHTTP(w, r)
	}))
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.Config.ConnContext = func(ctx context.Context, c net.Conn) context.Context {
		s.conns.Add(1)
		return context.WithValue(ctx, connKey{}, c)
	}
	s.EnableHTTP2 = v == 2
	s.StartTLS()
	t.Cleanup(s.Close)
	return s
}

func (s *tcpServer) base() *http.Transport { return s.Client().Transport.(*http.Transport) }

func (v protocol) start(t *testing.T, p policy.Policy, handlers ...http.HandlerFunc) (*client, *tcpServer) {
	t.Helper()
	s := v.serve(t, handlers...)
	return newClient(t, p, s.base(), s.URL), s
}

func gaveUp(t *testing.T, err error, reason policy.Reason) {
	t.Helper()
	var e *policy.Error
	require.ErrorAs(t, err, &e)
	require.Equal(t, reason, e.Reason, "%v", err)
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }
