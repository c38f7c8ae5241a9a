package clock

import (
	"cmp"
	"math"
	"time"
)

// maxJitter is how far a back-off may stray from its nominal length, either way.
const maxJitter = 0.3

// DefaultFactor is the growth of a back-off whose Factor is zero.
const DefaultFactor = 2

// A Backoff is an exponential series of waits.
type Backoff struct {
	Base, Max time.Duration
	Factor    float64
}

// ShrunkTo returns the series with no wait longer than a fifth of total, so that two leave most of it for attempts.
func (b Backoff) ShrunkTo(total time.Duration) Backoff {
	b.Max = min(b.Max, total/5)
	return b
}

// Delay returns the wait before retry n, counted from 1. jitter runs from -1, for the shortest wait that
// the series allows, to 1 for the longest.
func (b Backoff) Delay(n int, jitter float64) time.Duration {
	if b.Base == 0 {
		return 0 // The power below may be infinite, and zero times that is NaN.
	}
	growth := math.Pow(cmp.Or(b.Factor, DefaultFactor), float64(n-1))
	ns := min(float64(b.Base)*growth, float64(b.Max)) * (1 + maxJitter*jitter)
	if ns >= float64(Never) {
		return Never
	}
	return time.Duration(ns)
}
