// Package faults_test shows how to test a client's retries with package retrytest, on a virtual clock.
package faults_test

import (
	"context"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

const get = testsvc.TestService_Get_FullMethodName

func TestAnOutageIsNotAmplified(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var faults retrytest.Injector
		faults.Always(get, retrytest.Fail(codes.Unavailable))
		client := connect(t, grpc.NewServer(faults.ServerOptions()...))

		for range 1000 {
			_, err := client.Get(t.Context(), &testsvc.GetRequest{})
			require.Error(t, err)
		}
		faults.AssertAmplification(t, get, 1000, 1.1)
	})
}

func TestAHungAttemptIsRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var faults retrytest.Injector
		faults.Script(get, retrytest.Hang())
		client := connect(t, grpc.NewServer(faults.ServerOptions()...))

		_, err := client.Get(t.Context(), &testsvc.GetRequest{})
		require.NoError(t, err)
		arrivals := faults.Arrivals(get)
		require.Len(t, arrivals, 2)
		assert.True(t, arrivals[1].IsRetry())
		assert.Greater(t, arrivals[1].Time.Sub(arrivals[0].Time), 1500*time.Millisecond)
	})
}

type shop struct {
	testsvc.UnimplementedTestServiceServer
}

func (shop) Get(context.Context, *testsvc.GetRequest) (*testsvc.GetResponse, error) {
	return new(testsvc.GetResponse), nil
}

func connect(t *testing.T, server *grpc.Server) testsvc.TestServiceClient {
	return serve(t, server, shop{})
}

// serve returns a client that retries.
func serve(t *testing.T, server *grpc.Server, service testsvc.TestServiceServer) testsvc.TestServiceClient {
	testsvc.RegisterTestServiceServer(server, service)
	retry, err := interceptor.New(policy.WebRequest(), interceptor.WithLogger(slog.New(slog.DiscardHandler)))
	require.NoError(t, err)
	return testsvc.NewTestServiceClient(retrytest.Connect(t, server, retry.DialOptions()...))
}
