package replica

import (
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/health"
)

// blames reports whether a reading counts against the replica. One that cannot be reached is left to the child
// balancer, which picks only connections that are ready.
func blames(reading health.Reading) bool {
	return reading.ServerInTrouble() && reading != health.Unreachable
}

// failuresInARow counts a streak of failures. Only its length may be read without the Set's mu.
type failuresInARow struct {
	length atomic.Int64
	since  time.Duration
}

func (s *failuresInARow) running() bool { return s.length.Load() > 0 }

// A pick is one attempt's visit to a replica.
type pick struct {
	replica *Replica
	method  string
	at      time.Duration
	// probe is the number of the probe, or zero for any other attempt.
	probe int
}

// end takes in how the attempt went. allowed is the time that it had for an answer, or zero if that has no limit.
func (p pick) end(reading health.Reading, allowed time.Duration) {
	r := p.replica
	// A replica may refuse a tenant before it comes to whatever it is sick with, so a refusal speaks neither way.
	if reading.ServerIsThere() && reading != health.Refused {
		p.answered(reading, allowed)
		r.endBreaks()
		return
	}
	now := r.set.now()
	p.noteDuration(reading, allowed, now)
	r.set.mu.Lock()
	defer r.set.mu.Unlock()
	if blames(reading) || reading == health.Hurried {
		p.failed(reading, now)
	}
	if reading == health.Refused && !r.Aside() {
		r.set.refusedInService = now
	}
	if r.Aside() && p.probe != 0 && p.probe == r.probes {
		r.earliestProbe = now + firstInterval
		// The time that a probe spent hanging counts towards the longest interval.
		if r.nextProbe = min(now+r.interval, p.at+longestInterval); reading == health.Refused {
			r.nextProbe = now - overdue // It showed nothing, so the next call may try.
		}
	}
}

// failed needs mu.
func (p pick) failed(reading health.Reading, now time.Duration) {
	r := p.replica
	if r.Aside() {
		if p.probe != 0 && p.probe == r.probes {
			r.lengthenInterval()
		}
		return
	}
	// An attempt that began before the replica's return is old news. Otherwise one that has just recovered would be
	// set aside again, by the timeouts of the attempts that it had left hanging.
	if p.at < r.broughtBack {
		return
	}
	clearlyWorse := r.countFailure()
	inARow := reading != health.Hurried && int64(p.at) >= r.lastSuccess.Load() && r.extend(&r.failures, now)
	switch {
	case !r.mayBeSetAside():
	case clearlyWorse:
		r.setAsideAsOutlier(now)
	case inARow:
		r.setAside(true)
	}
}

// noteDuration brings every replica back if those in service show strain. A sick replica loses its own share of the
// calls, but if its siblings cannot carry that share, then all the calls time out in their queues.
func (p pick) noteDuration(reading health.Reading, allowed, now time.Duration) {
	s := p.replica.set
	if p.replica.Aside() || !s.strain.Note(reading, s.epoch.Add(p.at), allowed, now-p.at) {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.bringBackUntil(func() bool { return s.readyAside == 0 })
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
	// A replica that responds and then breaks the stream passes every probe, and is set aside anew by its next break.
	// That resets its interval. So work the interval out from the number of breaks, or the probes would stay 100 ms
	// apart.
	r.set.failuresInService++
	if r.extend(&r.breaks, now) && r.mayBeSetAside() {
		r.setAside(true)
		failedProbes := int(r.breaks.length.Load() - failuresToSetAside)
		r.interval = clock.Backoff{Base: firstInterval, Max: longestInterval}.Delay(failedProbes+1, 0)
		r.nextProbe = now + r.interval
	}
}

// answered notes a sign of health, which brings the replica back if it was set aside.
func (p pick) answered(reading health.Reading, allowed time.Duration) {
	r, s := p.replica, p.replica.set
	now := s.now()
	p.noteDuration(reading, allowed, now)
	s.answers.Add(1)
	r.answers.Add(1)
	r.waiting.answeredAt.Store(r.waiting.sent.Load())
	if reading == health.Succeeded && allowed > 0 {
		n := s.successes.Add(1)
		// Two successes at once may lose an update, which hardly moves the mean.
		mean := s.meanTime.Load()
		s.meanTime.Store(mean + (int64(now-p.at)-mean)/int64(min(n, meanOver)))
		// The longest fades with each success, so that one slow answer is forgotten after about a hundred quick ones.
		longest := s.longestAnswer(p.method)
		longest.Store(max(longest.Load()/meanOver*(meanOver-1), int64(now-p.at), 1))
		s.latestSuccessBegan.Store(max(s.latestSuccessBegan.Load(), int64(p.at)))
	}
	r.lastSuccess.Store(int64(now))
	if last := s.lastToAnswer[0].Load(); last != r {
		s.lastToAnswer[0].Store(r)
		s.lastToAnswer[1].Store(last)
	}
	if !r.failures.running() && !r.Aside() {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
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

// extend adds a failure to one of the replica's streaks, and reports whether the replica should now be set aside. That
// takes five failures in a row, and a healthy sibling: one that has answered since the streak began, and has not failed
// since. Without such a sibling the whole dependency is in trouble, and no choice of replica would help. The caller
// must hold the Set's mu.
func (r *Replica) extend(s *failuresInARow, now time.Duration) bool {
	n := s.length.Add(1)
	if n == 1 {
		s.since = now
	}
	// Asking only the last other replica to answer keeps the cost of a failure the same for any number of them.
	other := r.set.lastToAnswer[0].Load()
	if other == r {
		other = r.set.lastToAnswer[1].Load()
	}
	return n >= failuresToSetAside && other != nil && !other.failures.running() && !other.breaks.running() && other.lastSuccess.Load() >= int64(s.since)
}

// claimProbe returns the number of a probe that has been due for at least lateBy, or zero. No other is then
// due until this one ends. In case its end is never reported, as after a panic, it lapses after limit.
//
// A probe is due early if a replica in service has refused a request. That one may be shedding the load which this one
// left to it, and shedding is too quick to show strain. If it was only a tenant's quota, the price is a few more probes.
func (r *Replica) claimProbe(lateBy, limit time.Duration) int {
	r.set.mu.Lock()
	defer r.set.mu.Unlock()
	now := r.set.now()
	due := r.nextProbe
	if r.set.refusedInService >= r.earliestProbe {
		due = min(due, r.earliestProbe)
	}
	if now-lateBy < due {
		return 0
	}
	r.nextProbe = clock.Add(now, limit)
	r.earliestProbe = r.nextProbe
	r.probes++
	return r.probes
}
