package policy

import (
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
)

// This file holds the rules that give a call its attempts back. A watch that runs for weeks will break more than
// MaxAttempts times, so a resumed stream or a Keep ("long-lived work") must not count every failure. Each rule comes
// with a wait, so that work which keeps failing cannot reconnect in a tight loop.

// A relief says why a failed attempt does not count in the usual way, and so what its call gets back.
type relief uint8

const (
	noRelief relief = iota
	// steady is for an attempt that was healthy before it broke: it lasted a second and made progress, or it was a
	// quiet watch. The call gets all its attempts and its Total back, and the next attempt takes no token.
	steady
	// brief is for an attempt that made progress but broke within a second. The call gets its Total back, and all its
	// attempts but one. With a MaxAttempts of 3, it has 2 left.
	brief
	// unreached is for an attempt of long-lived work that never left the client. It uses no attempt, so the
	// work waits for its server for as long as Total allows.
	unreached
	// probedInVain is for a probe that could not connect while the dependency was down, whether or not its call is
	// long-lived. It uses no attempt. Otherwise a few jobs would use up theirs on probes during a long restart.
	probedInVain
	// turnedAway is for an attempt of long-lived work that a stalled server did not run. It uses neither an attempt
	// nor time, since the server has only asked the work to wait.
	turnedAway
)

// relieve gives the call back whatever attempts and time the failed attempt a has earned. If the stream can resume from
// where it broke, relieve also clears f.Committed, which would forbid a retry. wasProbe says that the attempt followed
// a pause.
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
		h.reliefs++
		f.DownFor = 0
		return
	case steady:
		c.tally.made, h.nextPrice, h.reliefs = 0, free, 1
		c.closeClaim()
	case brief:
		c.tally.made = 1
		h.reliefs++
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
	// A call that is nearly out of time probes ever faster. So in its last two seconds each probe uses an attempt,
	// which bounds their number.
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

// delayAfterRelief returns the wait that takes the place of the back-off after a relief. It doubles with each relief in
// a row, up to about a second, so a stream that keeps breaking slows down even if the budget or a hint asks for no
// wait. With a BaseDelay of 100 ms, the waits are about 100, 200, 400, 800 and 1,000 ms. After a brief relief, the
// budget's own back-off applies if that is longer.
func (c *Call) delayAfterRelief(at time.Duration) time.Duration {
	h := &c.history
	delay := c.jittered(clock.Backoff{Base: c.budget.spacing(), Max: mostSpacing}, h.reliefs)
	switch h.relief {
	case probedInVain:
		return 0 // The gate spaces the probes.
	case brief:
		return max(delay, c.backoff(h.reliefs, at))
	default:
		return delay
	}
}
