// The race detector adds an allocation to crypto/rand.Read.
//go:build !race

package interceptor_test

import (
	"context"
	"log/slog"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// clientCall returns a call that succeeds over invoke, with the default logger.
func clientCall(t testing.TB, method string, invoke func()) func() {
	client, err := interceptor.New(policy.WebRequest())
	require.NoError(t, err)
	unary, req, reply := client.UnaryClientInterceptor(), new(testsvc.GetRequest), new(testsvc.GetResponse)
	var invoker grpc.UnaryInvoker = func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error {
		invoke()
		return nil
	}
	return func() {
		if err := unary(context.Background(), method, req, reply, nil, invoker); err != nil {
			t.Fatal(err)
		}
	}
}

// serverCall returns a request that succeeds, with the metadata and the deadline that a retry comes with.
func serverCall(t testing.TB) func() {
	server, err := interceptor.NewServer()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
	t.Cleanup(cancel)
	ctx = metadata.NewIncomingContext(ctx, metadata.Pairs(
		":authority", "shop", "content-type", "application/grpc", "user-agent", "grpc-go",
		"idempotency-key", "order-7", "grpc-previous-rpc-attempts", "1"))
	unary, info := server.UnaryServerInterceptor(), &grpc.UnaryServerInfo{FullMethod: rig.Charge}
	return func() {
		if _, err := unary(ctx, nil, info, func(context.Context, any) (any, error) { return nil, nil }); err != nil {
			t.Fatal(err)
		}
	}
}

func TestAllocations(t *testing.T) {
	assert.LessOrEqual(t, testing.AllocsPerRun(1000, clientCall(t, rig.Get, func() {})), 6.0, "Idempotent")
	assert.LessOrEqual(t, testing.AllocsPerRun(1000, clientCall(t, rig.Charge, func() {})), 11.0, "Keyed")
	assert.LessOrEqual(t, testing.AllocsPerRun(1000, serverCall(t)), 4.0, "server")
}

// servedStream stands for the one that grpc-go puts in a handler's context.
type servedStream struct {
	grpc.ServerTransportStream
	ctx context.Context
}

func (servedStream) Method() string             { return rig.Get }
func (s servedStream) Context() context.Context { return s.ctx }

func TestLookingForLoopsCostsASuccessNoAllocation(t *testing.T) {
	budget := policy.WebRequest()
	budget.BaseDelay, budget.MaxDelay = 0, 0
	client, err := interceptor.New(budget, interceptor.WithOuterRetries(), interceptor.WithLogger(slog.New(slog.DiscardHandler)))
	require.NoError(t, err)
	unary, failing, reply := client.UnaryClientInterceptor(), &testsvc.GetRequest{Id: "failing"}, new(testsvc.GetResponse)
	var invoker grpc.UnaryInvoker = func(_ context.Context, _ string, req, _ any, _ *grpc.ClientConn, _ ...grpc.CallOption) error {
		if req == failing {
			return status.Error(codes.Unavailable, "down")
		}
		return nil
	}
	allocations := func(ctx context.Context) float64 {
		req := &testsvc.GetRequest{Id: "7"}
		return testing.AllocsPerRun(1000, func() { require.NoError(t, unary(ctx, rig.Get, req, reply, nil, invoker)) })
	}
	outside := allocations(t.Context())
	handler := func(ctx context.Context, _ any) (any, error) {
		assert.InDelta(t, outside, allocations(ctx), 0)
		require.Error(t, unary(ctx, rig.Get, failing, reply, nil, invoker))
		assert.InDelta(t, outside, allocations(ctx), 0, "after another call has given up")
		return nil, nil
	}

	server, err := interceptor.NewServer()
	require.NoError(t, err)
	_, err = server.UnaryServerInterceptor()(t.Context(), failing, &grpc.UnaryServerInfo{FullMethod: rig.Get}, handler)
	require.NoError(t, err)
	_, err = handler(grpc.NewContextWithServerTransportStream(t.Context(), servedStream{ctx: t.Context()}), nil)
	require.NoError(t, err)
}

func TestACallStartsNoGoroutine(t *testing.T) {
	during := 0
	call := clientCall(t, rig.Charge, func() { during = runtime.NumGoroutine() })
	before := runtime.NumGoroutine()
	call()
	assert.LessOrEqual(t, during, before)
}

func BenchmarkSuccess(b *testing.B) {
	for _, c := range []struct {
		name string
		call func()
	}{{"Idempotent", clientCall(b, rig.Get, func() {})}, {"Keyed", clientCall(b, rig.Charge, func() {})}, {"server", serverCall(b)}} {
		b.Run(c.name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				c.call()
			}
		})
	}
}
