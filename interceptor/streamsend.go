package interceptor

import (
	"io"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var errSendAfterClose = status.Error(codes.Internal, "SendMsg called after CloseSend")

func (s *stream) SendMsg(m any) error {
	returned := false
	defer s.endUnless(&returned)
	err := s.send(m)
	returned = true
	if err == io.EOF && !s.desc.ClientStreams { //nolint:errorlint // gRPC's EOF is bare
		return nil // generated code expects the status from RecvMsg
	}
	return err
}

// send returns EOF only once no retry can follow. The caller stops sending then, and a retry would
// pass off the messages so far as the whole.
func (s *stream) send(m any) error {
	a, kept, err := s.admit(m)
	if a == nil {
		return err
	}
	if err == nil {
		if err = a.cs.SendMsg(m); err == nil {
			s.sent(a)
			return nil
		}
	}
	s.sendFailed(a, err)

	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case kept && !s.done && s.current != a:
		return nil // a later attempt has the message
	case err != io.EOF && s.err != nil: //nolint:errorlint // gRPC's EOF is bare
		return s.err
	default:
		return err
	}
}

// admit keeps a copy of m if a retry or a replay under way needs one. It returns the attempt to send m
// on, or nil if there is nothing more to do. If it also returns an error, the caller must end that attempt with it.
func (s *stream) admit(m any) (a *streamAttempt, kept bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return s.current, false, errSendAfterClose
	}
	for ; !s.done; s.changed.Wait() {
		direct := s.current != nil && !s.current.replaying
		if !direct || s.commit == "" {
			refusal := s.buffer.keep(m)
			if kept = refusal == ""; !kept && !direct {
				continue // committing now would fail a stream that is about to be retried
			}
			if !kept {
				s.commitFor(refusal)
			}
		}
		if !s.desc.ClientStreams {
			s.closed = true
			s.updateClock()
			err = s.resume.noteRequest(m)
		}
		if direct || err != nil {
			a = s.current
		}
		return a, kept && err == nil, err
	}
	return nil, false, io.EOF
}

// sendFailed returns once a is no longer current, or the stream is committed to it.
func (s *stream) sendFailed(a *streamAttempt, err error) {
	if err == io.EOF { //nolint:errorlint // gRPC's EOF is bare
		s.probe(a)
	} else {
		s.end(a, err)
	}
}

func (s *stream) CloseSend() (err error) {
	returned := false
	defer s.endUnless(&returned)
	s.mu.Lock()
	s.closed = true
	s.updateClock()
	a := s.current
	direct := a != nil && !a.replaying && !a.sendEnded
	if direct {
		a.sendEnded = true
	}
	s.mu.Unlock()
	if direct {
		err = a.closeSend()
	}
	returned = true
	return err
}

// closeSend does nothing once the attempt is cancelled. grpc-go notices that on another goroutine, and
// the server could meanwhile take a cancelled upload for a whole one.
func (a *streamAttempt) closeSend() error {
	select {
	case <-a.Done():
		return nil
	default:
		return a.cs.CloseSend()
	}
}

// replay sends the buffer on a new attempt. It has a goroutine of its own because the server may not
// read on until the caller has read its responses.
func (s *stream) replay(a *streamAttempt) {
	s.mu.Lock()
	for s.current == a {
		kept, ok := s.buffer.next()
		if s.commit != "" {
			s.buffer.freeSent()
			s.changed.Broadcast()
		}
		if !ok {
			break
		}
		before := a.clock.read()
		s.mu.Unlock()
		m, err := kept.toSend()
		if err == nil {
			err = a.cs.SendMsg(m)
		}
		if err != nil {
			s.sendFailed(a, err)
		}
		s.mu.Lock()
		switch {
		case s.current != a:
		case err != nil:
			s.buffer.free() // the attempt is over, and RecvMsg has its status
		case a.interruption.Load() == nil:
			a.clock.setBack(before) // a server that takes an upload slowly has not hung
			a.silence.setBack(0)
		}
	}
	a.replaying, a.sendEnded = false, s.closed
	closeSend := s.closed && s.current == a
	s.changed.Broadcast()
	s.mu.Unlock()
	if closeSend {
		_ = a.closeSend() // RecvMsg has the status
	}
}
