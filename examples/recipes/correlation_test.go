package recipes_test

import (
	"context"
	"crypto/rand"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func correlate(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	id := rand.Text()
	if ids := metadata.ValueFromIncomingContext(ctx, "x-correlation-id"); len(ids) > 0 && ids[0] != "" {
		id = ids[0]
	}
	return handler(metadata.AppendToOutgoingContext(ctx, "x-correlation-id", id), req)
}

// A chain is three services in front of one whose first answer fails. It collects the ids that they log.
type chain struct {
	top testsvc.TestServiceClient
	mu  sync.Mutex
	ids []string
}

func startChain(t *testing.T) *chain {
	c := new(chain)
	record := interceptor.WithObserver(policy.Observer{OnAttempt: func(_ context.Context, r policy.Record) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.ids = append(c.ids, r.CorrelationID)
	}})
	var faults retrytest.Injector
	faults.Script(get, retrytest.Fail(codes.Unavailable))
	c.top = connect(t, within(t, record), fresh, faults.ServerOptions()...)
	for _, caller := range []*interceptor.Client{within(t, record), within(t, record), within(t)} {
		signals, err := interceptor.NewServer()
		require.NoError(t, err)
		next := c.top
		c.top = connect(t, caller, func(ctx context.Context) (string, error) {
			reply, err := next.Get(ctx, &testsvc.GetRequest{})
			return reply.GetValue(), err
		}, signals.ServerOptions(grpc.ChainUnaryInterceptor(correlate))...)
	}
	return c
}

func (c *chain) idsOfOneCall(ctx context.Context, t *testing.T) []string {
	_, err := c.top.Get(ctx, &testsvc.GetRequest{})
	require.NoError(t, err)
	c.mu.Lock()
	defer c.mu.Unlock()
	ids := c.ids
	c.ids = nil
	return ids
}

func TestEveryServiceLogsTheSameCorrelationID(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := startChain(t)
		first := c.idsOfOneCall(t.Context(), t)
		require.NotEmpty(t, first)
		assert.Equal(t, []string{first[0], first[0], first[0], first[0]}, first, "three calls and a retry")
		assert.NotContains(t, c.idsOfOneCall(t.Context(), t), first[0], "the next request has its own")

		named := metadata.AppendToOutgoingContext(t.Context(), "x-correlation-id", "order-7")
		assert.Equal(t, []string{"order-7", "order-7", "order-7"}, c.idsOfOneCall(named, t))
	})
}
