package replicas_test

import (
	"cmp"
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// breakStreams makes a replica send one message, wait, and then fail if breaks says so.
func (r *replica) breakStreams(after time.Duration, breaks func() bool) {
	r.service.OnWatch = func(_ *testsvc.WatchRequest, stream testsvc.TestService_WatchServer) error {
		err := stream.Send(new(testsvc.WatchResponse))
		if clock.Sleep(stream.Context(), after); !breaks() {
			return err
		}
		return cmp.Or(err, errDown)
	}
}

func always() bool { return true }

func TestAReplicaThatBreaksStreamsAfterItHasResponded(t *testing.T) {
	start := func(t *testing.T) (*fixture, func() error) {
		f := setup{dial: withFailover}.start(t)
		return f, func() error { return watch(t.Context(), f) }
	}
	bubble(t, "is set aside, probed ever less often, and has its share again within 6 s", func(t *testing.T) {
		underrace.Skip(t)
		f, call := start(t)
		var well atomic.Bool
		f.replicas[0].breakStreams(ms, func() bool { return !well.Load() })
		assert.InDelta(t, 5+6, traffic(20*time.Second, call), 2, "five to set it aside, and then the probes")
		assert.Contains(t, f.changes, "-replica-0")

		well.Store(true)
		assert.Zero(t, traffic(6*time.Second, call))
		before := f.arrivals(rig.Watch)[0]
		traffic(3*time.Second, call)
		assert.Equal(t, 100, f.arrivals(rig.Watch)[0]-before)
	})
	bubble(t, "costs no stream that resumes", func(t *testing.T) {
		f, _ := start(t)
		f.replicas[0].breakStreams(ms, always)
		resume := interceptor.Resume(func(req *testsvc.WatchRequest, _ *testsvc.WatchResponse) (*testsvc.WatchRequest, bool) {
			return req, true
		})
		assert.Zero(t, traffic(underrace.Shrink(20*time.Second, 5*time.Second), func() error { return watch(t.Context(), f, resume) }))
	})
	bubble(t, "is not set aside if every fifth stream ends well", func(t *testing.T) {
		f, call := start(t)
		var n atomic.Int32
		f.replicas[0].breakStreams(ms, func() bool { return n.Add(1)%5 != 0 })
		require.NotZero(t, traffic(3*time.Second, call))
		assert.Empty(t, f.changes)
	})
	bubble(t, "is not set aside if the streams had lasted, as at the end of a connection's age", func(t *testing.T) {
		f, call := start(t)
		f.replicas[0].breakStreams(6*time.Second, always)
		require.NotZero(t, traffic(10*time.Second, call))
		assert.Empty(t, f.changes)
	})
	bubble(t, "is not set aside if its callers read until their deadline", func(t *testing.T) {
		f, _ := start(t)
		f.replicas[0].breakStreams(time.Hour, always)
		require.NotZero(t, traffic(3*time.Second, func() error {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			return watch(ctx, f)
		}))
		assert.Empty(t, f.changes)
	})
	bubble(t, "is not set aside if every replica does so", func(t *testing.T) {
		f, call := start(t)
		for _, r := range f.replicas {
			r.breakStreams(ms, always)
		}
		require.Equal(t, 300, traffic(3*time.Second, call))
		assert.Empty(t, f.changes)
	})
}
