package engine

import (
	"net"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/health/replica"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
	"github.com/retrybudget/retrybudget/policy"
)

// A Transport makes the attempts of one call that has a single request and a single answer.
type Transport[A Attempt] interface {
	// NewAttempt prepares an attempt that ends by the plan's deadline.
	NewAttempt(Plan) A
	// Send makes the attempt, and returns when it has ended. A hedged call runs several at once.
	Send(A) Result
	// Wait sits out a Wait step. It returns early if the step's Wake or the call's context ends, and returns an
	// error only if no further attempt can succeed.
	Wait(policy.Step) error
}

// An Attempt is a transport's own record of one attempt.
type Attempt interface {
	// Cancel makes Send return soon.
	Cancel()
	// Route returns the Route that a balancer finds in the attempt's context.
	Route() *replica.Route
}

// Retry runs a call one attempt at a time, on the caller's goroutine. It returns the last attempt, which is
// the zero A if the call ended in a pause, and the call's error.
func Retry[A Attempt, T Transport[A]](c *Driver, t T, now time.Time) (last A, err error) {
	defer c.Release()
	for step := c.Next(now); ; {
		switch step.Action {
		case policy.Send:
			last = t.NewAttempt(c.Plan(step))
			last.Route().Attempt = last
			c.Steer(last.Route(), step, now)
			result := t.Send(last)
			step = c.Report(step, last.Route(), result, clock.NowAfter(now))
		case policy.Wait:
			err := t.Wait(step)
			now = time.Now()
			step = c.AfterWait(err, now)
		case policy.Done:
			return last, step.Err
		}
	}
}

var errMoved = status.Error(codes.DeadlineExceeded, "the replica answered nothing while others did, so the attempt was given up")

// A Result is how an attempt ended.
type Result struct {
	// Failure has a nil Err if the attempt succeeded. The transport fills in what only it can see. Pushback,
	// Unanswered, Deduplicated, Collectable and Unrepeatable are left to the engine.
	policy.Failure
	// Header and Trailer are the answer's, with their names in lower case.
	Header, Trailer metadata.MD
	// Peer is the server that the attempt went to, or nil.
	Peer net.Addr
	// InnerAttempts is how many attempts another layer made inside this one, or 0.
	InnerAttempts int
	// Unprocessed says that the server refused the request before it had any effect.
	Unprocessed bool
}

// unanswered reports whether a failure was made by the client or the network.
func (r *Result) unanswered() bool {
	return len(r.Header) == 0 && len(r.Trailer) == 0 && !fault.IsFinal(r.Err) && fault.HTTPStatus(r.Err) == 0
}

// Report takes the result of the attempt that a Send step asked for, and returns the next step.
// route is that attempt's.
func (c *Driver) Report(sent policy.Step, route *replica.Route, r Result, now time.Time) policy.Step {
	next, reading := c.judge(sent, route, &r, now)
	steered := route.End(reading)
	if r.Peer != nil {
		c.client.noteBalancer(steered)
	}
	if steered {
		c.AnnounceChanges(route)
	}
	return next
}

func (c *Driver) judge(sent policy.Step, route *replica.Route, r *Result, now time.Time) (policy.Step, health.Reading) {
	if sent.Peer = r.Peer; !r.NeverSent {
		c.learnFromAnswer(route, r, now)
	}
	if c.machine != nil {
		inPolicy.Notes(c.machine).Store = storeOf(r)
	}
	if r.Err == nil {
		return c.succeed(&sent, now), health.Succeeded
	}
	r.Pushback = policy.ReadPushback(now, r.Header, r.Trailer)
	r.Pushback.Spent = max(r.Pushback.Spent, r.InnerAttempts)
	r.Deduplicated, r.Collectable, r.Unrepeatable = c.deduplicated(), c.collectable(), route.PinLost()
	r.Unanswered = r.unanswered()
	if c.mayHaveMissedStop(r) {
		// This ends the call, and also keeps the handler or the Do around it from being run again.
		r.Unrepeatable, c.unrepeatable = true, true
	}
	c.noteForOperation(r)
	report := &health.Report{Err: r.Err, Stalled: wire.IsStallRefusal(r.Trailer), Acknowledged: c.acknowledged(), Unprocessed: r.Unprocessed}
	// An answer that came just before the move stands.
	if report.Moved = route.Moved() && status.Code(r.Err) == codes.Canceled; report.Moved {
		report.Err = errMoved
	}
	r.Err = report
	next := c.fail(sent, r.Failure, now)
	c.warnIfUnconfirmed(next.Err)
	return next, report.Reading
}
