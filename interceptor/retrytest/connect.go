package retrytest

import (
	"context"
	"net"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"

	"github.com/retrybudget/retrybudget/idempotency"
)

// Connect starts server in memory, and returns a connection to it that has opts and needs no credentials. Register the
// services first. The connection closes when the test ends. If it is the server's last, the server then stops for good,
// and the test waits for its handlers, since a deduplicated one outlives its caller.
//
// Inside synctest.Test, make the server there too. A real socket would keep the virtual clock from advancing.
func Connect(t testing.TB, server *grpc.Server, opts ...grpc.DialOption) *grpc.ClientConn {
	t.Helper()
	listener := bufconn.Listen(32 << 10)
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	countListeners(server, 1)
	t.Cleanup(func() {
		if _ = listener.Close(); countListeners(server, -1) == 0 {
			server.Stop()
			server.GracefulStop() // This is the way to wait for the handlers of a server that lacks WaitForHandlers.
		}
	})

	conn, err := grpc.NewClient("passthrough:///retrytest", append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }),
	}, opts...)...)
	if err != nil {
		t.Fatalf("retrytest.Connect: %v", err)
	}
	t.Cleanup(func() { _ = conn.Close() }) // The test may have closed it already.
	return conn
}

var (
	listenersMu sync.Mutex
	listeners   = make(map[*grpc.Server]int)
)

// countListeners adds n to the connections that Connect has open to server, and returns how many there are.
func countListeners(server *grpc.Server, n int) int {
	listenersMu.Lock()
	defer listenersMu.Unlock()
	if listeners[server] += n; listeners[server] == 0 {
		delete(listeners, server)
	}
	return listeners[server]
}

// NewDurableStore returns a memory store that calls itself durable, so that clients retry Confirmed calls as they would
// on PostgreSQL. Give one to several servers to test replicas. Never use it outside a test.
func NewDurableStore() idempotency.Store { return durableStore{idempotency.NewMemoryStore()} }

// durableStore also hides the memory store's Local method, so clients may retry on any replica.
type durableStore struct{ idempotency.Store }

func (durableStore) Durable() bool { return true }
