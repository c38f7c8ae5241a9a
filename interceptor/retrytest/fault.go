package retrytest

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/wire"
)

// A Fault is what happens to one arrival. The zero value lets the handler answer.
type Fault struct {
	delay    time.Duration
	code     codes.Code
	pushback string
	// lose runs the handler and drops its answer.
	lose bool
}

// Pass lets the handler answer.
func Pass() Fault { return Fault{} }

// Fail answers with code. The handler does not run.
func Fail(code codes.Code) Fault { return Fault{code: code} }

// Hang gives no answer until the caller leaves. The handler does not run.
func Hang() Fault { return Fault{delay: clock.Never} }

// PushBack answers Unavailable with gRPC pushback: wait this long, or for a negative wait, do not retry.
func PushBack(wait time.Duration) Fault {
	if wait < 0 {
		return Fault{code: codes.Unavailable, pushback: wire.DoNotRetry}
	}
	return Fault{code: codes.Unavailable, pushback: wire.FormatHint(wait)}
}

// LoseReply runs the handler, drops the messages that it sends, and answers Unavailable.
// Headers and trailers still get through.
func LoseReply() Fault { return Fault{code: codes.Unavailable, lose: true} }

// RunThenHang runs the handler, drops the messages that it sends, and gives no answer until the caller leaves.
// It is a write that took effect although the attempt timed out.
func RunThenHang() Fault { return Fault{lose: true} }

// After returns f, begun only after delay. Pass().After(d) is a slow answer.
func (f Fault) After(delay time.Duration) Fault {
	f.delay = clock.Add(f.delay, max(delay, 0))
	return f
}

func (f Fault) apply(ctx context.Context, handler func() error) error {
	if f.delay > 0 {
		if clock.Sleep(ctx, f.delay); ctx.Err() != nil {
			return status.FromContextError(ctx.Err()).Err()
		}
	}
	switch {
	case f.code == codes.OK && f.lose:
		_ = handler() // its result is what gets lost
		<-ctx.Done()
		return status.FromContextError(ctx.Err()).Err()
	case f.code == codes.OK:
		return handler()
	case f.lose:
		_ = handler() // its result is what gets lost
		return status.Error(f.code, "retrytest: the reply was lost")
	case f.pushback != "":
		_ = grpc.SetTrailer(ctx, metadata.Pairs(wire.PushbackMs, f.pushback)) // fails only if the caller has gone
	}
	return status.Error(f.code, "retrytest: injected fault")
}
