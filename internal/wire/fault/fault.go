// Package fault holds the error types that several packages must recognise, and that users need not name.
package fault

import (
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/wire"
)

// A Classified error carries its author's word on retrying. policy.Permanent, Temporary and RetryAfter make one.
type Classified struct {
	Err error
	// Pushback has Stop for a permanent error. Any other is retryable.
	Pushback wire.Pushback
}

func (c *Classified) Error() string { return c.Err.Error() }

func (c *Classified) Unwrap() error { return c.Err }

// GRPCStatus keeps the status of the error inside, so that a handler can return c.
func (c *Classified) GRPCStatus() *status.Status {
	if c.Pushback.Stop {
		return Status(c.Err)
	}
	st := RetryableStatus(c.Err)
	if c.Pushback.Hinted {
		st = wire.WithRetryInfo(st, c.Pushback.Hint)
	}
	return st
}

// Classification returns what the outermost Classified in err says, and whether there is one.
func Classification(err error) (wire.Pushback, bool) {
	if c, ok := errors.AsType[*Classified](err); ok {
		return c.Pushback, true
	}
	return wire.Pushback{}, false
}

// Status returns the status that a gRPC server would send for err.
func Status(err error) *status.Status {
	if st, ok := status.FromError(err); ok {
		return st
	}
	return status.FromContextError(err)
}

// RetryableStatus is Status for an error that is known to be retryable. Where gRPC would send Unknown
// for want of a status, which no client retries, it gives Unavailable.
func RetryableStatus(err error) *status.Status {
	st := Status(err)
	if _, has := status.FromError(err); !has && st.Code() == codes.Unknown {
		return status.New(codes.Unavailable, st.Message())
	}
	return st
}
