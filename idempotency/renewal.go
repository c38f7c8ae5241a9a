package idempotency

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// maxRenewalTries bounds the tries that are under way at once, for a store that ignores its context.
const maxRenewalTries = 8

// A renewal keeps a lease alive, and cancels the handler once the lease is lost or may be.
// Most handlers end before it is due, and cost it no goroutine.
type renewal struct {
	*keyedRequest
	cancel context.CancelCauseFunc

	mu sync.Mutex
	// next starts a renewal, and lapse cancels the handler when the lease ends. They are separate because Renew may hang.
	next, lapse *time.Timer
	// since is when the current lease was asked for. Counting from then errs on the safe side.
	since   time.Time
	trying  int
	stopped bool
	// refused is set once the store has said that the lease is lost.
	refused bool
	// failure is why the last try to end failed, or nil if it did not.
	failure error
}

// renew starts renewing a claim.
func (c *keyedRequest) renew(asked time.Time, cancel context.CancelCauseFunc) *renewal {
	r := &renewal{keyedRequest: c, cancel: cancel, since: asked}
	r.mu.Lock()
	defer r.mu.Unlock()
	age := time.Since(asked)
	r.next = time.AfterFunc(c.lease/3-age, r.try)
	// The store may have started the lease well after we asked for it, so leave time for one renewal.
	r.lapse = time.AfterFunc(max(c.lease-age, c.lease/3), func() { cancel(ErrLeaseLost) })
	return r
}

func (r *renewal) try() {
	if !r.beginTry() {
		return
	}
	asked := time.Now()
	ctx, done := context.WithTimeout(context.WithoutCancel(r.ctx), r.lease/3)
	err := r.store.Renew(ctx, r.claim)
	done()

	r.mu.Lock()
	defer r.mu.Unlock()
	r.trying--
	r.failure = err
	switch age := time.Since(asked); {
	case r.stopped:
	case err == nil && asked.After(r.since):
		r.since = asked
		r.next.Reset(r.lease/3 - age)
		r.lapse.Reset(r.lease - age)
	case errors.Is(err, ErrFinished):
		r.stopLocked()
	case errors.Is(err, ErrLeaseLost):
		r.stopLocked()
		r.refused = true
		r.cancel(ErrLeaseLost)
	}
}

// beginTry schedules the next try before this one is made. A pool may hold several connections that have
// gone silent, and waiting for each in turn would outlast the lease. The tries go on after a lapse: while
// a cancelled handler runs on, a lease keeps a second one from starting.
func (r *renewal) beginTry() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stopped {
		return false
	}
	r.next.Reset(r.lease / 12)
	if r.trying == maxRenewalTries {
		return false
	}
	r.trying++
	return true
}

// wasRefused reports whether the store has refused a renewal.
func (r *renewal) wasRefused() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.refused
}

// lossReason returns ErrLeaseLost, with the error that kept renewals from reaching the store if there was one.
func (r *renewal) lossReason() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if answered(r.failure) {
		return ErrLeaseLost
	}
	return fmt.Errorf("%w; its last renewal failed: %w", ErrLeaseLost, r.failure)
}

// running reports whether the lease has time left, so that nobody can have taken the key over.
func (r *renewal) running() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return time.Since(r.since) < r.lease
}

// stop lets a try that is under way end by itself, since cancelling it would cost a connection.
func (r *renewal) stop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stopLocked()
}

func (r *renewal) stopLocked() {
	r.stopped = true
	r.next.Stop()
	r.lapse.Stop()
}
