// Package grpcjs_test shows that a stock client in another language obeys every stop that we send.
// It needs Node.js, so it runs only through `make grpc-js`.
package grpcjs_test

import (
	"context"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

// maxAttempts is that of client.js.
const maxAttempts = 4

var errDown = status.Error(codes.Unavailable, "the database is down")

type handler func(context.Context) error

// A server runs one handler for both Charge and Watch, on loopback.
type server struct {
	retrytest.Injector
	address string
}

func serve(t *testing.T, h handler, inner ...grpc.UnaryServerInterceptor) *server {
	t.Helper()
	if os.Getenv("RETRYBUDGET_GRPC_JS") != "1" {
		t.Skip("run make grpc-js")
	}
	signals, err := interceptor.NewServer(interceptor.WithFleetAllowance(policy.Allowance{Tokens: 8}), interceptor.WithFleetStop())
	require.NoError(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	s := &server{address: listener.Addr().String()}

	catch := recovery.WithRecoveryHandler(func(any) error { return errDown })
	g := grpc.NewServer(s.ServerOptions(append([]grpc.ServerOption{
		grpc.ChainUnaryInterceptor(recovery.UnaryServerInterceptor(catch)), grpc.ChainStreamInterceptor(recovery.StreamServerInterceptor(catch)),
	}, signals.ServerOptions(grpc.ChainUnaryInterceptor(inner...))...)...)...)
	testsvc.RegisterTestServiceServer(g, &rig.Service{
		OnCharge: func(ctx context.Context, _ *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
			return nil, h(ctx)
		},
		OnWatch: func(_ *testsvc.WatchRequest, stream testsvc.TestService_WatchServer) error {
			return h(stream.Context())
		},
	})
	go g.Serve(listener) //nolint:errcheck // It ends with Stop.
	t.Cleanup(g.Stop)
	return s
}

// attempts returns how many attempts grpc-js makes at one call, which must fail with Unavailable.
func (s *server) attempts(t *testing.T, method string) int {
	t.Helper()
	before, shape := s.keyed(method), map[string]string{rig.Charge: "unary", rig.Watch: "stream"}[method]
	output, err := exec.CommandContext(t.Context(), "node", "client.js", s.address, method, shape).CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Equal(t, "UNAVAILABLE", strings.TrimSpace(string(output)))
	return s.keyed(method) - before
}

// keyed counts the arrivals that have a key, as only those from client.js do.
func (s *server) keyed(method string) int {
	return len(slices.DeleteFunc(s.Arrivals(method), func(a retrytest.Arrival) bool { return a.Key == "" }))
}

// afterCall returns a handler that makes one write to a server with the given faults, and then runs next.
func afterCall(t *testing.T, safety policy.Safety, next handler, faults ...retrytest.Fault) handler {
	var downstream retrytest.Injector
	downstream.Script(rig.Charge, faults...)
	b := policy.WebRequest()
	b.Safety, b.BaseDelay = safety, time.Millisecond
	retry, err := interceptor.New(b)
	require.NoError(t, err)
	client := rig.Serve(t, new(rig.Service), downstream.ServerOptions()...).Client(t, retry.DialOptions()...)
	return func(ctx context.Context) error {
		_, _ = client.Charge(ctx, new(testsvc.ChargeRequest)) // What it leaves in the context is what is tested.
		return next(ctx)
	}
}

func withPushback(next handler, values ...string) handler {
	return func(ctx context.Context) error {
		if err := grpc.SetTrailer(ctx, metadata.MD{"grpc-retry-pushback-ms": values}); err != nil {
			return err
		}
		return next(ctx)
	}
}

func TestItRetriesWhereWeSendNoStop(t *testing.T) {
	for _, err := range []error{errDown, policy.RetryAfter(errDown, time.Millisecond)} {
		s := serve(t, rig.Fail(err))
		assert.Equal(t, maxAttempts, s.attempts(t, rig.Charge))
		assert.Equal(t, maxAttempts, s.attempts(t, rig.Watch))
	}
}

func TestItObeysEveryStop(t *testing.T) {
	unavailable, permanent := retrytest.Fail(codes.Unavailable), rig.Fail(policy.Permanent(errDown))
	stops := map[string]func(*testing.T) handler{
		"Permanent": func(*testing.T) handler { return permanent },
		"a call gave up": func(t *testing.T) handler {
			return afterCall(t, policy.Idempotent, rig.Fail(errDown), unavailable, unavailable, unavailable)
		},
		"a call was told to stop": func(t *testing.T) handler {
			return afterCall(t, policy.Idempotent, rig.Fail(errDown), retrytest.PushBack(-1))
		},
		"a call spent some attempts": func(t *testing.T) handler {
			return afterCall(t, policy.Idempotent, rig.Fail(errDown), unavailable, retrytest.PushBack(time.Minute))
		},
		"a write that a rerun would repeat": func(t *testing.T) handler { return afterCall(t, policy.Unsafe, rig.Fail(errDown)) },
		"a panic after such a write": func(t *testing.T) handler {
			return afterCall(t, policy.Unsafe, func(context.Context) error { panic("bug") })
		},
	}
	for name, build := range stops {
		for _, own := range [][]string{nil, {"5"}, {"5", "5"}, {"soon"}} {
			t.Run(name+", the handler's own pushback "+strings.Join(own, " "), func(t *testing.T) {
				for _, method := range []string{rig.Charge, rig.Watch} {
					assert.Equal(t, 1, serve(t, withPushback(build(t), own...)).attempts(t, method), method)
				}
			})
		}
	}
	for name, h := range map[string]handler{
		"Permanent": permanent, "after its own pushback": withPushback(permanent, "5"),
		"a write that a rerun would repeat": afterCall(t, policy.Unsafe, rig.Fail(errDown)),
	} {
		t.Run("deduplicated and replayed: "+name, func(t *testing.T) {
			once, err := idempotency.UnaryServerInterceptor(idempotency.NewMemoryStore(), idempotency.OneTenant)
			require.NoError(t, err)
			s := serve(t, h, once)
			assert.Equal(t, []int{1, 1}, []int{s.attempts(t, rig.Charge), s.attempts(t, rig.Charge)})
		})
	}
}

func TestItObeysTheFleetAllowance(t *testing.T) {
	s := serve(t, rig.Fail(errDown))
	conn, err := grpc.NewClient(s.address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	retryOnce := func() (stop bool) {
		var trailer metadata.MD
		ctx := metadata.AppendToOutgoingContext(t.Context(), "retry-upstream", "1")
		_, _ = testsvc.NewTestServiceClient(conn).Charge(ctx, nil, grpc.Trailer(&trailer)) // It always fails.
		return len(trailer["grpc-retry-pushback-ms"]) > 0
	}
	require.Eventually(t, retryOnce, time.Minute, 10*time.Millisecond)

	// The stop lasts only while retries keep failing, however long Node.js takes to start.
	done := make(chan struct{})
	defer close(done)
	go func() {
		for tick := time.Tick(50 * time.Millisecond); ; retryOnce() {
			select {
			case <-tick:
			case <-done:
				return
			}
		}
	}()
	assert.Equal(t, 1, s.attempts(t, rig.Charge))
}
