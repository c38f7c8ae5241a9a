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
	// Send sends it. It returns the context that the handler should see from then on, or nil if it is too late.
	Send func(request context.Context) context.Context
}

// earlyStopState is unused unless the handler makes a write that may need the warning.
type earlyStopState struct {
	// inDoubt counts the calls in flight whose servers may be making an unrepeatable write.
	inDoubt atomic.Int32
	// sent is the result of Send.
	sent atomic.Pointer[context.Context]

	mu     sync.Mutex
	timer  *time.Timer
	closed bool
}

func (q *Request) scheduleEarlyStop() {
	if q.terms.EarlyStop.Send == nil || q.Run.Writes().Recorded() {
		return
	}
	deadline, _ := q.Run.Deadline()
	wait := time.Until(deadline) - q.terms.EarlyStop.Lead
	if wait <= 0 {
		q.sendEarlyStop()
		return
	}
	q.early.mu.Lock()
	defer q.early.mu.Unlock()
	if q.early.timer == nil && !q.early.closed {
		q.early.timer = time.AfterFunc(wait, q.sendEarlyStop)
	}
}

func (q *Request) sendEarlyStop() {
	q.early.mu.Lock()
	defer q.early.mu.Unlock()
	// A retry of a request whose result is recorded only collects that result.
	if q.early.closed || q.Run.Writes().Recorded() || !q.Run.Writes().Unrepeatable() && q.early.inDoubt.Load() == 0 {
		return
	}
	q.early.closed = true
	if ctx := q.terms.EarlyStop.Send(q.Run.Context); ctx != nil {
		q.early.sent.Store(&ctx)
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

// StoppedEarly reports whether the warning has gone out, and with it the answer's headers.
func (q *Request) StoppedEarly() bool { return q.early.sent.Load() != nil }
