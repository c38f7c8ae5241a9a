package httpretry_test

import (
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/httpretry"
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
