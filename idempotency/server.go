package idempotency

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/health/stall"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/memo"
)

const (
	storeTimeout = 5 * time.Second
	// A duplicate of a call on another server asks the store at doubling intervals.
	firstPoll, slowestPoll = 5 * time.Millisecond, 200 * time.Millisecond
)

// The store's own error goes to the log: it may name hosts and users.
var (
	errStoreDown  = status.Error(codes.Unavailable, "the idempotency store is unavailable, so this attempt was not run; send it again with the same key")
	errOverloaded = status.Error(codes.ResourceExhausted, "too many earlier requests are still running, so this one was not run")
	errMismatch   = status.Errorf(codes.InvalidArgument, "this %s was used before with another request", wire.Key)
)

// UnaryServerInterceptor returns an interceptor that runs a handler once for each scope, method and key,
// and answers duplicates with the result: the reply or the status, the headers and the trailers.
// A duplicate of a running call waits for it. Calls with no key, and methods whose idempotency_level
// calls them safe to repeat, pass through. Messages must be protobuf.
//
// A handler's error says whether it may be run again. Unavailable, ResourceExhausted, DeadlineExceeded, Aborted,
// Unauthenticated, PermissionDenied and [policy.Temporary] release the key, so return them only if there
// was no effect. So does Canceled once the handler's context has ended or its call's connection has closed, and any
// code of [WithRerunOn]. Any other error is kept as the result, and so is a ResourceExhausted for a message's size.
// A panic is kept as Internal, and goes on.
// [policy.Permanent], and any error after a downstream write that a rerun would repeat, are kept whatever their code,
// and tell the client not to retry. A handler that may be run again reads what can change through [Remember].
//
// A server that dies between the effect and the saving of the result leaves the key to be run again,
// unless both are in one transaction: see [FinishWith].
//
// The handler's context outlives its caller (see [WithDetach]), and ends if its lease is lost.
// grpc.SetSendCompressor does not work on it; call that from an interceptor further out.
// Install this one after authentication and authorization, since a replay skips all that lies inside.
//
// Messages from gogo, or from protobuf before 1.4, work too. If the program has the method's descriptor, only
// replies whose type is registered can be replayed. Metadata that is set inside this interceptor is stored and
// replayed. grpc.ClientSupportedCompressors, like SetSendCompressor, fails on the handler's context.
//
// A claim that reaches the store, but whose acknowledgement is lost, locks its key for one lease. Results that
// could not be saved yet wait in memory, up to 64 MiB in all, and are lost if the process ends.
func UnaryServerInterceptor(store Store, scope Scope, opts ...Option) (grpc.UnaryServerInterceptor, error) {
	if store == nil {
		return nil, errors.New("UnaryServerInterceptor needs a Store, such as NewMemoryStore()")
	}
	if scope == nil {
		return nil, errors.New("UnaryServerInterceptor needs a Scope, such as OneTenant")
	}
	settings, err := newConfig(opts)
	if err != nil {
		return nil, err
	}
	d := &deduplicator{config: settings, store: store, scope: scope}
	d.ackHeld, d.ackFree = acknowledgement(store, wire.LocalHeld), acknowledgement(store, wire.LocalFree)
	return d.intercept, nil
}

// acknowledgement returns the trailers that say what kind of store there is. For a local one, keyState says
// whether it may have a record of the request's key.
func acknowledgement(store Store, keyState string) metadata.MD {
	ack := metadata.Pairs(wire.Ack, wire.AckVolatile)
	if store.Durable() {
		ack.Set(wire.Ack, wire.AckDurable)
	}
	if s, ok := store.(interface{ Local() bool }); ok && s.Local() {
		ack.Set(wire.Local, keyState)
	}
	return ack
}

type deduplicator struct {
	config
	store Store
	scope Scope
	// ackFree is for an answer that leaves no record behind, and ackHeld for any other.
	ackHeld, ackFree metadata.MD

	idempotent memo.Map[bool]
	flights    flights
	// detached counts the handlers that are running though their callers have left.
	detached atomic.Int64
	quiet    logLimiter
	// warnedOfKept keeps the warning about a kept error to one line for each method.
	warnedOfKept memo.Map[*atomic.Bool]
	// unsaved is the memory held by saves that are being tried again.
	unsaved atomic.Int64
}

func (d *deduplicator) intercept(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	watched := layer.From(ctx).Request().Watched()
	watched.MetDeduplicator(d.requestID)
	passThrough := func() (any, error) {
		if watched.Refuse() {
			return nil, stall.ErrRefused
		}
		return handler(ctx, req)
	}
	if !d.covers(ctx, info.FullMethod, req) {
		return passThrough()
	}
	var c *keyedRequest
	defer func() {
		ack := d.ackHeld
		if c != nil && c.keyIsFree {
			ack = d.ackFree
		}
		_ = grpc.SetTrailer(ctx, ack) // This fails only if the caller has gone.
	}()

	c, err := d.identify(ctx, info.FullMethod, req)
	if err != nil {
		d.report(ctx, Event{Method: info.FullMethod, Outcome: OutcomeRejected, Err: err})
		return nil, err
	}
	if c == nil {
		return passThrough()
	}
	c.watched = watched
	return c.join(req, handler)
}

// join answers the request together with its other copies in this process.
func (c *keyedRequest) join(req any, handler grpc.UnaryHandler) (any, error) {
	f := c.flights.join(c.claim)
	defer c.flights.leave(f)
	select {
	case f.leader <- struct{}{}:
		return c.lead(f, req, handler)
	case <-c.ctx.Done():
		c.watched.NoteCollectable()
		return nil, c.abandon()
	case <-f.answered:
	}
	if f.result == nil {
		return nil, c.storeFailed(f.storeErr)
	}
	switch err := f.unsaved.confirm(f.result); {
	case errors.Is(err, ErrLeaseLost):
		c.flights.drop(f)
		return c.join(req, handler)
	case err != nil:
		return nil, c.storeFailed(err)
	}
	return c.replay(f.result)
}

// lead asks the store, on behalf of all the copies of the call in this process, until it has the key or an answer.
func (c *keyedRequest) lead(f *flight, req any, handler grpc.UnaryHandler) (any, error) {
	defer c.flights.stepDown(f)
	for wait := firstPoll; c.ctx.Err() == nil; wait = min(2*wait, slowestPoll) {
		asked := time.Now()
		entry, err := c.ask(c.ctx)
		switch {
		case err != nil && c.ctx.Err() != nil:
			return nil, c.abandon()
		case err != nil:
			f.storeErr = err
			return nil, c.storeFailed(err)
		case entry.Granted && c.detached.Load() >= int64(c.maxDetached):
			return nil, c.refuse(OutcomeOverloaded, errOverloaded)
		case entry.Granted && c.watched.Refuse():
			return nil, c.refuse(OutcomeStalled, stall.ErrRefused)
		case entry.Granted:
			return c.execute(f, asked, req, handler)
		case entry.Mismatch:
			c.note(OutcomeMismatch, nil)
			return nil, errMismatch
		case entry.Result != nil:
			f.result = entry.Result
			return c.replay(entry.Result)
		}
		c.watched.NoteCollectable()
		clock.Sleep(c.ctx, wait)
	}
	return nil, c.abandon()
}

func (c *keyedRequest) ask(ctx context.Context) (Entry, error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	entry, err := c.store.Claim(ctx, c.claim)
	if entry.Mismatch && c.plainFingerprint != nil {
		plain := c.claim
		plain.Fingerprint = *c.plainFingerprint
		if entry, err = c.store.Claim(ctx, plain); entry.Granted {
			c.claim.Fingerprint = plain.Fingerprint
		}
	}
	c.noteEvictions(entry)
	return entry, err
}

func (c *keyedRequest) replay(encoded []byte) (any, error) {
	a, err := c.decode(encoded)
	if err != nil {
		c.note(OutcomeUnreplayable, err)
		return nil, err
	}
	c.note(OutcomeReplayed, nil)
	return a.replayed().send(c.ctx)
}

// refuse releases a key that was just granted, because too many handlers are detached or the server is
// stalled. That is checked after the claim, so that duplicates are still answered.
func (c *keyedRequest) refuse(outcome Outcome, answer error) error {
	if err := c.write(nil, firstSaveTimeout); !answered(err) {
		c.note(OutcomeSaveFailed, err) // The key is free again when its lease ends.
	}
	c.note(outcome, nil)
	c.keyIsFree = true
	return answer
}

func (c *keyedRequest) storeFailed(err error) error {
	c.note(OutcomeStoreFailed, err)
	if errors.Is(err, errFull) {
		c.keyIsFree = true
		return errFull
	}
	return errStoreDown
}

func (c *keyedRequest) abandon() error {
	c.note(OutcomeAbandoned, nil)
	return status.FromContextError(c.ctx.Err()).Err()
}
