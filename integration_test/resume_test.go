package integration_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

var resume = interceptor.Resume(func(req *testsvc.WatchRequest, last *testsvc.WatchResponse) (*testsvc.WatchRequest, bool) {
	req.After = last.GetSequence()
	return req, true
})

// feed sends a message each interval, and fails after each batch of them.
func feed(batch int64, interval time.Duration) func(*testsvc.WatchRequest, watchServer) error {
	return func(req *testsvc.WatchRequest, s watchServer) error {
		for n := req.GetAfter() + 1; n <= req.GetUntil(); n++ {
			if n > req.GetAfter()+batch {
				return errDown
			}
			if err := s.Send(&testsvc.WatchResponse{Sequence: n}); err != nil {
				return err
			}
			if clock.Sleep(s.Context(), interval); s.Context().Err() != nil {
				return s.Context().Err()
			}
		}
		return nil
	}
}

func TestResume(t *testing.T) {
	bubble(t, "100,000 messages with a failure every 10 s", func(t *testing.T) {
		f := start(t, web())
		f.service.OnWatch = func(req *testsvc.WatchRequest, s watchServer) error {
			until := min(req.GetAfter()+500, req.GetUntil())
			if err := healthy.Watch(&testsvc.WatchRequest{After: req.GetAfter(), Until: until}, s); err != nil || until == req.GetUntil() {
				return err
			}
			time.Sleep(10 * time.Second)
			return errDown
		}
		messages := underrace.Shrink(100_000, 10_000)
		got, err := watch(t.Context(), f, int64(messages), resume)
		require.NoError(t, err)
		assert.True(t, assert.ObjectsAreEqual(upTo(messages), got), "a gap or a duplicate")
		assert.Len(t, f.Arrivals(rig.Watch), messages/500)
	})
	bubble(t, "1,000 healthy watches survive a restart", func(t *testing.T) {
		f := start(t, web())
		f.service.OnWatch = feed(100, 4*time.Second)
		time.AfterFunc(10*time.Second, func() {
			f.server.Stop()
			time.Sleep(500 * ms)
			f.server.Start()
		})
		inParallel(1000, func(int) {
			got, err := watch(t.Context(), f, 5, resume)
			assert.NoError(t, err)
			assert.Equal(t, upTo(5), got)
		})
		assert.Len(t, f.Arrivals(rig.Watch), 2000)
	})
	bubble(t, "progress renews the attempts, and each new request has a new key", func(t *testing.T) {
		f := start(t, web(safety(policy.Keyed)))
		f.service.OnWatch = feed(2, 0)
		f.Script(rig.Watch, retrytest.Pass(), unavailable)
		got, err := watch(t.Context(), f, 10, resume)
		require.NoError(t, err)
		assert.Equal(t, upTo(10), got)
		keys := keysOf(f.Arrivals(rig.Watch))
		require.Len(t, keys, 6)
		assert.Equal(t, 5, distinct(keys))
		assert.Equal(t, keys[1], keys[2], "a request that is sent again keeps its key")
		assert.Equal(t, []string{"retry/resume", "retry/retryable", "retry/resume"}, f.reasons()[:3])
	})
	bubble(t, "no progress uses them up", func(t *testing.T) {
		f := start(t, web())
		f.service.OnWatch = feed(2, 0)
		f.Script(rig.Watch, retrytest.Pass())
		f.Always(rig.Watch, unavailable)
		got, err := watch(t.Context(), f, 10, resume)
		assert.Equal(t, upTo(2), got)
		gaveUp(t, err, policy.Escalate, policy.ReasonAttemptsUsed)
		assert.Len(t, f.Arrivals(rig.Watch), 3)
	})
	bubble(t, "the caller may change what it received", func(t *testing.T) {
		f := start(t, web())
		f.service.OnWatch = feed(1, 0)
		stream, err := f.Watch(t.Context(), &testsvc.WatchRequest{Until: 3}, resume)
		require.NoError(t, err)
		for _, want := range upTo(3) {
			m, err := stream.Recv()
			require.NoError(t, err)
			require.Equal(t, want, m.GetSequence())
			m.Sequence = 0
		}
	})
	decline := interceptor.Resume(func(*testsvc.WatchRequest, *testsvc.WatchResponse) (*testsvc.WatchRequest, bool) { return nil, false })
	for name, c := range map[string]struct {
		budget policy.Budget
		opts   []grpc.CallOption
		reason policy.Reason
	}{
		"the function declines": {web(), []grpc.CallOption{decline}, policy.ReasonCommitted},
		"the method is Unsafe":  {web(safety(policy.Unsafe)), []grpc.CallOption{resume}, policy.ReasonUnsafe},
		"retry is off":          {web(), []grpc.CallOption{resume, interceptor.NoRetry()}, policy.ReasonAttemptsUsed},
	} {
		bubble(t, "none if "+name, func(t *testing.T) {
			f := start(t, c.budget)
			f.service.OnWatch = feed(2, time.Minute)
			got, err := watch(t.Context(), f, 10, c.opts...)
			assert.Equal(t, upTo(2), got)
			assert.ErrorContains(t, err, string(c.reason))
			assert.ErrorIs(t, err, errDown)
		})
	}
	bubble(t, "none at the caller's deadline", func(t *testing.T) {
		f := start(t, web())
		f.service.OnWatch = feed(100, time.Hour)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, err := watch(ctx, f, 10, resume)
		assert.Equal(t, codes.DeadlineExceeded, status.Code(err))
		assert.Len(t, f.Arrivals(rig.Watch), 1)
	})
	bubble(t, "a hang that lasts for Total is not health", func(t *testing.T) {
		f := start(t, web(func(b *policy.Budget) { b.BaseDelay = 0 }))
		f.Always(rig.Watch, retrytest.Hang())
		began := time.Now()
		_, err := watch(t.Context(), f, 3, resume, interceptor.Total(time.Second))
		gaveUp(t, err, policy.Escalate, policy.ReasonTimeUsed)
		assert.Equal(t, time.Second, time.Since(began))
	})
	bubble(t, "a panic in the function ends the stream", func(t *testing.T) {
		f := start(t, web())
		f.service.OnWatch = feed(1, 0)
		stream, err := f.Watch(t.Context(), &testsvc.WatchRequest{Until: 3},
			interceptor.Resume(func(*testsvc.WatchRequest, *testsvc.WatchResponse) (*testsvc.WatchRequest, bool) { panic("bug") }))
		require.NoError(t, err)
		assert.PanicsWithValue(t, "bug", func() { _, _ = drain(stream.Recv) })
		_, err = stream.Recv()
		assert.ErrorIs(t, err, errDown)
	})
	bubble(t, "on the wrong call it is an error", func(t *testing.T) {
		f := start(t, web())
		assert.ErrorContains(t, get(t.Context(), f, resume), "only for server streams")
		assert.ErrorContains(t, shapes[rig.Chat](t.Context(), f, resume), "only for server streams")
		assert.ErrorContains(t, shapes[rig.Watch](t.Context(), f, interceptor.Resume[*testsvc.WatchRequest, *testsvc.WatchResponse](nil)), "needs a function")
		_, err := watch(t.Context(), f, 1, interceptor.Resume(func(r *testsvc.GetRequest, _ *testsvc.WatchResponse) (*testsvc.GetRequest, bool) { return r, true }))
		assert.ErrorContains(t, err, "does not take this stream's request, a *testsvc.WatchRequest")
		_, err = watch(t.Context(), f, 1, interceptor.Resume(func(r *testsvc.WatchRequest, _ *testsvc.GetResponse) (*testsvc.WatchRequest, bool) { return r, true }))
		assert.ErrorContains(t, err, "does not take this stream's response, a *testsvc.WatchResponse")
	})
}
