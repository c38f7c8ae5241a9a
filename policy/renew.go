package policy

import (
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
)

// This file holds the rules that give a call attempts back, so that a resumed stream or a Keep can outlive
// any number of failures. Each comes with a wait that bounds how often it can happen.

// A relief is what a failed attempt gives back to its call.
type relief uint8

const (
	noRelief relief = iota
	// steady is for an attempt that worked for a while. The next is a new call in all but name, and is free.
	steady
	// brief is for an attempt that made progress but broke soon. It counts as the first of a new call.
	brief
	// unreached is for an attempt of long-lived work that never left the client. It uses no attempt, so the
	// work waits for its server for as long as Total allows.
	unreached
	// probedInVain is the same for any call's probe in a pause, so that a few jobs can wait out a long restart.
	probedInVain
	// turnedAway is for an attempt of long-lived work that a stalled server did not run. It uses neither an attempt
	// nor time, since the server has only asked the work to wait.
	turnedAway
)

// relieve lifts the commit of a stream that can go on after f, and applies the relief that attempt a has earned.
// wasProbe says that the attempt followed a pause.
func (c *Call) relieve(a attempt, f *Failure, wasProbe bool, now time.Time) {
	h, at := &c.history, now.Sub(c.start)
	switch h.relief = c.reliefFor(a, f, wasProbe, at); h.relief {
	case noRelief:
		return
	case turnedAway:
		c.schedule.totalEnd, h.nextPrice = clock.Add(at, c.limits.total), free
		fallthrough
	case unreached, probedInVain:
		c.tally.made--
		c.tally.uncounted++
		h.strain++
		f.DownFor = 0
		return
	case steady:
		c.tally.made, h.nextPrice, h.strain = 0, free, 1
		c.closeClaim()
	case brief:
		c.tally.made = 1
		h.strain++
	}
	c.tally.skipped, c.tally.timedOut, c.holds.paused, c.holds.keep = 0, 0, 0, 0
	c.schedule.totalEnd, h.longLived, c.mark = clock.Add(at, c.limits.total), true, c.retrier.gate.Mark()
}

func (c *Call) reliefFor(a attempt, f *Failure, wasProbe bool, at time.Duration) relief {
	switch {
	case !c.history.kind.retryable():
		return noRelief
	case c.waitsOutStall(f):
		return turnedAway
	case !f.NeverSent || f.Dropped:
	// Near the end of its time a call's probes come ever faster, so there they must count.
	case wasProbe && c.mustPause() && c.holds.paused < c.budget.MaxPause && c.timeLeft(at) > 2*mostSpacing:
		return probedInVain
	case c.history.longLived && c.limits.attempts > 1:
		return unreached
	}
	if f.Resume == nil {
		return noRelief
	}
	progress, ok := f.Resume()
	if !ok {
		return noRelief
	}
	f.Committed = ""
	lived := at - a.start
	quiet := c.history.kind != timedOut && !f.NeverSent && (lived >= c.limits.total && !f.busy || f.Idle >= clock.Steady)
	switch {
	case c.limits.attempts == 1:
		return noRelief
	case quiet, progress && lived >= clock.Steady:
		return steady
	case progress:
		return brief
	default:
		return noRelief
	}
}

// waitsOutStall reports whether f is a stalled server's refusal of work that is meant to outlive such trouble.
func (c *Call) waitsOutStall(f *Failure) bool {
	return f.report.Stalled && c.limits.attempts > 1 && (c.history.longLived || c.budget.LongLived || f.Resume != nil)
}

// delayAfterRelief returns the wait that takes the place of the back-off. It doubles to a second while the
// reliefs keep coming, whatever the budget or a hint says, so a stream that keeps breaking slows down.
func (c *Call) delayAfterRelief(at time.Duration) time.Duration {
	h := &c.history
	delay := c.jittered(clock.Backoff{Base: c.budget.spacing(), Max: mostSpacing}, h.strain)
	switch h.relief {
	case probedInVain:
		return 0 // The gate spaces the probes.
	case brief:
		return max(delay, c.backoff(h.strain, at))
	default:
		return delay
	}
}
