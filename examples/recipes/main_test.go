// Package recipes_test holds the short recipes of docs/recipes.md, each with a test on a virtual clock.
package recipes_test

import (
	"context"
	"log/slog"
	"testing"

	"go.uber.org/goleak"
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

const (
	get    = testsvc.TestService_Get_FullMethodName
	charge = testsvc.TestService_Charge_FullMethodName
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

// A service answers Get with what its function returns.
type service struct {
	testsvc.UnimplementedTestServiceServer
	answer func(context.Context) (string, error)
}

func (s service) Get(ctx context.Context, _ *testsvc.GetRequest) (*testsvc.GetResponse, error) {
	value, err := s.answer(ctx)
	return &testsvc.GetResponse{Value: value}, err
}

func fresh(context.Context) (string, error) { return "fresh", nil }

func connect(t *testing.T, retry *interceptor.Client, answer func(context.Context) (string, error), opts ...grpc.ServerOption) testsvc.TestServiceClient {
	server := grpc.NewServer(opts...)
	testsvc.RegisterTestServiceServer(server, service{answer: answer})
	return testsvc.NewTestServiceClient(retrytest.Connect(t, server, retry.DialOptions()...))
}
