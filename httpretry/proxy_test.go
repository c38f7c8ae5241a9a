package httpretry_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
)

// net/http sends a request with no body again, if it has a key and a connection that was used before breaks.
func TestOurKeyDoesNotMakeAProxyRepeatAWrite(t *testing.T) {
	var refunds atomic.Int32
	backend := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost && refunds.Add(1) == 1 {
			panic(http.ErrAbortHandler)
		}
	}))
	defer backend.Close()
	to, err := url.Parse(backend.URL)
	require.NoError(t, err)
	forward := httputil.NewSingleHostReverseProxy(to)
	forward.Transport = backend.Client().Transport
	proxy := httptest.NewServer(forward)
	defer proxy.Close()
	transport, err := httpretry.NewTransport(policy.Within(time.Minute), proxy.Client().Transport)
	require.NoError(t, err)

	for _, method := range []string{http.MethodGet, http.MethodPost} {
		req, err := http.NewRequestWithContext(t.Context(), method, proxy.URL+"/orders/7/refund", nil)
		require.NoError(t, err)
		resp, err := transport.RoundTrip(req)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
	}
	assert.EqualValues(t, 1, refunds.Load())
}

type tenantKey struct{}

// byTenant serves next with the scope that each request names in its Tenant header.
func byTenant(t *testing.T, next http.Handler) http.HandlerFunc {
	t.Helper()
	handler := wrap(t, next, httpretry.WithScope(func(ctx context.Context) (string, error) { return ctx.Value(tenantKey{}).(string), nil }))
	return func(w http.ResponseWriter, r *http.Request) {
		handler.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), tenantKey{}, r.Header.Get("Tenant"))))
	}
}

func TestTheKeyOfAForwardedBody(t *testing.T) {
	for _, safety := range []policy.Safety{policy.Keyed, policy.Confirmed} {
		rig.Bubble(t, "is the same for a resubmission and differs by tenant, key and URL, if "+string(safety), func(t *testing.T) {
			backend, s := overPipes(t, web(wiring.Safety(safety)), ok)
			c := dial(t, web(), byTenant(t, proxyTo(t, backend)))
			for _, r := range []struct{ tenant, key, path string }{
				{"ann", "a", "/pay"}, {"ann", "a", "/pay"}, {"bob", "a", "/pay"}, {"ann", "b", "/pay"}, {"ann", "a", "/pay?twice"},
			} {
				require.NoError(t, c.send(t.Context(), "POST "+r.path, order(), "Tenant", r.tenant, "Idempotency-Key", r.key).asError())
			}
			keys := s.headers("Idempotency-Key")
			assert.Equal(t, keys[0], keys[1])
			assert.Equal(t, 5, rig.Distinct(append(keys, "a")))
		})
	}
	rig.Bubble(t, "is that of the protocol's test vector", func(t *testing.T) {
		backend, s := overPipes(t, web(keyed), ok)
		c := dial(t, web(), wrap(t, proxyTo(t, backend), httpretry.WithScope(idempotency.OneTenant)))
		c.send(t.Context(), "POST /v1/charges?a=1", order(), "Idempotency-Key", "order-7")
		assert.Equal(t, []string{"f665fa70-1a8c-8c33-96a3-461ba05a5251"}, s.headers("Idempotency-Key"))
	})

	// submit sends one request for each list of paths. Its handler makes a write that cannot be hashed to each path.
	submit := func(t *testing.T, headers []string, lists ...string) (keys []string, last reply) {
		backend, s := overPipes(t, web(keyed), ok)
		c := dial(t, web(), byTenant(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			for path := range strings.FieldsSeq(r.Header.Get("Paths")) {
				backend.send(r.Context(), "POST "+path, io.NopCloser(order()), headers...)
			}
			down(w, r)
		})))
		for _, paths := range lists {
			last = c.send(t.Context(), "POST /", order(), "Tenant", "ann", "Idempotency-Key", "a", "Paths", paths)
		}
		return s.headers("Idempotency-Key"), last
	}
	copied := []string{"Idempotency-Key", "a"}
	rig.Bubble(t, "differs between the writes of one handler, and follows each path if their order changes", func(t *testing.T) {
		keys, _ := submit(t, copied, "/x /x /y", "/y /x /x")
		require.Len(t, keys, 6)
		assert.Equal(t, 3, rig.Distinct(keys[:3]))
		assert.Equal(t, []string{keys[2], keys[0], keys[1]}, keys[3:])
	})
	rig.Bubble(t, "does not invite a retry, which might give it to another body", func(t *testing.T) {
		keys, last := submit(t, copied, "/x")
		assert.Len(t, keys, 1)
		assert.Equal(t, "-1", last.header.Get("Grpc-Retry-Pushback-Ms"))
	})
	rig.Bubble(t, "is not given to a write that does not carry the request's key", func(t *testing.T) {
		keys, _ := submit(t, nil, "/x", "/x")
		assert.Equal(t, 2, rig.Distinct(keys))
	})
}
