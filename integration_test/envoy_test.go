package integration_test

import (
	"context"
	"strconv"
	"testing"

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

// mockEnvoy retries as Envoy's documentation says that it does under Istio's default policy: twice, on
// Unavailable in an answer that is only trailers, unless that has x-envoy-ratelimited. It ignores gRPC pushback.
func mockEnvoy(t *testing.T, upstream *rig.Server) *rig.Server {
	t.Helper()
	next := upstream.Client(t, grpc.WithDisableRetry())
	return rig.Serve(t, &rig.Service{OnGet: func(ctx context.Context, req *testsvc.GetRequest) (*testsvc.GetResponse, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		for attempt := 1; ; attempt++ {
			md.Set("x-envoy-attempt-count", strconv.Itoa(attempt))
			var header, trailer metadata.MD
			reply, err := next.Get(metadata.NewOutgoingContext(ctx, md), req, grpc.Header(&header), grpc.Trailer(&trailer))
			if attempt == 3 || status.Code(err) != codes.Unavailable || len(header) > 0 || len(trailer["x-envoy-ratelimited"]) > 0 {
				assert.NoError(t, grpc.SetTrailer(ctx, trailer))
				return reply, err
			}
		}
	}})
}

func TestBehindEnvoy(t *testing.T) {
	bubble(t, "a stop holds it back", func(t *testing.T) {
		top, bottom := relay(t, signals(t), getOnce)
		client := mockEnvoy(t, top.server).Client(t, top.retry.DialOptions()...)
		gaveUp(t, get(t.Context(), client), policy.Stop, policy.ReasonServerStop)
		assert.Len(t, top.Arrivals(rig.Get), 1)
		assert.Len(t, bottom.Arrivals(rig.Get), 3)
	})
	bubble(t, "a stop that the handler sets by itself holds Envoy back", func(t *testing.T) {
		f := setup{server: signals(t)}.start(t, web())
		f.service.OnGet = onGet(withTrailer(errDown, "grpc-retry-pushback-ms", "-1"))
		require.Error(t, get(t.Context(), mockEnvoy(t, f.server).Client(t)))
		assert.Len(t, f.Arrivals(rig.Get), 1)
	})
	bubble(t, "its retries are reported once, and nothing retries beneath them", func(t *testing.T) {
		var (
			log  jsonLog
			seen journal
		)
		server := signals(t, interceptor.WithServerLogger(log.logger()), interceptor.WithServerObserver(seen.observer()))
		top, bottom := relay(t, server, getOnce)
		top.Script(rig.Get, unavailable)
		require.Error(t, get(t.Context(), mockEnvoy(t, top.server).Client(t)))
		assert.Len(t, top.Arrivals(rig.Get), 3)
		assert.Len(t, bottom.Arrivals(rig.Get), 2)
		assert.Equal(t, []string{"envoy"}, seen.layers)
		assert.Equal(t, []any{"retrybudget.testsvc.v1.TestService"}, column(log.lines(t, "second retry layer"), "dependency"))
	})
	bubble(t, "a server that lacks NewServer has it reported by its client", func(t *testing.T) {
		top, bottom := relay(t, nil, getOnce)
		require.Error(t, get(t.Context(), mockEnvoy(t, top.server).Client(t)))
		assert.Len(t, bottom.Arrivals(rig.Get), 3+1+1)
		assert.Equal(t, []string{"missing-server", "envoy"}, bottom.layers)
	})
	bubble(t, "a request that came past no Envoy gets no word for it", func(t *testing.T) {
		top, _ := relay(t, signals(t), getOnce)
		var trailer metadata.MD
		require.Error(t, get(t.Context(), top, grpc.Trailer(&trailer)))
		assert.Contains(t, trailer, "grpc-retry-pushback-ms")
		assert.NotContains(t, trailer, "x-envoy-ratelimited")
	})
}
