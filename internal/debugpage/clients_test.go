package debugpage

import (
	"context"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
)

func TestThePageShowsTheCallsOfARealGRPCClient(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var attempts atomic.Int32
		server := rig.Serve(t, &rig.Service{OnGet: rig.OnGet(func(ctx context.Context) error {
			switch attempts.Add(1) {
			case 1:
				return status.Error(codes.Unavailable, "busy")
			case 2:
				return nil
			default:
				<-ctx.Done()
				return ctx.Err()
			}
		})})
		f := add(t, New(), "ledger")
		retry, err := interceptor.New(f.retrier)
		require.NoError(t, err)
		client := server.Client(t, retry.DialOptions()...)
		require.NoError(t, rig.CallGet(t.Context(), client))
		require.Error(t, rig.CallGet(t.Context(), client))

		m := f.method(t, rig.Get)
		assert.Equal(t, policy.Idempotent, m.Safety)
		assert.Equal(t, dedupNone, m.Deduplication)
		assert.Equal(t, counts{Calls: 2, Failures: 1}, m.Counts)
		assert.EqualValues(t, attempts.Load(), m.Latency.Attempts)
		assert.EqualValues(t, attempts.Load()-2, m.Latency.Timeouts)
		assert.Len(t, f.report().Replicas, 1)
	})
}

func TestThePageShowsTheCallsOfARealHTTPTransport(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const refund = "POST /v1/charges/{id}"
		f := add(t, New(), "billing", policy.WebRequest(), rule(refund, policy.Unsafe, time.Second))
		base := rig.ServeHTTP(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPost {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		}))
		transport, err := httpretry.NewTransport(f.retrier, base)
		require.NoError(t, err)
		for _, verb := range []string{http.MethodGet, http.MethodPost} {
			req, err := http.NewRequestWithContext(t.Context(), verb, "http://billing.test/v1/charges/ch_secret", nil)
			require.NoError(t, err)
			resp, err := transport.RoundTrip(req)
			require.NoError(t, err)
			require.NoError(t, resp.Body.Close())
		}

		assert.Equal(t, counts{Calls: 1}, f.method(t, "GET /*").Counts)
		assert.Equal(t, policy.Idempotent, f.method(t, "GET /*").Safety)
		assert.Equal(t, counts{Calls: 1, Failures: 1}, f.method(t, refund).Counts)
		assert.Equal(t, millis(time.Second), f.method(t, refund).Budgets[0].AttemptTimeout)
		assert.NotContains(t, get(t, f.page, "/"), "ch_secret")
	})
}
