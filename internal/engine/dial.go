package engine

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
)

// DialFailures measures how long every dial of one server has failed, for policy.Failure.DownFor.
// It is safe for concurrent use, and the zero value has seen none.
type DialFailures struct {
	failing atomic.Bool
	mu      sync.Mutex
	streak  clock.Streak
}

// Failed returns how long dialling has failed without a pause of gap.
func (d *DialFailures) Failed(now time.Time, gap time.Duration) time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.failing.Swap(true) {
		d.streak = clock.Streak{}
	}
	d.streak.Extend(now, gap)
	return d.streak.Length(now, gap)
}

// Succeeded ends the streak.
func (d *DialFailures) Succeeded() { store(&d.failing, false) }
