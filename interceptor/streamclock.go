package interceptor

import (
	"cmp"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
)

// A stopwatch is an attempt's timeout, counted only while the caller waits on the server.
// The stream's mu guards it. A nil one counts nothing.
type stopwatch struct {
	began   time.Time
	limit   time.Duration
	counted time.Duration
	// since is when it was last started, and zero while it stands.
	since time.Time
	// timer is nil if there is no limit, or if the caller's deadline comes first anyway.
	timer *time.Timer
}

func (w *stopwatch) run(on bool) {
	if w == nil {
		return
	}
	switch running := !w.since.IsZero(); {
	case on && !running:
		w.since = clock.NowAfter(w.began)
		if w.timer != nil {
			w.timer.Reset(w.limit - w.counted)
		}
	case !on && running:
		w.counted += time.Since(w.since)
		w.since = time.Time{}
		if w.timer != nil {
			w.timer.Stop()
		}
	}
}

func (w *stopwatch) read() time.Duration {
	switch {
	case w == nil:
		return 0
	case w.since.IsZero():
		return w.counted
	default:
		return w.counted + time.Since(w.since)
	}
}

// setBack takes back what was counted after an earlier reading.
func (w *stopwatch) setBack(reading time.Duration) {
	if w == nil {
		return
	}
	running := !w.since.IsZero()
	w.run(false)
	w.counted = reading
	w.run(running)
}

// expired is false for a timer that fired just as the stopwatch was stopped.
func (w *stopwatch) expired() bool { return !w.since.IsZero() && w.read() >= w.limit }

// idle returns the time that a stopwatch that stands did not count.
func (w *stopwatch) idle(now time.Time) time.Duration { return now.Sub(w.began) - w.counted }

// startClock counts the opening of attempt a.
func (s *stream) startClock(a *streamAttempt, now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	a.clock = stopwatch{began: now, since: now, limit: a.step.Deadline.Sub(now)}
	if deadline, ok := s.call.ctx.Deadline(); !ok || deadline.After(a.step.Deadline) {
		a.clock.timer = time.AfterFunc(a.clock.limit, func() { s.expire(a) })
	}
}

// watchForSilence gives attempt a its second stopwatch, if anyone needs it. The caller holds mu.
func (s *stream) watchForSilence(a *streamAttempt) {
	limit := s.state.Budget().IdleTimeout
	if keeper := s.state.Keeper(); keeper != nil {
		limit = cmp.Or(limit, keeper.IdleTimeout)
	} else if limit == 0 {
		return
	}
	if a.silence = new(stopwatch{began: a.clock.began, limit: limit}); limit == 0 {
		return
	}
	a.silence.timer = time.AfterFunc(clock.Never, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if a.silence.expired() {
			a.interrupt(fault.Silence(limit))
		}
	})
	a.silence.timer.Stop()
}

// timed reports whether the caller has nothing left to do but wait for a first response that should be prompt.
// The caller holds mu.
func (s *stream) timed() bool { return s.commit == "" && s.closed && !s.state.Budget().LongLived }

// noteIfQuiet tells the Keep around the stream, if there is one, that the caller has waited for a while on a
// stream that may stay quiet. It reports whether it did. The caller holds mu.
func (s *stream) noteIfQuiet(a *streamAttempt) bool {
	if a.silence.read() < clock.Steady || s.timed() || !s.desc.ServerStreams {
		return false
	}
	keeper := s.state.Keeper()
	if keeper != nil {
		keeper.Quiet.Store(true)
	}
	return keeper != nil
}

// updateClock runs the stopwatches just while the caller waits. The caller holds mu.
func (s *stream) updateClock() {
	if a := s.current; a != nil {
		a.clock.run(s.waiting > 0 && s.timed())
		a.silence.run(s.waiting > 0)
	}
}

func (s *stream) expire(a *streamAttempt) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case !a.clock.expired():
	case a.cs == nil:
		a.interrupt(status.Errorf(codes.DeadlineExceeded, "the stream did not open within %v", a.clock.limit))
	default:
		a.interrupt(status.Errorf(codes.DeadlineExceeded,
			"no response within %v; set LongLived in the budget if this stream may stay quiet", a.clock.limit))
	}
}

// Cancel is for failover, which moves an attempt away from a silent replica. Only a caller that is waiting for the
// first response can tell silence from a response that it has not read yet.
func (a *streamAttempt) Cancel() {
	s := a.stream
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current == a && s.waiting > 0 && s.timed() {
		a.interrupt(status.Error(codes.Canceled, "moved to another replica"))
	}
}

// settle is called once attempt a has been open for a while. Other calls should not wait on for its first
// response, which may be hours away.
func (s *stream) settle(a *streamAttempt) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.current != a || a.responded.Load():
	case s.waiting == 0:
		// Nobody is reading, so the attempt may have failed unnoticed. The next send that works shows that it has not.
		s.state.Release()
		a.unproven.Store(true)
	case s.timed():
		a.settling.Reset(clock.Steady) // A response or the timeout will soon tell.
	default:
		s.establish(a)
	}
}

// sent is called after each send that works.
func (s *stream) sent(a *streamAttempt) {
	if !a.unproven.Load() {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if a.unproven.Store(false); s.current == a {
		s.establish(a)
	}
}

// establish needs mu.
func (s *stream) establish(a *streamAttempt) {
	a.step.Peer = a.peer().Addr
	s.state.Established(a.step)
}
