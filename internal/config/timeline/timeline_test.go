package timeline_test

import (
	"log/slog"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/config/timeline"
	"github.com/retrybudget/retrybudget/policy"
)

const ms = time.Millisecond

// hang drives the real state machine with attempts that never answer, and returns when each began and the call ended.
func hang(t *testing.T, b policy.Budget) (starts []time.Duration, end time.Duration) {
	t.Helper()
	b.Allowance.Disabled = true
	retrier, err := policy.NewRetrier(b, policy.WithLogger(slog.New(slog.DiscardHandler)))
	require.NoError(t, err)
	began := time.Now()
	now, call := began, retrier.Begin(t.Context(), policy.Request{Concurrent: true}, began)
	var running []policy.Step
	for step := call.Next(now); step.Action != policy.Done; step = call.Next(now) {
		switch {
		case step.Action == policy.Send:
			starts, running = append(starts, now.Sub(began)), append(running, step)
		case len(running) > 0 && running[0].Deadline.Sub(now) <= step.Delay:
			now = running[0].Deadline
			call.Report(running[0], status.Error(codes.DeadlineExceeded, "no answer"), now)
			running = running[1:]
		default:
			now = now.Add(step.Delay)
		}
	}
	return starts, now.Sub(began)
}

func TestStateMachineIsNeverSlowerThanTheWorstCase(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	upTo := func(n int) time.Duration { return time.Duration(r.IntN(n)) * 10 * ms }
	for range 2000 {
		b := policy.Budget{
			MaxAttempts: 1 + r.IntN(8), AttemptTimeout: 20*ms + upTo(100), BaseDelay: upTo(20), Factor: float64(r.IntN(4)),
			Safety: []policy.Safety{policy.Idempotent, policy.Keyed, policy.Unsafe}[r.IntN(3)],
		}
		b.Total, b.MaxDelay = b.AttemptTimeout+ms+upTo(600), b.BaseDelay+upTo(100)
		b.HedgeAfter = upTo(int(b.AttemptTimeout/(10*ms))) * time.Duration(r.IntN(2))
		b.ShrinkDelays = r.IntN(2) == 0
		worst := timeline.Worst(b)
		starts, end := hang(t, b)

		require.GreaterOrEqual(t, len(starts), len(worst.Attempts), "%+v", b)
		require.LessOrEqual(t, len(starts), worst.Allowed, "%+v", b)
		require.LessOrEqual(t, end, worst.End, "%+v", b)
		for i, a := range worst.Attempts {
			require.LessOrEqual(t, starts[i], a.Start, "%+v", b)
			if b.BaseDelay == 0 && !worst.Hedged {
				require.Equal(t, a.Start, starts[i], "%+v", b)
			}
		}
	}
}

func TestStateMachineComesCloseToTheWorstCase(t *testing.T) {
	b := policy.WebRequest()
	var slowest time.Duration
	for range 3000 {
		_, end := hang(t, b)
		slowest = max(slowest, end)
	}
	assert.InDelta(t, timeline.Worst(b).End, slowest, float64(20*ms))
}

// The state machine's share for a shrunk wait is not exported, so this holds the timeline's copy to it.
func TestStateMachineComesCloseToTheWorstCaseOfShrunkDelays(t *testing.T) {
	b := policy.Budget{MaxAttempts: 2, Total: time.Second, AttemptTimeout: 100 * ms, BaseDelay: time.Minute, MaxDelay: time.Minute, ShrinkDelays: true}
	var slowest time.Duration
	for range 1000 {
		_, end := hang(t, b)
		slowest = max(slowest, end)
	}
	assert.InDelta(t, timeline.Worst(b).End, slowest, float64(5*ms))
}

func TestAWaitOfLessThanAMillisecondIsNotRoundedAway(t *testing.T) {
	const delay = 200 * time.Microsecond
	worst := timeline.Worst(policy.Budget{MaxAttempts: 2, Total: 10 * ms, AttemptTimeout: ms, BaseDelay: delay, MaxDelay: delay})
	assert.Equal(t, 260*time.Microsecond, worst.Attempts[1].Wait)
}

func TestPresetsFit(t *testing.T) {
	for _, b := range []policy.Budget{policy.WebRequest(), policy.MessageHandler(), policy.ScheduledJob(), policy.CommandLine()} {
		assert.LessOrEqual(t, timeline.Worst(b).Needed, b.Total, b.CallPath)
	}
}

func TestLargestSettingsDoNotOverflow(t *testing.T) {
	const most = time.Duration(math.MaxInt64)
	worst := timeline.Worst(policy.Budget{MaxAttempts: 8, Total: most, AttemptTimeout: most - 1, BaseDelay: most, MaxDelay: most, Factor: 1e300})
	assert.Equal(t, []timeline.Attempt{{End: most - 1}}, worst.Attempts)
	assert.Equal(t, most, worst.Needed)
}
