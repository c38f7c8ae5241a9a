package idempotency

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/run/layer"
)

// Remember returns the same value to every run of the work that ctx belongs to. Use it for anything that goes into a
// write and may differ the next time: a price, the clock, a random id. A write's key is derived from its request, so a
// rerun that charges a new price would otherwise charge a second time.
//
// In a deduplicated handler, the first value that fn returns for name is saved in the request's store before Remember
// returns. Every later call with that name in that request gets a copy, on any replica, and does not run fn. If two
// calls race, both may run fn, and both get the value that was saved first. An error from fn is returned as it is and
// is not saved, so if an answer such as NotFound decides what the handler writes, turn it into a value inside fn.
// A nil value comes back as an empty message.
//
// A name stands for one value in the whole request, so in a loop put the item's id in the name. Only a policy.Do with
// policy.WithKey has names of its own. For a string, a number or a time, use package wrapperspb or timestamppb.
//
// The value is kept for twice the time of [WithRetention], counted from when the handler's context would end. If the
// store cannot be reached, Remember fails with Unavailable, which the handler should return. A value over the limit of
// [WithMaxResultSize] fails with FailedPrecondition. A new value takes two round trips to the store, and a saved one
// takes one.
//
// Inside a policy.Do with no such handler around it, values of up to 1 MiB are kept in memory until the outermost Do
// returns. So they do not reach a queue's redelivery. Anywhere else, as in a request with no key, Remember only runs fn.
func Remember[T proto.Message](ctx context.Context, name string, fn func(context.Context) (T, error)) (T, error) {
	var none T
	if name == "" {
		return none, status.Error(codes.InvalidArgument, "idempotency.Remember needs a name")
	}
	run := layer.From(ctx)
	keep, limit := run.KeepValue(), defaultMaxResult
	if e := executionFrom(ctx); e != nil {
		keep, limit = e.keepValue, e.maxResult
	} else if keep == nil {
		return fn(ctx)
	}

	// A rerun skips fn, so any writes in it must not share a numbering with those outside it.
	parent := run.Keys().Parent
	inner := parent
	inner.Fingerprint = new(hashFields("retrybudget/remember/1", string(parent.Fingerprint), name))[:]
	id, err := valueID(ctx, parent, name)
	if err != nil {
		return none, err
	}
	encoded, err := keep(ctx, id, func() ([]byte, error) {
		value, err := fn(layer.Begin(ctx, layer.Terms{Keys: &keys.Deriver{Parent: inner}}))
		if err != nil {
			return nil, err
		}
		return encodeValue(name, value, limit)
	})
	if err != nil {
		return none, err
	}
	// The first run gets its copy from the bytes too, so that it sees exactly what a rerun will.
	return decodeValue[T](name, encoded)
}

// valueID names a value by the work that keys are derived from. It must never change, since a rerun that does not find
// a value makes another.
func valueID(ctx context.Context, work keys.Parent, name string) ([sha256.Size]byte, error) {
	scope, err := keys.ResolveScope(ctx, work.Scope)
	return hashFields("retrybudget/value/1", scope, work.Key, work.Method, name), err
}

func encodeValue(name string, value proto.Message, limit int) ([]byte, error) {
	encoded := answer{reply: value}.encode(limit)
	if encoded[1] != kindOmitted {
		return encoded, nil
	}
	if _, err := proto.Marshal(value); err != nil {
		return nil, status.Errorf(codes.Internal, "idempotency.Remember: %q cannot be encoded: %v", name, err)
	}
	return nil, status.Errorf(codes.FailedPrecondition,
		"idempotency.Remember: %q is too large: with its %d bytes, its record is over the size limit of %d", name, proto.Size(value), limit)
}

func decodeValue[T proto.Message](name string, encoded []byte) (value T, err error) {
	a, err := decodeAnswer(encoded)
	if err != nil {
		return value, status.Errorf(codes.Internal, "idempotency.Remember: the record of %q is corrupt, or of a format or type that this server does not know", name)
	}
	value, ok := a.reply.(T)
	if !ok && a.reply != nil {
		return value, status.Errorf(codes.Internal, "idempotency.Remember: %q was saved as a %T, and not a %T; give each value its own name, and use generated types", name, a.reply, value)
	}
	return value, nil
}

var errValueNotKept = status.Error(codes.Unavailable, "the idempotency store is unavailable, so the request was not finished; send it again with the same key")

// keepValue is the layer.KeepValue of a deduplicated request. A run asks the store only once for each value, so it
// cannot get two even if the store evicts the first.
func (e *execution) keepValue(ctx context.Context, id [sha256.Size]byte, produce func() ([]byte, error)) ([]byte, error) {
	return e.values.Keep(ctx, id, func() ([]byte, error) { return e.storeValue(ctx, id, produce) })
}

// storeValue returns the value that the store has for id in this request. If there is none, it saves what produce gives.
//
// Every run claims the value's record as the same holder. So none waits for the lease of a run that has died or frozen,
// and the store still lets only the first Finish through.
func (e *execution) storeValue(ctx context.Context, id [sha256.Size]byte, produce func() ([]byte, error)) ([]byte, error) {
	// The request's fingerprint is part of the ID because a released key may come again with another request.
	c := Claim{ID: hashFields(string(e.claim.ID[:]), string(e.claim.Fingerprint[:]), string(id[:])), Lease: e.lease, Retention: e.valueRetention()}
	c.Holder = [len(c.Holder)]byte(c.ID[:])
	if saved, err := e.claimValue(ctx, c); saved != nil || err != nil {
		return saved, err
	}

	var value []byte
	defer func() {
		// A memory store cannot evict an unfinished record, so an outage behind produce would fill it.
		if value == nil {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), firstSaveTimeout)
			defer cancel()
			_ = e.store.Release(ctx, c) // If this fails, the record expires, and hinders no rerun meanwhile.
		}
	}()
	value, err := produce()
	if err != nil {
		return nil, err
	}

	ctx, cancel := context.WithTimeoutCause(ctx, storeTimeout, errStoreIsSlow)
	defer cancel()
	for {
		switch err := e.store.Finish(ctx, c, value); {
		case err == nil:
			return value, nil
		case !answered(err) || ctx.Err() != nil:
			return nil, e.valueNotKept(ctx, err)
		}
		// Another run has finished the record, or has failed and released it.
		if saved, err := e.claimValue(ctx, c); saved != nil || err != nil {
			return saved, err
		}
	}
}

// claimValue returns the saved value, or nil once c has been granted.
func (e *execution) claimValue(ctx context.Context, c Claim) ([]byte, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, storeTimeout, errStoreIsSlow)
	defer cancel()
	for wait := firstPoll; ctx.Err() == nil; wait = min(2*wait, slowestPoll) {
		entry, err := e.store.Claim(ctx, c)
		e.noteEvictions(entry)
		switch {
		case err != nil:
			return nil, e.valueNotKept(ctx, err)
		case entry.Granted, entry.Result != nil:
			return entry.Result, nil
		}
		clock.Sleep(ctx, wait) // PostgreSQL answers like this while another run's statement has the row.
	}
	return nil, e.valueNotKept(ctx, ctx.Err())
}

var errStoreIsSlow = errors.New("the store did not answer in time")

// valueNotKept blames the store, unless it was the caller of Remember who stopped waiting.
func (e *execution) valueNotKept(ctx context.Context, cause error) error {
	if ctx.Err() != nil && !errors.Is(context.Cause(ctx), errStoreIsSlow) {
		return status.FromContextError(ctx.Err()).Err()
	}
	e.note(OutcomeSaveFailed, fmt.Errorf("a value for Remember: %w", cause))
	return errValueNotKept
}

// valueRetention outlasts the request's own record, whose retention starts again with each run and at its end. Callers
// stop resubmitting within one retention, so the last run begins by then.
func (e *execution) valueRetention() time.Duration {
	running := e.detach
	if deadline, ok := e.run.Deadline(); ok {
		running = max(running, time.Until(deadline))
	}
	return clock.Add(clock.Add(e.retention, e.retention), running)
}
