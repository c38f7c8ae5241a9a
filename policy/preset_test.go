package policy_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/policy"
)

func TestWithinIsValidForAnyTotalThatACallCouldUse(t *testing.T) {
	for _, total := range []time.Duration{2, time.Microsecond, time.Millisecond, 5 * time.Second, 24 * time.Hour, clock.Never} {
		assert.NoError(t, policy.Within(total).Validate(), total)
	}
	for _, total := range []time.Duration{0, -time.Second} {
		assert.ErrorContains(t, policy.Within(total).Validate(), "Total must be positive")
	}
}

// runsUnderWithin returns when each run of a Do began, if each takes so long to fail and its caller waits so long.
func runsUnderWithin(t *testing.T, takes, callerWaits time.Duration) (began []time.Duration) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), callerWaits)
		defer cancel()
		start := time.Now()
		require.Error(t, policy.Do(ctx, policy.Within(5*time.Second), func(ctx context.Context) error {
			began = append(began, time.Since(start))
			clock.Sleep(ctx, takes)
			return errDown
		}))
	})
	return began
}

func TestWithinBacksOffForAFiftiethOfItsTotalAndThenATenth(t *testing.T) {
	began := runsUnderWithin(t, 0, time.Hour)
	require.Len(t, began, 3)
	assert.InEpsilon(t, 100*time.Millisecond, began[1], 0.3)
	assert.InEpsilon(t, 500*time.Millisecond, began[2]-began[1], 0.3)
}

func TestWithinMakesAllItsAttemptsForACallerInAHurry(t *testing.T) {
	began := runsUnderWithin(t, 5*time.Millisecond, 40*time.Millisecond)
	require.Len(t, began, 3)
	assert.Less(t, began[2], 35*time.Millisecond, "the last attempt has time for an answer")
}

func TestWithinSendsNoHopelessRetryAfterItsTimeout(t *testing.T) {
	assert.Len(t, runsUnderWithin(t, time.Hour, time.Hour), 1)
}
