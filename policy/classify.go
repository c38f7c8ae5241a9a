package policy

import (
	"context"
	"errors"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/wire/fault"
)

var defaultRetryOn = []codes.Code{codes.Unavailable, codes.ResourceExhausted, codes.DeadlineExceeded}

// sizeTexts are grpc-go's words for its size limits; nothing else tells them from overload.
var sizeTexts = []string{"message larger than max", "after decompression larger than max", "grpc: message too large"}

func (b Budget) retryOn() []codes.Code {
	if b.RetryOn == nil {
		return defaultRetryOn
	}
	return b.RetryOn
}

// Retryable is the classification table: it reports whether another attempt could end differently.
// It goes by, in this order:
//   - [Temporary], [RetryAfter] or [Permanent], if one of them wraps err;
//   - a gRPC status, by RetryOn, except that a message over a size limit is never retryable, and that
//     under ExhaustedNeedsHint, ResourceExhausted is only if err holds a hint;
//   - an HTTP status from [HTTPError], or from any error with the method HTTPStatusCode() int,
//     by RetryStatuses, if it is 400 or more;
//   - a network error: a reset, a refusal, a timeout, an unexpected EOF, a temporary DNS failure, or an
//     HTTP/2 stream that was reset or lost to a GOAWAY.
//
// Whether a retry then happens also depends on safety, pushback, time and the allowance.
func (b Budget) Retryable(err error) bool {
	f := Failure{Err: err}.normalized()
	return b.retryable(&f, false)
}

// Retryable reports whether r takes f for retryable on a call of method. That is [Budget.Retryable], with
// the hints in f and the function from [WithClassifier]. It is for code that must know before it reports f.
func (r *Retrier) Retryable(ctx context.Context, method string, f Failure) bool {
	f = f.normalized()
	return r.retryable(r.lookup(ctx, method), &f, false)
}

// retryable is the one classifier. outOfTime says that the attempt ran out of time.
func (r *Retrier) retryable(b *Budget, f *Failure, outOfTime bool) bool {
	retryable := b.retryable(f, outOfTime)
	if r.classifier != nil {
		return r.classifier(f.Err, retryable)
	}
	return retryable
}

func (b *Budget) retryable(f *Failure, outOfTime bool) bool {
	if given, ok := fault.Classification(f.Err); ok {
		return !given.Stop
	}
	if outOfTime && !tooLarge(f.Err) {
		return true
	}
	err := unwrapOwn(f.Err)
	if st, ok := status.FromError(err); ok {
		lacksHint := b.ExhaustedNeedsHint && st.Code() == codes.ResourceExhausted && !f.allPushback().Hinted
		return slices.Contains(b.retryOn(), st.Code()) && !tooLarge(err) && !lacksHint
	}
	if code := fault.HTTPStatus(err); code != 0 {
		return b.retryableHTTP(code)
	}
	return retryableNetwork(err)
}

// overloaded reports whether a retryable error may come of too much load. Only a plain "not available just
// now" is known not to.
func overloaded(err error) bool {
	err = unwrapOwn(err)
	if st, ok := status.FromError(err); ok {
		return st.Code() != codes.Unavailable
	}
	if code := fault.HTTPStatus(err); code != 0 {
		return overloadedHTTP(code)
	}
	return timeout(err)
}

// unwrapOwn looks through this package's own wrappers, which give a gRPC status to errors that had none.
func unwrapOwn(err error) error {
	for {
		if e, ok := errors.AsType[*Error](err); ok && e.Err != nil {
			err = e.Err
		} else if m, ok := errors.AsType[*fault.Classified](err); ok {
			err = m.Err
		} else {
			return err
		}
	}
}

func tooLarge(err error) bool {
	st := status.Convert(err)
	return st.Code() == codes.ResourceExhausted &&
		slices.ContainsFunc(sizeTexts, func(text string) bool { return strings.Contains(st.Message(), text) })
}
