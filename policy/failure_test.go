package policy_test

import (
	"context"
	"errors"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
)

func TestEachFactOfAFailureDecides(t *testing.T) {
	type failure = policy.Failure
	resumable := func() (progress, ok bool) { return true, true }
	for name, c := range map[string]struct {
		safety policy.Safety
		facts  failure
		want   policy.Reason
	}{
		"none":                        {policy.Keyed, failure{}, policy.ReasonRetryable},
		"an unsafe write":             {policy.Unsafe, failure{}, policy.ReasonUnsafe},
		"never sent":                  {policy.Unsafe, failure{NeverSent: true}, policy.ReasonNeverSent},
		"down for long":               {policy.Keyed, failure{NeverSent: true, DownFor: time.Minute}, policy.ReasonUnreachable},
		"down, and yet sent":          {policy.Keyed, failure{DownFor: time.Minute}, policy.ReasonRetryable},
		"idle for longer than it ran": {policy.Keyed, failure{Idle: time.Hour, Pushback: policy.Pushback{Hint: time.Minute, Hinted: true}}, policy.ReasonHintTooLong},
		"dropped":                     {policy.Keyed, failure{NeverSent: true, Dropped: true}, policy.ReasonDropped},
		"not confirmed":               {policy.Confirmed, failure{}, policy.ReasonUnsafe},
		"deduplicated":                {policy.Confirmed, failure{Deduplicated: true}, policy.ReasonRetryable},
		"committed":                   {policy.Keyed, failure{Committed: policy.ReasonBufferFull}, policy.ReasonBufferFull},
		"committed, in own words":     {policy.Keyed, failure{Committed: "user 7"}, policy.ReasonCommitted},
		"resumable":                   {policy.Keyed, failure{Committed: policy.ReasonCommitted, Resume: resumable}, policy.ReasonResume},
		"a stop":                      {policy.Keyed, failure{Pushback: policy.Pushback{Stop: true}}, policy.ReasonServerStop},
		"a hint":                      {policy.Keyed, failure{Pushback: policy.Pushback{Hinted: true}}, policy.ReasonHint},
		"a negative hint":             {policy.Keyed, failure{Pushback: policy.Pushback{Hint: -time.Hour, Hinted: true}}, policy.ReasonHint},
		"a hint that is not one":      {policy.Keyed, failure{Pushback: policy.Pushback{Hint: time.Hour}}, policy.ReasonRetryable},
		"attempts spent beneath":      {policy.Keyed, failure{Pushback: policy.Pushback{Spent: math.MaxInt}}, policy.ReasonAttemptsUsed},
		"a negative count":            {policy.Keyed, failure{Pushback: policy.Pushback{Spent: math.MinInt}}, policy.ReasonRetryable},
		"a negative idle time":        {policy.Keyed, failure{Idle: -time.Hour}, policy.ReasonRetryable},
	} {
		var got policy.Reason
		r, err := policy.NewRetrier(web(wiring.Safety(c.safety)), policy.WithObserver(policy.Observer{
			OnAttempt: func(_ context.Context, r policy.Record) { got = r.Reason },
		}))
		require.NoError(t, err)
		call := r.Begin(t.Context(), policy.Request{}, epoch)
		c.facts.Err = errDown
		call.Fail(call.Next(epoch), c.facts, epoch)
		assert.Equal(t, c.want, got, name)
	}
}

func TestAFailureWithNoErrorIsStillAFailure(t *testing.T) {
	r, err := policy.NewRetrier(web())
	require.NoError(t, err)
	call := r.Begin(t.Context(), policy.Request{}, epoch)
	assert.ErrorContains(t, call.Fail(call.Next(epoch), policy.Failure{}, epoch).Err, "nil error")
}

func TestRetrierRetryableIsWhatACallDecides(t *testing.T) {
	errConflict, exhausted := errors.New("conflict"), status.Error(codes.ResourceExhausted, "busy")
	r, err := policy.NewRetrier(web(func(b *policy.Budget) { b.ExhaustedNeedsHint = true }),
		policy.WithClassifier(func(err error, retryable bool) bool { return retryable || errors.Is(err, errConflict) }))
	require.NoError(t, err)
	for _, c := range []struct {
		policy.Failure
		want bool
	}{
		{policy.Failure{Err: errDown}, true},
		{policy.Failure{Err: errConflict}, true},
		{policy.Failure{Err: exhausted}, false},
		{policy.Failure{Err: exhausted, Pushback: policy.Pushback{Hinted: true}}, true},
	} {
		call := r.Begin(t.Context(), policy.Request{}, epoch)
		assert.Equal(t, c.want, r.Retryable(t.Context(), "", c.Failure), c.Err)
		assert.Equal(t, c.want, call.Fail(call.Next(epoch), c.Failure, epoch).Action == policy.Wait, c.Err)
	}
}

func TestALosersFailureLeavesTheAttemptThatResponded(t *testing.T) {
	r, err := policy.NewRetrier(web(wiring.Safety(policy.Idempotent), func(b *policy.Budget) { b.HedgeAfter = time.Second }))
	require.NoError(t, err)
	call, later := r.Begin(t.Context(), policy.Request{Concurrent: true}, epoch), epoch.Add(time.Second)
	first := call.Next(epoch)
	second := call.Next(later)
	call.Responded(first)
	assert.Equal(t, policy.Wait, call.Report(second, context.Canceled, later).Action)
	assert.Equal(t, policy.Step{Action: policy.Done}, call.Report(first, nil, later))
}

func TestDoDoesNotRepeatADriversUnsafeWrite(t *testing.T) {
	runs := 0
	err := policy.Do(t.Context(), web(), func(context.Context) error {
		runs++
		last, _ := drive(t, web(wiring.Safety(policy.Unsafe)), nil)
		return last.Err
	})
	assert.ErrorContains(t, err, "stop (unsafe)")
	assert.Equal(t, 1, runs)
}
