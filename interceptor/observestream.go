package interceptor

import (
	"io"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/policy"
)

// An observedStream passes everything through, and keeps the time that an enforced stream's clocks would have counted.
// It never asks grpc-go for the stream's context or headers, since either would stop that library's own retries.
type observedStream struct {
	grpc.ClientStream
	call *observedCall
	desc *grpc.StreamDesc

	mu sync.Mutex
	// clock runs while the stream opens, and while the caller waits for a first response with nothing left to send.
	clock                    stopwatch
	waiting                  int
	closed, responded, ended bool
}

func (o *observedCall) stream(desc *grpc.StreamDesc, streamer grpc.Streamer, opts []grpc.CallOption) (grpc.ClientStream, error) {
	now := time.Now()
	cs, err := streamer(o, desc, o.cc, o.method, append(slices.Clip(opts), grpc.Peer(&o.got.peer), grpc.OnFinish(o.onFinish))...)
	if err != nil {
		o.end(engine.Result{Failure: policy.Failure{Err: err}}, o.got.opened())
		return nil, err
	}
	return &observedStream{ClientStream: cs, call: o, desc: desc, clock: stopwatch{began: now, counted: time.Since(now)}}, nil
}

// update makes a change under mu, and then starts or stops the clock.
func (s *observedStream) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	s.clock.run(s.waiting > 0 && s.closed && !s.responded && !s.call.preview.Budget().LongLived)
}

func (s *observedStream) SendMsg(m any) error {
	err := s.ClientStream.SendMsg(m)
	if !s.desc.ClientStreams {
		s.update(func() { s.closed = true })
	} else if err != nil && err != io.EOF { //nolint:errorlint // grpc-go gives a plain io.EOF
		s.end(err, nil) // The error is the client's own, so the caller need not receive to learn it.
	}
	return err
}

func (s *observedStream) CloseSend() error {
	s.update(func() { s.closed = true })
	return s.ClientStream.CloseSend()
}

func (s *observedStream) Header() (header metadata.MD, err error) {
	s.await(func() bool {
		header, err = s.ClientStream.Header()
		return header != nil
	})
	return header, err
}

func (s *observedStream) RecvMsg(m any) (err error) {
	s.await(func() bool {
		err = s.ClientStream.RecvMsg(m)
		return err == nil
	})
	switch {
	case err == io.EOF, err == nil && !s.desc.ServerStreams: //nolint:errorlint // grpc-go gives a plain io.EOF
		s.end(nil, s.Trailer())
	case err != nil:
		s.end(err, s.Trailer())
	}
	return err
}

// await times read, which reports whether it got a response.
func (s *observedStream) await(read func() bool) {
	s.update(func() { s.waiting++ })
	began := time.Now()
	got := read()
	s.update(func() {
		if s.waiting--; got && !s.responded {
			s.responded = true
			s.call.preview.Responded(s.idle())
		}
	})
	if got {
		s.call.preview.Awaited(time.Since(began))
	}
}

// idle needs mu.
func (s *observedStream) idle() time.Duration { return time.Since(s.clock.began) - s.clock.read() }

func (s *observedStream) end(err error, trailer metadata.MD) {
	s.update(func() {
		if s.ended {
			return
		}
		s.ended = true
		r := engine.Result{Failure: policy.Failure{Err: err, Idle: s.idle()}, Trailer: trailer}
		if s.call.options.resume != nil {
			r.Resume = func() (progress, ok bool) { return s.responded, true }
		}
		s.call.end(r, true)
	})
}
