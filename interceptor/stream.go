package interceptor

import (
	"cmp"
	"context"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
	"github.com/retrybudget/retrybudget/policy"
)

// A stream is a grpc.ClientStream over a series of attempts. This file holds that series; the sending
// and the receiving side have a file each, as do the clocks, the context and panics.
//
// No goroutine lasts as long as the stream. Whoever first sees the current attempt end takes it out of
// current, and so becomes the driver: the only user of state, until it installs the next attempt or
// finishes the stream. Meanwhile the others wait on changed. mu is never held while blocking.
type stream struct {
	call     grpcCall
	state    engine.Driver
	desc     *grpc.StreamDesc
	streamer grpc.Streamer
	// cancelLatest ends the latest attempt, even one that a panic has kept from opening. Only the driver uses it.
	cancelLatest context.CancelFunc

	mu      sync.Mutex
	changed sync.Cond
	// ctx lasts as long as the stream, where an attempt's ends with the attempt. It is nil until the caller asks for it.
	ctx     context.Context
	cancel  context.CancelFunc
	current *streamAttempt
	// opened is the last attempt that opened.
	opened *streamAttempt
	buffer replayBuffer
	resume *resumption
	// commit is why the stream can no longer be retried from its start, or "".
	commit policy.Reason
	// waiting counts the callers that are blocked on a response.
	waiting int
	// peeked is a response that the sending side came upon.
	peeked proto.Message
	// header, once given to the caller, stays the same across resumes.
	header metadata.MD
	// closed is set once the caller has finished sending.
	closed bool

	done    bool
	err     error
	trailer metadata.MD

	// first is the first attempt, which is here to save an allocation.
	first streamAttempt
}

// A streamAttempt's own fields are guarded by the stream's mu.
type streamAttempt struct {
	attempt
	stream *stream
	step   policy.Step
	cs     grpc.ClientStream
	// streamCtx is that of cs.
	streamCtx context.Context
	// clock is the attempt's timeout. silence is how long the caller has waited since the last message, and is
	// nil unless there is an IdleTimeout or a Keep.
	clock   stopwatch
	silence *stopwatch
	unwatch func() bool
	// settling calls settle. It is nil unless other calls may be waiting for this attempt's result.
	settling *time.Timer
	// drained is set once a read has met the end of cs. It is not guarded by mu.
	drained atomic.Bool
	// unproven is set while settle is waiting for a send that works. It is not guarded by mu either.
	unproven atomic.Bool
	// replaying is set while a goroutine is sending the buffer; the caller's messages queue behind it.
	replaying bool
	reading   bool
	sendEnded bool
}

func (cl *Client) stream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	to, enclosing := target{cl, cc, method}, attemptFrom(ctx)
	if enclosing.passesAgain(to, opts) {
		return streamer(ctx, desc, cc, method, opts...)
	}
	if cl.engine.Observing() {
		if o, err := to.observe(ctx, nil, opts); err != nil {
			return nil, runOnFinish(opts, err)
		} else if o != nil {
			return o.stream(desc, streamer, opts)
		}
	}
	s := &stream{call: grpcCall{target: to, ctx: ctx, opts: opts}, desc: desc, streamer: streamer}
	now := time.Now()
	if err := s.call.begin(&s.state, enclosing, shape{canResume: desc.ServerStreams && !desc.ClientStreams, clientStream: desc.ClientStreams}, now); err != nil {
		return nil, runOnFinish(opts, err)
	}
	s.changed.L = &s.mu
	s.buffer = replayBuffer{limit: s.state.Budget().ReplayBytes, clientLimit: s.state.Budget().ClientReplayBytes, client: &cl.replayBytes}
	if option := s.call.options.resume; option != nil {
		s.resume = &resumption{resumeOption: option}
	}
	if err := s.asDriver(nil, func() error { return s.drive(s.state.Next(now), now, nil) }); err != nil {
		return nil, err
	}
	return s, nil
}

// drive takes steps until an attempt is open or the stream is over, and returns the error that ended it.
// got is what the last attempt got, or nil if there has been none.
func (s *stream) drive(step policy.Step, now time.Time, got *received) error {
	for {
		switch step.Action {
		case policy.Send:
			a, err := s.open(step, now)
			if err == nil {
				return nil
			}
			got, now = new(nothingReceived()), time.Now()
			step = s.state.Report(step, &a.route, s.call.result(&a.attempt, ending{err, got, a.neverSent()}), now)
		case policy.Wait:
			err := s.call.Wait(step)
			now = time.Now()
			step = s.state.AfterWait(err, now)
		case policy.Done:
			if got == nil {
				got = new(nothingReceived())
			}
			s.finish(step.Err, got)
			return step.Err
		}
	}
}

func (s *stream) open(step policy.Step, now time.Time) (*streamAttempt, error) {
	a := &s.first
	if a.stream != nil {
		a = new(streamAttempt)
	}
	a.step = step
	ctx, cancel := context.WithCancel(s.call.ctx)
	s.cancelLatest = cancel
	opts := s.call.prepare(ctx, cancel, &a.attempt, s.state.Plan(step))
	a.stream, a.route.Attempt = s, a
	s.state.Steer(&a.route, step, now)
	s.startClock(a, now)

	cs, err := s.streamer(&a.attempt, s.desc, a.cc, a.method, opts...)

	var streamCtx context.Context
	if err == nil {
		// Asking for the context turns off grpc-go's transparent retry. That can revive a stream after SendMsg
		// has said that it is over, which leaves it without the messages that the caller then kept back.
		streamCtx = cs.Context()
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	a.clock.run(false)
	if err != nil {
		cancel()
		return a, err
	}
	a.cs, a.streamCtx, s.current, s.opened = cs, streamCtx, a, a
	s.watchForSilence(a)
	// This ends a stream that is cancelled and never touched again, and drives the retry of a timeout.
	a.unwatch = context.AfterFunc(ctx, func() {
		s.inBackground(func() { s.end(a, fault.Status(ctx.Err()).Err()) })
	})
	s.buffer.rewind()
	if a.replaying = !s.buffer.empty() || s.closed; a.replaying {
		go s.inBackground(func() { s.replay(a) })
	}
	if s.state.Awaited() {
		a.settling = time.AfterFunc(clock.Steady, func() { s.inBackground(func() { s.settle(a) }) })
	}
	s.updateClock()
	s.changed.Broadcast()
	return a, nil
}

// end takes the result of attempt a, unless another goroutine was first, and drives the stream on.
func (s *stream) end(a *streamAttempt, err error) {
	s.mu.Lock()
	if s.current != a {
		s.mu.Unlock()
		return
	}
	s.current, s.peeked = nil, nil
	a.clock.run(false)
	a.silence.run(false)
	end := attemptEnd{err, s.commit, !fault.IsSilence(a.realError(err)) && s.noteIfQuiet(a), s.resume != nil}
	s.changed.Broadcast()
	s.mu.Unlock()

	if a.settling != nil {
		a.settling.Stop()
	}
	a.unwatch()
	a.cancel()
	_ = s.asDriver(a.realError(err), func() error { return s.report(a, end) }) // finish keeps the error for RecvMsg
}

// An attemptEnd is the state of a stream when one of its attempts ended.
type attemptEnd struct {
	err    error
	commit policy.Reason
	// leftToKeep is set for a stream inside a Keep that was healthy and quiet. Keep renews its attempts for that,
	// where the stream itself would run out of them in the end.
	leftToKeep bool
	canResume  bool
}

// report tells the state machine how attempt a ended, and takes the steps that follow.
func (s *stream) report(a *streamAttempt, end attemptEnd) error {
	if end.err == io.EOF { //nolint:errorlint // only a bare EOF is a clean end
		end.err = nil
	}
	// grpc-go copies the headers for whoever asks, and after a success few callers want them. Header can still ask.
	got := a.answer(end.err != nil || s.call.options.wantsHeader)
	now := clock.NowAfter(a.clock.began)
	result := s.call.result(&a.attempt, ending{err: end.err, got: got})
	result.NeverSent = a.turnedAway(got, result.Err)
	result.Committed, result.Idle = end.commit, a.clock.idle(now)
	if end.canResume {
		result.Resume = s.prepareResume
	}

	// A watch that the server has accepted would miss the events between this attempt and the next.
	if end.leftToKeep || s.desc.ServerStreams && s.state.Budget().LongLived && got.header != nil {
		result.Committed = cmp.Or(result.Committed, policy.ReasonCommitted)
	}
	return s.drive(s.state.Report(a.step, &a.route, result, now), now, got)
}

// answer asks the stream, not the option targets: after a cancel grpc-go may be writing those still.
func (a *streamAttempt) answer(withHeader bool) *received {
	got := new(received)
	if withHeader {
		got.header, _ = a.cs.Header() // an error means that there is none
	}
	// Reading the trailers races with their arrival, unless one of these shows that the stream is closed.
	if withHeader && got.header == nil || a.drained.Load() || a.finishes.Load() > 0 {
		got.trailer = a.cs.Trailer()
	}
	if !withHeader && got.hasLateHeaders() {
		got.header, _ = a.cs.Header()
	}
	got.peer = a.peer()
	return got
}

func (a *streamAttempt) peer() peer.Peer {
	if p, ok := peer.FromContext(a.streamCtx); ok {
		return *p
	}
	return peer.Peer{}
}

func (s *stream) finish(err error, got *received) {
	if s.done {
		return // Only the driver sets done. It gets here twice if the caller's OnFinish panics.
	}
	s.state.Release()
	s.call.end(&s.state)
	got.handTo(s.call.opts)

	s.mu.Lock()
	s.done, s.err, s.trailer = true, err, got.trailer
	// The headers of an early stop give way to the handler's own, which have come with the trailers.
	if s.header == nil || got.header != nil && len(s.header[wire.EarlyStop]) > 0 {
		s.header = got.header
	}
	s.buffer.free()
	s.changed.Broadcast()
	cancel := s.cancel
	s.mu.Unlock()

	for _, cancel := range [...]context.CancelFunc{s.cancelLatest, cancel} {
		if cancel != nil {
			cancel()
		}
	}
	_ = runOnFinish(s.call.opts, err)
}

// commitFor gives up retrying. The caller holds mu, and there is a current attempt.
func (s *stream) commitFor(why policy.Reason) {
	if s.commit != "" {
		return
	}
	s.commit = why
	if s.current.replaying {
		s.buffer.freeSent()
	} else {
		s.buffer.free()
	}
	s.updateClock()
	s.changed.Broadcast()
}
