package rig

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/metadata"
)

// Bubble runs a subtest on the virtual clock. The bubble fails it if a goroutine is left behind.
func Bubble(t *testing.T, name string, test func(t *testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// Within returns a context that ends after d, or with the test.
func Within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// AsRetry returns a context whose calls tell the server that they are retries.
func AsRetry(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "grpc-previous-rpc-attempts", "1")
}
