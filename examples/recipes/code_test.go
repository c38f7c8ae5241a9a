package recipes_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func alsoRetryAborted() (*interceptor.Client, error) {
	return interceptor.New(policy.Within(5*time.Second), interceptor.WithClassifier(func(err error, retryable bool) bool {
		return retryable || status.Code(err) == codes.Aborted
	}))
}

func TestOneMoreCodeIsRetriedBesideTheDefaults(t *testing.T) {
	for code, attempts := range map[codes.Code]int{
		codes.Aborted: 3, codes.Unavailable: 3, codes.ResourceExhausted: 3, codes.DeadlineExceeded: 3, codes.Internal: 1,
	} {
		synctest.Test(t, func(t *testing.T) {
			retry, err := alsoRetryAborted()
			require.NoError(t, err)
			var faults retrytest.Injector
			faults.Always(get, retrytest.Fail(code))
			faults.Always(charge, retrytest.Fail(code))
			client := connect(t, retry, fresh, faults.ServerOptions()...)

			_, err = client.Get(t.Context(), &testsvc.GetRequest{})
			assert.Equal(t, code, status.Code(err))
			assert.Len(t, faults.Arrivals(get), attempts, code)

			_, err = client.Charge(t.Context(), &testsvc.ChargeRequest{})
			assert.Equal(t, code, status.Code(err))
			assert.Len(t, faults.Arrivals(charge), 1, "Safety still holds after %v", code)
		})
	}
}
