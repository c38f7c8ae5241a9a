package integration_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

var resetsFor = flag.Duration("resets", 15*time.Second, "for how long, on the virtual clock, 2,000 watches are reset every 3 s")

// quickRedial keeps grpc-go from waiting ever longer between dials.
var quickRedial = grpc.WithConnectParams(grpc.ConnectParams{
	Backoff: backoff.Config{BaseDelay: 100 * ms, Multiplier: 1, MaxDelay: 100 * ms}, MinConnectTimeout: 10 * time.Second,
})

// A watcher is a Client and a Retrier that share a budget, with a server that keeps no record of arrivals.
type watcher struct {
	testsvc.TestServiceClient
	retrier  *policy.Retrier
	server   *rig.Server
	conn     *grpc.ClientConn
	arrivals atomic.Int64
}

func startWatcher(t *testing.T, b policy.Budget, serve func(*testsvc.WatchRequest, watchServer) error) *watcher {
	w := new(watcher)
	var err error
	w.retrier, err = policy.NewRetrier(b)
	require.NoError(t, err)
	w.server = rig.Serve(t, &rig.Service{OnWatch: func(req *testsvc.WatchRequest, s watchServer) error {
		w.arrivals.Add(1)
		return serve(req, s)
	}}, signals(t)...)
	w.conn = w.server.Dial(t, newClient(t, w.retrier).DialOptions(quickRedial)...)
	w.TestServiceClient = testsvc.NewTestServiceClient(w.conn)
	return w
}

// followers are the two ways to keep a watch alive. Each reads until message n.
var followers = map[string]func(context.Context, *watcher, int64) ([]int64, error){
	"Resume": func(ctx context.Context, w *watcher, n int64) ([]int64, error) { return watch(ctx, w, n, resume) },
	"Keep": func(ctx context.Context, w *watcher, n int64) ([]int64, error) {
		return keepWatch(ctx, w.retrier, w, n)
	},
}

func keepWatch(ctx context.Context, r *policy.Retrier, c testsvc.TestServiceClient, until int64) (got []int64, _ error) {
	err := r.Keep(ctx, func(ctx context.Context, progress func()) error {
		stream, err := c.Watch(ctx, &testsvc.WatchRequest{After: int64(len(got)), Until: until})
		if err != nil {
			return err
		}
		_, err = drain(func() (*testsvc.WatchResponse, error) {
			m, err := stream.Recv()
			if err == nil {
				got = append(got, m.GetSequence())
				progress()
			}
			return m, err
		})
		return err
	})
	return got, err
}

// ticking sends message n once n intervals have passed since it was made.
func ticking(interval time.Duration) func(*testsvc.WatchRequest, watchServer) error {
	began := time.Now()
	return func(req *testsvc.WatchRequest, s watchServer) error {
		for n := req.GetAfter() + 1; n <= req.GetUntil(); n++ {
			if clock.Sleep(s.Context(), time.Until(began.Add(time.Duration(n)*interval))); s.Context().Err() != nil {
				return s.Context().Err()
			}
			if err := s.Send(&testsvc.WatchResponse{Sequence: n}); err != nil {
				return err
			}
		}
		return nil
	}
}

func quietJob() policy.Budget {
	b := policy.ScheduledJob()
	b.LongLived = true
	return b
}

func (w *watcher) resetEvery(t *testing.T, interval, lasting time.Duration) {
	done := make(chan struct{})
	t.Cleanup(func() { <-done })
	go func() {
		defer close(done)
		for range lasting / interval {
			time.Sleep(interval)
			w.server.Reset()
		}
	}()
}

func (w *watcher) followAll(t *testing.T, way string, watches int, messages int64) {
	var lost atomic.Int32
	inParallel(watches, func(int) {
		if got, err := followers[way](t.Context(), w, messages); (err != nil || !assert.ObjectsAreEqual(upTo(int(messages)), got)) && lost.Add(1) == 1 {
			t.Error(err, got)
		}
	})
	assert.Zero(t, lost.Load(), "watches lost")
}

func TestManyWatchesSurviveResets(t *testing.T) {
	t.Parallel()
	for way := range followers {
		bubble(t, way, func(t *testing.T) {
			w := startWatcher(t, web(longLived), ticking(*resetsFor/3+time.Second))
			w.resetEvery(t, 3*time.Second, *resetsFor)
			w.followAll(t, way, underrace.Shrink(2000, 100), 3)
			t.Logf("%d streams opened", w.arrivals.Load())
		})
	}
}

func TestWatches(t *testing.T) {
	t.Parallel()
	for way, follow := range followers {
		for name, b := range map[string]policy.Budget{"WebRequest": web(longLived), "ScheduledJob": quietJob()} {
			bubble(t, fmt.Sprintf("under %s and %s survive 200 resets, though mostly quiet", way, name), func(t *testing.T) {
				w := startWatcher(t, b, ticking(100*time.Second))
				w.resetEvery(t, 3*time.Second, 10*time.Minute)
				w.followAll(t, way, 2, 6)
			})
		}
		bubble(t, "under "+way+" that are a minute old all go on when they break together", func(t *testing.T) {
			w := startWatcher(t, policy.ScheduledJob(), ticking(25*time.Second))
			w.resetEvery(t, time.Minute, time.Minute)
			w.followAll(t, way, 200, 4)
		})
		bubble(t, "under "+way+" that have only just begun wait for each other's tokens", func(t *testing.T) {
			w := startWatcher(t, web(), feed(100, time.Second))
			w.resetEvery(t, 100*ms, 100*ms)
			w.followAll(t, way, underrace.Shrink(500, 150), 3)
		})
		bubble(t, "under "+way+" are not told that retries are failing by a server that keeps ending them", func(t *testing.T) {
			w := startWatcher(t, web(), feed(2, 300*ms))
			w.followAll(t, way, 200, underrace.Shrink[int64](20, 6))
		})
		for _, watches := range []int{1, 100} {
			bubble(t, fmt.Sprint("under ", way, " outlast a server that is gone for two minutes: ", watches), func(t *testing.T) {
				w := startWatcher(t, quietJob(), ticking(20*time.Second))
				time.AfterFunc(30*time.Second, w.server.Stop)
				time.AfterFunc(150*time.Second, w.server.Start)
				w.followAll(t, way, watches, 10)
			})
		}
		bubble(t, "under "+way+" end once it has been gone for Total", func(t *testing.T) {
			w, began := startWatcher(t, web(), feed(100, time.Minute)), time.Now()
			time.AfterFunc(30*time.Second, w.server.Stop)
			_, err := follow(t.Context(), w, 10)
			assert.Equal(t, codes.Unavailable, status.Code(err))
			assert.WithinRange(t, time.Now(), began.Add(33*time.Second), began.Add(35*time.Second))
		})
		for _, baseDelay := range []time.Duration{0, 100 * ms} {
			bubble(t, fmt.Sprint("under ", way, " that break after every message slow to one a second, from ", baseDelay), func(t *testing.T) {
				w := startWatcher(t, web(func(b *policy.Budget) { b.BaseDelay = baseDelay }), feed(1, 0))
				const seconds = 60
				watches := underrace.Shrink(20, 3)
				ctx := within(t, seconds*time.Second)
				inParallel(watches, func(int) {
					got, _ := follow(ctx, w, 1_000_000)
					assert.Equal(t, upTo(len(got)), got)
				})
				assert.InDelta(t, seconds, w.arrivals.Load()/int64(watches), 10)
			})
		}
		bubble(t, "under "+way+" that are refused at once end", func(t *testing.T) {
			var broken atomic.Bool
			w := startWatcher(t, web(), func(req *testsvc.WatchRequest, s watchServer) error {
				if broken.Load() {
					return errDown
				}
				defer broken.Store(true)
				return feed(1, 10*time.Second)(req, s)
			})
			watches := underrace.Shrink(500, 150)
			inParallel(watches, func(int) {
				_, err := follow(t.Context(), w, 5)
				assert.ErrorIs(t, err, errDown)
			})
			assert.LessOrEqual(t, w.arrivals.Load(), int64(2*watches+55))
		})
		bubble(t, "under "+way+" go on after a silence", func(t *testing.T) {
			w, began := startWatcher(t, web(idleTimeout), feed(100, time.Hour)), time.Now()
			got, err := follow(within(t, 100*time.Second), w, 10)
			assert.Error(t, err)
			assert.Equal(t, upTo(4), got)
			assert.Equal(t, 100*time.Second, time.Since(began))
		})
		bubble(t, "under "+way+" all go on after two silences", func(t *testing.T) {
			w := startWatcher(t, web(longLived, idleTimeout), ticking(70*time.Second))
			w.followAll(t, way, 200, 1)
		})
		bubble(t, "under "+way+" end soon after their connection is closed in an outage", func(t *testing.T) {
			w := startWatcher(t, quietJob(), ticking(time.Hour))
			time.AfterFunc(10*time.Second, w.server.Stop)
			time.AfterFunc(time.Minute, func() { assert.NoError(t, w.conn.Close()) })
			began := time.Now()
			inParallel(100, func(int) {
				_, err := follow(t.Context(), w, 1)
				assert.Equal(t, codes.Canceled, status.Code(err))
			})
			assert.LessOrEqual(t, time.Since(began), 62*time.Second)
		})
		bubble(t, "under "+way+" end if there is nothing but silence", func(t *testing.T) {
			w := startWatcher(t, web(longLived, idleTimeout), onWatch(func(s watchServer) error {
				return errors.Join(s.SendHeader(metadata.MD{}), hang(s.Context()))
			}))
			_, err := follow(t.Context(), w, 10)
			gaveUp(t, err, policy.Escalate, policy.ReasonAttemptsUsed)
			assert.ErrorContains(t, err, "IdleTimeout of 30s")
			assert.EqualValues(t, 3, w.arrivals.Load())
		})
	}
}

const idle = 30 * time.Second

func idleTimeout(b *policy.Budget) { b.IdleTimeout = idle }

func TestIdleTimeout(t *testing.T) {
	bubble(t, "ends a stream that has gone silent", func(t *testing.T) {
		f, began := start(t, web(idleTimeout)), time.Now()
		f.service.OnWatch = feed(100, time.Hour)
		got, err := watch(t.Context(), f, 3)
		assert.Equal(t, upTo(1), got)
		assert.Equal(t, codes.DeadlineExceeded, status.Code(err))
		assert.Equal(t, idle, time.Since(began))
	})
	bubble(t, "starts again with each message", func(t *testing.T) {
		f := start(t, web(idleTimeout))
		f.service.OnWatch = feed(100, idle-ms)
		assert.NoError(t, shapes[rig.Watch](t.Context(), f))
	})
	bubble(t, "is never tripped by a slow reader", func(t *testing.T) {
		f := start(t, web(idleTimeout))
		f.service.OnWatch = feed(100, time.Hour)
		stream, err := f.Watch(t.Context(), &testsvc.WatchRequest{Until: 3})
		require.NoError(t, err)
		assert.NoError(t, whole(drain(func() (*testsvc.WatchResponse, error) {
			time.Sleep(time.Hour + time.Second)
			return stream.Recv()
		})))
	})
	bubble(t, "covers the first response of a LongLived stream, whatever RetryOn says", func(t *testing.T) {
		f := start(t, web(longLived, idleTimeout, func(b *policy.Budget) { b.RetryOn = []codes.Code{} }))
		f.Script(rig.Watch, retrytest.Hang())
		assert.NoError(t, shapes[rig.Watch](t.Context(), f))
		assert.Equal(t, []string{"retry/timeout", "stop/ok"}, f.reasons())
	})
	bubble(t, "covers the first response of a bidirectional stream", func(t *testing.T) {
		f, began := start(t, web(idleTimeout)), time.Now()
		f.Script(rig.Chat, retrytest.Hang())
		stream, err := f.Chat(t.Context())
		require.NoError(t, err)
		require.NoError(t, stream.Send(&testsvc.ChatRequest{Sequence: 7}))
		echo, err := stream.Recv()
		require.NoError(t, err)
		assert.EqualValues(t, 7, echo.GetSequence())
		assert.InDelta(t, idle, time.Since(began), float64(200*ms))
	})
	bubble(t, "is passed on by Keep", func(t *testing.T) {
		f := start(t, web())
		f.service.OnWatch = feed(100, time.Hour)
		retrier, err := policy.NewRetrier(web(idleTimeout))
		require.NoError(t, err)
		assert.NoError(t, whole(keepWatch(within(t, 2*time.Minute), retrier, f, 3)))
	})
}
