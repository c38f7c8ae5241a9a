// Package loglimit keeps an outage from writing a line for every call.
package loglimit

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

// Each level may write burst lines at once, and perSecond after that.
const (
	burst     = 50
	perSecond = 10
)

// levels are limited one by one, so that retries cannot crowd out failures. Whoever turns on Debug gets all of it.
var levels = [...]slog.Level{slog.LevelInfo, slog.LevelWarn, slog.LevelError}

// A Limiter is safe for concurrent use, and the zero value is ready. A nil Limiter admits every line.
type Limiter struct {
	// owed says, without the lock, whether any line has been left out.
	owed atomic.Bool

	mu      sync.Mutex
	buckets [len(levels)]bucket
}

type bucket struct {
	tokens  float64
	updated time.Time
	// omitted counts the lines that were left out since the first of them, at since.
	omitted int
	since   time.Time
}

// Admit reports whether a line may be written. If not, it is counted for Summarize.
func (l *Limiter) Admit(level slog.Level, now time.Time) bool {
	if l == nil || level < levels[0] {
		return true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	b := &l.buckets[(level-levels[0])/(levels[1]-levels[0])]
	// Concurrent callers may pass times that are slightly out of order, so a small step back earns no tokens. A step
	// back of over a second means another clock, such as a test's, and counts as time that has passed.
	if passed := now.Sub(b.updated); passed > 0 || passed < -time.Second {
		b.tokens, b.updated = min(b.tokens+passed.Abs().Seconds()*perSecond, burst), now
	}
	if b.tokens >= 1 {
		b.tokens--
		return true
	}
	if b.omitted++; b.omitted == 1 {
		b.since = now
		l.owed.Store(true)
	}
	return false
}

// Owes reports whether Summarize may have something to write. Ask for every event, logged or not, so that the successes
// after an outage bring out its last count.
func (l *Limiter) Owes() bool { return l != nil && l.owed.Load() }

// Summarize writes how many lines each level has left out, once the first of them is a second old.
func (l *Limiter) Summarize(ctx context.Context, logger *slog.Logger, now time.Time, about ...slog.Attr) {
	for i, omitted := range l.takeOmitted(now) {
		if omitted > 0 {
			logger.LogAttrs(ctx, levels[i], "lines were left out of the retry log", append([]slog.Attr{slog.Int("omitted", omitted)}, about...)...)
		}
	}
}

func (l *Limiter) takeOmitted(now time.Time) (due [len(levels)]int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	owed := false
	for i := range l.buckets {
		b := &l.buckets[i]
		if now.Sub(b.since).Abs() >= time.Second {
			due[i], b.omitted = b.omitted, 0
		}
		owed = owed || b.omitted > 0
	}
	l.owed.Store(owed)
	return due
}
