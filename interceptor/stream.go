package interceptor

import (
	"cmp"
	"context"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/engine/fault"
	"github.com/retrybudget/retrybudget/policy"
)

// A stream is a grpc.ClientStream over a series of attempts. This file holds that series; the sending
// and the receiving side have a file each.
//
// No goroutine lasts as long as the stream. Whoever first sees the current attempt end takes it out of
// current, and so becomes the driver: the only user of state, until it installs the next attempt or
// finishes the stream. Meanwhile the others wait on changed. mu is never held while blocking.
type stream struct {
	call     call
	state    engine.Call
	desc     *grpc.StreamDesc
	streamer grpc.Streamer
	// ctx lasts as long as the stream, where an attempt's ends with the attempt.
	ctx    context.Context
	cancel context.CancelFunc

	mu      sync.Mutex
	changed sync.Cond
	current *streamAttempt
	// opened is the last attempt that opened.
	opened *streamAttempt
	buffer replayBuffer
	resume *resumption
	// commit is why the stream can no longer be retried from its start, or "".
	commit policy.Reason
	// closed is set once the caller has finished sending.
	closed bool
	// waiting counts the callers that are blocked on a response.
	waiting int
	// peeked is a response that the sending side came upon.
	peeked proto.Message
	// header, once given to the caller, stays the same across resumes.
	header metadata.MD

	done    bool
	err     error
	trailer metadata.MD
}

// A streamAttempt's own fields are guarded by the stream's mu.
type streamAttempt struct {
	attempt
	step    policy.Step
	cs      grpc.ClientStream
	clock   stopwatch
	unwatch func() bool
	// settling is nil unless other calls wait for this attempt's result.
	settling *time.Timer
	// drained is set once a read has met the end of cs. It is not guarded by mu.
	drained atomic.Bool
	// replaying is set while a goroutine is sending the buffer; the caller's messages queue behind it.
	replaying bool
	reading   bool
	responded bool
	sendEnded bool
}

func (cl *Client) stream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	to, enclosing := target{cl, cc, method}, attemptFrom(ctx)
	if enclosing.passesAgain(to, opts) {
		return streamer(ctx, desc, cc, method, opts...)
	}
	s := &stream{call: call{target: to, ctx: ctx, opts: opts}, desc: desc, streamer: streamer}
	now := time.Now()
	if err := s.call.begin(&s.state, enclosing, shape{canResume: desc.ServerStreams && !desc.ClientStreams}, now); err != nil {
		return nil, runOnFinish(opts, err)
	}
	s.changed.L = &s.mu
	s.ctx, s.cancel = context.WithCancel(s.call.ctx)
	s.buffer = replayBuffer{limit: s.state.Budget().ReplayBytes, clientLimit: s.state.Budget().ClientReplayBytes, client: &cl.replayBytes}
	if option := s.call.options.resume; option != nil {
		s.resume = &resumption{resumeOption: option}
	}
	if err := s.asDriver(nil, func() error { return s.drive(s.state.Next(now), now, new(noAnswer())) }); err != nil {
		return nil, err
	}
	return s, nil
}

var errHookPanicked = status.Error(codes.Internal, "a hook or an interceptor panicked")

// asDriver runs work, which may call the user's observers, classifier and interceptors. If one of those
// panics, nobody is left to drive the stream, so it is ended and its buffer freed. The panic goes on.
// The stream's result is then failure, the last attempt's, if there is one.
func (s *stream) asDriver(failure error, work func() error) error {
	returned := false
	defer func() {
		if !returned {
			s.state.AssumeSent()
			s.finish(cmp.Or(failure, errHookPanicked), new(noAnswer()))
		}
	}()
	err := work()
	returned = true
	return err
}

// drive takes steps until an attempt is open or the stream is over, and returns the error that ended it.
// got is what the last attempt got.
func (s *stream) drive(step policy.Step, now time.Time, got *answer) error {
	for {
		switch step.Action {
		case policy.Send:
			a, err := s.open(step, now)
			if err == nil {
				return nil
			}
			got, now = new(noAnswer()), time.Now()
			step = s.state.Report(step, &a.route, s.call.result(&a.attempt, ending{err, got, a.neverSent()}), now)
		case policy.Wait:
			err := s.call.Wait(step)
			now = time.Now()
			step = s.state.AfterWait(err, now)
		case policy.Done:
			s.finish(step.Err, got)
			return step.Err
		}
	}
}

func (s *stream) open(step policy.Step, now time.Time) (*streamAttempt, error) {
	a := &streamAttempt{step: step}
	ctx, cancel := context.WithCancel(s.ctx)
	opts := s.call.prepare(ctx, cancel, &a.attempt, s.state.Plan(step))
	s.state.Steer(&a.route, step, now)
	s.startClock(a, now)

	cs, err := s.streamer(&a.attempt, s.desc, a.cc, a.method, opts...)

	s.mu.Lock()
	defer s.mu.Unlock()
	a.clock.run(false)
	if err != nil {
		cancel()
		return a, err
	}
	a.cs, s.current, s.opened = cs, a, a
	// This ends a stream that is cancelled and never touched again, and drives the retry of a timeout.
	a.unwatch = context.AfterFunc(ctx, func() { s.end(a, fault.Status(ctx.Err()).Err()) })
	s.buffer.rewind()
	if a.replaying = !s.buffer.empty() || s.closed; a.replaying {
		go s.replay(a)
	}
	if s.state.Awaited() {
		a.settling = time.AfterFunc(establishedAfter, func() { s.establish(a) })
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
	commit := s.commit
	s.changed.Broadcast()
	s.mu.Unlock()

	if a.settling != nil {
		a.settling.Stop()
	}
	a.unwatch()
	a.cancel()
	_ = s.asDriver(a.realError(err), func() error { return s.report(a, err, commit) }) // finish keeps the error for RecvMsg
}

// report tells the state machine how attempt a ended, and takes the steps that follow.
func (s *stream) report(a *streamAttempt, err error, commit policy.Reason) error {
	got := a.answer()
	now := time.Now()
	if err == io.EOF { //nolint:errorlint // only a bare EOF is a clean end
		err = nil
	}
	result := s.call.result(&a.attempt, ending{err: err, got: got})
	result.Committed, result.Idle = commit, a.clock.idle(now)
	if s.resume != nil {
		result.Resume = s.prepareResume
	}
	return s.drive(s.state.Report(a.step, &a.route, result, now), now, got)
}

// answer asks the stream, not the option targets: after a cancel grpc-go may be writing those still.
func (a *streamAttempt) answer() *answer {
	got := new(answer)
	got.header, _ = a.cs.Header() // an error means that there is none
	// Reading the trailers races with their arrival, unless one of these shows that the stream is closed.
	if got.header == nil || a.drained.Load() || a.finishes.Load() > 0 {
		got.trailer = a.cs.Trailer()
	}
	got.peer = a.peer()
	return got
}

func (a *streamAttempt) peer() peer.Peer {
	if p, ok := peer.FromContext(a.cs.Context()); ok {
		return *p
	}
	return peer.Peer{}
}

func (s *stream) finish(err error, got *answer) {
	if s.done {
		return // Only the driver sets done. It gets here twice if the caller's OnFinish panics.
	}
	s.state.Release()
	s.call.end(&s.state)
	got.handTo(s.call.opts)

	s.mu.Lock()
	s.done, s.err, s.trailer = true, err, got.trailer
	if s.header == nil {
		s.header = got.header
	}
	s.buffer.free()
	s.changed.Broadcast()
	s.mu.Unlock()

	s.cancel()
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

// Context has the values of the attempt, which grpc.PreparedMsg needs, and the lifetime of the stream.
func (s *stream) Context() context.Context {
	s.mu.Lock()
	cs := s.opened.cs
	s.mu.Unlock()
	return streamContext{s.ctx, context.WithoutCancel(cs.Context())}
}

type streamContext struct {
	context.Context
	values context.Context
}

func (c streamContext) Value(key any) any {
	if v := c.values.Value(key); v != nil {
		return v
	}
	return c.Context.Value(key)
}
