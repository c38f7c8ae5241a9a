package integration_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/policy/policyfile"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func retriesOff(b *policy.Budget) { b.RetriesOff = true }

func TestRetriesOffShedsLoad(t *testing.T) {
	calls := underrace.Shrink(500, 100)
	for name, c := range map[string]struct {
		change      func(*policy.Budget)
		fault       retrytest.Fault
		least, most int
	}{
		"one attempt only moves the retries up": {func(b *policy.Budget) { b.MaxAttempts = 1 }, unavailable, calls + 20, 3 * calls},
		"errors":                                {retriesOff, unavailable, calls, calls},
		"hints":                                 {retriesOff, retrytest.PushBack(ms), calls, calls},
		"a hang":                                {retriesOff, retrytest.Hang(), calls, calls},
	} {
		bubble(t, name, func(t *testing.T) {
			services := chain(t, hop{budget: web()}, hop{budget: web()}, hop{budget: web(c.change)})
			services[2].Always(rig.Get, c.fault)
			inParallel(calls, func(i int) {
				time.Sleep(time.Duration(i) * 20 * ms)
				assert.Error(t, get(t.Context(), services[0]))
			})
			assert.GreaterOrEqual(t, len(services[2].Arrivals(rig.Get)), c.least)
			assert.LessOrEqual(t, len(services[2].Arrivals(rig.Get)), c.most)
		})
	}
}

func TestRetriesOff(t *testing.T) {
	bubble(t, "one line covers every rule and call path", func(t *testing.T) {
		file, err := policyfile.Parse("retry.yaml", []byte(`
version: 1
budgets:
  - dependency: ledger
    callPath: web request
    methods:
      `+rig.Get+`: {maxAttempts: 5, hedgeAfterMs: 10}
  - dependency: ledger
    callPath: command line
    retriesOff: true
`))
		require.NoError(t, err)
		set, err := file.Dependency("ledger")
		require.NoError(t, err)
		f := start(t, set)
		f.Always(rig.Get, unavailable.After(100*ms))
		f.Always(rig.Watch, unavailable)
		for _, path := range []policy.CallPath{policy.PathWebRequest, policy.PathCommandLine} {
			ctx := policy.WithCallPath(t.Context(), path)
			err := get(ctx, f)
			assert.Equal(t, 1, gaveUp(t, err, policy.Stop, policy.ReasonRetriesOff).Attempts)
			assert.Equal(t, codes.Unavailable, status.Code(err))
			_, err = watch(ctx, f, 1)
			gaveUp(t, err, policy.Stop, policy.ReasonRetriesOff)
		}
		assert.Len(t, f.Arrivals(rig.Get), 2)
		assert.Len(t, f.Arrivals(rig.Watch), 2)
		assert.Zero(t, f.records()[0].AttemptsLeft)
	})
	bubble(t, "a Do around the call, and a Do of its own, run once", func(t *testing.T) {
		f := start(t, web(retriesOff))
		f.Always(rig.Get, unavailable)
		gaveUp(t, policy.Do(t.Context(), web(), func(ctx context.Context) error { return get(ctx, f) }), policy.Stop, policy.ReasonRetryBelow)
		assert.Len(t, f.Arrivals(rig.Get), 1)
		assert.Equal(t, 1, gaveUp(t, policy.Do(t.Context(), web(retriesOff), fail(errDown)), policy.Stop, policy.ReasonRetriesOff).Attempts)
	})
	bubble(t, "an answer is no reason to stop", func(t *testing.T) {
		f := start(t, web(retriesOff))
		f.Always(rig.Get, retrytest.Fail(codes.NotFound))
		require.Error(t, policy.Do(t.Context(), web(), func(ctx context.Context) error {
			assert.Equal(t, codes.NotFound, status.Code(get(ctx, f)))
			return errDown
		}))
		assert.Len(t, f.Arrivals(rig.Get), 3)
	})
	bubble(t, "reaches a call that is waiting to retry", func(t *testing.T) {
		var log jsonLog
		f := log.setup().start(t, web())
		f.Always(rig.Get, retrytest.PushBack(time.Second))
		time.AfterFunc(500*ms, func() { assert.NoError(t, f.retry.Update(web(retriesOff))) })
		gaveUp(t, get(t.Context(), f), policy.Stop, policy.ReasonRetriesOff)
		assert.Len(t, f.Arrivals(rig.Get), 1)
		assert.Equal(t, []any{"INFO", "WARN"}, column(log.lines(t, "retry decision"), "level"))
	})
	bubble(t, "is named by a Keep that it ends", func(t *testing.T) {
		retrier := newRetrier(t, web(retriesOff))
		f := start(t, retrier)
		f.service.OnWatch = feed(1, 0)
		gaveUp(t, retrier.Keep(t.Context(), func(ctx context.Context, _ func()) error {
			_, err := watch(ctx, f, 2)
			gaveUp(t, err, policy.Stop, policy.ReasonRetriesOff)
			return err
		}), policy.Stop, policy.ReasonRetriesOff)
	})
	bubble(t, "a stream that was opened meanwhile gets its retries back", func(t *testing.T) {
		f := start(t, web(retriesOff))
		f.Script(rig.Watch, unavailable.After(time.Second))
		stream, err := f.Watch(t.Context(), &testsvc.WatchRequest{Until: 2})
		require.NoError(t, err)
		require.NoError(t, f.retry.Update(web()))
		got, err := drain(stream.Recv)
		require.NoError(t, err)
		assert.Len(t, got, 2)
	})
}
