package fault

import (
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A Silence is the error of a stream that has run out its IdleTimeout, which is its value.
type Silence time.Duration

func (s Silence) Error() string { return s.GRPCStatus().Err().Error() }

// GRPCStatus is DeadlineExceeded.
func (s Silence) GRPCStatus() *status.Status {
	return status.Newf(codes.DeadlineExceeded, "the stream was silent for its IdleTimeout of %v", time.Duration(s))
}

// IsSilence reports whether err holds a Silence.
func IsSilence(err error) bool {
	_, ok := errors.AsType[Silence](err)
	return ok
}
