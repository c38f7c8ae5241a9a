// Queue is a consumer whose messages are delivered more than once, and which pays for each order once.
package main

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"net"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	// Every reply to the first delivery is lost, although the payment goes through.
	var network retrytest.Injector
	lost := retrytest.LoseReply()
	network.Script(testsvc.TestService_Charge_FullMethodName, lost, lost, lost)
	server := new(bank)
	addr, stop, err := server.serve(&network)
	if err != nil {
		return err
	}
	defer stop()

	budget := policy.MessageHandler()
	budget.DefaultSafety = policy.Keyed // The bank deduplicates every write.
	retrier, err := policy.NewRetrier(budget, policy.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		return err
	}
	retry, err := interceptor.New(retrier)
	if err != nil {
		return err
	}
	conn, err := grpc.NewClient(addr, retry.DialOptions(grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		return err
	}
	defer conn.Close() //nolint:errcheck // The program is ending.

	c := consumer{retrier, testsvc.NewTestServiceClient(conn)}
	for _, o := range []order{{"order-1", 1999}, {"order-1", 1999}, {"order-2", -5}} {
		verdict := c.handle(ctx, o)
		fmt.Printf("%s: %s, charges: %d\n", o.id, verdict, server.charges.Load())
	}
	return nil
}

type bank struct {
	testsvc.UnimplementedTestServiceServer
	charges atomic.Int32
}

func (b *bank) Charge(_ context.Context, req *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
	if req.GetAmountCents() <= 0 {
		return nil, status.Error(codes.InvalidArgument, "the amount must be positive")
	}
	b.charges.Add(1)
	return new(testsvc.ChargeResponse), nil
}

// serve starts the bank on loopback. A real one would keep its records in a store that its replicas share.
func (b *bank) serve(network *retrytest.Injector) (addr string, stop func(), err error) {
	once, err := idempotency.UnaryServerInterceptor(idempotency.NewMemoryStore(), idempotency.OneTenant)
	if err != nil {
		return "", nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", nil, err
	}
	server := grpc.NewServer(network.ServerOptions(grpc.ChainUnaryInterceptor(once))...)
	testsvc.RegisterTestServiceServer(server, b)
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	return listener.Addr().String(), server.Stop, nil
}
