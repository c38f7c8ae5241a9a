package idempotency

import (
	"bytes"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
)

var (
	errPanicked = status.Error(codes.Internal, "the handler panicked, and may have had its effect")
	errAskAgain = status.Error(codes.Unavailable, "the outcome of the request is not known here; send it again with the same key")
)

// An execution is a run of the handler under a claim.
type execution struct {
	*keyedRequest
	flight   *flight
	run      *layer.Run
	recorder recorder
	renewal  *renewal
	// values are those that Remember has given this run.
	values layer.Values
	// resaving is set once a goroutine has taken over the saving, and with it the renewal.
	resaving bool
	// transacted is set once the handler has called FinishWith.
	transacted atomic.Bool
	// written is the fingerprint of the reply that its last such call wrote, if that succeeded.
	written atomic.Pointer[[]byte]
}

type executionKey struct{}

func executionFrom(ctx context.Context) *execution {
	e, _ := ctx.Value(executionKey{}).(*execution)
	return e
}

// execute stays on the call's goroutine, so that a panic reaches the interceptors around it, a graceful
// stop waits for it, and interceptor.NewServer hears of its calls.
func (c *keyedRequest) execute(f *flight, claimed time.Time, req any, handler grpc.UnaryHandler) (reply any, err error) {
	e := &execution{keyedRequest: c, flight: f, recorder: recorder{caller: c.ctx, method: c.method}}
	ctx, cancel := context.WithCancelCause(c.detachedContext())
	defer cancel(nil)
	ctx, stop := c.limit(ctx, cancel)
	defer stop()
	defer c.countIfDetached()()

	ctx = grpc.NewContextWithServerTransportStream(context.WithValue(ctx, executionKey{}, e), &e.recorder)
	e.run = layer.Begin(ctx, layer.Terms{Keys: &keys.Deriver{Parent: keys.Parent{
		Scope: keys.FixedScope(c.tenant), Key: c.key, Method: c.method, Fingerprint: c.claim.Fingerprint[:],
	}}})
	e.run.Writes().NoteRecorded()
	if c.detach > 0 {
		c.watched.NoteCollectable()
	}
	e.renewal = c.renew(claimed, cancel)

	defer func() {
		if !e.resaving {
			e.renewal.stop()
		}
	}()

	returned := false
	defer func() {
		e.run.End()
		if !returned {
			err = errPanicked
		}
		reply, err = e.settle(reply, err)
	}()
	reply, err = handler(e.run, req)
	returned = true
	return reply, err
}

func (c *keyedRequest) detachedContext() context.Context {
	if c.detach == 0 {
		return c.ctx
	}
	return context.WithoutCancel(c.ctx)
}

// countIfDetached counts the handler as detached from when its caller leaves until done is called.
func (c *keyedRequest) countIfDetached() (done func()) {
	if c.detach == 0 {
		return func() {}
	}
	stop := context.AfterFunc(c.ctx, func() { c.detached.Add(1) })
	return func() {
		if !stop() {
			c.detached.Add(-1)
		}
	}
}

// limit bounds a detached context, which cancel ends.
func (c *keyedRequest) limit(ctx context.Context, cancel context.CancelCauseFunc) (context.Context, func()) {
	if c.detach == 0 {
		return ctx, func() {}
	}
	end := time.Now().Add(c.detach)
	if deadline, ok := c.ctx.Deadline(); ok {
		if deadline.After(end) {
			end = deadline
		}
		return context.WithDeadline(ctx, end)
	}
	stop := context.AfterFunc(c.ctx, func() {
		clock.Sleep(ctx, time.Until(end))
		cancel(context.DeadlineExceeded)
	})
	return ctx, func() { stop() }
}

// settle keeps the handler's result or releases the key, and returns the caller's answer.
// The rules are in settlement.go.
func (e *execution) settle(reply any, err error) (any, error) {
	a := e.recorder.answer(reply, err)
	end := ending{
		err: err, transaction: e.transaction(reply), context: e.contextState(), unrepeatable: e.run.Writes().Unrepeatable(),
		onlySuspected: e.run.Writes().OnlySuspected(), rerunOn: e.rerunOn,
	}
	if end.forbidsRetry() {
		a.forbidRetry()
	}

	disposal := end.disposal()
	var result []byte // A nil result releases the key.
	if disposal == keep {
		result = a.encode(e.maxResult)
	}
	var saveErr error
	switch {
	case disposal == alreadyKept:
	case e.renewal.wasRefused():
		saveErr = ErrLeaseLost
	default:
		saveErr = e.save(result)
	}

	outcome, source := end.conclude(saveErr)
	e.keyIsFree = outcome == OutcomeReleased && source == fromHandler
	if outcome == OutcomeLeaseLost {
		e.note(outcome, e.renewal.lossReason())
	} else {
		e.note(outcome, nil)
	}
	if source == fromHandler && end.keepsDoubtfulError() {
		e.warnOfKeptError(fault.Status(err).Code())
	}
	switch source {
	case fromOwnRecord:
		return e.committed()
	case fromAnyRecord:
		return e.reclaim(a, result)
	case fromNobody:
		return e.askAgain()
	default:
		return e.recorder.send(a)
	}
}

func (e *execution) transaction(reply any) transaction {
	switch written := e.written.Load(); {
	case written != nil && bytes.Equal(*written, keys.Fingerprint(reply)):
		return wroteThisReply
	case e.transacted.Load():
		return mayHaveCommitted
	default:
		return noTransaction
	}
}

func (e *execution) contextState() contextState {
	switch cause := context.Cause(e.run); {
	case cause == nil:
		return contextLive
	case errors.Is(cause, ErrLeaseLost):
		return contextLostLease
	default:
		return contextEnded
	}
}

// committed answers from the record of a handler that failed although its transaction did commit.
func (e *execution) committed() (any, error) {
	entry, err := e.ask(e.ctx)
	if err != nil || entry.Result == nil {
		return nil, errAskAgain
	}
	a, err := e.decode(entry.Result)
	if err != nil {
		return nil, err
	}
	return e.recorder.send(a)
}

// reclaim answers for a handler whose lease the store has given away. Another call may have answered
// differently by now, so only the record counts. If the key is free again, the handler's result becomes the record.
func (e *execution) reclaim(a answer, result []byte) (any, error) {
	if result != nil && !e.transacted.Load() {
		switch entry, _ := e.ask(context.WithoutCancel(e.ctx)); { // A store that fails gives an empty entry.
		case entry.Granted:
			if err := e.save(result); err == nil || errors.Is(err, ErrFinished) {
				return e.recorder.send(a)
			}
		case entry.Result != nil:
			if recorded, err := e.decode(entry.Result); err == nil {
				return e.recorder.send(recorded.replayed())
			}
		}
	}
	return e.askAgain()
}

// askAgain answers that the result is not known here.
func (e *execution) askAgain() (any, error) {
	a := answer{err: errAskAgain}
	if e.run.Writes().Unrepeatable() {
		a.forbidRetry()
	}
	return e.recorder.send(a)
}
