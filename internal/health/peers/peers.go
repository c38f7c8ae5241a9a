// Package peers remembers which of a dependency's servers have been doing nothing but time out.
// It needs no help from the balancer, so it works under any.
package peers

import (
	"maps"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// deadAfter is how many timeouts in a row show a dead peer. One alone may be an overloaded peer's.
	deadAfter = 2
	// A peer that is no longer called never answers, so its streak is dropped after forgetAfter.
	forgetAfter = time.Minute
	maxPeers    = 1024
)

// A Tracker is safe for concurrent use. The zero value knows of no timeout.
type Tracker struct {
	// any lets an answer pass without the lock while no peer has a streak, which is the common case.
	any atomic.Bool

	mu      sync.Mutex
	streaks map[string]*Timeouts
	swept   time.Time
}

// Timeouts counts those of one peer since its last answer.
type Timeouts struct {
	timeouts atomic.Int64
	last     time.Time
}

// Dead reports whether the peer has timed out repeatedly, and has not answered since. It is false for nil.
func (s *Timeouts) Dead() bool { return s != nil && s.timeouts.Load() >= deadAfter }

// TimedOut returns the streak that the timeout belongs to, or nil if there is no room for another.
func (t *Tracker) TimedOut(peer net.Addr, now time.Time) *Timeouts {
	if peer == nil {
		return nil
	}
	name := peer.String()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sweep(now)
	s := t.streaks[name]
	if s == nil {
		if len(t.streaks) >= maxPeers {
			return nil
		}
		if t.streaks == nil {
			t.streaks = make(map[string]*Timeouts)
		}
		s = new(Timeouts)
		t.streaks[name] = s
	}
	s.timeouts.Add(1)
	s.last = now
	t.any.Store(true)
	return s
}

// Answered ends the peer's streak.
func (t *Tracker) Answered(peer net.Addr, now time.Time) {
	if peer == nil || !t.any.Load() {
		return
	}
	name := peer.String()
	t.mu.Lock()
	defer t.mu.Unlock()
	if s := t.streaks[name]; s != nil {
		s.timeouts.Store(0)
		delete(t.streaks, name)
	}
	t.sweep(now)
	t.any.Store(len(t.streaks) > 0)
}

func (t *Tracker) sweep(now time.Time) {
	if now.Sub(t.swept) >= forgetAfter {
		t.swept = now
		maps.DeleteFunc(t.streaks, func(_ string, s *Timeouts) bool { return now.Sub(s.last) >= forgetAfter })
	}
}
