// Package keepalive_test tests the recipes of docs/keepalive.md, on a virtual clock.
package keepalive_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func TestMain(m *testing.M) {
	rig.CollectLessOften()
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

// A fixture is a client of a healthy server, with a network between them.
type fixture struct {
	network
	// read makes one call that is safe to retry.
	read func() error
	// hold keeps a response open, with no data flowing, until the server ends it after quietSpell.
	hold func() error
}

const quietSpell = 10 * time.Minute

func waitQuietly(ctx context.Context) error {
	select {
	case <-time.After(quietSpell):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func dialWithoutPings(target string, opts ...grpc.DialOption) (*grpc.ClientConn, error) {
	retry, err := interceptor.New(policy.Within(5 * time.Second))
	if err != nil {
		return nil, err
	}
	return grpc.NewClient(target, retry.DialOptions(opts...)...)
}

func startGRPC(t *testing.T, dial func(string, ...grpc.DialOption) (*grpc.ClientConn, error), opts ...grpc.ServerOption) *fixture {
	t.Helper()
	f := new(fixture)
	f.connect = rig.Serve(t, &rig.Service{OnWatch: func(_ *testsvc.WatchRequest, stream testsvc.TestService_WatchServer) error {
		if err := stream.Send(new(testsvc.WatchResponse)); err != nil {
			return err
		}
		return waitQuietly(stream.Context())
	}}, opts...).DialConn
	conn, err := dial("passthrough:///rig", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return f.dial(ctx) }))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, conn.Close()) })

	client := testsvc.NewTestServiceClient(conn)
	f.read = func() error {
		_, err := client.Get(t.Context(), new(testsvc.GetRequest))
		return err
	}
	f.hold = func() error {
		stream, err := client.Watch(t.Context(), new(testsvc.WatchRequest))
		for err == nil {
			_, err = stream.Recv()
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	}
	return f
}

func newHTTPClientWithoutPings(base *http.Transport) (*http.Client, error) {
	transport, err := httpretry.NewTransport(policy.Within(5*time.Second), base)
	if err != nil {
		return nil, err
	}
	return &http.Client{Transport: transport}, nil
}

func startHTTP2(t *testing.T, newClient func(*http.Transport) (*http.Client, error)) *fixture {
	t.Helper()
	// With this as the only protocol, no request can fall back to HTTP/1.1.
	protocols := new(http.Protocols)
	protocols.SetUnencryptedHTTP2(true)
	routes := http.NewServeMux()
	routes.HandleFunc("/read", func(http.ResponseWriter, *http.Request) {})
	routes.HandleFunc("/hold", func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		_ = waitQuietly(r.Context()) // If the connection is dropped, the client reports it.
	})
	listener, server := bufconn.Listen(32<<10), &http.Server{Handler: routes, Protocols: protocols}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // It ends with Close.

	f := new(fixture)
	f.connect = listener.DialContext
	base := &http.Transport{
		Protocols:   protocols,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return f.dial(ctx) },
	}
	t.Cleanup(func() {
		base.CloseIdleConnections()
		_ = server.Close()
		serving.Wait()
	})
	client, err := newClient(base)
	require.NoError(t, err)

	get := func(path string) error {
		resp, err := client.Get("http://api.test" + path)
		if err != nil {
			return err
		}
		defer resp.Body.Close() //nolint:errcheck // Reading the body reports any error.
		if resp.StatusCode != http.StatusOK {
			return fmt.Errorf("the server answered %s", resp.Status)
		}
		_, err = io.Copy(io.Discard, resp.Body)
		return err
	}
	f.read = func() error { return get("/read") }
	f.hold = func() error { return get("/hold") }
	return f
}
