package shop

import (
	"context"
	"net/http"

	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget"
	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

var (
	client  testsvc.TestServiceClient
	retrier *policy.Retrier
)

func get(ctx context.Context) error {
	_, err := client.Get(ctx, nil)
	return err
}

func withBudget(ctx context.Context, fn func(context.Context) error) error {
	return policy.Do(ctx, policy.WebRequest(), fn)
}

func sanctioned(_ http.ResponseWriter, r *http.Request) {
	policy.Do(r.Context(), policy.WebRequest(), get)
	retrier.Do(policy.Optional(r.Context()), get)
	retrier.Keep(r.Context(), func(ctx context.Context, _ func()) error { return get(ctx) })
	withBudget(r.Context(), get)
}

func wrapped(retry *interceptor.Client) grpc.UnaryClientInterceptor {
	return retry.UnaryClientInterceptor()
}

func options(retry *interceptor.Client, signals *interceptor.Server) {
	grpc.NewClient("shop", retry.DialOptions(grpc.WithUserAgent("shop"))...)
	grpc.NewClient("shop", grpc.WithChainUnaryInterceptor(retry.UnaryClientInterceptor()))
	grpc.NewClient("shop", grpc.WithUnaryInterceptor(wrapped(retry)))
	grpc.NewServer(signals.ServerOptions()...)
	grpc.NewServer(grpc.ChainStreamInterceptor(signals.StreamServerInterceptor()))
}

func fromFile() (*grpc.Server, error) {
	svc, err := retrybudget.Open("retry.yaml")
	if err != nil {
		return nil, err
	}
	conn, err := svc.Dial("stock", "stock:443", grpc.WithUserAgent("shop"))
	if err != nil {
		return nil, err
	}
	client = testsvc.NewTestServiceClient(conn)
	server := grpc.NewServer(svc.ServerOptions()...)
	testsvc.RegisterTestServiceServer(server, &shop{})
	return server, nil
}

type shop struct {
	testsvc.UnimplementedTestServiceServer
}

func (*shop) Get(ctx context.Context, req *testsvc.GetRequest) (*testsvc.GetResponse, error) {
	fetch := func(ctx context.Context) (*testsvc.GetResponse, error) { return client.Get(ctx, req) }
	if _, err := policy.DoValue(ctx, policy.WebRequest(), fetch); err != nil {
		return nil, err
	}
	return idempotency.Remember(ctx, "stock", fetch)
}
