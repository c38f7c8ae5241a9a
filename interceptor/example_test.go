package interceptor_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

var creds = grpc.WithTransportCredentials(insecure.NewCredentials())

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

type shop struct {
	testsvc.UnimplementedTestServiceServer
}

func (shop) Charge(context.Context, *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
	return &testsvc.ChargeResponse{ChargeId: "ch_1"}, nil
}

// Watch breaks after each message but the last.
func (shop) Watch(req *testsvc.WatchRequest, stream testsvc.TestService_WatchServer) error {
	next := req.GetAfter() + 1
	if err := stream.Send(&testsvc.WatchResponse{Sequence: next}); err != nil || next == req.GetUntil() {
		return err
	}
	return status.Error(codes.Unavailable, "restarting")
}

// listen serves the test service on loopback.
func listen(server *grpc.Server) (addr string) {
	testsvc.RegisterTestServiceServer(server, shop{})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	go server.Serve(listener) //nolint:errcheck // it ends with Stop
	return listener.Addr().String()
}

// connect starts a server with faults, and returns a client for it under WebRequest.
func connect(faults *retrytest.Injector) (_ testsvc.TestServiceClient, stop func()) {
	server := grpc.NewServer(faults.ServerOptions()...)
	retry, err := interceptor.New(policy.WebRequest(), quiet)
	check(err)
	conn, err := grpc.NewClient(listen(server), retry.DialOptions(creds)...)
	check(err)
	return testsvc.NewTestServiceClient(conn), func() { check(conn.Close()); server.Stop() }
}

// A client that retries, and a server that runs each write once.
func Example() {
	check(serveAndCharge())
	// Output:
	// <nil> replayed: []
	// <nil> replayed: [true]
}

func serveAndCharge() error {
	signals, err := interceptor.NewServer() // keeps retries to one layer across services
	if err != nil {
		return err
	}
	once, err := idempotency.UnaryServerInterceptor(idempotency.NewMemoryStore(), idempotency.OneTenant)
	if err != nil {
		return err
	}
	server := grpc.NewServer(signals.ServerOptions(grpc.ChainUnaryInterceptor(once))...)
	addr := listen(server)
	defer server.Stop()

	// Make up to 3 attempts within 5 s, and retry a write only if it cannot run twice.
	retry, err := interceptor.New(policy.Within(5 * time.Second))
	if err != nil {
		return err
	}
	conn, err := grpc.NewClient(addr, retry.DialOptions(creds)...)
	if err != nil {
		return err
	}
	defer conn.Close() //nolint:errcheck // nothing is in flight

	client := testsvc.NewTestServiceClient(conn)
	for range 2 {
		var trailer metadata.MD
		_, err := client.Charge(context.Background(), &testsvc.ChargeRequest{AmountCents: 1999},
			idempotency.Key("order-7"), grpc.Trailer(&trailer))
		fmt.Println(err, "replayed:", trailer.Get("idempotent-replayed"))
	}
	return nil
}

func ExampleRecordDelivery() {
	var faults retrytest.Injector
	faults.Always(testsvc.TestService_Charge_FullMethodName, retrytest.LoseReply())
	client, stop := connect(&faults)
	defer stop()

	var delivery interceptor.Delivery
	_, err := client.Charge(context.Background(), &testsvc.ChargeRequest{AmountCents: 1999},
		idempotency.Key("order-7"), interceptor.RecordDelivery(&delivery))
	if err != nil && delivery.MayHaveRun() {
		fmt.Println("in doubt; send it again with the key", delivery.Key())
	}
	// Output: in doubt; send it again with the key order-7
}

func ExampleMaxAttempts() {
	var faults retrytest.Injector
	faults.Always(testsvc.TestService_Get_FullMethodName, retrytest.Fail(codes.Unavailable))
	client, stop := connect(&faults)
	defer stop()

	_, err := client.Get(context.Background(), &testsvc.GetRequest{Id: "7"}, interceptor.MaxAttempts(2))
	if e, ok := errors.AsType[*policy.Error](err); ok {
		fmt.Println(e.Decision, e.Reason, e.Attempts, status.Code(err))
	}
	// Output: escalate attempts_used 2 Unavailable
}

func ExampleResume() {
	client, stop := connect(new(retrytest.Injector))
	defer stop()

	stream, err := client.Watch(context.Background(), &testsvc.WatchRequest{Until: 3},
		interceptor.Resume(func(req *testsvc.WatchRequest, last *testsvc.WatchResponse) (*testsvc.WatchRequest, bool) {
			req.After = last.GetSequence()
			return req, true
		}))
	check(err)
	for {
		event, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			break
		}
		check(err)
		fmt.Println(event.GetSequence())
	}
	// Output:
	// 1
	// 2
	// 3
}
