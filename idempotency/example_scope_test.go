package idempotency_test

import (
	"context"
	"fmt"
	"log"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

type tenantKey struct{}

// authenticate stands in for real authentication, which would verify a token before it believed a name.
func authenticate(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	for _, name := range metadata.ValueFromIncomingContext(ctx, "authorization") {
		ctx = context.WithValue(ctx, tenantKey{}, name)
	}
	return handler(ctx, req)
}

func newServer(store idempotency.Store, signals *interceptor.Server) (*grpc.Server, error) {
	once, err := idempotency.UnaryServerInterceptor(store, func(ctx context.Context) (string, error) {
		tenant, _ := ctx.Value(tenantKey{}).(string) // An empty scope fails the call.
		return tenant, nil
	})
	if err != nil {
		return nil, err
	}
	return grpc.NewServer(signals.ServerOptions(grpc.ChainUnaryInterceptor(authenticate, once))...), nil
}

// Two tenants use the same key, and each is charged once.
func ExampleScope() {
	signals, err := interceptor.NewServer()
	if err != nil {
		log.Fatal(err)
	}
	server, err := newServer(idempotency.NewMemoryStore(), signals)
	if err != nil {
		log.Fatal(err)
	}
	testsvc.RegisterTestServiceServer(server, till{})
	client, stop := connect(server)
	defer stop()

	for _, tenant := range []string{"north", "north", "south"} {
		ctx := metadata.AppendToOutgoingContext(context.Background(), "authorization", tenant)
		_, err := client.Charge(ctx, &testsvc.ChargeRequest{AmountCents: 500}, idempotency.Key("order-7"))
		fmt.Println(tenant, err)
	}
	// Output:
	// server: charging 500
	// north <nil>
	// north <nil>
	// server: charging 500
	// south <nil>
}
