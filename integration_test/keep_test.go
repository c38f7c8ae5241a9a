package integration_test

import (
	"cmp"
	"context"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

type keptFunc = func(ctx context.Context, progress func()) error

// keep runs the next function each time, and the last from then on. It returns how many runs there were.
func keep(ctx context.Context, t *testing.T, p policy.Policy, runs ...keptFunc) (n int, _ error) {
	retrier, err := policy.NewRetrier(p)
	require.NoError(t, err)
	err = retrier.Keep(ctx, func(ctx context.Context, progress func()) error {
		n++
		return runs[min(n, len(runs))-1](ctx, progress)
	})
	return n, err
}

func failAfter(d time.Duration, err error) keptFunc {
	return func(context.Context, func()) error {
		time.Sleep(d)
		return err
	}
}

func progressThenFail(_ context.Context, progress func()) error {
	progress()
	return errDown
}

func TestKeep(t *testing.T) {
	ok, down, quiet := failAfter(0, nil), failAfter(0, errDown), failAfter(time.Hour, errDown)
	for name, c := range map[string]struct {
		runs   []keptFunc
		want   int
		reason policy.Reason
	}{
		"progress renews the attempts":                            {[]keptFunc{down, down, progressThenFail, down, progressThenFail, down, ok}, 7, policy.ReasonOK},
		"runs without progress use up the attempts":               {[]keptFunc{progressThenFail, down}, 3, policy.ReasonAttemptsUsed},
		"runs without progress use up Total":                      {[]keptFunc{failAfter(3*time.Second, errDown)}, 2, policy.ReasonTimeUsed},
		"a long quiet run uses up neither the attempts nor Total": {[]keptFunc{quiet, quiet, quiet, quiet, quiet, ok}, 6, policy.ReasonOK},
		"a clean end can be reopened":                             {[]keptFunc{failAfter(0, policy.Temporary(io.EOF)), ok}, 2, policy.ReasonOK},
		"a hint that cannot fit ends it":                          {[]keptFunc{failAfter(time.Hour, policy.RetryAfter(errDown, time.Minute))}, 1, policy.ReasonHintTooLong},
	} {
		bubble(t, name, func(t *testing.T) {
			n, err := keep(t.Context(), t, web(), c.runs...)
			assert.Equal(t, c.want, n)
			if c.reason == policy.ReasonOK {
				assert.NoError(t, err)
			} else {
				gaveUp(t, err, policy.Escalate, c.reason)
			}
		})
	}
	bubble(t, "an error that is not retryable comes back untouched, however late", func(t *testing.T) {
		gone := status.Error(codes.OutOfRange, "compacted")
		n, err := keep(t.Context(), t, web(), failAfter(time.Hour, gone))
		assert.Equal(t, 1, n)
		assert.Same(t, gone, err)
	})
	bubble(t, "a run has no deadline, and its context ends with it", func(t *testing.T) {
		var first context.Context
		var late func()
		n, err := keep(t.Context(), t, web(), func(ctx context.Context, progress func()) error {
			first, late = ctx, progress
			_, has := ctx.Deadline()
			assert.False(t, has)
			return errDown
		}, func(context.Context, func()) error {
			assert.Error(t, first.Err())
			late()
			return errDown
		})
		assert.Equal(t, 3, n)
		assert.Error(t, err)
	})
	bubble(t, "cancelling ends it", func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Minute, cancel)
		_, err := keep(ctx, t, web(), progressThenFail)
		assert.ErrorIs(t, err, context.Canceled)
	})
	bubble(t, "an Update reaches it", func(t *testing.T) {
		retrier, err := policy.NewRetrier(web())
		require.NoError(t, err)
		time.AfterFunc(time.Minute, func() { assert.NoError(t, retrier.Update(web(func(b *policy.Budget) { b.MaxAttempts = 1 }))) })
		gaveUp(t, retrier.Keep(t.Context(), progressThenFail), policy.Escalate, policy.ReasonAttemptsUsed)
	})
}

func TestKeepIsOneLayerWithItsStreams(t *testing.T) {
	follow := func(t *testing.T, f *fixture, until int64) ([]int64, error) {
		retrier, err := policy.NewRetrier(web())
		require.NoError(t, err)
		return keepWatch(t.Context(), retrier, f, until)
	}
	for name, fault := range map[string]retrytest.Fault{"fails": unavailable, "hangs": retrytest.Hang()} {
		bubble(t, "a server that "+name+" sees MaxAttempts", func(t *testing.T) {
			f := start(t, web())
			f.Always(rig.Watch, fault)
			_, err := follow(t, f, 1)
			assert.Error(t, err)
			assert.Len(t, f.Arrivals(rig.Watch), 3)
		})
		bubble(t, "a server that "+name+" after some progress sees MaxAttempts", func(t *testing.T) {
			f := start(t, web())
			f.service.OnWatch = feed(1, 0)
			f.Script(rig.Watch, retrytest.Pass())
			f.Always(rig.Watch, fault)
			_, err := follow(t, f, 5)
			gaveUp(t, err, policy.Escalate, policy.ReasonAttemptsUsed)
			assert.Equal(t, [][]string{nil, {"1"}, {"1"}}, headerOf(f.Arrivals(rig.Watch), "retry-upstream"))
		})
	}
	bubble(t, "a stream that needed its own retries does not stop it", func(t *testing.T) {
		f := start(t, web())
		f.service.OnWatch = feed(2, 0)
		f.Script(rig.Watch, unavailable, unavailable)
		assert.NoError(t, whole(follow(t, f, 3)))
	})
	bubble(t, "quiet streams that end cleanly do not stop it", func(t *testing.T) {
		f := start(t, web(longLived))
		f.Always(rig.Watch, retrytest.Pass().After(2*time.Second))
		n, _ := keep(within(t, time.Minute), t, web(), func(ctx context.Context, _ func()) error {
			_, err := watch(ctx, f, 0)
			return cmp.Or(err, policy.Temporary(io.EOF))
		})
		assert.Greater(t, n, 20)
	})
	bubble(t, "the server's stop ends it", func(t *testing.T) {
		f := setup{server: signals(t)}.start(t, web())
		f.service.OnWatch = func(req *testsvc.WatchRequest, s watchServer) error {
			return policy.Permanent(feed(1, time.Hour)(req, s))
		}
		_, err := follow(t, f, 3)
		gaveUp(t, err, policy.Stop, policy.ReasonRetryBelow)
	})
	bubble(t, "a server that is not up yet does not stop it", func(t *testing.T) {
		f := start(t, web())
		f.server.Stop()
		time.AfterFunc(time.Minute, f.server.Start)
		retrier, err := policy.NewRetrier(policy.ScheduledJob())
		require.NoError(t, err)
		assert.NoError(t, whole(keepWatch(t.Context(), retrier, f, 3)))
	})
	bubble(t, "progress gives a rerun's calls their attempts back", func(t *testing.T) {
		f := start(t, web())
		f.Always(rig.Get, unavailable)
		_, err := keep(t.Context(), t, web(), failAfter(0, errDown), func(ctx context.Context, progress func()) error {
			gaveUp(t, get(ctx, f), policy.Stop, policy.ReasonRetryAbove)
			progress()
			return get(ctx, f)
		})
		gaveUp(t, err, policy.Stop, policy.ReasonRetryBelow)
		assert.Len(t, f.Arrivals(rig.Get), 1+3)
	})
}

func TestKeepWithAFunctionThatFailsOnAMessage(t *testing.T) {
	// run reads one message, which comes after the given silences, and fails on it for the first few times.
	run := func(t *testing.T, handling time.Duration, failures int, silences ...time.Duration) (int, error) {
		f := start(t, web(longLived))
		for _, d := range silences {
			f.Script(rig.Watch, retrytest.Pass().After(d))
		}
		return keep(within(t, 24*time.Hour), t, web(), func(ctx context.Context, _ func()) error {
			stream, err := f.Watch(ctx, &testsvc.WatchRequest{Until: 1})
			require.NoError(t, err)
			_, err = stream.Recv()
			time.Sleep(handling)
			if failures--; failures >= 0 {
				return errDown
			}
			return err
		})
	}
	bubble(t, "ends, however slowly it fails", func(t *testing.T) {
		n, err := run(t, time.Minute, 1000)
		assert.Equal(t, 1, n)
		gaveUp(t, err, policy.Escalate, policy.ReasonTimeUsed)
	})
	bubble(t, "has all its attempts after a quiet hour", func(t *testing.T) {
		n, err := run(t, 0, 3, time.Hour)
		assert.Equal(t, 4, n)
		assert.NoError(t, err)
	})
}

func TestKeepAndWrites(t *testing.T) {
	// do returns a run that takes the steps, each a write or a progress, and then fails.
	do := func(f *fixture, steps string) keptFunc {
		return func(ctx context.Context, progress func()) (err error) {
			for _, step := range steps {
				if step == 'p' {
					progress()
				} else {
					err = errors.Join(err, charge(ctx, f))
				}
			}
			return errors.Join(err, errDown)
		}
	}
	for name, c := range map[string]struct {
		first, second string
		keys          int
	}{
		"a write since the last progress keeps its key":                     {"wpw", "w", 2},
		"a write loses its key once the rerun has made progress without it": {"wpw", "pwp", 3},
		"an equal write after progress has a key of its own":                {"wp", "wpw", 3},
	} {
		bubble(t, name, func(t *testing.T) {
			f := start(t, web())
			_, err := keep(t.Context(), t, web(), do(f, c.first), do(f, c.second), failAfter(0, nil))
			require.NoError(t, err)
			require.Len(t, f.Arrivals(rig.Charge), 3)
			assert.Equal(t, c.keys, distinct(keysOf(f.Arrivals(rig.Charge))))
		})
	}
	bubble(t, "a write that cannot connect does not end it, also after progress", func(t *testing.T) {
		f := setup{dial: []grpc.DialOption{quickRedial}}.start(t, web())
		f.server.Stop()
		time.AfterFunc(time.Minute, f.server.Start)
		write := func(ctx context.Context, _ func()) error { return charge(ctx, f) }
		_, err := keep(t.Context(), t, policy.ScheduledJob(), func(ctx context.Context, progress func()) error {
			progress()
			return write(ctx, progress)
		}, write)
		assert.NoError(t, err)
	})
	bubble(t, "an Unsafe write forbids a rerun until progress has left it behind", func(t *testing.T) {
		f := start(t, web(safety(policy.Unsafe)))
		n, err := keep(t.Context(), t, web(), do(f, "wp"), do(f, "wwp"), do(f, "wpw"))
		assert.Equal(t, 3, n)
		gaveUp(t, err, policy.Stop, policy.ReasonUnsafe)
	})
	bubble(t, "an Unsafe stream is not left behind while it is open", func(t *testing.T) {
		f := start(t, web(safety(policy.Unsafe)))
		f.service.OnWatch = feed(2, 0)
		retrier, err := policy.NewRetrier(web())
		require.NoError(t, err)
		_, err = keepWatch(t.Context(), retrier, f, 5)
		gaveUp(t, err, policy.Stop, policy.ReasonUnsafe)
		assert.Len(t, f.Arrivals(rig.Watch), 1)
	})
	bubble(t, "a Keyed stream gets a new key for a new cursor", func(t *testing.T) {
		f := start(t, web(safety(policy.Keyed)))
		f.service.OnWatch = feed(2, 0)
		f.Script(rig.Watch, retrytest.Pass(), unavailable)
		retrier, err := policy.NewRetrier(web())
		require.NoError(t, err)
		require.NoError(t, whole(keepWatch(t.Context(), retrier, f, 3)))
		keys := keysOf(f.Arrivals(rig.Watch))
		assert.NotEqual(t, keys[0], keys[1])
		assert.Equal(t, keys[1], keys[2])
	})
}
