package integration_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// A stallable is a server with NewServer, and a client that does not retry.
type stallable struct {
	testsvc.TestServiceClient
	retrytest.Injector
	service rig.Service
	server  *rig.Server
	conn    *grpc.ClientConn
}

func startStallable(t *testing.T, opts ...interceptor.ServerOption) *stallable {
	s := new(stallable)
	s.server = rig.ServeAny(t, func(server *grpc.Server) {
		testsvc.RegisterTestServiceServer(server, &s.service)
		grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	}, append(signals(t, opts...), s.ServerOptions()...)...)
	s.conn = s.server.Dial(t, grpc.WithDisableRetry())
	s.TestServiceClient = testsvc.NewTestServiceClient(s.conn)
	return s
}

// outlive has n requests outlive their callers. Another stays in hand, since an idle server is never stalled.
func (s *stallable) outlive(t *testing.T, n int) {
	s.Script(rig.Charge, retrytest.Hang())
	go func() { assert.Error(t, charge(t.Context(), s)) }()
	synctest.Wait()
	for range n {
		s.Script(rig.Get, retrytest.Hang())
		require.Error(t, get(within(t, time.Second), s))
	}
	synctest.Wait()
}

// refusesRetries sends a retry that fails if it is run, so that asking does not end a stall.
func (s *stallable) refusesRetries(t *testing.T) bool {
	s.Always(rig.Charge, retrytest.Fail(codes.Internal))
	return status.Code(charge(asRetry(t.Context()), s)) == codes.Unavailable
}

func TestAStalledServer(t *testing.T) {
	bubble(t, "refuses retries at once, with a stop, after five requests", func(t *testing.T) {
		s := startStallable(t)
		s.outlive(t, 4)
		assert.False(t, s.refusesRetries(t))
		s.outlive(t, 1)

		var trailer metadata.MD
		began := time.Now()
		assert.Equal(t, codes.Unavailable, status.Code(get(asRetry(t.Context()), s, grpc.Trailer(&trailer))))
		assert.Zero(t, time.Since(began))
		assert.Equal(t, []string{"-1"}, trailer["grpc-retry-pushback-ms"])
		assert.Len(t, s.Arrivals(rig.Get), 5)
		_, err := watch(asRetry(t.Context()), s, 1)
		assert.Equal(t, codes.Unavailable, status.Code(err))
	})
	for name, c := range map[string]struct {
		then func(*testing.T, *stallable)
		ends bool
	}{
		"a success": {func(t *testing.T, s *stallable) { require.NoError(t, get(t.Context(), s)) }, true},
		"an application's answer": {func(t *testing.T, s *stallable) {
			s.Script(rig.Get, retrytest.Fail(codes.NotFound))
			require.Error(t, get(t.Context(), s))
		}, true},
		"a stream that ends well": {func(t *testing.T, s *stallable) {
			_, err := watch(t.Context(), s, 1)
			require.NoError(t, err)
		}, true},
		"a quiet minute": {func(*testing.T, *stallable) { time.Sleep(time.Minute) }, true},
		"a quick failure": {func(t *testing.T, s *stallable) {
			s.Script(rig.Get, unavailable)
			require.Error(t, get(t.Context(), s))
		}, false},
		"a success that is too late": {func(t *testing.T, s *stallable) {
			s.service.OnGet = onGet(func(context.Context) error { time.Sleep(2 * time.Second); return nil })
			require.Error(t, get(within(t, time.Second), s))
			time.Sleep(2 * time.Second)
		}, false},
		"a health check": {func(t *testing.T, s *stallable) {
			_, err := grpc_health_v1.NewHealthClient(s.conn).Check(t.Context(), new(grpc_health_v1.HealthCheckRequest))
			require.NoError(t, err)
		}, false},
	} {
		bubble(t, "after "+name, func(t *testing.T) {
			s := startStallable(t)
			s.outlive(t, 5)
			c.then(t, s)
			assert.Equal(t, c.ends, !s.refusesRetries(t))
		})
	}
	bubble(t, "needs five in a row", func(t *testing.T) {
		s := startStallable(t)
		s.outlive(t, 4)
		require.NoError(t, get(t.Context(), s))
		s.outlive(t, 4)
		assert.False(t, s.refusesRetries(t))
	})
	for name, leave := range map[string]func(*testing.T) context.Context{
		"time out": func(t *testing.T) context.Context { return within(t, time.Second) },
		"cancel": func(t *testing.T) context.Context {
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(time.Second, cancel)
			return ctx
		},
	} {
		bubble(t, "counts handlers that never return, whose callers "+name, func(t *testing.T) {
			s := startStallable(t)
			s.service.OnGet = onGet(ignoreContext(t))
			for n := range 5 {
				assert.False(t, s.refusesRetries(t), n)
				require.Error(t, get(leave(t), s))
				synctest.Wait()
			}
			time.Sleep(time.Hour)
			assert.True(t, s.refusesRetries(t))
		})
	}
	bubble(t, "is not one whose quiet watches are closed", func(t *testing.T) {
		s := startStallable(t)
		s.Always(rig.Watch, retrytest.Hang())
		inParallel(20, func(int) {
			_, err := watch(within(t, time.Second), s, 1)
			assert.Error(t, err)
		})
		synctest.Wait()
		assert.False(t, s.refusesRetries(t))
	})
	bubble(t, "is not one whose callers cancel long before their deadlines, as hedges do", func(t *testing.T) {
		s := startStallable(t)
		s.Always(rig.Get, retrytest.Pass().After(50*ms))
		client := s.server.Client(t, newClient(t, web(hedged)).DialOptions()...)
		inParallel(10, func(int) { assert.NoError(t, get(t.Context(), client)) })
		ctx, cancel := context.WithCancel(within(t, time.Minute))
		time.AfterFunc(ms, cancel)
		inParallel(10, func(int) { assert.Error(t, get(ctx, s)) })
		synctest.Wait()
		assert.False(t, s.refusesRetries(t))
	})
	bubble(t, "runs retries if it is told to", func(t *testing.T) {
		s := startStallable(t, interceptor.WithoutStallRefusal())
		s.outlive(t, 20)
		assert.False(t, s.refusesRetries(t))
	})
	bubble(t, "stops a Client that has had no success", func(t *testing.T) {
		s := startStallable(t)
		s.outlive(t, 5)
		s.Always(rig.Get, retrytest.Hang())
		err := get(t.Context(), s.server.Client(t, newClient(t, web()).DialOptions()...))
		assert.Equal(t, 2, gaveUp(t, err, policy.Stop, policy.ReasonServerStop).Attempts)
	})
	bubble(t, "still stops the top of a chain, through a gateway that relays its trailers", func(t *testing.T) {
		s := startStallable(t)
		s.outlive(t, 5)
		s.Always(rig.Get, retrytest.Hang())
		below := s.server.Client(t, newClient(t, web(func(b *policy.Budget) { b.AttemptTimeout = 100 * ms })).DialOptions()...)
		gateway := setup{server: signals(t)}.start(t, web())
		require.NoError(t, charge(t.Context(), gateway))
		gateway.service.OnGet = onGet(func(ctx context.Context) error {
			var trailer metadata.MD
			err := get(ctx, below, grpc.Trailer(&trailer))
			assert.NoError(t, grpc.SetTrailer(ctx, trailer))
			return err
		})
		assert.Equal(t, 1, gaveUp(t, get(t.Context(), gateway), policy.Stop, policy.ReasonServerStop).Attempts)
	})
}

// ignoreContext returns a handler that runs until the test ends, whatever its own context says.
func ignoreContext(t *testing.T) func(context.Context) error {
	return func(context.Context) error {
		<-t.Context().Done()
		return errDown
	}
}
