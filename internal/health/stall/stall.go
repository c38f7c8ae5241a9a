// Package stall notices when a server works only for callers who have left. A retry would then just
// lengthen the queue that made its first attempt time out.
package stall

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	// stalledAfter is how many requests in a row must outlive their callers.
	stalledAfter = 5
	// forgetAfter keeps a server with little traffic from refusing retries because of old trouble.
	forgetAfter = time.Minute
	// collectWithin is how many of its caller's timeouts a deduplicated write may run past its deadline before it
	// counts as late. With a timeout of 1 s, it is late 4 s after it arrived. Until about then, the caller's retries
	// are still asking for its reply, so its work is not wasted.
	collectWithin = 3
)

// ErrRefused is the answer to a retry that a stalled server does not run.
var ErrRefused = status.Error(codes.Unavailable, "the server is stalled, so it did not run this retry")

// A Detector watches one server. The zero value is ready, and it is safe for concurrent use.
type Detector struct {
	// running holds the first requests since the last success whose handlers have not returned. A handler that
	// never returns cannot count itself, and a callback on every request's context would cost allocations.
	running [16]atomic.Pointer[Request]
	// late counts the handlers that have returned after their callers left, since the last success.
	late atomic.Int32
	// inHand counts the witnesses whose handlers are running. A server with none has no queue for a retry to lengthen.
	inHand atomic.Int32
	// refusingSince is when this stall first met a stream's retry, or nil.
	refusingSince atomic.Pointer[time.Time]
	// deduplicates is set once a request has met a deduplicator, and keysInMessages if that one also looks for
	// keys outside the headers.
	deduplicates, keysInMessages atomic.Bool

	mu       sync.Mutex
	lastLate time.Time
}

// A Request is one request as its server's Detector sees it. The zero value, and nil, belong to no Detector.
type Request struct {
	detector *Detector
	ctx      context.Context
	// timeout is how long the caller will wait, and deadline is when that ends. Both are zero if that is unknown.
	timeout  time.Duration
	deadline time.Time
	role     role
	// onlyCollects says that the request may have a reply that exists or is being made, but may not run.
	onlyCollects bool
	refused      atomic.Bool
	collectable  atomic.Bool
}

// A role is what a request can show about a stall.
type role uint8

const (
	// A witness can show that a stall has begun, or that it has ended.
	witness role = iota
	// An allClear can only show the end. It is a stream: one whose caller gave up looks just like a quiet
	// watch that was closed.
	allClear
	// A bystander shows nothing. It is a health check, which does none of the server's real work.
	bystander
)

func roleOf(a Arrival) role {
	switch {
	case strings.HasPrefix(a.Method, "/grpc.health.v1.Health/"):
		return bystander
	case a.Stream:
		return allClear
	default:
		return witness
	}
}

// An Arrival is what a server knows about a request before its handler runs.
type Arrival struct {
	Method string
	// Timeout is the time that the request's context came with, or zero.
	Timeout time.Duration
	// Patience is how long an HTTP caller has said that it will wait, or zero. The request's context knows nothing
	// of it, and is just cancelled when the caller leaves. If there is a Timeout too, the shorter one counts.
	Patience        time.Duration
	Stream, IsRetry bool
}

// Begin makes r a request of the server, and reports whether it may go on. If so, the caller must call End.
// A retry that may have a key goes on to the deduplicator, which alone knows whether it would add work.
// hasKey looks at the request's headers. A nil Detector lets every request go on.
func (d *Detector) Begin(ctx context.Context, r *Request, a Arrival, hasKey func() bool) bool {
	if d == nil {
		return true
	}
	r.detector, r.ctx, r.timeout, r.role = d, ctx, a.Timeout, roleOf(a)
	r.deadline, _ = ctx.Deadline()
	if a.Patience > 0 && (a.Timeout == 0 || a.Patience < a.Timeout) {
		r.timeout, r.deadline = a.Patience, time.Now().Add(a.Patience)
	}
	if a.IsRetry && d.stalled() && (!a.Stream || !d.streamsHaveWaited()) {
		r.onlyCollects = true
		if mayCollect := d.keysInMessages.Load() || d.deduplicates.Load() && hasKey(); a.Stream || !mayCollect {
			return false
		}
	}
	if r.role == witness {
		d.inHand.Add(1)
		d.replace(nil, r)
	}
	return true
}

// streamsHaveWaited reports whether this stall has refused streams for forgetAfter, after which they are let in. A
// refused watch only ever comes back as a retry. So on a server with no other traffic, nothing could succeed and end
// the stall, and five handlers that never return would lock the watch out for good.
func (d *Detector) streamsHaveWaited() bool {
	d.refusingSince.CompareAndSwap(nil, new(time.Now()))
	since := d.refusingSince.Load()
	return since == nil || time.Since(*since) >= forgetAfter
}

// End says that the handler is over. answered says that it succeeded, or gave the application's final word.
func (r *Request) End(answered bool) {
	d := r.detector
	if d == nil || r.role == bystander {
		return
	}
	if idle := r.role == witness && d.inHand.Add(-1) == 0; idle || answered && r.ctx.Err() == nil {
		d.reset()
		return
	}
	d.replace(r, nil)
	if now := time.Now(); r.role == witness && r.outlivedCaller(now) {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.forget(now)
		d.lastLate = now
		d.late.Store(min(d.late.Load()+1, stalledAfter))
	}
}

// replace changes the first entry of running that holds old, if any does.
func (d *Detector) replace(old, r *Request) {
	for i := range d.running {
		if slot := &d.running[i]; slot.Load() == old && slot.CompareAndSwap(old, r) {
			return
		}
	}
}

// reset reads before it writes, since a needless write would make the processors fight over the cache line.
func (d *Detector) reset() {
	if d.late.Load() != 0 {
		d.late.Store(0)
	}
	if d.refusingSince.Load() != nil {
		d.refusingSince.Store(nil)
	}
	for i := range d.running {
		if slot := &d.running[i]; slot.Load() != nil {
			slot.Store(nil)
		}
	}
}

func (d *Detector) stalled() bool {
	// On a healthy server too few requests are in question for the clock and the lock to be needed.
	if d.inHand.Load() == 0 || d.late.Load() == 0 && d.count(func(*Request) bool { return true }) < stalledAfter {
		return false
	}
	now := time.Now()
	d.mu.Lock()
	d.forget(now)
	d.mu.Unlock()
	return d.late.Load()+d.count(func(r *Request) bool { return r.outlivedCaller(now) }) >= stalledAfter
}

// count returns how many of the running requests match.
func (d *Detector) count(match func(*Request) bool) (n int32) {
	for i := range d.running {
		if r := d.running[i].Load(); r != nil && match(r) {
			n++
		}
	}
	return n
}

// forget needs mu.
func (d *Detector) forget(now time.Time) {
	if now.Sub(d.lastLate) >= forgetAfter {
		d.late.Store(0)
	}
}

func (r *Request) outlivedCaller(now time.Time) bool {
	switch deadline, ok := r.deadline, !r.deadline.IsZero(); {
	case r.collectable.Load():
		return ok && now.Sub(deadline)/collectWithin > r.timeout
	case r.ctx.Err() == nil:
		// A handler whose own call timed out may return before its context ends.
		return ok && !now.Before(deadline)
	default:
		// A caller that cancels with most of its time left, as a hedge's loser does, was not kept waiting.
		return !ok || deadline.Sub(now) <= r.timeout/2
	}
}

// MetDeduplicator tells the Detector that its server has a deduplicator, and where that looks for keys.
func (r *Request) MetDeduplicator(keysInMessages bool) {
	if r == nil {
		return
	}
	if keysInMessages && !r.detector.keysInMessages.Load() {
		r.detector.keysInMessages.Store(true)
	}
	if !r.detector.deduplicates.Load() {
		r.detector.deduplicates.Store(true)
	}
}

// NoteCollectable says that the request's work is not lost when its caller leaves: a retry can have the reply.
func (r *Request) NoteCollectable() {
	if r != nil {
		r.collectable.Store(true)
	}
}

// Refuse is asked just before a handler would run. If it returns true, answer with ErrRefused instead.
func (r *Request) Refuse() bool {
	if r == nil || !r.onlyCollects {
		return false
	}
	r.refused.Store(true)
	return true
}

// Refused reports whether Refuse has returned true.
func (r *Request) Refused() bool { return r.refused.Load() }

// Begun reports whether r belongs to a Detector.
func (r *Request) Begun() bool { return r.detector != nil }
