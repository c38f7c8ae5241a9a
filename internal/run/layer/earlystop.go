package layer

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// This file warns a caller, before its deadline, that it must not send its request again.
//
// A handler that has made an unrepeatable write says so in its answer. But if it is still running at the caller's
// deadline, the caller hears nothing, takes that for a timeout and retries. So shortly before the deadline the stop
// goes out ahead of the answer, in the headers. The handler and its calls run on undisturbed.

// An EarlyStop is how and when a transport sends that warning. The zero value sends none.
type EarlyStop struct {
	// Lead is how long before the deadline the warning is due.
	Lead time.Duration
	// Prepare returns the context that the handler should see from now on, in which it is safe to set headers even
	// while the warning goes out. It also returns the function that sends the warning.
	Prepare func(request context.Context) (guarded context.Context, send func())
}

// prepareAhead is how long before the warning the handler gets the guarded context. A handler that took the
// transport's stream from the old one just before has that long to finish setting its header.
const prepareAhead = 5 * time.Millisecond

// earlyStopState is unused unless the handler makes a write that may need the warning.
type earlyStopState struct {
	// inDoubt counts the calls in flight whose servers may be making an unrepeatable write.
	inDoubt atomic.Int32
	// guarded and send are the results of Prepare.
	guarded atomic.Pointer[context.Context]

	mu     sync.Mutex
	send   func()
	timer  *time.Timer
	closed bool
}

// scheduleEarlyStop takes the next step towards the warning, or starts the timer for it.
func (q *Request) scheduleEarlyStop() {
	// A retry of a request whose result is recorded only collects that result.
	if q.terms.EarlyStop.Prepare == nil || q.Run.Writes().Recorded() {
		return
	}
	e := &q.early
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed || !q.Run.Writes().Unrepeatable() && e.inDoubt.Load() == 0 {
		return
	}
	deadline, _ := q.Run.Deadline()
	wait := time.Until(deadline) - q.terms.EarlyStop.Lead
	if wait > prepareAhead {
		wait -= prepareAhead
	} else if e.send == nil {
		guarded, send := q.terms.EarlyStop.Prepare(q.Run.Context)
		e.guarded.Store(&guarded)
		e.send = send
	}
	switch {
	case wait <= 0:
		e.closed = true
		e.send()
	case e.timer == nil:
		e.timer = time.AfterFunc(wait, q.scheduleEarlyStop)
	default:
		e.timer.Reset(wait)
	}
}

// CloseEarlyStop must come before the transport sends any part of the answer, or the two could race.
func (q *Request) CloseEarlyStop() {
	q.early.mu.Lock()
	defer q.early.mu.Unlock()
	if q.early.closed = true; q.early.timer != nil {
		q.early.timer.Stop()
		q.early.timer = nil
	}
}

// HeadersAreGuarded reports whether headers must now be set through the handler's context.
func (q *Request) HeadersAreGuarded() bool { return q.early.guarded.Load() != nil }
