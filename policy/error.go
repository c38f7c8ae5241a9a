package policy

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
)

// An Error is a retryable failure that was not retried further. status.Code and status.FromError
// see the last attempt's status through it.
type Error struct {
	// Decision is Stop if no more should be tried, and Escalate if the budget ran out.
	Decision Decision
	Reason   Reason
	// Attempts is how many were made. Those that the allowance skipped do not count, nor do the tries to connect
	// during a pause or for long-lived work. If it is zero, the call was never sent.
	Attempts int
	// RetryAfter is what remains of the server's hint, or zero. It is as long as the server said:
	// bound it before you sleep on it.
	RetryAfter time.Duration
	// Err is the last attempt's error. If there was no attempt, it is the last that another call got from the dependency.
	Err error

	// earlier is the last real cause, if Err is only a timeout.
	earlier error
	// interrupted is the context's error, if that ended a wait.
	interrupted error
	// cause is why the call was cancelled, if the caller said.
	cause error
	// pushback is what the call says to a retry loop around it.
	pushback wire.Pushback
	// timedOut says that the last attempt ran out of time, and neverSent that the call only failed to connect.
	timedOut, neverSent bool
	// stalled says that a stalled server turned the last attempt away.
	stalled bool
}

func (e *Error) Error() string {
	noun := "attempts"
	if e.Attempts == 1 {
		noun = "attempt"
	}
	text := fmt.Sprintf("%s (%s) after %d %s: ", e.Decision, e.Reason, e.Attempts, noun)
	waiting := " while waiting to retry: "
	if e.Attempts == 0 {
		text, waiting = fmt.Sprintf("%s (%s), never sent: ", e.Decision, e.Reason), " while the dependency was down: "
	}
	if e.interrupted != nil {
		text += e.interrupted.Error() + waiting
	}
	text += fmt.Sprint(e.Err)
	if e.earlier != nil {
		text += "; before that: " + e.earlier.Error()
	}
	if e.cause != nil {
		text += "; cancelled because: " + e.cause.Error()
	}
	return text
}

// Unwrap returns Err. It is joined with the context's error if that ended a wait, with the
// [context.Cause] of a context that has ended, and with the earlier failure if Err is only a timeout.
func (e *Error) Unwrap() error {
	if e.earlier == nil && e.interrupted == nil && e.cause == nil {
		return e.Err
	}
	return errors.Join(e.Err, e.interrupted, e.cause, e.earlier)
}

// GRPCStatus returns the last attempt's status, with the context's code if that ended a wait. A failure
// that has no status, such as an HTTP 503, is Unavailable: a handler that returns it may be run again.
func (e *Error) GRPCStatus() *status.Status {
	if e.Err == nil {
		return status.New(codes.Unknown, e.Error())
	}
	st := fault.RetryableStatus(e.Err)
	if e.interrupted == nil {
		return st
	}
	p := st.Proto()
	p.Code = status.FromContextError(e.interrupted).Proto().GetCode()
	return status.FromProto(p)
}

// causeOf returns the cause that ctx ended with, or nil if that says no more than its error.
func causeOf(ctx context.Context) error {
	if cause := context.Cause(ctx); cause != context.Canceled && cause != context.DeadlineExceeded { //nolint:errorlint // a cause that wraps these says more
		return cause
	}
	return nil
}
