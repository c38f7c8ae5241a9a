// Package timeline works out the slowest course that a budget allows a call.
package timeline

import (
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/policy"
)

// An Attempt is timed from the start of its call.
type Attempt struct {
	// Wait is the back-off that ends at Start.
	Wait, Start, End time.Duration
	// Cut is set if the total ends the attempt before its own timeout does.
	Cut bool
}

// A Timeline is a call on which every attempt hangs and every wait is at its longest.
type Timeline struct {
	Attempts []Attempt
	// Allowed is how many attempts the budget would send, given the time.
	Allowed int
	Hedged  bool
	// Needed is the total that would give each of them its whole timeout.
	Needed time.Duration
	// End is when the call has failed at the latest. If an attempt has no time left, a shorter wait
	// might have let it begin, so that is the total.
	End time.Duration
}

// Worst returns the Timeline of a valid budget.
func Worst(b policy.Budget) Timeline {
	t := Timeline{Allowed: b.MaxAttempts}
	// An Unsafe attempt that hangs was sent.
	if b.Safety == policy.Unsafe || b.RetriesOff {
		t.Allowed = 1
	}
	t.Hedged = b.HedgeAfter > 0 && b.Safety == policy.Idempotent && t.Allowed > 1

	var a Attempt
	for n := range t.Allowed {
		switch {
		case n == 0:
		case t.Hedged:
			a.Start = clock.Add(a.Start, b.HedgeAfter)
		default:
			a.Wait = longestWait(b, n)
			a.Start = clock.Add(t.Needed, a.Wait)
		}
		t.Needed = clock.Add(a.Start, b.AttemptTimeout)
		if a.Start < b.Total {
			a.End, a.Cut = min(t.Needed, b.Total), t.Needed > b.Total
			t.Attempts = append(t.Attempts, a)
		}
	}
	t.End = min(t.Needed, b.Total)
	return t
}

// longestWait returns the longest back-off before retry n, for a caller who has no deadline of its own.
func longestWait(b policy.Budget, n int) time.Duration {
	series := clock.Backoff{Base: b.BaseDelay, Max: b.MaxDelay, Factor: b.Factor}
	if b.ShrinkDelays {
		series = series.ShrunkTo(b.Total)
	}
	// The wait is rounded for the reader, but to whole milliseconds only if the delays themselves are whole.
	unit := time.Millisecond
	if series.Base%unit != 0 || series.Max%unit != 0 {
		unit = time.Microsecond
	}
	return series.Delay(n, 1).Round(unit)
}
