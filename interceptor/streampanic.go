package interceptor

import (
	"cmp"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/wire/fault"
	"github.com/retrybudget/retrybudget/policy"
)

// A stream runs the user's observers, classifier, codec and inner interceptors. If one of them panics, the
// stream ends and its buffer is freed. The panic goes on to the caller if it is on the caller's goroutine, and
// is otherwise logged.

var errHookPanicked = status.Error(codes.Internal, "a hook or an interceptor panicked")

// asDriver runs work as the stream's driver. After a panic nobody would be left to drive it, so it is finished.
// The stream's result is then failure, the last attempt's, if there is one.
func (s *stream) asDriver(failure error, work func() error) error {
	returned := false
	defer func() {
		if !returned {
			s.state.AssumeSent()
			s.finish(cmp.Or(failure, errHookPanicked), new(nothingReceived()))
		}
	}()
	err := work()
	returned = true
	return err
}

// endUnless is deferred by all that uses the current attempt. After a panic it cancels that attempt for good,
// and the goroutine that the cancellation starts finishes the stream.
func (s *stream) endUnless(returned *bool) {
	if *returned {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.current != nil {
		s.commitFor(policy.ReasonCommitted)
		s.resume = nil
		s.current.interrupt(errHookPanicked)
	}
}

// inBackground runs work on a goroutine that is not the caller's.
func (s *stream) inBackground(work func()) {
	defer fault.Contain(s.call.ctx, s.call.client.engine.Retrier.Logger)
	returned := false
	defer s.endUnless(&returned)
	work()
	returned = true
}
