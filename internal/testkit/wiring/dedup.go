package wiring

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/idempotency"
)

// Deduplicating returns the options of a server that deduplicates one tenant's writes in store.
func Deduplicating(t testing.TB, store idempotency.Store) []grpc.ServerOption {
	t.Helper()
	once, err := idempotency.UnaryServerInterceptor(store, idempotency.OneTenant)
	require.NoError(t, err)
	return []grpc.ServerOption{grpc.ChainUnaryInterceptor(once)}
}
