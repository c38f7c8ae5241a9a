package replica

import (
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/engine/clock"
	"github.com/retrybudget/retrybudget/internal/health"
)

// blames reports whether a reading counts against the replica. One that cannot be reached is left to the child
// balancer, which picks only connections that are ready.
func blames(reading health.Reading) bool {
	return reading.ServerInTrouble() && reading != health.Unreachable
}

// A streak counts failures in a row. Only its length may be read without the Set's mu.
type streak struct {
	length atomic.Int64
	since  time.Duration
}

func (s *streak) running() bool { return s.length.Load() > 0 }

// A pick is one attempt's visit to a replica.
type pick struct {
	replica *Replica
	at      time.Duration
	// probe is the number of the probe, or zero for any other attempt.
	probe int
}

func (p pick) end(reading health.Reading) {
	r := p.replica
	if reading.ServerIsThere() {
		r.responded()
		r.endBreaks()
		return
	}
	now := r.set.now()
	r.set.mu.Lock()
	defer r.set.mu.Unlock()
	switch {
	case r.Aside() && p.probe != 0 && p.probe == r.probes:
		if blames(reading) {
			r.lengthenInterval()
		}
		// The time that a probe spent hanging counts towards the longest interval.
		r.nextProbe = min(now+r.interval, p.at+longestInterval)
	case blames(reading) && !r.Aside() && int64(p.at) >= r.lastSuccess.Load():
		// An attempt that began before the last success is old news. Otherwise a replica that has just
		// recovered would be set aside again, by the timeouts of the attempts that it had left hanging.
		r.fail(&r.failures, now)
	}
}

// lengthenInterval follows a failed probe. It needs mu.
//
// The interval doubles, unless a replica in service has failed since the last failed probe. This replica may then
// be no worse than the others, and only unlucky, so the interval grows by a quarter. If all fail 30% of their
// calls, doubling would keep one out for over ten seconds after six failed probes, which is one time in 1,400.
// At a quarter it takes fourteen, one time in twenty million, and a dead replica still reaches the longest interval.
func (r *Replica) lengthenInterval() {
	growth := r.interval
	if r.set.failuresInService != r.failuresSeen {
		growth /= 4
	}
	r.interval, r.failuresSeen = min(r.interval+growth, longestInterval), r.set.failuresInService
}

// endAfterResponse is end for a stream whose response has been counted as a success already.
func (p pick) endAfterResponse(reading health.Reading) {
	r := p.replica
	now := r.set.now()
	if !blames(reading) || now-p.at >= steadyAfter {
		r.endBreaks()
		return
	}
	r.set.mu.Lock()
	defer r.set.mu.Unlock()
	if r.Aside() {
		return
	}
	// Such a replica passes every probe, and is then set aside anew by its next break. So the interval must
	// grow with the streak, or the probes would stay 100 ms apart.
	if r.fail(&r.breaks, now); r.Aside() {
		failedProbes := int(r.breaks.length.Load() - failuresToSetAside)
		r.interval = clock.Backoff{Base: firstInterval, Max: longestInterval}.Delay(failedProbes+1, 0)
		r.nextProbe = now + r.interval
	}
}

// responded notes a sign of health, which brings the replica back if it was set aside.
func (r *Replica) responded() {
	if r.lastSuccess.Store(int64(r.set.now())); !r.failures.running() && !r.Aside() {
		return
	}
	r.set.mu.Lock()
	defer r.set.mu.Unlock()
	r.failures.length.Store(0)
	r.setAside(false)
}

func (r *Replica) endBreaks() {
	if !r.breaks.running() {
		return
	}
	r.set.mu.Lock()
	defer r.set.mu.Unlock()
	r.breaks.length.Store(0)
}

// fail extends one of the replica's streaks, and sets the replica aside if that is now due. It needs mu.
func (r *Replica) fail(s *streak, now time.Duration) {
	r.set.failuresInService++
	n := s.length.Add(1)
	if n == 1 {
		s.since = now
	}
	if n >= failuresToSetAside && r.readyConns > 0 && r.set.maySetAside(1) && r.set.oneIsWell(s.since) {
		r.setAside(true)
	}
}

// oneIsWell reports whether a replica has succeeded since the given time, and has not failed since that.
// If none has, the whole dependency is in trouble, and no choice of replica would help. It needs mu.
func (s *Set) oneIsWell(since time.Duration) bool {
	for _, r := range s.byAddress {
		if !r.failures.running() && !r.breaks.running() && r.lastSuccess.Load() >= int64(since) {
			return true
		}
	}
	return false
}

// claimProbe returns the number of a probe that has been due for at least lateBy, or zero. No other is then
// due until this one ends. In case its end is never reported, as after a panic, it lapses after limit.
func (r *Replica) claimProbe(lateBy, limit time.Duration) int {
	r.set.mu.Lock()
	defer r.set.mu.Unlock()
	now := r.set.now()
	if now-lateBy < r.nextProbe {
		return 0
	}
	r.nextProbe = clock.Add(now, limit)
	r.probes++
	return r.probes
}
