package policy

import (
	"time"

	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
)

// Permanent wraps err to say that it is not worth retrying. [Do] stops on it, and when a handler returns
// it, interceptor.NewServer tells the client not to retry. The text, the gRPC status and errors.Is
// are unchanged, and nil stays nil.
func Permanent(err error) error { return classified(err, wire.Pushback{Stop: true}) }

// Temporary wraps err to say that [Do] should retry it. A handler that returns it answers with err's own
// gRPC status, or with Unavailable if it has none. Nil stays nil.
func Temporary(err error) error { return classified(err, wire.Pushback{}) }

// RetryAfter is [Temporary] with a shortest wait. A handler's answer carries the wait as
// google.rpc.RetryInfo and, under interceptor.NewServer, as gRPC pushback too.
func RetryAfter(err error, wait time.Duration) error { return classified(err, wire.After(wait)) }

func classified(err error, pushback wire.Pushback) error {
	if err == nil {
		return nil
	}
	return &fault.Classified{Err: err, Pushback: pushback}
}
