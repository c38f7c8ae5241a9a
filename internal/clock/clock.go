// Package clock holds the time arithmetic that the retry loops share.
package clock

import (
	"context"
	"math"
	"time"
)

// Never is the largest Duration. It stands for no deadline, or for a wait that no timer ends.
const Never time.Duration = math.MaxInt64

// Steady is how long a stream must stay open to show that its server is there. It also bounds how often a
// stream can be opened again for free.
const Steady = time.Second

// Add returns a+b for b >= 0, or Never where that would overflow.
func Add(a, b time.Duration) time.Duration {
	if a > Never-b {
		return Never
	}
	return a + b
}

// NowAfter returns the present time, given an earlier reading of the clock. It reads only the monotonic clock, where
// time.Now reads the wall clock too, and so costs half as much.
func NowAfter(earlier time.Time) time.Time { return earlier.Add(time.Since(earlier)) }

// Sleep waits for d, or until ctx ends.
func Sleep(ctx context.Context, d time.Duration) {
	// Under testing/synctest, a timer that is already due fires on its caller's thread. In Go 1.26, two of those at
	// once can crash the race detector, in our tests or a user's.
	if d <= 0 {
		return
	}
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
}

// A Streak measures an unbroken series of events. The zero value has seen none.
type Streak struct{ first, last time.Time }

// Length returns how long the streak has lasted. A pause of gap or more has ended it.
func (s *Streak) Length(now time.Time, gap time.Duration) time.Duration {
	if now.Sub(s.last) >= gap {
		return 0
	}
	return now.Sub(s.first)
}

// Extend adds an event to the streak, or starts a new streak after a pause of gap or more.
func (s *Streak) Extend(now time.Time, gap time.Duration) {
	if now.Sub(s.last) >= gap {
		s.first = now
	}
	if now.After(s.last) {
		s.last = now
	}
}
