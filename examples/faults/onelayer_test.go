package faults_test

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func TestARequestMakesThreeAttemptsOnADependencyThatIsDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var ledger retrytest.Injector
		orders := startOrders(t, &ledger)

		ledger.AssertAttemptsWhileDown(t, 3, func() {
			_, err := orders.Get(t.Context(), &testsvc.GetRequest{})
			require.Error(t, err)
		})
	})
}

// An orderService is the service under test.
type orderService struct {
	testsvc.UnimplementedTestServiceServer
	ledger testsvc.TestServiceClient
}

// Get would fail the test with nine attempts if it dropped ctx.
func (s orderService) Get(ctx context.Context, req *testsvc.GetRequest) (*testsvc.GetResponse, error) {
	return s.ledger.Get(ctx, req)
}

func startOrders(t *testing.T, ledger *retrytest.Injector) testsvc.TestServiceClient {
	signals, err := interceptor.NewServer()
	require.NoError(t, err)
	service := orderService{ledger: connect(t, grpc.NewServer(ledger.ServerOptions()...))}
	return serve(t, grpc.NewServer(signals.ServerOptions()...), service)
}
