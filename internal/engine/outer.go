package engine

import (
	"bytes"
	"reflect"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/engine/fault"
	"github.com/retrybudget/retrybudget/internal/engine/keys"
	"github.com/retrybudget/retrybudget/internal/engine/layer"
	"github.com/retrybudget/retrybudget/internal/engine/replica"
	"github.com/retrybudget/retrybudget/internal/engine/wire"
	"github.com/retrybudget/retrybudget/policy"
)

// This file makes the calls of an SDK's retry loop into the attempts of one operation. Such a loop sends the
// same request object again, which is how it is recognised.

// maxRefusals is how often a loop is told the real error before it gets one that it will not retry. A few loops
// go on until their deadline, and would never end without one.
const maxRefusals = 10

// An operation is what the calls of one outer loop have done so far. It does not change once it is stored.
type operation struct {
	// These tell a retry from a request object that is used again for something else.
	fingerprint []byte
	choice      keys.Choice
	headerKeys  []string

	// failure is for the next call's policy.Request.After, but for the hint, which ends at hintEnd.
	failure policy.Failure
	hintEnd time.Time
	// refused counts the calls that were told to stop without being sent.
	refused int

	// These are the Call's fields of the same names.
	key          string
	keyHazard    layer.Hazard
	maybeSent    bool
	unrepeatable bool
	exposure     exposure
	// tried is replica.Directions.Tried for the next attempt.
	tried []string
}

// outerCall is a call's part in an operation. It is unused unless the Client has Outer.
type outerCall struct {
	// operation is that of the calls before this one, or nil.
	operation *operation
	// around is the Run that the loop is in, and choice and headerKeys are what the call asked for.
	around     *layer.Run
	choice     keys.Choice
	headerKeys []string
	// sent counts the call's own attempts. last holds what their failures said.
	sent int
	last policy.Failure
}

// joinOperation looks for the operation that the call repeats, and takes over its state.
func joinOperation[T Target](c *Call, target T, around *layer.Run, req *Request, now time.Time) {
	c.around, c.choice, c.headerKeys = around, req.KeyChoice, slices.Clone(req.HeaderKeys)
	op := c.client.Outer.find(reflect.ValueOf(target.Message()), around, c.method, now)
	if op == nil || op.choice != req.KeyChoice || !slices.Equal(op.headerKeys, req.HeaderKeys) || !bytes.Equal(op.fingerprint, target.Fingerprint()) {
		return
	}
	c.operation, c.maybeSent, c.unrepeatable, c.exposure = op, op.maybeSent, op.unrepeatable, op.exposure
	c.lastRoute = &replica.Route{Directions: replica.Directions{Tried: op.tried}}
	// A key that never left the client need not be kept, and a derived one has been given back.
	if op.maybeSent {
		c.key, c.keyHazard = op.key, op.keyHazard
	}
	// A call that comes back with a new credential is no retry: the server did nothing, and is not failing.
	if status.Code(op.failure.Err) != codes.Unauthenticated {
		after := op.failure
		after.Pushback.Hint = max(op.hintEnd.Sub(now), 0)
		req.After = &after
	}
}

// noteForOperation takes in the result of an attempt that failed.
func (c *Call) noteForOperation(r *Result) {
	c.sent++
	c.last.Overloaded, c.last.Dropped = r.Overloaded, r.Dropped
	c.last.Pushback.Stop = c.last.Pushback.Stop || r.Pushback.Stop
	c.last.Unrepeatable = c.last.Unrepeatable || r.Unrepeatable
}

// rememberOperation stores the operation of a call that ended with err, or forgets one that is over.
// gaveUp is the policy.Error in err, or nil.
func rememberOperation[T Target](c *Call, target T, err error, gaveUp *policy.Error) {
	request, code, now := reflect.ValueOf(target.Message()), fault.Status(err).Code(), time.Now()
	if err == nil || gaveUp == nil && wire.IsFinal(code) && code != codes.Unauthenticated {
		if c.operation != nil {
			c.client.Outer.forget(request, c.around, c.method)
		}
		return
	}

	var op operation
	if c.operation != nil {
		op = *c.operation
	} else {
		op.fingerprint, op.choice, op.headerKeys = target.Fingerprint(), c.choice, c.headerKeys
	}
	if c.sent == 0 && c.operation != nil {
		if gaveUp != nil && gaveUp.Decision == policy.Stop {
			op.noteRefusal()
		}
		// A read's object may be a poller's, which must not be refused for ever. A write must be, while its loop lasts.
		c.client.Outer.keep(request, c.around, c.method, &op, c.budget.Safety != policy.Idempotent, now)
		return
	}

	f := c.last
	f.Err, f.NeverSent, f.Deduplicated = err, !c.maybeSent, c.deduplicated()
	f.Pushback.Spent = op.failure.Pushback.Spent + c.sent
	if gaveUp != nil {
		f.Err, op.hintEnd = gaveUp.Err, now.Add(gaveUp.RetryAfter)
		f.Pushback.Hinted = gaveUp.RetryAfter > 0
		f.Pushback.Stop = f.Pushback.Stop || gaveUp.Reason == policy.ReasonServerStop
	}
	op.failure, op.key, op.keyHazard = f, c.key, c.keyHazard
	op.maybeSent, op.unrepeatable, op.exposure = c.maybeSent, c.unrepeatable, c.exposure
	if c.lastRoute != nil {
		op.tried = c.lastRoute.TriedSoFar()
	}
	c.client.Outer.keep(request, c.around, c.method, &op, true, now)
}

func (op *operation) noteRefusal() {
	if op.refused++; op.refused == maxRefusals {
		op.failure.Err = finalError{op.failure.Err}
	}
}

// A finalError hides the code of the error inside behind Unknown, which SDKs do not retry by default.
type finalError struct{ error }

func (e finalError) Unwrap() error { return e.error }

func (e finalError) GRPCStatus() *status.Status { return status.New(codes.Unknown, e.Error()) }
