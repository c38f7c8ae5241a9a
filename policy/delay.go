package policy

import (
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/health"
)

const (
	hintJitter = 0.2
	// connectWait is longer than grpc-go's first reconnect back-off of 1 s. Our own delays are often
	// shorter, and would use up a call's attempts before grpc-go has dialled again.
	connectWait = 1500 * time.Millisecond

	leastSpacing, mostSpacing = 10 * time.Millisecond, time.Second
)

// backoff returns the wait before retry n, counted from 1, that begins at the given time.
func (c *Call) backoff(n int, at time.Duration) time.Duration {
	series := clock.Backoff{Base: c.budget.BaseDelay, Max: c.budget.MaxDelay, Factor: c.budget.Factor}
	if c.budget.ShrinkDelays {
		series = series.ShrunkTo(min(c.limits.total, c.retryEnd()))
	}
	if c.history.reading != health.Refused {
		return c.jittered(series, n)
	}
	// The calls of a burst were refused together, and would be again if they all came back within 30% of one wait.
	// So they spread out as far as the next wait, but not so far that one would run out of time.
	shortest := series.Delay(n, -1)
	longest := max(min(series.Delay(n+1, 1), c.timeLeft(at)/2), shortest)
	return shortest + time.Duration(clock.Roll(c.ctx)*float64(longest-shortest))
}

func (c *Call) jittered(series clock.Backoff, n int) time.Duration {
	return series.Delay(n, 2*clock.Roll(c.ctx)-1)
}

// spacing returns the time between tries that use no attempt or pay no token, such as probes. It is BaseDelay, held to
// between 10 ms and a second. Without that minimum, a BaseDelay of zero would retry in a tight loop.
func (b *Budget) spacing() time.Duration { return min(max(b.BaseDelay, leastSpacing), mostSpacing) }

// jitterHint lengthens a hint at random, so that clients that got the same hint do not come back together.
// timeLeft is more than hint, and the attempt keeps at least half of the difference.
func (c *Call) jitterHint(hint, timeLeft time.Duration) time.Duration {
	return hint + time.Duration(min(hintJitter*float64(hint), float64(timeLeft-hint)/2)*clock.Roll(c.ctx))
}
