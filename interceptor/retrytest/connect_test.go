package retrytest_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func TestConnectStopsItsServerAfterTheLastTestAndItsHandlers(t *testing.T) {
	t.Run("a subtest leaves its parent's connection working", func(t *testing.T) {
		server := grpc.NewServer()
		testsvc.RegisterTestServiceServer(server, new(rig.Service))
		parent := testsvc.NewTestServiceClient(retrytest.Connect(t, server))
		t.Run("subtest", func(t *testing.T) {
			assert.NoError(t, rig.CallGet(t.Context(), testsvc.NewTestServiceClient(retrytest.Connect(t, server))))
		})
		assert.NoError(t, rig.CallGet(t.Context(), parent))
	})
	var ended bool
	synctest.Test(t, func(t *testing.T) {
		server := grpc.NewServer()
		testsvc.RegisterTestServiceServer(server, &rig.Service{OnGet: rig.OnGet(func(context.Context) error {
			time.Sleep(time.Minute)
			ended = true
			return nil
		})})
		assert.Error(t, rig.CallGet(rig.Within(t, time.Second), testsvc.NewTestServiceClient(retrytest.Connect(t, server))))
	})
	assert.True(t, ended)
}

func TestAConfirmedWriteIsRetriedAndReplayedInMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			faults  retrytest.Injector
			retries []bool
		)
		server := grpc.NewServer(faults.ServerOptions(wiring.Deduplicating(t, retrytest.NewDurableStore())...)...)
		testsvc.RegisterTestServiceServer(server, &rig.Service{OnCharge: func(ctx context.Context, _ *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
			retries = append(retries, retrytest.IsRetry(ctx))
			return new(testsvc.ChargeResponse), nil
		}})
		client := testsvc.NewTestServiceClient(retrytest.Connect(t, server, wiring.NewClient(t, policy.Within(time.Second)).DialOptions()...))

		faults.Script(rig.Charge, retrytest.Pass(), retrytest.LoseReply(), retrytest.Pass(), retrytest.PushBack(0))
		for _, replayed := range []bool{false, true, false} {
			var trailer metadata.MD
			_, err := client.Charge(t.Context(), new(testsvc.ChargeRequest), grpc.Trailer(&trailer))
			require.NoError(t, err)
			assert.Equal(t, replayed, retrytest.Replayed(trailer))
		}
		assert.Equal(t, []bool{false, false, true}, retries)
		for i, arrival := range faults.Arrivals(rig.Charge) {
			assert.Equal(t, i == 2 || i == 4, arrival.IsRetry(), i)
		}
	})
}
