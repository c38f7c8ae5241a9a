package httpretry_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
)

// A scriptedServer answers each request as its query says, and keeps what arrived.
type scriptedServer struct{ arrived []string }

func (s *scriptedServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	s.arrived = append(s.arrived, fmt.Sprint(r.Method, r.Header, string(body)))
	before, _ := time.ParseDuration(r.FormValue("before"))
	during, _ := time.ParseDuration(r.FormValue("during"))
	status, _ := strconv.Atoi(r.FormValue("status"))
	time.Sleep(before)
	w.WriteHeader(status)
	_ = http.NewResponseController(w).Flush()
	time.Sleep(during)
	_, _ = io.WriteString(w, "answer")
}

func observingTransport(t *testing.T, base http.RoundTripper) (_ http.RoundTripper, changes *[]policy.Change) {
	b, changes := policy.WebRequest(), new([]policy.Change)
	b.Observe, b.IdleTimeout, b.DefaultSafety = true, 3*time.Second, policy.Confirmed
	transport, err := httpretry.NewTransport(b, base, httpretry.WithObserver(policy.Observer{
		OnObserved: func(_ context.Context, o policy.Observation) { *changes = append(*changes, o.Change) },
	}))
	require.NoError(t, err)
	return transport, changes
}

func ask(ctx context.Context, t *testing.T, through http.RoundTripper, method, query string) string {
	req, err := http.NewRequestWithContext(ctx, method, "http://shop/?"+query, strings.NewReader("order"))
	require.NoError(t, err)
	resp, err := through.RoundTrip(req)
	require.NoError(t, err)
	assert.Same(t, req, resp.Request)
	body, err := io.ReadAll(resp.Body)
	assert.NoError(t, errors.Join(err, resp.Body.Close()))
	resp.Header.Del("Date")
	return fmt.Sprint(resp.StatusCode, resp.Header, string(body))
}

func TestAnObservedRequestIsSentAsItIsAndCounted(t *testing.T) {
	for request, want := range map[string]string{
		"GET status=200": "[]", "GET status=404": "[]", "GET status=503": "[retry]", "POST status=503": "[]",
		"POST status=200&before=9s": "[timeout]", "GET status=200&during=2s": "[]", "GET status=200&during=9s": "[timeout]",
	} {
		rig.Bubble(t, request, func(t *testing.T) {
			var server scriptedServer
			method, query, _ := strings.Cut(request, " ")
			base := rig.ServeHTTP(t, &server)
			transport, changes := observingTransport(t, base)
			assert.Equal(t, ask(t.Context(), t, base, method, query), ask(t.Context(), t, transport, method, query))
			require.Len(t, server.arrived, 2)
			assert.Equal(t, server.arrived[0], server.arrived[1])
			assert.Equal(t, want, fmt.Sprint(*changes))
		})
	}
}

// sendsTwice is a base transport that retries by itself.
type sendsTwice struct{ http.RoundTripper }

func (s sendsTwice) RoundTrip(req *http.Request) (*http.Response, error) {
	first := req.Clone(req.Context())
	first.Body, _ = req.GetBody()
	resp, err := s.RoundTripper.RoundTrip(first)
	if err != nil {
		return nil, err
	}
	_ = resp.Body.Close()
	return s.RoundTripper.RoundTrip(req)
}

func TestObservingCountsTheRetriesOfOtherLayersThatWouldBeLost(t *testing.T) {
	for method, want := range map[string]string{http.MethodPut: "[retry]", http.MethodPost: "[retry_lost]"} {
		rig.Bubble(t, method+" by the base transport", func(t *testing.T) {
			transport, changes := observingTransport(t, sendsTwice{rig.ServeHTTP(t, new(scriptedServer))})
			ask(t.Context(), t, transport, method, "status=503")
			assert.Equal(t, want, fmt.Sprint(*changes))
		})
		rig.Bubble(t, method+" by a handler's loop", func(t *testing.T) {
			var server scriptedServer
			transport, changes := observingTransport(t, rig.ServeHTTP(t, &server))
			handler, err := httpretry.NewHandler(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				for range 3 {
					ask(r.Context(), t, transport, method, "status=503")
				}
			}), httpretry.ObserveWhile(func() bool { return true }))
			require.NoError(t, err)
			ask(t.Context(), t, rig.ServeHTTP(t, handler), http.MethodGet, "")
			assert.Equal(t, want, fmt.Sprint(*changes))
			require.Len(t, server.arrived, 3)
			assert.Contains(t, server.arrived[2], "order")
		})
	}
}

func TestObservingTellsABaseTransportsRetryFromItsRedirect(t *testing.T) {
	for want, first := range map[string]http.HandlerFunc{
		"[]":           func(w http.ResponseWriter, r *http.Request) { http.Redirect(w, r, "/done", http.StatusSeeOther) },
		"[retry_lost]": func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
	} {
		rig.Bubble(t, want, func(t *testing.T) {
			var requests atomic.Int32
			inner := &http.Client{Transport: rig.ServeHTTP(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if _, _ = io.ReadAll(r.Body); requests.Add(1) == 1 {
					first(w, r)
				}
			}))}
			transport, changes := observingTransport(t, retriesErrors{inner})
			resp, err := (&http.Client{Transport: transport}).Post("http://shop/", "", strings.NewReader("order"))
			require.NoError(t, err)
			assert.NoError(t, resp.Body.Close())
			assert.EqualValues(t, 2, requests.Load())
			assert.Equal(t, want, fmt.Sprint(*changes))
		})
	}
}

// retriesErrors is a base transport around a whole client, as that of go-retryablehttp is.
type retriesErrors struct{ *http.Client }

func (c retriesErrors) RoundTrip(req *http.Request) (*http.Response, error) {
	if resp, err := c.Do(req); err == nil {
		return resp, nil
	}
	again := req.Clone(req.Context())
	again.Body, _ = req.GetBody()
	return c.Do(again)
}

func TestAnObservedRequestOfNamedWorkKeepsItsKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var keys []string
		base := rig.ServeHTTP(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			keys = append(keys, r.Header.Get("Idempotency-Key")+string(body))
		}))
		observing, _ := observingTransport(t, base)
		enforcing, err := httpretry.NewTransport(policy.Within(time.Second), base)
		require.NoError(t, err)
		for _, through := range []http.RoundTripper{observing, enforcing} {
			assert.NoError(t, policy.Do(t.Context(), policy.WebRequest(), func(ctx context.Context) error {
				req, _ := http.NewRequestWithContext(ctx, http.MethodPost, "http://shop/", strings.NewReader("order"))
				resp, err := through.RoundTrip(req)
				require.NoError(t, err)
				assert.Empty(t, req.Header)
				return resp.Body.Close()
			}, policy.WithKey("orders", "7")))
		}
		assert.Equal(t, keys[1], keys[0])
	})
}

func TestAnObservingHandlerSendsNoSignalAndRefusesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		enforced, err := httpretry.NewTransport(policy.WebRequest(), rig.ServeHTTP(t, new(scriptedServer)))
		require.NoError(t, err)
		observing := true
		handler, err := httpretry.NewHandler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			req, _ := http.NewRequestWithContext(r.Context(), http.MethodGet, "http://shop/?status=503", nil)
			if resp, err := enforced.RoundTrip(req); assert.NoError(t, err) {
				w.WriteHeader(resp.StatusCode)
				assert.NoError(t, resp.Body.Close())
			}
		}), httpretry.ObserveWhile(func() bool { return observing }))
		require.NoError(t, err)
		serve := func(keys ...string) *httptest.ResponseRecorder {
			w, req := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil)
			req.Header["Idempotency-Key"] = keys
			handler.ServeHTTP(w, req)
			return w
		}
		assert.Empty(t, serve().Header())
		assert.Equal(t, http.StatusServiceUnavailable, serve("two", "keys").Code)
		observing = false
		assert.NotEmpty(t, serve().Header())
		assert.Equal(t, http.StatusBadRequest, serve("two", "keys").Code)
	})
}
