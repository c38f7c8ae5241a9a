package idempotency

import (
	"context"

	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/run/keyopt"
	"github.com/retrybudget/retrybudget/internal/run/keys"
)

// Key sends key as the call's idempotency key, in place of any in the outgoing metadata. Use it when
// the operation has a name of its own, so that a resubmission hours later is still recognised.
// A key has 1 to 255 printable ASCII characters, with no space at either end; any other fails the call
// with InvalidArgument before anything is sent.
//
// Like the other call options here, it is read by package interceptor and does nothing without it.
func Key(key string) grpc.CallOption { return choose(keys.Given, key) }

// FreshKey gives the call a random key where one would be derived. It is for a call that must be made
// anew when the same work is submitted again: a poll, or a step that was compensated. Since a rerun
// would repeat it, a handler or a Do that fails after it is not run again.
func FreshKey() grpc.CallOption { return choose(keys.Fresh, "") }

// Step derives the call's key from name instead of from its request. Use it for a request that differs from run to
// run, say by a timestamp; the server's fingerprint must then leave that field out. Also give different steps to
// equal requests that are different writes, such as those that go to different servers or differ only in their
// metadata. Where no key is derived, Step changes nothing.
func Step(name string) grpc.CallOption { return choose(keys.Step, name) }

// StepKey is [Step] for a write that carries its key in another way: in the
// parameters of a vendor's SDK, or in the Idempotency-Key of an HTTP request whose body differs from run to run.
// Each run of a policy.Do gets the same key for the same name, and so does each run of a handler whose
// writes have derived keys. Asking again in one run is a further write, and gives another key.
//
// Anywhere else the key is random, and a handler that fails after asking for it tells its caller not to retry.
func StepKey(ctx context.Context, name string) (string, error) { return engine.StepKey(ctx, name) }

func choose(mode keys.Mode, value string) grpc.CallOption {
	return keyopt.Option{Choice: keys.Choice{Mode: mode, Value: value}}
}

// KeyFromContext returns the key in the metadata of the request being served, or "" if it has none.
// A bad or repeated key is an InvalidArgument error, fit to return from the handler.
func KeyFromContext(ctx context.Context) (string, error) { return keys.Inbound(ctx) }
