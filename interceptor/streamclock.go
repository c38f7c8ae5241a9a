package interceptor

import (
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A stopwatch is an attempt's timeout, counted only while the caller waits on the server.
// The stream's mu guards it.
type stopwatch struct {
	began   time.Time
	limit   time.Duration
	counted time.Duration
	// since is when it was last started, and zero while it stands.
	since time.Time
	// timer is nil if the caller's deadline comes first anyway.
	timer *time.Timer
}

func (w *stopwatch) run(on bool) {
	switch running := !w.since.IsZero(); {
	case on && !running:
		w.since = time.Now()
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
	if w.since.IsZero() {
		return w.counted
	}
	return w.counted + time.Since(w.since)
}

// setBack takes back what was counted after an earlier reading.
func (w *stopwatch) setBack(reading time.Duration) {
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
	if deadline, ok := s.ctx.Deadline(); !ok || deadline.After(a.step.Deadline) {
		a.clock.timer = time.AfterFunc(a.clock.limit, func() { s.expire(a) })
	}
}

// updateClock runs the clock just while the caller has nothing left to do but wait for a first response.
// The caller holds mu.
func (s *stream) updateClock() {
	if s.current != nil {
		s.current.clock.run(s.commit == "" && s.closed && s.waiting > 0 && !s.state.Budget().LongLived)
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

// establishedAfter is how long a stream must stay open to show that its server is there.
const establishedAfter = time.Second

// establish lets other calls stop waiting for attempt a, which may have nothing to say for hours. While the
// clock runs there is no need: a response or the timeout will soon tell.
func (s *stream) establish(a *streamAttempt) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.current != a || a.responded:
	case !a.clock.since.IsZero():
		a.settling.Reset(establishedAfter)
	default:
		a.step.Peer = a.peer().Addr
		s.state.Established(a.step)
	}
}
