package policy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/engine/keys"
)

// maxCorrelationID keeps a caller's header from swelling every record.
const maxCorrelationID = 128

// A Record is one attempt and the decision that followed it. It holds no payload, key or error text.
type Record struct {
	CorrelationID string
	Dependency    string
	CallPath      CallPath
	Method        string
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

	// StatusCode is a gRPC code's name or an HTTP status. Other errors have ExceptionType, their Go type.
	StatusCode    string
	ExceptionType string
	Decision      Decision
	Reason        Reason

	// Delay is the wait that follows; Timeout is what the attempt was given, and zero for a run of Keep.
	Delay, Timeout time.Duration
	// Elapsed is the time since the call began; Total is its budget.
	Elapsed, Total time.Duration

	// Retries is how many attempts the call has made after its first, and Waited its waits together.
	Retries int
	Waited  time.Duration
	// AllowanceLevel is how full the shared allowance is, from 0 to 1.
	AllowanceLevel float64
}

// An Observer watches decisions. Any field may be nil. The functions run many at once, and for a stream not
// always on its caller's goroutine. They must neither block nor use the call that they observe.
type Observer struct {
	// OnAttempt gets the record of each attempt, as the log does.
	OnAttempt func(context.Context, Record)
	// OnCall gets each call's last record, with the decision that ended the call. That differs from
	// the last attempt's only if the call ended during a wait.
	OnCall func(context.Context, Record)
	// OnSecondLayer hears once from each interceptor.Client of each other retry layer that it meets.
	OnSecondLayer func(context.Context, SecondLayer)
	// OnReplica hears of each replica that package failover sets aside or brings back. The context is that
	// of the call which noticed.
	OnReplica func(context.Context, ReplicaChange)
	// OnDependency hears when the dependency goes down, as [Budget.MaxPause] defines it, and when it is back.
	// It does so with or without a MaxPause. The context is that of the call which noticed.
	OnDependency func(context.Context, DependencyChange)
}

// A DependencyChange is a dependency going down, or coming back.
type DependencyChange struct {
	Dependency string
	// Down is false for one that is back. DownFor is then the time since the first of its failures.
	Down    bool
	DownFor time.Duration
}

// A ReplicaChange is a replica being set aside for its failures, or being brought back.
type ReplicaChange struct {
	Dependency string
	// Peer is the replica's address, as the resolver gave it.
	Peer string
	// SetAside is false for a replica that is brought back.
	SetAside bool
}

// A SecondLayer is another retry mechanism on the same calls.
type SecondLayer struct {
	// Name is "grpc-go", "retrybudget", "go-grpc-middleware" or "inner-interceptor".
	Name       string
	Dependency string
	// Method is the call on which it was found.
	Method string
	// Advice says what is done about it, and how to remove it.
	Advice string
}

// record sends an attempt's record to the log and the observers. It does next to nothing if neither listens.
func (c *Call) record(a attempt, v verdict, err error, now time.Time) {
	logger, level := c.retrier.Logger(), c.level(v)
	logged := logger.Enabled(c.ctx, level)
	if !logged && len(c.retrier.observers) == 0 {
		return
	}
	r := c.describe(a, v, err, now)
	if logged {
		logger.LogAttrs(c.ctx, level, "retry decision", r.attrs()...)
	}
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

func (c *Call) level(v verdict) slog.Level {
	switch {
	case v.decision == Escalate && c.budget.Criticality == High:
		return slog.LevelError
	case v.decision == Escalate:
		return slog.LevelWarn
	// A stream that reached a replay limit is logged too: its caller cannot tell, and a setting would help.
	case v.decision == Retry, v.reason == ReasonBufferFull, v.reason == ReasonUncopyable:
		return slog.LevelInfo
	default:
		return slog.LevelDebug
	}
}

func (c *Call) describe(a attempt, v verdict, err error, now time.Time) Record {
	if c.correlationID == "" {
		c.correlationID = c.retrier.correlate(c.ctx)
	}
	r := Record{
		CorrelationID: c.correlationID, Dependency: c.budget.Dependency, CallPath: c.budget.CallPath, Method: c.method,
		Attempt: a.number, AttemptsLeft: max(c.limits.attempts-c.tally.used(), 0), Skipped: a.id == 0, Hedge: a.hedge,
		Decision: v.decision, Reason: v.reason,
		Delay: v.delay, Timeout: max(a.end-a.start, 0), Elapsed: now.Sub(c.start), Total: c.limits.total,
		Retries: max(c.tally.counted()-1, 0), Waited: c.waited, AllowanceLevel: c.retrier.allowance.Level(now),
	}
	if c.mode == kept {
		r.Timeout = 0
	}
	if a.peer != nil {
		r.Peer = a.peer.String()
	}
	err = unwrapOwn(err)
	if st, ok := status.FromError(err); ok {
		r.StatusCode = st.Code().String()
	} else if e, ok := errors.AsType[httpStatus](err); ok {
		r.StatusCode = strconv.Itoa(e.HTTPStatusCode())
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

func (r *Record) attrs() []slog.Attr {
	outcome := slog.String("statusCode", r.StatusCode)
	if r.StatusCode == "" {
		outcome = slog.String("exceptionType", r.ExceptionType)
	}
	attrs := []slog.Attr{
		slog.String("correlationId", r.CorrelationID),
		slog.String("dependency", r.Dependency),
		slog.String("method", r.Method),
		slog.Int("attempt", r.Attempt),
		slog.Int("attemptsLeft", r.AttemptsLeft),
		outcome,
		slog.String("decision", string(r.Decision)),
		slog.String("reason", string(r.Reason)),
		slog.Int64("delayMs", r.Delay.Milliseconds()),
		slog.Int64("timeoutMs", r.Timeout.Milliseconds()),
		slog.Int64("elapsedMs", r.Elapsed.Milliseconds()),
		slog.Int64("totalBudgetMs", r.Total.Milliseconds()),
	}
	if r.Peer != "" {
		attrs = append(attrs, slog.String("peer", r.Peer))
	}
	if r.Skipped {
		attrs = append(attrs, slog.Bool("skipped", true))
	}
	if r.Hedge {
		attrs = append(attrs, slog.Bool("hedge", true))
	}
	return attrs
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
