package httpretry_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/policy/policyfile"
)

func setOf(t *testing.T, rules map[string]func(*policy.Budget)) *policy.Set {
	t.Helper()
	budgets := []policy.Budget{web()}
	for pattern, change := range rules {
		budgets = append(budgets, web(change, func(b *policy.Budget) { b.Method = pattern }))
	}
	set, err := policy.NewSet(budgets...)
	require.NoError(t, err)
	return set
}

func attempts(n int) func(*policy.Budget) { return func(b *policy.Budget) { b.MaxAttempts = n } }

func TestWhichRequestsAreRetried(t *testing.T) {
	set := setOf(t, map[string]func(*policy.Budget){
		"POST /search": wiring.Safety(policy.Idempotent), "POST /pay/*": wiring.Safety(policy.Keyed), "ANY /pay/legacy/*": wiring.Safety(policy.Unsafe),
		"ANY /pay/*": attempts(2), "/old/*": attempts(1), "POST /charges/{id}/refund": wiring.Safety(policy.Keyed),
	})
	for _, c := range []struct {
		request, key, name string
		arrivals           int
		sendsKey           bool
	}{
		{"GET /a", "", "GET /*", 3, false}, {"HEAD /a", "", "HEAD /*", 3, false}, {"OPTIONS /a", "", "OPTIONS /*", 3, false},
		{"PUT /a", "", "PUT /*", 3, false}, {"DELETE /a", "", "DELETE /*", 3, false},
		{"POST /a", "", "POST /*", 1, false}, {"PATCH /a", "", "PATCH /*", 1, false}, {"PURGE /a", "", "OTHER /*", 1, false},
		{"POST /a", "k", "POST /*", 3, true}, {"POST ", "k", "POST /*", 3, true},
		{"POST /search?q=1", "", "POST /search", 3, false}, {"POST /search/save", "", "POST /*", 1, false},
		{"POST /pay/7", "", "POST /pay/*", 3, true}, {"GET /pay/7", "", "GET /pay/*", 2, false},
		{"POST /pay/legacy/7", "k", "POST /pay/legacy/*", 1, true}, {"GET /pay/legacy/7", "", "GET /pay/legacy/*", 1, false},
		{"POST /pay/../a", "", "POST /*", 1, false}, {"POST /pay//legacy/", "", "POST /pay/legacy/*", 1, false},
		{"POST /pay/%6Cegacy/7", "", "POST /pay/legacy/*", 1, false}, {"GET /old/7", "", "GET /old/*", 1, false},
		{"POST /charges/7/refund", "", "POST /charges/{id}/refund", 3, true}, {"POST /charges/a%2Fb/refund", "", "POST /charges/{id}/refund", 3, true},
		{"POST /charges/a/b/refund", "", "POST /*", 1, false},
		{"POST " + rig.Get, "", "POST " + rig.Get, 3, false}, {"POST " + rig.Charge, "", "POST " + rig.Charge, 1, false},
	} {
		rig.Bubble(t, c.request+" "+c.key, func(t *testing.T) {
			client, s := overPipes(t, set, down)
			var headers []string
			if c.key != "" {
				headers = []string{"Idempotency-Key", c.key}
			}
			assert.Equal(t, 503, client.send(t.Context(), c.request, nil, headers...).status)
			keys := s.headers("Idempotency-Key")
			assert.Len(t, keys, c.arrivals)
			assert.Equal(t, 1, rig.Distinct(keys))
			assert.Equal(t, c.sendsKey, keys[0] != "")
			assert.Equal(t, c.name, client.records[0].Method)
			assert.Equal(t, "http", client.records[0].Dependency)
		})
	}
}

func TestWhichStatusesAreRetried(t *testing.T) {
	for _, c := range []struct {
		setting         []int
		retried, others []int
	}{
		{nil, []int{408, 429, 500, 503}, []int{200, 304, 400, 404, 409, 501}},
		{[]int{409, 503}, []int{409, 503}, []int{429, 500}},
		{[]int{}, nil, []int{503}},
	} {
		for arrivals, statuses := range map[int][]int{3: c.retried, 1: c.others} {
			for _, status := range statuses {
				rig.Bubble(t, fmt.Sprint(status, " under ", c.setting), func(t *testing.T) {
					client, s := overPipes(t, web(func(b *policy.Budget) { b.RetryStatuses = c.setting }), answer(status, ""))
					assert.Equal(t, status, client.send(t.Context(), "GET /", nil).status)
					assert.Len(t, s.arrived(), arrivals)
				})
			}
		}
	}
}

// A closeCounter is a request body that net/http cannot make a GetBody for.
type closeCounter struct {
	io.Reader
	closed *atomic.Int32
}

func (c closeCounter) Close() error {
	c.closed.Add(1)
	return nil
}

func TestRequestBodies(t *testing.T) {
	rig.Bubble(t, "one with no GetBody gets one attempt, and the log says why", func(t *testing.T) {
		var log bytes.Buffer
		s := &script{handlers: []http.HandlerFunc{down}}
		c := dial(t, web(), s, httpretry.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
		assert.Equal(t, "try later", c.send(t.Context(), "PUT /", closeCounter{order(), new(atomic.Int32)}).body)
		assert.Len(t, s.arrived(), 1)
		assert.Contains(t, log.String(), "reason=uncopyable")
	})
	rig.Bubble(t, "each is closed once", func(t *testing.T) {
		c, _ := overPipes(t, web(), down)
		var opened, closed atomic.Int32
		open := func() (io.ReadCloser, error) {
			opened.Add(1)
			return closeCounter{order(), &closed}, nil
		}
		for _, key := range []string{"good", "bad\n"} {
			body, _ := open()
			req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, c.url, body)
			require.NoError(t, err)
			req.GetBody, req.Header["Idempotency-Key"] = open, []string{key}
			c.read(req)
			assert.Equal(t, http.Header{"Idempotency-Key": {key}}, req.Header, "the caller's request is unchanged")
		}
		synctest.Wait()
		assert.EqualValues(t, 4, opened.Load())
		assert.EqualValues(t, 4, closed.Load())
	})
	rig.Bubble(t, "a GetBody that fails ends the call", func(t *testing.T) {
		c, s := overPipes(t, web(), down)
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPut, c.url, order())
		require.NoError(t, err)
		req.GetBody = func() (io.ReadCloser, error) { return nil, io.ErrUnexpectedEOF }
		assert.ErrorContains(t, c.read(req).err, "GetBody: unexpected EOF")
		assert.Len(t, s.arrived(), 1)
	})
}

func TestAResponseSurvivesAWaitThatNoRetryFollows(t *testing.T) {
	for _, size := range []int{0, 10, 64 << 10, 64<<10 + 1, 300 << 10} {
		rig.Bubble(t, fmt.Sprint(size, " bytes"), func(t *testing.T) {
			text := strings.Repeat("0123456789", size)[:size]
			c, s := overPipes(t, web(), answer(503, text))
			time.AfterFunc(10*ms, func() {
				assert.NoError(t, c.transport.Update(web(func(b *policy.Budget) { b.RetriesOff = true })))
			})
			got := c.send(t.Context(), "GET /", nil)
			require.NoError(t, got.err)
			assert.Equal(t, text, got.body)
			assert.Len(t, s.arrived(), 1)
		})
	}
}

func TestTheCallerAndTheServerAreObeyed(t *testing.T) {
	rig.Bubble(t, "a cancellation ends a wait", func(t *testing.T) {
		c, _ := overPipes(t, web(), down)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(10*ms, cancel)
		start := time.Now()
		assert.ErrorIs(t, c.send(ctx, "GET /", nil).err, context.Canceled)
		assert.Equal(t, 10*ms, time.Since(start))
	})
	rig.Bubble(t, "the client's Timeout ends the call", func(t *testing.T) {
		c, s := overPipes(t, web(), hang)
		c.Timeout = 2 * time.Second
		start := time.Now()
		assert.True(t, os.IsTimeout(c.send(t.Context(), "GET /", nil).err))
		assert.Equal(t, c.Timeout, time.Since(start))
		assert.Len(t, s.arrived(), 2)
	})
	for name, header := range map[string][]string{
		"a hint that is too long": {"Retry-After", "99999999999999999999"}, "a stop": {"Grpc-Retry-Pushback-Ms", "-1"},
	} {
		rig.Bubble(t, name+" returns the response at once", func(t *testing.T) {
			c, s := overPipes(t, web(), answer(503, "no", header...))
			start := time.Now()
			assert.Equal(t, "no", c.send(t.Context(), "GET /", nil).body)
			assert.Zero(t, time.Since(start))
			assert.Len(t, s.arrived(), 1)
		})
	}
	rig.Bubble(t, "a Confirmed write is retried where its own URL has been acknowledged", func(t *testing.T) {
		c, s := overPipes(t, web(wiring.Safety(policy.Confirmed)), answer(200, "", "Idempotency-Ack", "durable"), down)
		for i, request := range []string{"POST /a", "POST /b", "POST /a"} {
			c.send(t.Context(), request, order())
			assert.Len(t, s.arrived(), []int{1, 2, 5}[i])
		}
	})
}

func TestHedging(t *testing.T) {
	hedged := web(func(b *policy.Budget) { b.HedgeAfter = 20 * ms })
	slowBody := func(w http.ResponseWriter, _ *http.Request) {
		w.(http.Flusher).Flush()
		time.Sleep(time.Minute)
		_, _ = io.WriteString(w, "done")
	}
	rig.Bubble(t, "the winner's body can be read, and the loser is cancelled", func(t *testing.T) {
		c, s := overPipes(t, hedged, hang, down, slowBody)
		assert.Equal(t, "done", c.send(t.Context(), "GET /", nil).body)
		assert.Less(t, s.arrived()[2].at.Sub(s.arrived()[0].at), 50*ms)
	})
	rig.Bubble(t, "a failed attempt does not keep the connection that the next one needs", func(t *testing.T) {
		base := rig.ServeHTTP(t, &script{handlers: only(answer(503, strings.Repeat("x", 100_000)), ok)})
		base.MaxConnsPerHost = 1
		assert.Equal(t, "done", newClient(t, hedged, base, "http://api.test").send(t.Context(), "GET /", nil).body)
	})
	rig.Bubble(t, "a request with a body is not hedged", func(t *testing.T) {
		c, s := overPipes(t, hedged, hang, ok)
		assert.Equal(t, "done", c.send(t.Context(), "PUT /", order()).body)
		assert.Greater(t, s.arrived()[1].at.Sub(s.arrived()[0].at), hedged.AttemptTimeout)
	})
}

func TestCallsPauseWithoutHoldingConnections(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		back := time.Now().Add(30 * time.Second)
		base := rig.ServeHTTP(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if time.Now().Before(back) {
				down(w, r)
			}
		}))
		base.MaxConnsPerHost = 1
		c := newClient(t, policy.ScheduledJob(), base, "http://api.test")
		var calls sync.WaitGroup
		for range 100 {
			calls.Go(func() { assert.Equal(t, 200, c.send(t.Context(), "GET /", nil).status) })
			time.Sleep(100 * ms)
		}
		calls.Wait()
		assert.Less(t, time.Since(back), 5*time.Second)
	})
}

func TestBaseTransports(t *testing.T) {
	rig.Bubble(t, "one that ignores httptrace proves nothing", func(t *testing.T) {
		refuse := roundTripper(func(*http.Request) (*http.Response, error) {
			return nil, &net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}
		})
		gaveUp(t, newClient(t, web(), refuse, "http://api.test").send(t.Context(), "POST /", nil).err, policy.ReasonUnsafe)
	})
	rig.Bubble(t, "one may fetch a token first", func(t *testing.T) {
		s := &script{handlers: []http.HandlerFunc{ok}}
		base := rig.ServeHTTP(t, s)
		tokens := newClient(t, web(), base, "http://auth.test")
		c := newClient(t, web(), roundTripper(func(r *http.Request) (*http.Response, error) {
			require.NoError(t, tokens.send(r.Context(), "POST /token", nil).err)
			return base.RoundTrip(r)
		}), "http://api.test")
		assert.Equal(t, "done", c.send(t.Context(), "POST /a", order(), "Idempotency-Key", "k").body)
		assert.Equal(t, []string{"", "k"}, s.headers("Idempotency-Key"))
	})
	rig.Bubble(t, "a second Transport adds no attempts", func(t *testing.T) {
		inner, s := overPipes(t, web(), down)
		c := newClient(t, web(), inner.transport, inner.url)
		assert.Equal(t, 503, c.send(t.Context(), "GET /", nil).status)
		assert.Len(t, s.arrived(), 3)
		assert.Equal(t, []string{"retrybudget"}, c.layers)
	})
	rig.Bubble(t, "a host that refuses every dial stops costing waits", func(t *testing.T) {
		base := &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return nil, syscall.ECONNREFUSED }}
		c := newClient(t, web(), base, "http://api.test")
		for start := time.Now(); time.Since(start) < 6*time.Second; time.Sleep(100 * ms) {
			assert.ErrorIs(t, c.send(t.Context(), "POST /", nil).err, syscall.ECONNREFUSED)
		}
		gaveUp(t, c.send(t.Context(), "POST /", nil).err, policy.ReasonUnreachable)
	})
}

func TestNothingOfARequestReachesTheLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		logger := slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))
		s := &script{handlers: []http.HandlerFunc{abort, answer(503, "secret", "X-Secret", "secret", "Retry-After", "1")}}
		var arrivals []policy.Arrival
		onArrival := func(_ context.Context, a policy.Arrival) { arrivals = append(arrivals, a) }
		handler := wrap(t, s, httpretry.WithHandlerLogger(logger), httpretry.WithHandlerObserver(policy.Observer{OnArrival: onArrival}))
		c := newClient(t, web(), rig.ServeHTTP(t, handler), "http://secret:secret@secret.test", httpretry.WithLogger(logger))
		c.send(t.Context(), "SECRET /secret?secret", order(), "Idempotency-Key", "secret", "X-Request-Id", "secret", "X-Envoy-Attempt-Count", "1")
		require.Len(t, c.records, 3)
		require.Len(t, arrivals, 3)
		assert.Contains(t, log.String(), "retry signal sent")
		assert.NotContains(t, strings.ToLower(fmt.Sprint(&log, c.records, arrivals)), "secret")
	})
}

func TestABadKeyIsRefusedBeforeAnythingIsSent(t *testing.T) {
	for _, headers := range [][]string{
		{"Idempotency-Key", "secret\r\nX-Admin: 1"}, {"idempotency-key", "secret\x00"}, {"Idempotency-Key", "secret "}, {"Idempotency-Key", ""},
		{"Idempotency-Key", strings.Repeat("secret", 50)}, {"Idempotency-Key", "secret", "idempotency-key", "other"},
	} {
		rig.Bubble(t, fmt.Sprintf("%.20q", headers), func(t *testing.T) {
			c, s := overPipes(t, web(), ok)
			err := c.send(t.Context(), "POST /", nil, headers...).err
			require.ErrorContains(t, err, "idempotency-key must")
			assert.NotContains(t, err.Error(), "secret")
			assert.Empty(t, s.arrived())
		})
	}
}

func TestAPolicyFileIsReloaded(t *testing.T) {
	path := filepath.Join(t.TempDir(), "retry.yaml")
	const entry = "version: 1\nbudgets:\n  - dependency: billing\n    callPath: web request\n"
	require.NoError(t, os.WriteFile(path, []byte(entry), 0o600))
	synctest.Test(t, func(t *testing.T) {
		c, s := overPipes(t, web(), answer(409, ""))
		stop, err := policyfile.Watch(path, "billing", c.transport)
		require.NoError(t, err)
		defer stop()
		c.send(t.Context(), "POST /v1/charges/7", order())
		assert.Len(t, s.arrived(), 1)

		require.NoError(t, os.WriteFile(path, []byte(entry+"    methods:\n      POST /v1/charges/*: {safety: keyed, retryStatuses: [409]}\n"), 0o600))
		time.Sleep(3 * time.Second)
		c.send(t.Context(), "POST /v1/charges/7", order())
		assert.Len(t, s.arrived(), 4)
		assert.Equal(t, "billing", c.records[3].Dependency)
	})
}

func TestBadSettingsAreRefused(t *testing.T) {
	failure := func(p policy.Policy, opts ...httpretry.Option) error {
		_, err := httpretry.NewTransport(p, nil, opts...)
		return err
	}
	assert.ErrorContains(t, failure(nil), "the Policy is nil")
	assert.ErrorContains(t, failure(web(), nil), "an Option is nil")
	assert.ErrorContains(t, failure(web(func(b *policy.Budget) { b.RetryStatuses = []int{200} })), "RetryStatuses holds 200")
	assert.ErrorContains(t, failure(setOf(t, map[string]func(*policy.Budget){"POST " + rig.Charge + "d": attempts(1)})), "matches no method")

	_, noHandler := httpretry.NewHandler(nil)
	errs := []error{noHandler}
	for _, o := range []httpretry.HandlerOption{nil, httpretry.WithScope(nil), httpretry.WithFleetAllowance(policy.Allowance{Tokens: 1})} {
		_, err := httpretry.NewHandler(ok, o)
		errs = append(errs, err)
	}
	assert.Regexp(t, "(?s)needs a handler.*is nil.*WithScope.*Allowance.Tokens", errors.Join(errs...))
}
