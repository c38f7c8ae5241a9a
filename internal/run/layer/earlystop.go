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

// CountDoubt adds n to the calls in flight whose servers may be making an unrepeatable write. Such a server sends
// an early stop too, but gRPC shows a unary call its headers only when it has ended. That is too late to pass the
// warning on, so the handlers around the call must assume it.
func (r *Run) CountDoubt(n int32) {
	for ; r != nil; r = r.parent {
		if r.early.inDoubt.Add(n); n > 0 {
			r.scheduleEarlyStop()
		}
	}
}

func (r *Run) scheduleEarlyStop() {
	if r.terms.EarlyStop.Send == nil || r.Recorded() {
		return
	}
	deadline, _ := r.Deadline()
	wait := time.Until(deadline) - r.terms.EarlyStop.Lead
	if wait <= 0 {
		r.sendEarlyStop()
		return
	}
	r.early.mu.Lock()
	defer r.early.mu.Unlock()
	if r.early.timer == nil && !r.early.closed {
		r.early.timer = time.AfterFunc(wait, r.sendEarlyStop)
	}
}

func (r *Run) sendEarlyStop() {
	r.early.mu.Lock()
	defer r.early.mu.Unlock()
	// A retry of a request whose result is recorded only collects that result.
	if r.early.closed || r.Recorded() || !r.Unrepeatable() && r.early.inDoubt.Load() == 0 {
		return
	}
	r.early.closed = true
	if ctx := r.terms.EarlyStop.Send(r.Context); ctx != nil {
		r.early.sent.Store(&ctx)
	}
}

// CloseEarlyStop must come before the transport sends any part of the answer, or the two could race.
func (r *Run) CloseEarlyStop() {
	r.early.mu.Lock()
	defer r.early.mu.Unlock()
	if r.early.closed = true; r.early.timer != nil {
		r.early.timer.Stop()
		r.early.timer = nil
	}
}

// StoppedEarly reports whether the warning has gone out, and with it the answer's headers.
func (r *Run) StoppedEarly() bool { return r.early.sent.Load() != nil }
