package integration_test

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func critical(b *policy.Budget) { b.Criticality = policy.High }

func TestACallThatFailsIsLoggedWhateverTheDecision(t *testing.T) {
	for name, c := range map[string]struct {
		call                   func(t *testing.T, f *fixture) error
		level, reason, outcome string
	}{
		"told to stop": {func(t *testing.T, f *fixture) error {
			f.Always(rig.Get, retrytest.PushBack(-1))
			return get(t.Context(), f)
		}, "ERROR", "server_stop", "failed"},
		"an Unsafe write": {func(t *testing.T, f *fixture) error {
			f.Always(rig.Charge, unavailable)
			return charge(t.Context(), f)
		}, "ERROR", "unsafe", "failed"},
		"beneath a retry": {func(t *testing.T, f *fixture) error {
			f.Always(rig.Get, unavailable)
			return get(asRetryAbove(t.Context()), f)
		}, "ERROR", "retry_above", "failed"},
		"out of time while it waits for a connection": {func(t *testing.T, f *fixture) error {
			f.server.Stop()
			ctx, cancel := context.WithTimeout(t.Context(), 50*ms)
			defer cancel()
			return get(ctx, f)
		}, "ERROR", "time_used", "failed"},
		"NotFound": {func(t *testing.T, f *fixture) error {
			f.Always(rig.Get, retrytest.Fail(codes.NotFound))
			return get(t.Context(), f)
		}, "DEBUG", "not_retryable", "answered"},
		"the handler's own Internal": {func(t *testing.T, f *fixture) error {
			f.Always(rig.Get, retrytest.Fail(codes.Internal))
			return get(t.Context(), f)
		}, "DEBUG", "not_retryable", "answered"},
		"the handler's own Internal after a stream's first message": {func(t *testing.T, f *fixture) error {
			f.service.OnWatch = onWatch(func(s watchServer) error {
				assert.NoError(t, s.Send(new(testsvc.WatchResponse)))
				return status.Error(codes.Internal, "a bug")
			})
			_, err := watch(t.Context(), f, 2)
			return err
		}, "DEBUG", "not_retryable", "answered"},
		"a healthy stream that reaches its caller's deadline": {func(t *testing.T, f *fixture) error {
			f.service.OnWatch = feed(1000, 100*ms)
			_, err := watch(within(t, 550*ms), f, 1000)
			return err
		}, "DEBUG", "committed", "canceled"},
		"too late to begin": {func(t *testing.T, f *fixture) error {
			return get(within(t, 0), f)
		}, "DEBUG", "time_used", "canceled"},
		"cancelled": {func(t *testing.T, f *fixture) error {
			f.Always(rig.Get, retrytest.Hang())
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(10*ms, cancel)
			return get(ctx, f)
		}, "DEBUG", "canceled", "canceled"},
		"on a closed connection": {func(t *testing.T, f *fixture) error {
			require.NoError(t, f.conn.Close())
			return get(t.Context(), f)
		}, "DEBUG", "not_retryable", "canceled"},
	} {
		bubble(t, name, func(t *testing.T) {
			var log jsonLog
			f := log.setup().start(t, web(critical, func(b *policy.Budget) { b.DefaultSafety = policy.Unsafe }))
			require.Error(t, c.call(t, f))
			lines := log.lines(t, "retry decision")
			require.NotEmpty(t, lines)
			assert.Subset(t, lines[len(lines)-1], map[string]any{"level": c.level, "reason": c.reason, "outcome": c.outcome})
			assert.EqualValues(t, c.outcome, f.calls[0].Outcome)
		})
	}
}

// loggedOutage makes perSecond calls a second for 10 s, which all fail, and then one that succeeds.
func loggedOutage(t *testing.T, log *jsonLog, perSecond int) *fixture {
	t.Helper()
	logger := slog.New(slog.NewJSONHandler(log, nil))
	f := setup{options: []interceptor.Option{interceptor.WithLogger(logger)}}.start(t, web(critical))
	f.Always(rig.Get, unavailable)
	inParallel(perSecond, func(i int) {
		began := time.Now().Add(time.Duration(i) * time.Second / time.Duration(perSecond))
		for second := range 10 {
			time.Sleep(time.Until(began.Add(time.Duration(second) * time.Second)))
			assert.Error(t, get(t.Context(), f))
		}
	})
	f.Always(rig.Get, retrytest.Pass())
	time.Sleep(time.Second)
	require.NoError(t, get(t.Context(), f))
	return f
}

func TestTheLogInAnOutage(t *testing.T) {
	bubble(t, "is short, and says what it left out", func(t *testing.T) {
		var log jsonLog
		perSecond := underrace.Shrink(1000, 100)
		f := loggedOutage(t, &log, perSecond)
		assert.LessOrEqual(t, len(log.lines(t, "")), 500)
		var errors float64
		for _, line := range log.lines(t, "") {
			if omitted, isSummary := line["omitted"].(float64); line["level"] == "ERROR" && isSummary {
				errors += omitted
			} else if line["level"] == "ERROR" {
				errors++
			}
		}
		assert.InDelta(t, 10*perSecond, errors, 0)
		assert.Len(t, f.calls, 10*perSecond+1, "observers hear of every call")
	})
	bubble(t, "can be whole", func(t *testing.T) {
		var log jsonLog
		f := setup{options: []interceptor.Option{interceptor.WithoutLogLimit(), interceptor.WithLogger(log.logger())}}.start(t, web())
		f.Always(rig.Get, retrytest.PushBack(-1))
		for range 200 {
			require.Error(t, get(t.Context(), f))
		}
		assert.Len(t, log.lines(t, "retry decision"), 200)
	})
	bubble(t, "is short for the function Do, which keeps no Retrier", func(t *testing.T) {
		var log jsonLog
		defer slog.SetDefault(slog.Default())
		slog.SetDefault(log.logger())
		for range 200 {
			require.Error(t, policy.Do(t.Context(), web(safety(policy.Unsafe)), fail(errDown)))
		}
		assert.LessOrEqual(t, len(log.lines(t, "retry decision")), 50)
	})
}
