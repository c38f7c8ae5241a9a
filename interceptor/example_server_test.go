package interceptor_test

import (
	"context"
	"fmt"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// A gateway answers from its cache if it can, and otherwise from its ledger.
type gateway struct {
	testsvc.UnimplementedTestServiceServer
	cache, ledger testsvc.TestServiceClient
}

func (g gateway) Get(ctx context.Context, req *testsvc.GetRequest) (*testsvc.GetResponse, error) {
	if reply, err := g.cache.Get(policy.Optional(ctx), req); err == nil {
		return reply, nil
	}
	return g.ledger.Get(ctx, req)
}

// The gateway has retried its ledger in vain, so it tells its own caller not to retry.
func ExampleNewServer() {
	const get = testsvc.TestService_Get_FullMethodName
	var cacheFaults, ledgerFaults retrytest.Injector
	cacheFaults.Always(get, retrytest.Fail(codes.NotFound))
	ledgerFaults.Always(get, retrytest.Fail(codes.Unavailable))
	cache, stopCache := connect(&cacheFaults)
	defer stopCache()
	ledger, stopLedger := connect(&ledgerFaults)
	defer stopLedger()

	signals, err := interceptor.NewServer()
	check(err)
	server := grpc.NewServer(signals.ServerOptions()...)
	testsvc.RegisterTestServiceServer(server, gateway{cache: cache, ledger: ledger})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	defer server.Stop()

	retry, err := interceptor.New(policy.CommandLine(), quiet)
	check(err)
	conn, err := grpc.NewClient(listener.Addr().String(), retry.DialOptions(creds)...)
	check(err)
	defer conn.Close() //nolint:errcheck // Nothing is in flight.

	_, err = testsvc.NewTestServiceClient(conn).Get(context.Background(), new(testsvc.GetRequest))
	fmt.Println(status.Code(err), "after", len(ledgerFaults.Arrivals(get)), "attempts on the ledger")
	// Output: Unavailable after 3 attempts on the ledger
}

// A short MaxPause is a circuit breaker: while the dependency is down, most calls fail without being sent.
func ExampleNew_circuitBreaker() {
	budget := policy.WebRequest()
	budget.MaxPause = 300 * time.Millisecond
	_, err := interceptor.New(budget)
	fmt.Println(err)
	// Output: <nil>
}
