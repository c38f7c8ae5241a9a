package replicas_test

import (
	"context"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/failover"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// BenchmarkFailingReplicas times a call when every replica fails. The cost should not grow with their number.
func BenchmarkFailingReplicas(b *testing.B) {
	for _, n := range []int{100, 1000} {
		b.Run(strconv.Itoa(n), func(b *testing.B) {
			fail := func(context.Context, *testsvc.GetRequest) (*testsvc.GetResponse, error) { return nil, errDown }
			conn, resolver := rig.Cluster{rig.Serve(b, &rig.Service{OnGet: fail})}.Dial(b, wiring.NewClient(b, web()).DialOptions(failover.DialOption())...)
			resolver.InitialState(rig.Addresses(0, n))
			client := testsvc.NewTestServiceClient(conn)
			// Each replica has its five failures in a row before the clock starts.
			for range 20 * n {
				require.Error(b, get(b.Context(), client, interceptor.NoRetry()))
			}
			for b.Loop() {
				_ = get(b.Context(), client, interceptor.NoRetry())
			}
		})
	}
}
