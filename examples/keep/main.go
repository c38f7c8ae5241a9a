// Keep runs four recipes for long streams against a server whose streams keep breaking.
package main

import (
	"context"
	"errors"
	"log"
	"log/slog"
	"net"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func main() {
	if err := run(context.Background(), log.New(os.Stdout, "", 0)); err != nil {
		log.Fatal(err)
	}
}

var errEnough = errors.New("the example has seen enough")

func run(ctx context.Context, out *log.Logger) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	server := grpc.NewServer() //retryvet:ignore it stands for a server that lacks this library
	testsvc.RegisterTestServiceServer(server, new(unreliable))
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	defer server.Stop()

	budget := policy.WebRequest()
	feed := budget
	feed.Method, feed.Safety = testsvc.TestService_Chat_FullMethodName, policy.Idempotent
	feed.LongLived, feed.IdleTimeout = true, 30*time.Second
	set, err := policy.NewSet(budget, feed)
	if err != nil {
		return err
	}
	retrier, err := policy.NewRetrier(set, policy.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		return err
	}
	retry, err := interceptor.New(retrier)
	if err != nil {
		return err
	}
	conn, err := grpc.NewClient(listener.Addr().String(), retry.DialOptions(grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		return err
	}
	defer conn.Close() //nolint:errcheck // The program is ending.

	var got []int64
	r := reader{retrier, testsvc.NewTestServiceClient(conn), func(sequence int64) error {
		if len(got) == 10 {
			return errEnough
		}
		got = append(got, sequence)
		return nil
	}}
	for _, recipe := range []struct {
		name string
		run  func() error
	}{
		{"from now", func() error { return r.subscribeFromNow(ctx) }},
		{"subscribe", func() error { return r.subscribe(ctx, 20) }},
		{"scan", func() error { return r.scan(ctx, 8) }},
		{"download", func() error { return r.download(ctx, 8) }},
	} {
		got = nil
		if err := recipe.run(); err != nil && !errors.Is(err, errEnough) {
			return err
		}
		out.Print(recipe.name, ": ", got)
	}
	return nil
}
