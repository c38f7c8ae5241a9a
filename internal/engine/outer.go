package engine

import (
	"bytes"
	"reflect"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/health/replica"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
	"github.com/retrybudget/retrybudget/policy"
)

// This file makes the calls of an SDK's retry loop into the attempts of one operation. Such a loop sends the
// same request object again, which is how it is recognised.

// maxRefusals is how often a loop is told the real error before it gets one that it will not retry. A few loops
// go on until their deadline, and would never end without one.
const maxRefusals = 10

// An operation is what the calls of one outer loop have done so far. It does not change once it is stored.
type operation struct {
	// origin is shared by all the versions of one operation.
	*origin

	// failure is for the next call's policy.Request.After, but for the hint, which ends at hintEnd.
	failure           policy.Failure
	failedAt, hintEnd time.Time
	// refused counts the calls since then that were told to stop without being sent.
	refused int
	// mayRepeat says that the last call which was not sent was held back for a reason other than Safety, such as
	// a stop signal or an empty allowance. So sending it would repeat no write.
	mayRepeat bool
	// shared says that several loops are sending the object at once.
	shared bool
	// ends is when the operation is forgotten, unless another call puts that off.
	ends time.Time

	// These are the Driver's fields of the same names.
	key          string
	keyHazard    layer.Hazard
	maybeSent    bool
	unrepeatable bool
	exposure     exposure
	// tried is replica.Directions.Tried for the next attempt.
	tried []string
}

// An origin is what the first call of an operation asked for. It tells a retry from a request object that is
// used again for something else.
type origin struct {
	fingerprint []byte
	keys        keyRequest
}

func (o *origin) equal(other *origin) bool {
	return o.keys == other.keys && bytes.Equal(o.fingerprint, other.fingerprint)
}

// outerCall is a call's part in an operation. It is unused unless the Client has Outer.
type outerCall struct {
	// operation is that of the calls before this one, or nil.
	operation *operation
	// around is the Run that the loop is in.
	around *layer.Run
	// sent counts the call's own attempts. last holds what their failures said.
	sent int
	last struct{ overloaded, dropped, stop, unrepeatable bool }
}

// joinOperation looks for the operation that the call repeats, and takes over its state.
func joinOperation[T Target](c *Driver, target T, around *layer.Run, req *Request, now time.Time) {
	c.around = around
	op := c.client.Outer.find(placeOf(c, target), now)
	if op == nil || !op.equal(&origin{target.Fingerprint(), c.askedKeys}) {
		return
	}
	c.operation, c.maybeSent, c.unrepeatable, c.exposure = op, op.maybeSent, op.unrepeatable, op.exposure
	c.lastRoute = &replica.Route{Directions: replica.Directions{Tried: op.tried}}
	// A key that never left the client need not be kept, and a derived one has been given back.
	if op.maybeSent {
		c.key, c.keyHazard = op.key, op.keyHazard
	}
	if !op.startsAfresh(now) {
		req.After = op.after(now)
	}
}

// startsAfresh reports whether the next call is sent as a first attempt, which needs nobody's leave. It still
// has the operation's key.
func (op *operation) startsAfresh(now time.Time) bool {
	// A call that comes back with a new credential is no retry: the server did nothing, and is not failing.
	if status.Code(op.failure.Err) == codes.Unauthenticated && !op.failure.Unrepeatable {
		return true
	}
	// The object may be a heartbeat's, which one failure must not hold back for ever.
	return !op.guardsWrite() && now.Sub(op.failedAt) > operationLife && !now.Before(op.hintEnd)
}

// guardsWrite reports whether sending the request again could repeat a write, even with the same key.
func (op *operation) guardsWrite() bool {
	return !op.mayRepeat || op.unrepeatable || op.failure.Unrepeatable
}

func placeOf[T Target](c *Driver, target T) place {
	return place{reflect.ValueOf(target.Message()), c.around, c.method, target.Address()}
}

// after returns the failure as it stands now.
func (op *operation) after(now time.Time) *policy.Failure {
	f := op.failure
	f.Pushback.Hint = max(op.hintEnd.Sub(now), 0)
	if op.refused >= maxRefusals {
		f.Err = finalError{f.Err}
	}
	return &f
}

// noteForOperation takes in the result of an attempt that failed.
func (c *Driver) noteForOperation(r *Result) {
	c.sent++
	c.last.overloaded, c.last.dropped = r.Overloaded, r.Dropped
	c.last.stop = c.last.stop || r.Pushback.Stop
	c.last.unrepeatable = c.last.unrepeatable || r.Unrepeatable
}

// rememberOperation stores the operation of a call that ended with err, or forgets one that is over.
// gaveUp is the policy.Error in err, or nil.
func rememberOperation[T Target](c *Driver, target T, err error, gaveUp *policy.Error) {
	code := fault.Status(err).Code()
	if err == nil || gaveUp == nil && wire.IsFinal(code) && code != codes.Unauthenticated {
		if c.operation != nil {
			c.client.Outer.forget(placeOf(c, target), c.operation.origin)
		}
		return
	}

	var op operation
	if c.operation != nil {
		op = *c.operation
	} else {
		op.origin = &origin{target.Fingerprint(), c.askedKeys}
	}
	now := time.Now()
	switch {
	case c.sent > 0, c.operation == nil:
		op.takeOver(c, err, gaveUp, now)
	case gaveUp != nil:
		op.mayRepeat = gaveUp.Reason != policy.ReasonUnsafe
		if gaveUp.Decision == policy.Stop {
			op.refused++
		}
	}
	c.client.Outer.keep(placeOf(c, target), now, func(stored *operation) *operation {
		next := op
		if stored != nil && c.budget.Safety != policy.Idempotent {
			next.meet(stored)
		}
		next.setEnd(now)
		return &next
	})
}

// setEnd decides how long to remember the operation after a call that has failed or been refused.
//
// Each call renews it, so that a loop with a long back-off cannot outlast it and repeat a write. But a loop ends
// when it gets a finalError. Whatever sends the object after that is taken for a heartbeat, whose calls are new
// operations, and which would be refused for ever if they renewed this one. For example, a heartbeat that fails
// at 0 s and beats every 10 s gets its first finalError at 110 s, and is sent again at 130 s.
func (op *operation) setEnd(now time.Time) {
	switch {
	case op.refused <= maxRefusals, !op.guardsWrite():
		// An operation that guards no write need not end, since startsAfresh lets its calls through.
		op.ends = now.Add(operationLife)
	case !op.shared:
		op.ends = op.failedAt.Add(operationLife)
	case op.refused == maxRefusals+1:
		// Only one of the loops has had its finalError. The others need time to come back for theirs.
		op.ends = now.Add(operationLife)
	}
}

// meet takes in the operation that is stored for the same object. If that is another one, two loops are sending
// one object at once. Nobody can tell whose retry comes next, and so which key it needs, so neither gets one.
func (op *operation) meet(stored *operation) {
	if stored.origin != op.origin && stored.equal(op.origin) && (stored.maybeSent || op.maybeSent) {
		op.maybeSent, op.failure.Unrepeatable, op.shared = true, true, true
		op.origin = new(*op.origin) // Neither loop's success may end it now.
	}
}

// takeOver makes op say how call c has failed.
func (op *operation) takeOver(c *Driver, err error, gaveUp *policy.Error, now time.Time) {
	f := policy.Failure{Overloaded: c.last.overloaded, Dropped: c.last.dropped, Unrepeatable: c.last.unrepeatable}
	f.Pushback.Stop = c.last.stop
	f.Err, f.NeverSent, f.Deduplicated = err, !c.maybeSent, c.deduplicated()
	f.Pushback.Spent = op.failure.Pushback.Spent + c.sent
	if gaveUp != nil {
		f.Err, op.hintEnd = gaveUp.Err, now.Add(gaveUp.RetryAfter)
		f.Pushback.Hinted = gaveUp.RetryAfter > 0
		f.Pushback.Stop = f.Pushback.Stop || gaveUp.Reason == policy.ReasonServerStop
	}
	op.failure, op.failedAt, op.refused, op.key, op.keyHazard = f, now, 0, c.key, c.keyHazard
	op.maybeSent, op.unrepeatable, op.exposure, op.mayRepeat = c.maybeSent, c.unrepeatable, c.exposure, false
	if c.lastRoute != nil {
		op.tried = c.lastRoute.TriedSoFar()
	}
}

// A finalError hides the code of the error inside behind Unknown, which SDKs do not retry by default.
type finalError struct{ error }

func (e finalError) Unwrap() error { return e.error }

func (e finalError) GRPCStatus() *status.Status { return status.New(codes.Unknown, e.Error()) }
