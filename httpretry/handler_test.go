package httpretry_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func wrap(t *testing.T, next http.Handler, opts ...httpretry.HandlerOption) http.Handler {
	t.Helper()
	handler, err := httpretry.NewHandler(next, opts...)
	require.NoError(t, err)
	return handler
}

// asError turns any failure into an error, as a handler's code would.
func (r reply) asError() error {
	if r.err != nil {
		return r.err
	}
	return policy.HTTPError(&http.Response{StatusCode: r.status, Header: r.header})
}

// calling returns a handler that answers 502 if call fails.
func calling(call func(context.Context) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if call(r.Context()) != nil {
			w.WriteHeader(http.StatusBadGateway)
		}
	}
}

func (c *client) caller(request string) func(context.Context) error {
	return func(ctx context.Context) error { return c.send(ctx, request, nil).asError() }
}

func proxyTo(t *testing.T, c *client) http.Handler {
	t.Helper()
	target, err := url.Parse(c.url)
	require.NoError(t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = c.transport
	return proxy
}

// overGRPC returns a call through a gRPC service whose handler makes call.
func overGRPC(t *testing.T, call func(context.Context) error, opts ...grpc.ServerOption) func(context.Context) error {
	t.Helper()
	retry, err := interceptor.New(web())
	require.NoError(t, err)
	service := &rig.Service{OnGet: func(ctx context.Context, _ *testsvc.GetRequest) (*testsvc.GetResponse, error) {
		return new(testsvc.GetResponse), policy.Temporary(call(ctx))
	}}
	c := rig.Serve(t, service, opts...).Client(t, retry.DialOptions()...)
	return func(ctx context.Context) error {
		_, err := c.Get(ctx, new(testsvc.GetRequest))
		return err
	}
}

func TestAChainNeverMultiplies(t *testing.T) {
	failAfter := func(d time.Duration) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) { time.Sleep(d); down(w, r) }
	}
	for name, api := range map[string]http.HandlerFunc{
		"fails at once": down, "hangs": hang, "breaks": abort, "fails after 300 ms": failAfter(300 * ms),
		"fails after 700 ms": failAfter(700 * ms), "fails after 1400 ms": failAfter(1400 * ms), "hints": answer(429, "", "Retry-After", "1"),
	} {
		rig.Bubble(t, "the API "+name, func(t *testing.T) {
			server, err := interceptor.NewServer()
			require.NoError(t, err)
			last, s := overPipes(t, web(), api)
			service := dial(t, web(), wrap(t, calling(overGRPC(t, last.caller("GET /"), server.ServerOptions()...))))
			edge := dial(t, web(), wrap(t, proxyTo(t, service)))
			require.Error(t, edge.caller("GET /")(t.Context()))
			time.Sleep(time.Minute)
			assert.NotEmpty(t, s.arrived())
			assert.LessOrEqual(t, len(s.arrived()), 3)
		})
	}
}

func TestOtherLayersAreFound(t *testing.T) {
	rig.Bubble(t, "a gRPC server that lacks NewServer", func(t *testing.T) {
		last, s := overPipes(t, web(), down)
		require.Error(t, overGRPC(t, last.caller("GET /"))(t.Context()))
		assert.Len(t, s.arrived(), 3+1+1)
		assert.Equal(t, []string{"missing-server"}, last.layers)
	})
	rig.Bubble(t, "a reverse proxy that lacks NewHandler", func(t *testing.T) {
		last, s := overPipes(t, web(), down)
		require.Error(t, dial(t, web(), proxyTo(t, last)).caller("GET /")(t.Context()))
		assert.Equal(t, []string{"", "", "", "1", "1"}, s.headers("Retry-Upstream"))
	})
	rig.Bubble(t, "a handler's own loop", func(t *testing.T) {
		last, s := overPipes(t, web(), down)
		c := dial(t, web(), wrap(t, calling(func(ctx context.Context) error {
			_ = last.caller("GET /a")(ctx)
			_ = last.caller("GET /b")(ctx)
			return last.caller("GET /a")(ctx)
		})))
		require.Error(t, c.caller("GET /")(t.Context()))
		assert.Len(t, s.arrived(), 3+3+1)
		assert.Equal(t, []string{"handler-loop"}, last.layers)
	})
	rig.Bubble(t, "a Do", func(t *testing.T) {
		c, s := overPipes(t, web(), down)
		gaveUp(t, policy.Do(t.Context(), web(), c.caller("GET /")), policy.ReasonRetryBelow)
		assert.Len(t, s.arrived(), 3)
	})
}

func TestWhatAHandlerTellsItsCaller(t *testing.T) {
	rig.Bubble(t, "a hint goes out as Retry-After, and our client keeps its exact length", func(t *testing.T) {
		last, s := overPipes(t, web(attempts(1)), answer(503, "", "Grpc-Retry-Pushback-Ms", "250"))
		got := dial(t, web(attempts(2)), wrap(t, calling(last.caller("GET /")))).send(t.Context(), "GET /", nil)
		assert.Equal(t, "1", got.header.Get("Retry-After"))
		assert.InDelta(t, 300*ms, s.arrived()[1].at.Sub(s.arrived()[0].at), float64(50*ms))
	})
	rig.Bubble(t, "its own longer hint stands", func(t *testing.T) {
		last, _ := overPipes(t, web(attempts(1)), answer(503, "", "Retry-After", "2"))
		c := dial(t, web(), wrap(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_ = last.caller("GET /")(r.Context())
			answer(429, "", "Retry-After", "60")(w, r)
		})))
		assert.Equal(t, []string{"60"}, c.send(t.Context(), "GET /", nil).header.Values("Retry-After"))
	})
	for _, status := range []int{200, 404} {
		rig.Bubble(t, fmt.Sprint("a ", status, " carries no stop"), func(t *testing.T) {
			last, _ := overPipes(t, web(), down)
			c := dial(t, web(), wrap(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				_ = last.caller("GET /")(r.Context())
				w.WriteHeader(status)
			})))
			assert.Empty(t, c.send(t.Context(), "GET /", nil).header.Values("Grpc-Retry-Pushback-Ms"))
		})
	}
	rig.Bubble(t, "a write that a retry would repeat stops it, even after a panic", func(t *testing.T) {
		last, s := overPipes(t, web(), ok)
		inner := wrap(t, calling(func(ctx context.Context) error { panic(last.caller("POST /")(ctx) == nil) }))
		c := dial(t, web(), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			defer func() { _ = recover(); w.WriteHeader(http.StatusInternalServerError) }()
			inner.ServeHTTP(w, r)
		}))
		assert.Equal(t, 500, c.send(t.Context(), "PUT /", nil).status)
		assert.Len(t, s.arrived(), 1)
	})
	for name, c := range map[string]struct {
		opts []httpretry.HandlerOption
		runs int
	}{"a stalled handler refuses retries": {nil, 5}, "a stalled handler runs retries with WithoutStallRefusal": {[]httpretry.HandlerOption{httpretry.WithoutStallRefusal()}, 15}} {
		rig.Bubble(t, name, func(t *testing.T) {
			// The handlers outlive their callers' retries, since an idle server is never stalled.
			s := &script{handlers: []http.HandlerFunc{func(http.ResponseWriter, *http.Request) { time.Sleep(time.Minute) }}}
			handler := wrap(t, s, c.opts...)
			var calls sync.WaitGroup
			for range 5 {
				client := dial(t, web(), handler)
				calls.Go(func() { assert.Error(t, client.caller("GET /")(t.Context())) })
			}
			calls.Wait()
			assert.Len(t, s.arrived(), c.runs)
		})
	}
	for _, disabled := range []bool{false, true} {
		rig.Bubble(t, fmt.Sprint("the fleet allowance runs out, unless Disabled is ", disabled), func(t *testing.T) {
			c := dial(t, web(attempts(1)), wrap(t, down, httpretry.WithFleetAllowance(policy.Allowance{Tokens: 2, Disabled: disabled})))
			var last reply
			for range 20 {
				last = c.send(t.Context(), "GET /", nil, "Retry-Upstream", "1")
				time.Sleep(100 * ms)
			}
			assert.Equal(t, disabled, last.header.Get("Retry-Failing") == "")
		})
	}
	rig.Bubble(t, "a body that streams has its own time and attempts", func(t *testing.T) {
		last, _ := overPipes(t, web(), down, down, ok)
		c := dial(t, web(), wrap(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.(http.Flusher).Flush()
			time.Sleep(time.Minute)
			_, _ = io.WriteString(w, last.send(r.Context(), "GET /", nil).body)
		})))
		assert.Equal(t, "done", c.send(t.Context(), "GET /", nil, "Retry-Upstream", "1").body)
	})
}

func TestWhichCallersThatLeaveStallAHandler(t *testing.T) {
	rig.Bubble(t, "the losers of hedges do not", func(t *testing.T) {
		handler := wrap(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Grpc-Previous-Rpc-Attempts") == "" {
				hang(w, r)
				time.Sleep(100 * ms) // The last loser is still in hand when the next request comes.
			}
		}))
		hedged := web(func(b *policy.Budget) { b.HedgeAfter = 20 * ms })
		var calls sync.WaitGroup
		for range 8 {
			c := dial(t, hedged, handler)
			calls.Go(func() { assert.NoError(t, c.caller("GET /")(t.Context())) })
		}
		calls.Wait()
		time.Sleep(90 * ms)
		start := time.Now()
		assert.NoError(t, dial(t, hedged, handler).caller("GET /")(t.Context()))
		assert.Equal(t, hedged.HedgeAfter, time.Since(start))
	})
	for name, c := range map[string]struct {
		patience         string
		leaves, deadline time.Duration
		want             int
	}{
		"those that leave early in their patience do not":           {"1000", 100 * ms, 0, 200},
		"those that use up their patience do":                       {"1000", 990 * ms, 0, 503},
		"those that state no patience do":                           {"", 100 * ms, 0, 503},
		"those that use up their patience before a deadline do":     {"1000", 990 * ms, time.Minute, 503},
		"those that reach a deadline early in their patience do":    {"60000", 990 * ms, 900 * ms, 503},
		"those whose patience ends while their connection lasts do": {"50", time.Minute, 0, 503},
	} {
		rig.Bubble(t, name, func(t *testing.T) {
			release := make(chan struct{})
			defer close(release)
			handler := wrap(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/slow" {
					<-release
				}
			}))
			ctx, leave := context.WithCancel(t.Context())
			defer time.AfterFunc(c.leaves, leave).Stop()
			if c.deadline > 0 {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, c.deadline)
				defer cancel()
			}
			for range 5 {
				r := httptest.NewRequestWithContext(ctx, http.MethodGet, "/slow", nil)
				r.Header.Set("Retry-Timeout-Ms", c.patience)
				go handler.ServeHTTP(httptest.NewRecorder(), r)
			}
			time.Sleep(min(c.leaves, time.Second) + ms)
			w, retry := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil)
			retry.Header.Set("Retry-Upstream", "1")
			handler.ServeHTTP(w, retry)
			assert.Equal(t, c.want, w.Code)
		})
	}
}

func TestKeys(t *testing.T) {
	// failOnce fails the first run of a Do, after its write.
	failOnce := func(write func(context.Context)) func(context.Context) error {
		runs := 0
		return func(ctx context.Context) error {
			if write(ctx); runs == 0 {
				runs++
				return io.ErrUnexpectedEOF
			}
			return nil
		}
	}
	rig.Bubble(t, "each run of a Do sends a write under the same key", func(t *testing.T) {
		c, s := overPipes(t, web(keyed), ok)
		require.NoError(t, policy.Do(t.Context(), web(), failOnce(func(ctx context.Context) {
			c.send(ctx, "POST /a", order())
			c.send(ctx, "POST /a", strings.NewReader("another"))
			c.send(ctx, "POST /a", order())
			// A rule that is added meanwhile renames the request, and must not change its key.
			require.NoError(t, c.transport.Update(setOf(t, map[string]func(*policy.Budget){"POST /a": wiring.Safety(policy.Keyed)})))
		})))
		keys := s.headers("Idempotency-Key")
		assert.Equal(t, keys[:3], keys[3:])
		assert.Equal(t, 3, rig.Distinct(keys))
	})
	rig.Bubble(t, "the derived keys are those of the protocol's test vectors", func(t *testing.T) {
		c, s := overPipes(t, web(keyed), ok)
		require.NoError(t, policy.Do(t.Context(), web(), func(ctx context.Context) error {
			key, err := idempotency.StepKey(ctx, "pay")
			assert.Equal(t, "bbf05a65-a684-832a-8acb-e1ebf96511d4", key)
			c.send(ctx, "POST /v1/charges?a=1", strings.NewReader("{}"))
			return err
		}, policy.WithKey("jobs", "order-7")))
		assert.Equal(t, []string{"6c7d4fb9-c347-8000-9092-7e15a3f85b03"}, s.headers("Idempotency-Key"))
	})
	for name, c := range map[string]struct {
		budget policy.Budget
		body   io.Reader
	}{"an Unsafe write": {web(), order()}, "a write whose body cannot be hashed": {web(keyed), io.NopCloser(order())}} {
		rig.Bubble(t, "a Do is not run again after "+name, func(t *testing.T) {
			client, s := overPipes(t, c.budget, ok)
			gaveUp(t, policy.Do(t.Context(), web(), failOnce(func(ctx context.Context) { client.send(ctx, "POST /", c.body) })), policy.ReasonUnsafe)
			assert.Len(t, s.arrived(), 1)
		})
	}
	rig.Bubble(t, "StepKey is stable within a Do, and stops a handler's caller where it is not", func(t *testing.T) {
		var keys []string
		ask := func(ctx context.Context) {
			key, err := idempotency.StepKey(ctx, "pay")
			assert.NoError(t, err)
			keys = append(keys, key)
		}
		c := dial(t, web(), wrap(t, calling(func(ctx context.Context) error {
			assert.NoError(t, policy.Do(ctx, web(), failOnce(ask)))
			return io.EOF
		})))
		assert.Equal(t, "-1", c.send(t.Context(), "PUT /", nil).header.Get("Grpc-Retry-Pushback-Ms"))
		assert.Equal(t, []string{keys[0], keys[0]}, keys)
		_, err := idempotency.StepKey(t.Context(), "")
		assert.ErrorContains(t, err, "needs a name")
	})
	rig.Bubble(t, "WithScope gives a resubmitted request's writes the same keys", func(t *testing.T) {
		last, s := overPipes(t, web(), ok)
		c := dial(t, web(), wrap(t, proxyTo(t, last), httpretry.WithScope(idempotency.OneTenant)))
		require.NoError(t, last.transport.Update(web(keyed)))
		for _, key := range []string{"a", "a", "b"} {
			assert.Equal(t, "same-key", c.send(t.Context(), "POST /", nil, "Idempotency-Key", key).header.Get("Idempotency-Rerun"))
		}
		keys := s.headers("Idempotency-Key")
		assert.Equal(t, keys[0], keys[1])
		assert.Equal(t, 3, rig.Distinct(append(keys, "a")))
	})
	rig.Bubble(t, "without a scope, a handler's own gRPC call does not get its caller's key", func(t *testing.T) {
		retry, err := interceptor.New(web())
		require.NoError(t, err)
		var faults retrytest.Injector
		bank := rig.Serve(t, new(rig.Service), faults.ServerOptions()...).Client(t, retry.DialOptions()...)
		c := dial(t, web(), wrap(t, calling(func(ctx context.Context) error {
			_, err := bank.Charge(ctx, new(testsvc.ChargeRequest))
			return err
		})))
		require.NoError(t, c.send(t.Context(), "POST /", nil, "Idempotency-Key", "a").asError())
		assert.Len(t, faults.Arrivals(rig.Charge)[0].Key, 36)
	})
	t.Run("a handler can read the key, and never sees a bad one", func(t *testing.T) {
		handler := wrap(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			key, _ := idempotency.KeyFromContext(r.Context())
			_, _ = io.WriteString(w, key)
		}))
		for key, want := range map[string]string{"order-7": "200 order-7", "caf\xe9": "400 idempotency-key must be printable ASCII, and byte 4 is not\n"} {
			w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/", nil)
			r.Header.Set("Idempotency-Key", key)
			handler.ServeHTTP(w, r)
			assert.Equal(t, want, fmt.Sprint(w.Code, " ", w.Body))
			assert.Len(t, r.Header, 1)
		}
	})
}

func TestAnUpgradedConnectionPassesThroughBoth(t *testing.T) {
	server := httptest.NewServer(wrap(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		conn, _, err := w.(http.Hijacker).Hijack()
		if assert.NoError(t, err) {
			_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n")
			_, _ = io.CopyN(conn, conn, 4)
			_ = conn.Close()
		}
	})))
	defer server.Close()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, server.URL, nil)
	require.NoError(t, err)
	req.Header = http.Header{"Connection": {"upgrade"}, "Upgrade": {"echo"}}
	resp, err := newClient(t, web(quick), server.Client().Transport, "").Do(req)
	require.NoError(t, err)
	_, err = io.WriteString(resp.Body.(io.Writer), "ping")
	require.NoError(t, err)
	echo, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	assert.Equal(t, "ping", string(echo))
	assert.NoError(t, resp.Body.Close())
}
