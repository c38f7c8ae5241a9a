package interceptor_test

import (
	"context"
	"fmt"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// token stands for a cache of credentials.
func token(refresh bool) string {
	if refresh {
		return "new"
	}
	return "expired"
}

func authorize(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	send := func(refresh bool) error {
		return invoke(metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token(refresh)), method, req, reply, cc, opts...)
	}
	if err := send(false); status.Code(err) != codes.Unauthenticated {
		return err
	}
	return send(true)
}

// An interceptor inside DialOptions can refresh a token and send again, under the same key.
func Example_refreshingAToken() {
	var faults retrytest.Injector
	faults.Script(testsvc.TestService_Charge_FullMethodName, retrytest.LoseReply(), retrytest.Fail(codes.Unauthenticated))
	server := grpc.NewServer(faults.ServerOptions()...)
	addr := listen(server)
	defer server.Stop()
	retry, err := interceptor.New(policy.WebRequest(), quiet)
	check(err)

	conn, err := grpc.NewClient(addr, retry.DialOptions(creds, grpc.WithChainUnaryInterceptor(authorize))...)
	check(err)
	defer conn.Close() //nolint:errcheck // nothing is in flight
	_, err = testsvc.NewTestServiceClient(conn).Charge(context.Background(), new(testsvc.ChargeRequest))
	check(err)

	arrivals := faults.Arrivals(testsvc.TestService_Charge_FullMethodName)
	for _, a := range arrivals {
		fmt.Println(a.Metadata["authorization"], "same key:", a.Key == arrivals[0].Key)
	}
	// Output:
	// [Bearer expired] same key: true
	// [Bearer expired] same key: true
	// [Bearer new] same key: true
}
