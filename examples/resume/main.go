// Resume reads a numbered feed to its end while the server is restarted twice.
package main

import (
	"context"
	"errors"
	"io"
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

func run(ctx context.Context, out *log.Logger) error {
	server := &feed{addr: "127.0.0.1:0", out: out}
	if err := server.start(); err != nil {
		return err
	}
	defer server.stop()

	budget := policy.MessageHandler()
	budget.LongLived = true // a feed may have nothing to say for a while
	retry, err := interceptor.New(budget, interceptor.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		return err
	}
	conn, err := grpc.NewClient(server.addr, retry.DialOptions(grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		return err
	}
	defer conn.Close() //nolint:errcheck // the program is ending

	stream, err := testsvc.NewTestServiceClient(conn).Watch(ctx, &testsvc.WatchRequest{Until: 9},
		interceptor.Resume(func(req *testsvc.WatchRequest, last *testsvc.WatchResponse) (*testsvc.WatchRequest, bool) {
			req.After = last.GetSequence()
			return req, true
		}))
	for err == nil {
		var event *testsvc.WatchResponse
		if event, err = stream.Recv(); err != nil {
			break
		}
		out.Print("client: got ", event.GetSequence())
		if n := event.GetSequence(); n == 3 || n == 6 {
			out.Print("server: restarting")
			server.stop()
			err = server.start()
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

type feed struct {
	testsvc.UnimplementedTestServiceServer
	out  *log.Logger
	addr string
	grpc *grpc.Server
}

func (f *feed) start() error {
	listener, err := net.Listen("tcp", f.addr)
	if err != nil {
		return err
	}
	f.addr, f.grpc = listener.Addr().String(), grpc.NewServer() //retryvet:ignore it stands for a server that lacks this library
	testsvc.RegisterTestServiceServer(f.grpc, f)
	go f.grpc.Serve(listener) //nolint:errcheck // it ends with Stop
	return nil
}

func (f *feed) stop() { f.grpc.Stop() }

func (f *feed) Watch(req *testsvc.WatchRequest, stream testsvc.TestService_WatchServer) error {
	f.out.Print("server: sending from ", req.GetAfter()+1)
	for n := req.GetAfter() + 1; n <= req.GetUntil(); n++ {
		time.Sleep(100 * time.Millisecond)
		if err := stream.Send(&testsvc.WatchResponse{Sequence: n}); err != nil {
			return err
		}
	}
	return nil
}
