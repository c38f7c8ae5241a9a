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

func TestOnlyTheCallThatAsksGetsTheLongerLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		patient := policy.Within(time.Minute)
		patient.CallPath = "export"
		budgets, err := policy.NewSet(policy.Within(5*time.Second), patient)
		require.NoError(t, err)
		retry, err := interceptor.New(budgets)
		require.NoError(t, err)
		var faults retrytest.Injector
		faults.Always(get, retrytest.Pass().After(40*time.Second))
		ctx, client, request := t.Context(), connect(t, retry, fresh, faults.ServerOptions()...), &testsvc.GetRequest{}

		reply, err := client.Get(policy.WithCallPath(ctx, "export"), request)
		require.NoError(t, err)
		assert.Equal(t, "fresh", reply.GetValue())

		_, err = client.Get(ctx, request)
		assert.Equal(t, codes.DeadlineExceeded, status.Code(err))
		_, err = client.Get(ctx, request, interceptor.Total(time.Minute))
		assert.Equal(t, codes.DeadlineExceeded, status.Code(err), "a call option cannot raise the limit")
	})
}
