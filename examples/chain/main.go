// Chain makes one call through four services on loopback, the last of which is down, and prints how
// many calls arrive at each: with an ordinary retry interceptor at every hop, and with retrybudget.
package main

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"net"
	"sync/atomic"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// A stack gives one hop's options.
type stack func() ([]grpc.DialOption, []grpc.ServerOption, error)

func middleware() ([]grpc.DialOption, []grpc.ServerOption, error) {
	//retryvet:ignore this is the ordinary retry layer that the example measures
	unary := retry.UnaryClientInterceptor(retry.WithMax(3), retry.WithBackoff(retry.BackoffLinear(10*time.Millisecond)))
	return []grpc.DialOption{grpc.WithChainUnaryInterceptor(unary)}, nil, nil
}

func retrybudget() ([]grpc.DialOption, []grpc.ServerOption, error) {
	client, err := interceptor.New(policy.WebRequest(), interceptor.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		return nil, nil, err
	}
	signals, err := interceptor.NewServer()
	if err != nil {
		return nil, nil, err
	}
	return client.DialOptions(), signals.ServerOptions(), nil
}

func main() {
	fmt.Println("One call, three attempts at each hop, and the ledger is down. Arrivals:")
	fmt.Printf("%-20s%9s%9s%9s%9s\n", "", "gateway", "orders", "payments", "ledger")
	for _, c := range []struct {
		name  string
		stack stack
	}{{"go-grpc-middleware", middleware}, {"retrybudget", retrybudget}} {
		n, err := arrivals(c.stack)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%-20s%9d%9d%9d%9d\n", c.name, n[0].Load(), n[1].Load(), n[2].Load(), n[3].Load())
	}
}

func arrivals(options stack) ([]atomic.Int32, error) {
	counts := make([]atomic.Int32, 4)
	var next testsvc.TestServiceClient
	for i := len(counts) - 1; i >= 0; i-- {
		dial, serve, err := options()
		if err != nil {
			return nil, err
		}
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		server := grpc.NewServer(serve...)
		testsvc.RegisterTestServiceServer(server, &service{arrivals: &counts[i], next: next})
		go server.Serve(listener) //nolint:errcheck // it ends with Stop
		defer server.Stop()

		conn, err := grpc.NewClient(listener.Addr().String(), append(dial, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
		if err != nil {
			return nil, err
		}
		defer conn.Close() //nolint:errcheck // nothing is in flight
		next = testsvc.NewTestServiceClient(conn)
	}
	if _, err := next.Get(context.Background(), new(testsvc.GetRequest)); status.Code(err) != codes.Unavailable {
		return nil, fmt.Errorf("the call should have been Unavailable: %w", err)
	}
	return counts, nil
}

type service struct {
	testsvc.UnimplementedTestServiceServer
	arrivals *atomic.Int32
	next     testsvc.TestServiceClient
}

func (s *service) Get(ctx context.Context, req *testsvc.GetRequest) (*testsvc.GetResponse, error) {
	s.arrivals.Add(1)
	if s.next == nil {
		return nil, status.Error(codes.Unavailable, "the ledger is down")
	}
	return s.next.Get(ctx, req)
}
