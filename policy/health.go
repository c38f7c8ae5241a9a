package policy

import (
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/engine/fault"
)

// This file holds what a call's attempts tell later calls about the dependency's health.

// recentWindow is how many attempts back a success still shows that some replica is well.
const recentWindow = 3

// recent remembers whether any of the last few attempts succeeded. The zero value has seen none.
type recent struct {
	// left is how many more failures it takes to push the last success out of the window.
	left atomic.Int32
}

func (r *recent) succeeded() {
	// Read first, since a write on every call would make the processors fight over the cache line.
	if r.left.Load() != recentWindow {
		r.left.Store(recentWindow)
	}
}

// failed adds a failure, and reports whether one of the attempts before it succeeded.
func (r *recent) failed() bool {
	for {
		if left := r.left.Load(); left == 0 || r.left.CompareAndSwap(left, left-1) {
			return left > 0
		}
	}
}

// noteAnswer records that attempt a found a server that works.
func (c *Call) noteAnswer(a attempt) {
	c.retrier.recent.succeeded()
	c.retrier.peers.Answered(a.peer, c.start.Add(a.start))
}

// noteFailure records the failure of attempt a, which c.history has classified.
func (c *Call) noteFailure(a attempt, f *Failure, now time.Time) {
	h := &c.history
	h.timedOutAt = nil
	switch {
	case f.NeverSent:
	case h.kind.retryable():
		h.othersWell = c.retrier.recent.failed()
		if h.kind == timedOut {
			h.timedOutAt = c.retrier.peers.TimedOut(a.peer, now)
		}
	case fault.IsFinal(f.Err):
		// An answer such as NotFound is as good a sign of health as a success.
		c.noteAnswer(a)
	}
	c.tellGateOfFailure(a, f, now)
}

// earnsRefund reports whether attempt a, which has succeeded, gets its token back. A retry after a timeout
// usually does not, since it may have added to an overload. But if the peer that timed out is dead and
// another has answered, there was no overload to add to.
func (c *Call) earnsRefund(a attempt) bool {
	return a.price.refundable() || a.price == tokenForfeited && !a.hedge && a.peer != nil && c.history.timedOutAt.Dead()
}
