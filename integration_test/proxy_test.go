package integration_test

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/base"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// An anonymousConn is what some tunnels give: a connection with no address.
type anonymousConn struct{ net.Conn }

func (anonymousConn) RemoteAddr() net.Addr { return nil }

func TestAConnectionWithNoAddress(t *testing.T) {
	for _, s := range []policy.Safety{policy.Unsafe, policy.Confirmed} {
		bubble(t, string(s), func(t *testing.T) {
			var charges atomic.Int32
			server, listener := grpc.NewServer(grpc.WaitForHandlers(true)), bufconn.Listen(1<<16)
			testsvc.RegisterTestServiceServer(server, &rig.Service{OnCharge: onCharge(func(ctx context.Context) error {
				charges.Add(1)
				return hang(ctx)
			})})
			go server.Serve(listener) //nolint:errcheck // it ends with Stop
			t.Cleanup(server.Stop)
			f := setup{dial: []grpc.DialOption{grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
				conn, err := listener.DialContext(ctx)
				return anonymousConn{conn}, err
			})}}.start(t, web(safety(s)))

			var got peer.Peer
			gaveUp(t, charge(t.Context(), f, grpc.Peer(&got)), policy.Stop, policy.ReasonUnsafe)
			assert.EqualValues(t, 1, charges.Load())
			assert.Nil(t, got.Addr)
			assert.NotNil(t, got.LocalAddr)
		})
	}
}

// A shedder drops every second pick, as xDS does to shed load.
type shedder struct {
	conn  balancer.SubConn
	picks atomic.Int32
}

func (*shedder) Build(info base.PickerBuildInfo) balancer.Picker {
	for conn := range info.ReadySCs {
		return &shedder{conn: conn}
	}
	return base.NewErrPicker(balancer.ErrNoSubConnAvailable)
}

func (s *shedder) Pick(balancer.PickInfo) (balancer.PickResult, error) {
	if s.picks.Add(1)%2 == 0 {
		return balancer.PickResult{}, status.Error(codes.Unavailable, "RPC is dropped")
	}
	return balancer.PickResult{SubConn: s.conn}, nil
}

func init() { balancer.Register(base.NewBalancerBuilder("shedder", new(shedder), base.Config{})) }

func TestABalancersDropIsNotRetried(t *testing.T) {
	shedding := setup{dial: []grpc.DialOption{grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"shedder": {}}]}`)}}
	for _, h := range []hop{{}, {stream: true}} {
		bubble(t, h.method(), func(t *testing.T) {
			f := shedding.start(t, web())
			for range 10 {
				require.NoError(t, h.call(t.Context(), f))
				gaveUp(t, h.call(t.Context(), f), policy.Stop, "dropped")
			}
			assert.Len(t, f.Arrivals(h.method()), 10)
		})
	}
	bubble(t, "a layer above does not retry it", func(t *testing.T) {
		f := shedding.start(t, web())
		require.NoError(t, get(t.Context(), f))
		gaveUp(t, policy.Do(t.Context(), web(), func(ctx context.Context) error { return get(ctx, f) }), policy.Stop, policy.ReasonRetryBelow)
	})
}

// behindAProxy has a real HTTP/2 server play the proxy. It answers once by itself, and then lets gRPC answer.
func behindAProxy(t *testing.T, answer http.HandlerFunc) (testsvc.TestServiceClient, *journal) {
	t.Helper()
	backend := grpc.NewServer()
	testsvc.RegisterTestServiceServer(backend, new(rig.Service))
	var answered atomic.Bool
	proxy := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if answered.Swap(true) {
			backend.ServeHTTP(w, r)
		} else {
			answer(w, r)
		}
	}))
	proxy.Config.Protocols = new(http.Protocols)
	proxy.Config.Protocols.SetUnencryptedHTTP2(true)
	proxy.Start()
	t.Cleanup(proxy.Close)

	j, budget := new(journal), policy.ScheduledJob()
	budget.BaseDelay, budget.Allowance.PerSecond = ms, 1e-9
	conn, err := grpc.NewClient(proxy.Listener.Addr().String(),
		newClient(t, budget, interceptor.WithObserver(j.observer())).DialOptions(grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	return testsvc.NewTestServiceClient(conn), j
}

func plain(code int) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(code) }
}

func TestAProxysOwnErrorIsAFailure(t *testing.T) {
	for name, answer := range map[string]http.HandlerFunc{
		"a reset": func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, "HTTP 500": plain(500),
	} {
		for _, h := range []hop{{}, {stream: true}} {
			t.Run(name+h.method(), func(t *testing.T) {
				client, j := behindAProxy(t, answer)
				require.Error(t, h.call(t.Context(), client))
				assert.Equal(t, []string{"stop/not_retryable"}, j.reasons())
				assert.Equal(t, policy.OutcomeFailed, j.records()[0].Outcome)
			})
		}
	}
}

func TestAProxysOverloadIsNotRefunded(t *testing.T) {
	flagged := func(name string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/grpc")
			w.Header().Set("Grpc-Status", "14")
			w.Header().Set(name, "true")
		}
	}
	for name, c := range map[string]struct {
		answer   http.HandlerFunc
		refunded bool
	}{
		"429": {plain(429), false}, "504": {plain(504), false}, "502": {plain(502), true}, "503": {plain(503), true},
		"ratelimited": {flagged("x-envoy-ratelimited"), false}, "overloaded": {flagged("x-envoy-overloaded"), false},
		"another header": {flagged("x-envoy-degraded"), true},
	} {
		t.Run(name, func(t *testing.T) {
			client, j := behindAProxy(t, c.answer)
			require.NoError(t, get(t.Context(), client))
			require.Equal(t, []string{"retry/retryable", "stop/ok"}, j.reasons())
			assert.Equal(t, c.refunded, j.records()[1].AllowanceLevel == 1)
		})
	}
}

func TestClosingTheConnectionEndsAWait(t *testing.T) {
	for _, h := range []hop{{}, {stream: true}} {
		bubble(t, h.method(), func(t *testing.T) {
			f, began := start(t, policy.ScheduledJob()), time.Now()
			f.Always(h.method(), retrytest.PushBack(time.Minute))
			time.AfterFunc(time.Second, func() { assert.NoError(t, f.conn.Close()) })
			err := h.call(t.Context(), f)
			assert.Equal(t, time.Second, time.Since(began))
			assert.Equal(t, codes.Canceled, status.Code(err))
			assert.ErrorContains(t, err, "connection was closed")
			assert.Len(t, f.calls, 1)
		})
	}
}
