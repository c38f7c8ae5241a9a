package outside

import (
	"context"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

func newClient(t *testing.T, b policy.Budget, opts ...interceptor.Option) *interceptor.Client {
	t.Helper()
	c, err := interceptor.New(b, opts...)
	require.NoError(t, err)
	return c
}

func newServer(t *testing.T, opts ...interceptor.ServerOption) *interceptor.Server {
	t.Helper()
	s, err := interceptor.NewServer(opts...)
	require.NoError(t, err)
	return s
}

func budgetFor(dependency string, defaultSafety policy.Safety) policy.Budget {
	b := policy.WebRequest()
	b.Dependency, b.DefaultSafety = dependency, defaultSafety
	return b
}

func get(ctx context.Context, c testsvc.TestServiceClient) error {
	_, err := c.Get(ctx, new(testsvc.GetRequest))
	return err
}

func charge(ctx context.Context, c testsvc.TestServiceClient) error {
	_, err := c.Charge(ctx, &testsvc.ChargeRequest{AmountCents: 100})
	return err
}

func onGet(f func(context.Context) error) func(context.Context, *testsvc.GetRequest) (*testsvc.GetResponse, error) {
	return func(ctx context.Context, _ *testsvc.GetRequest) (*testsvc.GetResponse, error) {
		return new(testsvc.GetResponse), f(ctx)
	}
}
