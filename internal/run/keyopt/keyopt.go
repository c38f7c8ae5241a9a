// Package keyopt is the call option that package idempotency makes and package interceptor reads.
package keyopt

import (
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/internal/run/keys"
)

// An Option carries a caller's choice of key.
type Option struct {
	grpc.EmptyCallOption
	Choice keys.Choice
}
