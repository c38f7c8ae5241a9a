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

var (
	epoch   = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	errDown = status.Error(codes.Unavailable, "down")
)

type sentStep struct {
	policy.Step
	at time.Time
}

// drive runs a call with no clock at all. A nil attempt fails at once.
func drive(t *testing.T, b policy.Budget, attempt func(policy.Step) (time.Time, error)) (last policy.Step, sent []sentStep) {
	t.Helper()
	r, err := policy.NewRetrier(b)
	require.NoError(t, err)
	now := epoch
	call := r.Begin(context.Background(), policy.Request{}, now)
	for step := call.Next(now); ; {
		switch step.Action {
		case policy.Send:
			sent = append(sent, sentStep{step, now})
			if err = errDown; attempt != nil {
				now, err = attempt(step)
			}
			step = call.Report(step, err, now)
		case policy.Wait:
			now = now.Add(step.Delay)
			step = call.Next(now)
		case policy.Done:
			return step, sent
		}
	}
}

func TestEveryDelayIsInItsBand(t *testing.T) {
	const day = 24 * time.Hour
	for name, c := range map[string]struct {
		base, most time.Duration
		factor     float64
	}{
		"defaults":      {100 * time.Millisecond, time.Second, 0},
		"constant":      {time.Second, time.Minute, 1},
		"huge factor":   {time.Second, 1000 * day, math.MaxFloat64},
		"no cap":        {day, math.MaxInt64, 3.5},
		"none":          {0, time.Second, math.MaxFloat64},
		"a microsecond": {time.Microsecond, time.Microsecond, 2},
	} {
		b := policy.Budget{Total: math.MaxInt64, AttemptTimeout: math.MaxInt64 - 1, MaxAttempts: 8, BaseDelay: c.base, MaxDelay: c.most, Factor: c.factor}
		lowest, highest := 1.0, 1.0
		for range 200 {
			_, sent := drive(t, b, nil)
			require.Len(t, sent, 8, name)
			centre := float64(c.base)
			for n := 1; n < len(sent); n++ {
				delay := float64(sent[n].at.Sub(sent[n-1].at))
				require.InDelta(t, centre, delay, 0.3*centre+1, "%s, retry %d", name, n)
				lowest, highest = min(lowest, delay/centre), max(highest, delay/centre)
				if c.factor == 0 {
					centre *= 2
				}
				centre = min(centre*max(c.factor, 1), float64(c.most))
			}
		}
		if c.base > 0 {
			assert.Less(t, lowest, 0.75, name)
			assert.Greater(t, highest, 1.25, name)
		}
	}
}

func TestTheLargestDelayIsNotBegun(t *testing.T) {
	b := policy.Budget{Total: time.Hour, AttemptTimeout: time.Minute, MaxAttempts: 8, BaseDelay: math.MaxInt64, MaxDelay: math.MaxInt64}
	for range 100 {
		last, sent := drive(t, b, nil)
		require.Len(t, sent, 1)
		require.EqualError(t, last.Err, "escalate (time_used) after 1 attempt: rpc error: code = Unavailable desc = down")
	}
}

func TestNextIsHarmlessEarlyAndLate(t *testing.T) {
	r, err := policy.NewRetrier(web())
	require.NoError(t, err)
	call := r.Begin(t.Context(), policy.Request{}, epoch)
	first := call.Next(epoch)
	assert.Equal(t, policy.Wait, call.Next(epoch).Action, "an attempt is still running")

	wait := call.Report(first, errDown, epoch)
	early := call.Next(epoch.Add(time.Millisecond))
	assert.Equal(t, policy.Wait, early.Action)
	assert.Equal(t, wait.Delay-time.Millisecond, early.Delay)

	late := call.Next(epoch.Add(time.Hour))
	assert.Equal(t, policy.Done, late.Action)
	assert.ErrorIs(t, late.Err, errDown)
	assert.Equal(t, late, call.Next(epoch.Add(2*time.Hour)))
}

func TestBadConstructionIsAnError(t *testing.T) {
	_, err := policy.NewRetrier(nil)
	assert.EqualError(t, err, "the Policy is nil")
	_, err = policy.NewRetrier((*policy.Set)(nil))
	assert.ErrorContains(t, err, "at least one Budget")
	_, err = policy.NewRetrier(web(), nil)
	assert.EqualError(t, err, "an Option is nil")
}

func TestAFailureAfterAResponseIsFinal(t *testing.T) {
	r, err := policy.NewRetrier(web(wiring.Safety(policy.Idempotent), func(b *policy.Budget) { b.HedgeAfter = time.Second }))
	require.NoError(t, err)
	for _, concurrent := range []bool{false, true} {
		call := r.Begin(t.Context(), policy.Request{Concurrent: concurrent}, epoch)
		sent := call.Next(epoch)
		call.Responded(sent)
		later := epoch.Add(time.Second)
		assert.Equal(t, policy.Wait, call.Next(later).Action, "a hedge after a response")
		last := call.Report(sent, errDown, later)
		assert.Equal(t, policy.Done, last.Action)
		assert.ErrorContains(t, last.Err, "stop (committed)")
	}
}

func TestRetrierBudgetKeepsToTheCeiling(t *testing.T) {
	t.Setenv("RETRYBUDGET_MAX_ATTEMPTS", "2")
	r, err := policy.NewRetrier(web())
	require.NoError(t, err)
	assert.Equal(t, 2, r.Budget(t.Context(), "/a.B/C").MaxAttempts)
}

func TestAbort(t *testing.T) {
	r, err := policy.NewRetrier(policy.WebRequest())
	require.NoError(t, err)
	cause := errors.New("shutting down")
	for _, failed := range []bool{false, true} {
		call := r.Begin(t.Context(), policy.Request{}, epoch)
		if failed {
			require.Equal(t, policy.Wait, call.Report(call.Next(epoch), errDown, epoch).Action)
		}
		step := call.Abort(cause, epoch)
		assert.Equal(t, policy.Done, step.Action)
		assert.ErrorIs(t, step.Err, context.Canceled)
		assert.ErrorIs(t, step.Err, cause)
		assert.Equal(t, failed, errors.Is(step.Err, errDown))
		assert.Equal(t, step, call.Next(epoch))
	}
}
