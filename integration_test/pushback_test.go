package integration_test

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
)

const (
	pushbackMs = "grpc-retry-pushback-ms"
	retryAfter = "retry-after"
)

func withTrailer(err error, kv ...string) func(context.Context) error {
	return func(ctx context.Context) error {
		if setErr := grpc.SetTrailer(ctx, metadata.Pairs(kv...)); setErr != nil {
			return setErr
		}
		return err
	}
}

func withHeader(err error, kv ...string) func(context.Context) error {
	return func(ctx context.Context) error {
		if setErr := grpc.SetHeader(ctx, metadata.Pairs(kv...)); setErr != nil {
			return setErr
		}
		return err
	}
}

func TestHintsAreObeyed(t *testing.T) {
	epoch := time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC) // where a bubble's clock starts
	for name, c := range map[string]struct {
		first       func(context.Context) error
		least, most time.Duration
	}{
		"retry-after, over MaxDelay": {withTrailer(errDown, retryAfter, "2"), 2000 * ms, 2400 * ms},
		"pushback, under BaseDelay":  {withTrailer(errDown, pushbackMs, "2"), 2 * ms, 2400 * time.Microsecond},
		"in a header":                {withHeader(errDown, retryAfter, "2"), 2000 * ms, 2400 * ms},
		"RetryInfo":                  {fail(policy.RetryAfter(errDown, 700*ms)), 700 * ms, 840 * ms},
		"a date":                     {withTrailer(errDown, retryAfter, epoch.Add(3*time.Second).Format(http.TimeFormat)), 3000 * ms, 3600 * ms},
		"a past date":                {withTrailer(errDown, retryAfter, epoch.Add(-time.Hour).Format(http.TimeFormat)), 70 * ms, 130 * ms},
		"unreadable retry-after":     {withTrailer(errDown, retryAfter, "soon"), 70 * ms, 130 * ms},
		"the longest":                {withTrailer(policy.RetryAfter(errDown, 700*ms), retryAfter, "1", pushbackMs, "5"), 1000 * ms, 1200 * ms},
		"jitter stays in the budget": {withTrailer(errDown, pushbackMs, "4990"), 4990 * ms, 4999 * ms},
	} {
		bubble(t, name, func(t *testing.T) {
			f := start(t, web())
			f.service.OnGet = onGet(inTurn(c.first, fail(nil)))
			require.NoError(t, get(t.Context(), f))
			assert.WithinRange(t, time.Now(), epoch.Add(c.least), epoch.Add(c.most))
		})
	}
}

func TestHintsThatEndTheCall(t *testing.T) {
	for name, c := range map[string]struct {
		trailer []string
		reason  policy.Reason
		after   time.Duration
	}{
		"as long as the budget":    {[]string{retryAfter, "5"}, policy.ReasonHintTooLong, 5 * time.Second},
		"an hour":                  {[]string{pushbackMs, "3600000"}, policy.ReasonHintTooLong, time.Hour},
		"max int64 seconds":        {[]string{retryAfter, "9223372036854775807"}, policy.ReasonHintTooLong, 1<<63 - 1},
		"30 digits of seconds":     {[]string{retryAfter, strings.Repeat("9", 30)}, policy.ReasonHintTooLong, 1<<63 - 1},
		"max int64 pushback":       {[]string{pushbackMs, "9223372036854775807"}, policy.ReasonServerStop, 0},
		"30 digits of pushback":    {[]string{pushbackMs, strings.Repeat("9", 30)}, policy.ReasonServerStop, 0},
		"negative":                 {[]string{pushbackMs, "-1"}, policy.ReasonServerStop, 0},
		"unreadable":               {[]string{pushbackMs, "1s"}, policy.ReasonServerStop, 0},
		"repeated":                 {[]string{pushbackMs, "1", pushbackMs, "1"}, policy.ReasonServerStop, 0},
		"stop wins over some wait": {[]string{pushbackMs, "-1", retryAfter, "1"}, policy.ReasonServerStop, time.Second},
	} {
		bubble(t, name, func(t *testing.T) {
			f, began := start(t, web()), time.Now()
			f.service.OnGet = onGet(withTrailer(errDown, c.trailer...))
			var e *policy.Error
			require.ErrorAs(t, get(t.Context(), f), &e)
			assert.Equal(t, c.reason, e.Reason)
			assert.Equal(t, c.after, e.RetryAfter)
			assert.Len(t, f.Arrivals(rig.Get), 1)
			assert.Zero(t, time.Since(began))
		})
	}
}

func TestHintsGrantNothing(t *testing.T) {
	bubble(t, "no more attempts", func(t *testing.T) {
		f, began := start(t, web()), time.Now()
		f.Always(rig.Get, retrytest.PushBack(0))
		gaveUp(t, get(t.Context(), f), policy.Escalate, policy.ReasonAttemptsUsed)
		assert.Len(t, f.Arrivals(rig.Get), 3)
		assert.Zero(t, time.Since(began))
	})
	bubble(t, "no more codes", func(t *testing.T) {
		f := start(t, web())
		f.service.OnGet = onGet(withTrailer(policy.RetryAfter(status.Error(codes.Internal, "bug"), ms), pushbackMs, "1"))
		require.Error(t, get(t.Context(), f))
		assert.Equal(t, []string{"stop/not_retryable"}, f.reasons())
	})
	bubble(t, "a hint does make ResourceExhausted retryable", func(t *testing.T) {
		exhausted := status.Error(codes.ResourceExhausted, "quota")
		f := start(t, web(func(b *policy.Budget) { b.ExhaustedNeedsHint = true }))
		f.service.OnGet = onGet(inTurn(withTrailer(exhausted, pushbackMs, "1"), fail(exhausted)))
		require.Error(t, get(t.Context(), f))
		assert.Equal(t, []string{"retry/hint", "stop/not_retryable"}, f.reasons())
	})
}
