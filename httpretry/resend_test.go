package httpretry_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
)

// These tests are about the requests that net/http sends again by itself.

// A staleness is how a connection that looked idle turns out to be dead.
type staleness int32

const (
	// forgotten takes what is written and then breaks, as when a NAT has dropped the connection.
	forgotten staleness = iota + 1
	// unwritable takes nothing.
	unwritable
)

// A pool dials connections that can be made stale, and counts their writes.
type pool struct {
	mu     sync.Mutex
	conns  []*poolConn
	writes atomic.Int32
}

type poolConn struct {
	net.Conn
	pool  *pool
	stale atomic.Int32
}

func (p *pool) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.conns = append(p.conns, &poolConn{Conn: conn, pool: p})
	return p.conns[len(p.conns)-1], nil
}

func (p *pool) spoil(how staleness) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range p.conns {
		c.stale.Store(int32(how))
	}
}

func (c *poolConn) Write(b []byte) (int, error) {
	c.pool.writes.Add(1)
	switch staleness(c.stale.Load()) {
	case forgotten:
		_ = c.Conn.(*net.TCPConn).CloseRead()
		return len(b), nil
	case unwritable:
		return 0, syscall.EPIPE
	default:
		return c.Conn.Write(b)
	}
}

// fill leaves base with n idle connections to s, or with one over HTTP/2, and makes s forget the requests for them.
func fill(t *testing.T, s *tcpServer, n int) {
	t.Helper()
	var together, done sync.WaitGroup
	together.Add(n)
	s.mu.Lock()
	handlers := s.handlers
	s.handlers = []http.HandlerFunc{func(http.ResponseWriter, *http.Request) { together.Done(); together.Wait() }}
	s.mu.Unlock()
	s.base().MaxIdleConnsPerHost = n
	plain := &client{Client: http.Client{Transport: s.base()}, url: s.URL}
	for range n {
		done.Go(func() { assert.NoError(t, plain.send(t.Context(), "GET /", nil).err) })
	}
	done.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.handlers, s.arrivals = handlers, nil
}

// staleServer returns an HTTP/1.1 server whose base transport holds n stale connections.
func staleServer(t *testing.T, n int, how staleness, handlers ...http.HandlerFunc) *tcpServer {
	t.Helper()
	s, p := protocol(1).serve(t, handlers...), new(pool)
	s.base().DialContext = p.dial
	fill(t, s, n)
	p.spoil(how)
	return s
}

func within(changes ...func(*policy.Budget)) policy.Budget {
	b := policy.Within(30 * time.Second)
	for _, change := range changes {
		change(&b)
	}
	return b
}

func TestAStaleConnectionUsesNoAttempt(t *testing.T) {
	t.Run("a NAT has forgotten 64", func(t *testing.T) {
		s := staleServer(t, 64, forgotten, down, down, ok)
		c := newClient(t, web(quick), s.base(), s.URL)
		for range 20 {
			assert.Equal(t, "done", c.send(t.Context(), "GET /", nil).body)
		}
		assert.Len(t, c.records, 22, "only the two answers of 503 cost attempts")
	})
	for name, budget := range map[string]policy.Budget{"an Unsafe": web(quick, attempts(1)), "a Confirmed": within(attempts(1))} {
		for kind, body := range map[string]func() io.Reader{"a body": order, "no body": func() io.Reader { return nil }} {
			t.Run("nothing was written of "+name+" POST with "+kind, func(t *testing.T) {
				s := staleServer(t, 3, unwritable, ok)
				got := newClient(t, budget, s.base(), s.URL).send(t.Context(), "POST /", body())
				require.NoError(t, got.err)
				assert.Len(t, s.arrived(), 1)
			})
		}
	}
	for name, mark := range map[string]http.Header{"a nil key": {"Idempotency-Key": nil}, "X-Idempotency-Key": {"X-Idempotency-Key": {"k"}}} {
		for preset, budget := range map[string]policy.Budget{"WebRequest": web(quick), "Within": within()} {
			t.Run("a POST is marked with "+name+" under "+preset, func(t *testing.T) {
				s := staleServer(t, 3, forgotten, ok)
				req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, s.URL, order())
				require.NoError(t, err)
				req.Header = mark
				assert.NoError(t, newClient(t, budget, s.base(), s.URL).read(req).err)
			})
		}
	}
}

func TestResendsToAServerThatDropsEveryRequest(t *testing.T) {
	const idle = 4
	unsafe := wiring.Safety(policy.Unsafe)
	for fault, handler := range map[string]http.HandlerFunc{"a close": abort, "a reset": resetAfterReading} {
		for name, c := range map[string]struct {
			budget  policy.Budget
			request string
			body    func() io.Reader
			headers []string
			repeats bool
		}{
			"a GET":                      {web(quick), "GET /a", nil, nil, true},
			"a keyed POST":               {web(quick, keyed), "POST /a", order, nil, true},
			"a keyed POST with no body":  {web(quick, keyed), "POST /a", nil, nil, true},
			"a POST":                     {web(quick), "POST /a", order, nil, false},
			"a Confirmed POST":           {within(), "POST /a", order, nil, false},
			"an Unsafe POST with a key":  {web(quick, unsafe), "POST /a", order, []string{"Idempotency-Key", "k"}, false},
			"an Unsafe POST with a mark": {web(quick, unsafe), "POST /a", nil, []string{"X-Idempotency-Key", "k"}, false},
			"an Unsafe GET":              {web(quick, unsafe), "GET /a", nil, nil, false},
		} {
			for kind, wrap := range bases {
				eachProtocol(t, name+" meets "+fault+" through "+kind, func(t *testing.T, v protocol) {
					s := v.serve(t, handler)
					fill(t, s, idle)
					var body io.Reader
					if c.body != nil {
						body = c.body()
					}
					err := newClient(t, c.budget, wrap(s.base()), s.URL).send(t.Context(), c.request, body, c.headers...).err
					s.Close() // This waits for any request that is still on its way to the handler.
					assert.Equal(t, 1, rig.Distinct(s.headers("Idempotency-Key")))
					if !c.repeats {
						gaveUp(t, err, policy.ReasonUnsafe)
						assert.Len(t, s.arrived(), 1)
						if v == 1 && fault == "a close" {
							assert.ErrorIs(t, err, io.EOF)
						}
						return
					}
					gaveUp(t, err, policy.ReasonAttemptsUsed)
					// Alone, HTTP/1.1 tries each idle connection and then a new one. That is more than the budget's three.
					assert.Len(t, s.arrived(), map[protocol]int{1: idle + 1, 2: 3}[v])
				})
			}
		}
	}
}

// bases are net/http's transport as it is, and behind middleware that copies each request.
var bases = map[string]func(http.RoundTripper) http.RoundTripper{
	"net/http": func(base http.RoundTripper) http.RoundTripper { return base },
	"middleware": func(base http.RoundTripper) http.RoundTripper {
		return roundTripper(func(r *http.Request) (*http.Response, error) { return base.RoundTrip(r.Clone(r.Context())) })
	},
}

// A slowCloser gives net/http's writer the time to send a request on a connection that is being closed.
type slowCloser struct{ net.Conn }

func (c slowCloser) Close() error {
	time.Sleep(5 * ms)
	return c.Conn.Close()
}

// Over HTTP/1.1, cancelling a request that net/http is about to send again races with its sending.
func TestACancelledResendIsNeverWritten(t *testing.T) {
	for range 20 {
		s := protocol(1).serve(t, abort)
		s.base().DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			return slowCloser{conn}, err
		}
		fill(t, s, 2)
		c := newClient(t, web(quick, wiring.Safety(policy.Unsafe)), s.base(), s.URL)
		gaveUp(t, c.send(t.Context(), "GET /", nil).err, policy.ReasonUnsafe)
		s.Close()
		require.Len(t, s.arrived(), 1)
	}
}

func TestTheGuardLeavesABaseTransportsOwnRequestAlone(t *testing.T) {
	tokens, api := staleServer(t, 2, forgotten, ok), protocol(1).serve(t, ok)
	c := newClient(t, within(), roundTripper(func(r *http.Request) (*http.Response, error) {
		plain := &client{Client: http.Client{Transport: tokens.base()}, url: tokens.URL}
		if err := plain.send(r.Context(), "GET /token", nil).err; err != nil {
			return nil, err
		}
		return api.base().RoundTrip(r)
	}), api.URL)
	assert.NoError(t, c.send(t.Context(), "POST /", order()).err)
}

func TestTheGuardSeesAKeyThatMiddlewareAdds(t *testing.T) {
	s := protocol(1).serve(t, abort)
	fill(t, s, 2)
	c := newClient(t, web(quick), roundTripper(func(r *http.Request) (*http.Response, error) {
		r = r.Clone(r.Context())
		r.Header.Set("X-Idempotency-Key", "k")
		return s.base().RoundTrip(r)
	}), s.URL)
	gaveUp(t, c.send(t.Context(), "POST /", order()).err, policy.ReasonUnsafe)
	s.Close()
	assert.Len(t, s.arrived(), 1)
}

func TestAnAnsweredChallengeIsNoResend(t *testing.T) {
	// HTTP/2 may report that it has written the headers only after the answer has come, so this base always does.
	base := roundTripper(func(r *http.Request) (*http.Response, error) {
		trace := httptrace.ContextClientTrace(r.Context())
		for range 2 {
			trace.GetConn("api.test:443")
			trace.GotFirstResponseByte()
			trace.WroteHeaders()
		}
		return httptest.NewRecorder().Result(), r.Context().Err()
	})
	for _, request := range []string{"GET /", "POST /"} {
		assert.NoError(t, newClient(t, within(), base, "https://api.test").send(t.Context(), request, order()).err)
	}
}

func TestASmallPOSTIsOneWriteToTheSocket(t *testing.T) {
	s, p := protocol(1).serve(t, ok), new(pool)
	s.base().DialContext = p.dial
	fill(t, s, 1)
	p.writes.Store(0)
	require.NoError(t, newClient(t, within(), s.base(), s.URL).send(t.Context(), "POST /", order()).err)
	assert.EqualValues(t, 1, p.writes.Load())
}
