package replicas_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
)

func TestPausingOverReplicas(t *testing.T) {
	withServer := func() []grpc.ServerOption { return wiring.Signals(t) }
	for name, fault := range map[string]retrytest.Fault{"fails": unavailable, "hangs": retrytest.Hang()} {
		bubble(t, "one that "+name+" is no outage", func(t *testing.T) {
			f := setup{budget: web(func(b *policy.Budget) { b.MaxPause = 300 * ms }), dial: withFailover, server: withServer}.start(t)
			f.replicas[0].Always(rig.Get, fault)
			assert.Zero(t, f.reads(t, 10*time.Second))
			assert.Empty(t, f.logged("dependency is down"))
		})
	}
	bubble(t, "one that comes back ends an outage", func(t *testing.T) {
		f := setup{budget: policy.ScheduledJob(), dial: withFailover, server: withServer}.start(t)
		f.all(rig.Get, unavailable)
		time.AfterFunc(5*time.Second, func() { f.replicas[2].Always(rig.Get, retrytest.Pass()) })
		assert.Zero(t, f.reads(t, 10*time.Second))
		assert.Len(t, f.logged("dependency is back"), 1)
	})
}

func TestKeptWatchesLeaveAReplicaThatHasGoneBad(t *testing.T) {
	bubble(t, "under failover", func(t *testing.T) {
		retrier, err := policy.NewRetrier(web(func(b *policy.Budget) { b.LongLived = true }))
		require.NoError(t, err)
		f := setup{budget: retrier, dial: withFailover}.start(t)
		f.all(rig.Watch, retrytest.Pass().After(time.Minute))
		time.AfterFunc(10*time.Second, func() {
			f.replicas[0].Always(rig.Watch, unavailable)
			f.replicas[0].server.Reset()
		})
		var wg sync.WaitGroup
		for range 300 {
			wg.Go(func() {
				assert.NoError(t, retrier.Keep(t.Context(), func(ctx context.Context, _ func()) error { return watch(ctx, f) }))
			})
		}
		wg.Wait()
	})
}
