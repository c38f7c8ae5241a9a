package integration_test

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
)

func TestTheClassifierIsAskedOnceForEachFailure(t *testing.T) {
	for name, opts := range map[string][]grpc.CallOption{rig.Get: nil, rig.Watch: {resume}} {
		bubble(t, name, func(t *testing.T) {
			var asked atomic.Int32
			f := setup{options: []interceptor.Option{interceptor.WithClassifier(func(_ error, retryable bool) bool {
				asked.Add(1)
				return retryable
			})}}.start(t, web())
			f.Script(name, unavailable, unavailable)
			if name == rig.Get {
				require.NoError(t, get(t.Context(), f))
			} else {
				require.NoError(t, shapes[name](t.Context(), f, opts...))
			}
			assert.EqualValues(t, 2, asked.Load())
		})
	}
}

func TestARequestThatCannotBeMetWarnsOnce(t *testing.T) {
	bubble(t, "a call option above the budget", func(t *testing.T) {
		var log jsonLog
		f := log.setup().start(t, web())
		for range 3 {
			require.NoError(t, get(t.Context(), f, interceptor.MaxAttempts(3), interceptor.Total(time.Second)))
			require.NoError(t, get(t.Context(), f, interceptor.MaxAttempts(4)))
			require.NoError(t, charge(t.Context(), f, interceptor.Total(time.Minute), interceptor.AttemptTimeout(2*time.Second)))
		}
		lines := log.lines(t, "a call asks for more")
		assert.Equal(t, []any{"WARN", "WARN"}, column(lines, "level"))
		assert.Equal(t, []any{"MaxAttempts", "Total, AttemptTimeout"}, column(lines, "settings"))
	})
	bubble(t, "a call path that the policy lacks", func(t *testing.T) {
		var log jsonLog
		f := log.setup().start(t, web())
		for range 3 {
			for _, path := range []policy.CallPath{policy.PathWebRequest, "nightly job", ""} {
				require.NoError(t, errors.Join(get(policy.WithCallPath(t.Context(), path), f), charge(policy.WithCallPath(t.Context(), path), f)))
			}
		}
		assert.Equal(t, []any{"nightly job"}, column(log.lines(t, "a call names a call path"), "callPath"))
	})
	bubble(t, "a call path that the policy lacks in Do, which makes a Retrier each time", func(t *testing.T) {
		var log jsonLog
		defer slog.SetDefault(slog.Default())
		slog.SetDefault(log.logger())
		ctx := policy.WithCallPath(t.Context(), policy.CallPath(rand.Text()))
		for range 3 {
			require.NoError(t, policy.Do(ctx, web(), func(context.Context) error { return nil }))
		}
		assert.Len(t, log.lines(t, "a call names a call path"), 1)
	})
}
