package interceptor

import (
	"cmp"
	"io"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/retrybudget/retrybudget/internal/wire/descriptor"
	"github.com/retrybudget/retrybudget/internal/wire/message"
	"github.com/retrybudget/retrybudget/policy"
)

func (s *stream) RecvMsg(m any) error {
	returned := false
	defer s.endUnless(&returned)
	err := s.receive(m)
	returned = true
	return err
}

func (s *stream) receive(m any) error {
	var target replyTarget
	for {
		a, peeked, mayRetry, err := s.beginRead()
		if a == nil {
			return err
		}
		// An attempt may decode into m and then fail.
		if target.given != nil {
			target.reset()
		} else if mayRetry {
			target = newReplyTarget(m)
		}
		if peeked != nil {
			err = transfer(peeked, m)
		} else {
			err = s.read(a, m)
		}
		delivered, err := s.endRead(a, m, err)
		if err != nil || delivered && !s.desc.ServerStreams {
			s.end(a, err)
		}
		if delivered {
			s.state.AnnounceChanges(&a.route) // The stream may not end for hours.
			return nil
		}
	}
}

func (s *stream) read(a *streamAttempt, m any) error {
	err := a.cs.RecvMsg(m)
	if err != nil || !s.desc.ServerStreams {
		a.drained.Store(true)
	}
	return err
}

// beginRead waits for an attempt to read from. With none, it returns the stream's result.
// mayRetry is false if no other attempt can follow.
func (s *stream) beginRead() (a *streamAttempt, peeked proto.Message, mayRetry bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for !s.done && (s.current == nil || s.current.reading) {
		s.changed.Wait()
	}
	if s.done {
		return nil, nil, false, cmp.Or(s.err, io.EOF)
	}
	s.current.reading = true
	s.setWaiting(+1)
	peeked, s.peeked = s.peeked, nil
	return s.current, peeked, s.commit == "" || s.resume != nil, nil
}

// endRead reports whether m is the caller's to have. It is not if the attempt was given up meanwhile.
// After an error a.reading stays set, so that nobody else takes its status.
func (s *stream) endRead(a *streamAttempt, m any, err error) (delivered bool, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setWaiting(-1)
	if err != nil || !s.respond(a) {
		return false, err
	}
	if err := s.resume.noteResponse(m); err != nil {
		return false, err
	}
	a.reading = false
	return true, nil
}

// respond commits the stream to a response of attempt a, if a is still alive. The caller holds mu.
func (s *stream) respond(a *streamAttempt) bool {
	if s.current != a || a.interruption.Load() != nil {
		return false
	}
	s.noteIfQuiet(a)
	a.silence.setBack(0)
	s.commitFor(policy.ReasonCommitted)
	if !a.responded.Load() {
		a.responded.Store(true)
		a.step.Peer = a.peer().Addr
		s.state.Responded(a.step, &a.route)
	}
	return true
}

func (s *stream) setWaiting(change int) {
	s.waiting += change
	s.updateClock()
}

// probe finds out why attempt a has ended, for a sender or a Header that saw only that it did.
// It returns once a is no longer current, or the stream is committed to it.
func (s *stream) probe(a *streamAttempt) {
	s.mu.Lock()
	for s.current == a && s.commit == "" && a.reading {
		s.changed.Wait()
	}
	if s.current != a || s.commit != "" {
		s.mu.Unlock()
		return
	}
	a.reading = true
	s.mu.Unlock()

	// Only RecvMsg has the status, and after headers it may find a message first. That is decoded for
	// the receiver to take over, unless the codec is one whose messages we cannot make.
	var m proto.Message
	if header, _ := a.cs.Header(); header == nil || !s.call.options.customCodec {
		m = newResponse(a.method)
		if err := s.read(a, m); err != nil {
			s.end(a, err)
			return
		}
	}
	if !s.keepPeeked(a, m) {
		s.end(a, a.realError(nil))
	}
}

// keepPeeked leaves m, which may be nil, for the receiver. It returns false if a was given up meanwhile.
func (s *stream) keepPeeked(a *streamAttempt, m proto.Message) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.respond(a) {
		return false
	}
	s.peeked, a.reading = m, false
	s.changed.Broadcast()
	return true
}

// newResponse falls back on Empty, which keeps any message as unknown fields.
func newResponse(method string) proto.Message {
	if d := descriptor.Method(method); d != nil {
		if t, err := protoregistry.GlobalTypes.FindMessageByName(d.Output().FullName()); err == nil {
			return t.New().Interface()
		}
	}
	return new(emptypb.Empty)
}

func transfer(from proto.Message, to any) error {
	m := message.Of(to)
	if m == nil {
		return status.Errorf(codes.Internal, "cannot decode a protobuf response into %T", to)
	}
	encoded, err := proto.Marshal(from)
	if err == nil {
		err = proto.Unmarshal(encoded, m)
	}
	if err != nil {
		return status.Errorf(codes.Internal, "decoding the response: %v", err)
	}
	return nil
}

// Header gives nil for a stream that ended without headers, as grpc-go does; RecvMsg has the status.
func (s *stream) Header() (metadata.MD, error) {
	returned := false
	defer s.endUnless(&returned)
	a, header := s.beginHeader()
	for ; a != nil; a, header = s.beginHeader() {
		if header, _ = a.cs.Header(); header == nil {
			s.probe(a)
		}
		if s.endHeader(a, header) {
			break
		}
	}
	if header == nil {
		header = s.headerAfterSuccess()
	}
	returned = true
	return copyOf(header), nil
}

// headerAfterSuccess returns the headers of a stream that ended well before anyone asked for them.
func (s *stream) headerAfterSuccess() (header metadata.MD) {
	s.mu.Lock()
	a, succeeded := s.opened, s.done && s.err == nil
	s.mu.Unlock()
	if succeeded {
		var got received
		got.header, _ = a.cs.Header()
		got.undoEarlyStop(true)
		header = got.header
	}
	return header
}

// beginHeader waits for an attempt to ask for its headers. With none, it returns the stream's headers.
func (s *stream) beginHeader() (*streamAttempt, metadata.MD) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for ; s.header == nil && !s.done; s.changed.Wait() {
		if a := s.current; a != nil && a.interruption.Load() == nil {
			s.setWaiting(+1)
			return a, nil
		}
	}
	return nil, s.header
}

// endHeader reports whether the stream is committed to an attempt that will never have headers.
func (s *stream) endHeader(a *streamAttempt, header metadata.MD) (none bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setWaiting(-1)
	if header != nil && s.respond(a) {
		s.header = header
	}
	return header == nil && s.current == a && s.commit != ""
}

func (s *stream) Trailer() metadata.MD {
	s.mu.Lock()
	defer s.mu.Unlock()
	return copyOf(s.trailer)
}
