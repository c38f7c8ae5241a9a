package policy

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
)

// maxCorrelationID keeps a caller's header from swelling every record.
const maxCorrelationID = 128

// A Record is one attempt and the decision that followed it. It holds no payload, key or error text.
type Record struct {
	CorrelationID string
	Dependency    string
	CallPath      CallPath
	// Method is the gRPC method. For an HTTP request it is the method and the path of its rule, never the URL.
	Method string
	// Peer is the address of the server that the attempt went to, or "" if it reached none. A dependency
	// can have any number of peers, so this is no label for a metric.
	Peer string

	// Attempt counts from 1.
	Attempt      int
	AttemptsLeft int
	// Skipped says that the attempt was not sent, because the allowance had no token or the dependency stayed down.
	Skipped bool
	// Hedge says that the attempt was sent while another was running.
	Hedge bool
	// Optional says that the call was made under [Optional].
	Optional bool

	// StatusCode is a gRPC code's name or an HTTP status. Other errors have ExceptionType, their Go type.
	StatusCode    string
	ExceptionType string
	// Store is "durable" or "volatile" if the answer said that its server deduplicates the method, and otherwise "".
	Store    string
	Outcome  Outcome
	Decision Decision
	Reason   Reason

	// Delay is the wait that follows; Timeout is what the attempt was given, and zero for a run of Keep or an
	// observed call.
	Delay, Timeout time.Duration
	// Duration is how long the attempt took. For a stream, that is until its first response.
	Duration time.Duration
	// Elapsed is the time since the call began; Total is its budget.
	Elapsed, Total time.Duration

	// Retries is how many attempts the call has made after its first, and Waited its waits together.
	Retries int
	Waited  time.Duration
	// AllowanceLevel is how full the shared allowance is, from 0 to 1.
	AllowanceLevel float64
}

// record sends an attempt's record to the log and the observers. It does next to nothing if neither listens.
func (c *Call) record(a attempt, v verdict, err error, now time.Time) {
	c.log(a, v, err, now)
	if len(c.retrier.observers) == 0 {
		return
	}
	r := c.describe(a, v, err, now)
	for _, o := range c.retrier.observers {
		if o.OnAttempt != nil {
			o.OnAttempt(c.ctx, r)
		}
	}
}

func (c *Call) recordEnd(a attempt, v verdict, err error, now time.Time) {
	for _, o := range c.retrier.observers {
		if o.OnCall != nil {
			o.OnCall(c.ctx, c.describe(a, v, err, now))
		}
	}
}

// outcome judges err, which is nil or the failure that c.history holds, unless the attempt was superseded.
func (c *Call) outcome(v verdict, err error) Outcome {
	switch reading := c.history.reading; {
	case err == nil:
		return OutcomeOK
	case v.reason == ReasonSuperseded, reading == health.Abandoned, reading == health.Closed:
		return OutcomeCanceled
	case reading == health.Answered, reading == health.Erred:
		return OutcomeAnswered
	default:
		return OutcomeFailed
	}
}

func (c *Call) describe(a attempt, v verdict, err error, now time.Time) Record {
	if c.correlationID == "" {
		c.correlationID = c.retrier.correlate(c.ctx)
	}
	r := Record{
		CorrelationID: c.correlationID, Dependency: c.budget.Dependency, CallPath: c.budget.CallPath, Method: c.method,
		Attempt: a.number, AttemptsLeft: max(c.limits.attempts-c.tally.used(), 0), Skipped: a.id == 0, Hedge: a.hedge,
		Outcome: c.outcome(v, err), Decision: v.decision, Reason: v.reason,
		Duration: a.took, Store: c.notes.Store, Optional: c.run.Optional(),
		Delay: v.delay, Timeout: max(a.end-a.start, 0), Elapsed: now.Sub(c.start), Total: c.limits.total,
		Retries: max(c.tally.counted()-1, 0), Waited: c.waited, AllowanceLevel: c.retrier.allowance.Level(now),
	}
	if c.mode == kept || c.budget.Observe {
		r.Timeout = 0
	}
	if c.retrier.retriesOff() || c.budget.Observe {
		r.AttemptsLeft = 0
	}
	if a.peer != nil {
		r.Peer = a.peer.String()
	}
	err = unwrapOwn(err)
	if st, ok := status.FromError(err); ok {
		r.StatusCode = st.Code().String()
	} else if code := fault.HTTPStatus(err); code != 0 {
		r.StatusCode = strconv.Itoa(code)
	} else {
		r.ExceptionType = exceptionType(err)
	}
	return r
}

// exceptionType looks through fmt.Errorf's wrapper, whose type says nothing.
func exceptionType(err error) string {
	name := fmt.Sprintf("%T", err)
	if name == "*fmt.wrapError" {
		return exceptionType(errors.Unwrap(err))
	}
	return name
}

func (r *Retrier) correlate(ctx context.Context) string {
	if r.correlationID != nil {
		if id := r.correlationID(ctx); id != "" {
			return id
		}
	}
	for _, name := range []string{"x-correlation-id", "x-request-id"} {
		for _, id := range append(metadata.ValueFromOutgoingContext(ctx, name), metadata.ValueFromIncomingContext(ctx, name)...) {
			if id != "" {
				return id[:min(len(id), maxCorrelationID)]
			}
		}
	}
	return keys.New()
}
