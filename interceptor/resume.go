package interceptor

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/retrybudget/retrybudget/internal/wire/message"
)

// Resume lets a server stream go on after a retryable failure, though it has delivered messages.
// next gets the request that the broken attempt was opened with and the last message it delivered.
// It returns the request that continues after that message, or false to let the failure stand.
// Both arguments are copies, so next may change request and return it. If the attempt delivered
// nothing, the same request is sent again without asking. So a request for events "from now" misses those in
// between: start from a cursor instead. For any other kind of stream or cursor, use [policy.Retrier.Keep].
//
// Whether the caller sees each message once is up to next and the server. On a call that is not a
// server stream of these types, Resume is an InvalidArgument error. For messages from gogo or protobuf
// before 1.4, let both types be proto.Message, and convert with package protoadapt.
//
// A new request gets a new idempotency key. Header keeps returning the first headers that it returned, and Trailer
// returns the last attempt's. The stream keeps the budget that it began with, and goes on for as long as
// [policy.Retrier.Keep] describes.
func Resume[Request, Response proto.Message](next func(request Request, last Response) (Request, bool)) grpc.CallOption {
	if next == nil {
		return new(resumeOption)
	}
	return &resumeOption{
		isRequest:  func(m proto.Message) bool { _, ok := m.(Request); return ok },
		isResponse: func(m proto.Message) bool { _, ok := m.(Response); return ok },
		next: func(request, last proto.Message) (proto.Message, bool) {
			return next(request.(Request), last.(Response))
		},
	}
}

type resumeOption struct {
	grpc.EmptyCallOption
	isRequest, isResponse func(proto.Message) bool
	next                  func(request, last proto.Message) (proto.Message, bool)
}

var errResumeShape = status.Error(codes.InvalidArgument, "call option Resume is only for server streams")

// A resumption is where a stream has got to. The stream's mu guards it. A nil one notes nothing.
type resumption struct {
	*resumeOption
	request proto.Message
	// last is a copy, since the caller may change the message itself. Its kind is nil until the attempt delivers one.
	last encodedMessage
}

func (r *resumption) noteRequest(m any) error {
	if r == nil {
		return nil
	}
	request := message.Of(m)
	if !r.isRequest(request) {
		return status.Errorf(codes.InvalidArgument, "call option Resume does not take this stream's request, a %T", m)
	}
	r.request = proto.Clone(request)
	return nil
}

func (r *resumption) noteResponse(m any) error {
	if r == nil {
		return nil
	}
	response := message.Of(m)
	if !r.isResponse(response) {
		return status.Errorf(codes.InvalidArgument, "call option Resume does not take this stream's response, a %T", m)
	}
	if err := r.last.set(response); err != nil {
		return status.Errorf(codes.Internal, "keeping the response for Resume: %v", err)
	}
	return nil
}

// following returns the request that continues the stream, if there is one.
func (r resumption) following() (proto.Message, bool) {
	if r.last.kind == nil {
		return r.request, true
	}
	last, err := r.last.decode()
	if err != nil {
		return nil, false
	}
	return r.next(proto.Clone(r.request), last)
}

// prepareResume lifts the commit of a stream that can go on. The state machine calls it, on the driver's
// goroutine, once it has found the failure retryable. progress says that the attempt delivered a message.
func (s *stream) prepareResume() (progress, ok bool) {
	s.mu.Lock()
	reached := *s.resume
	s.mu.Unlock()
	if reached.request == nil {
		return false, false
	}
	request, ok := reached.following()
	var kept encodedMessage
	if !ok || request == nil || kept.set(request) != nil {
		return false, false
	}
	if progress = reached.last.kind != nil; progress && s.state.Key() != "" {
		s.state.UseFreshKey()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.commit, s.resume.request, s.resume.last.kind = "", request, nil
	s.buffer.restart(kept)
	return progress, true
}
