package outside

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/policy"
)

// These are the recipes of docs/sdks.md.

func connectToEtcd(endpoints []string, opts ...grpc.DialOption) (*clientv3.Client, error) {
	all := policy.WebRequest()
	all.Dependency, all.DefaultSafety = "etcd", policy.Unsafe // etcd's proto marks no reads, and it ignores keys.
	reads := all
	reads.Method, reads.Safety = "/etcdserverpb.KV/Range", policy.Idempotent
	budgets, err := policy.NewSet(all, reads)
	if err != nil {
		return nil, err
	}
	retry, err := interceptor.New(budgets, interceptor.WithOuterRetries())
	if err != nil {
		return nil, err
	}
	return clientv3.New(clientv3.Config{Endpoints: endpoints, DialOptions: retry.DialOptions(opts...)})
}

func exportOver(ctx context.Context, conn *grpc.ClientConn) (*otlptrace.Exporter, error) {
	return otlptracegrpc.New(ctx, otlptracegrpc.WithGRPCConn(conn), otlptracegrpc.WithRetry(otlptracegrpc.RetryConfig{Enabled: false}))
}
