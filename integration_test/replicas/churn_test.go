package replicas_test

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	"github.com/retrybudget/retrybudget/interceptor/failover"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func TestTheConfigCanChangeUnderTraffic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{dial: withFailover}.start(t)
		f.replicas[0].Always(rig.Get, unavailable)
		var reconfigure sync.WaitGroup
		reconfigure.Go(func() {
			for _, config := range []string{
				`{"loadBalancingConfig": [{"retrybudget_failover": {"childPolicy": [{"unknown": {}}, {"least_request_experimental": {}}]}}]}`,
				`{"loadBalancingPolicy": "retrybudget_failover"}`,
			} {
				time.Sleep(time.Second)
				state := rig.Addresses(0, 3)
				state.ServiceConfig = f.resolver.CC().ParseServiceConfig(config)
				assert.NoError(t, state.ServiceConfig.Err)
				f.resolver.UpdateState(state)
			}
		})
		assert.Zero(t, f.reads(t, 4*time.Second))
		reconfigure.Wait()
		assert.Less(t, f.arrivals(rig.Get)[0], 30)
		assert.InDelta(t, f.arrivals(rig.Get)[1], f.arrivals(rig.Get)[2], 60)
	})
}

func TestAnIdleConnectionWakesUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{dial: append(withFailover, grpc.WithIdleTimeout(time.Minute))}.start(t)
		f.replicas[0].Always(rig.Get, unavailable)
		for range 2 {
			assert.Zero(t, f.reads(t, time.Second))
			time.Sleep(time.Hour)
		}
		assert.Equal(t, []string{"-replica-0", "-replica-0"}, f.changes)
	})
}

// A tcpReplica can be restarted at the same address.
type tcpReplica struct {
	address string
	server  *grpc.Server
}

func (r *tcpReplica) start(t *testing.T, service *rig.Service) {
	t.Helper()
	listener, err := net.Listen("tcp", cmp.Or(r.address, "127.0.0.1:0"))
	require.NoError(t, err)
	r.address, r.server = listener.Addr().String(), grpc.NewServer(wiring.Signals(t)...)
	testsvc.RegisterTestServiceServer(r.server, service)
	go r.server.Serve(listener) //nolint:errcheck // It ends with Stop.
	t.Cleanup(r.server.Stop)
}

func TestARollingRestartOnTCP(t *testing.T) {
	for name, graceful := range map[string]bool{"graceful": true, "abrupt": false} {
		t.Run(name, func(t *testing.T) {
			var (
				l        ledger
				replicas [3]tcpReplica
				state    resolver.State
			)
			service := &rig.Service{OnCharge: func(ctx context.Context, req *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
				defer time.Sleep(2 * ms) // A restart should find writes that have run and not yet answered.
				return l.charge(ctx, req)
			}}
			for i := range replicas {
				replicas[i].start(t, service)
				state.Addresses = append(state.Addresses, resolver.Address{Addr: replicas[i].address})
			}
			r := manual.NewBuilderWithScheme("replicas")
			r.InitialState(state)
			// The long timeouts keep a busy machine from failing a call.
			budget := policy.MessageHandler()
			budget.DefaultSafety, budget.BaseDelay = policy.Unsafe, 10*ms
			conn, err := grpc.NewClient("replicas:///", wiring.NewClient(t, budget).DialOptions(
				failover.DialOption(), grpc.WithResolvers(r), grpc.WithTransportCredentials(insecure.NewCredentials()),
				grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 10 * ms, Multiplier: 1, MaxDelay: 10 * ms}, MinConnectTimeout: time.Minute}))...)
			require.NoError(t, err)
			defer conn.Close() //nolint:errcheck // Nothing is in flight.
			client := testsvc.NewTestServiceClient(conn)

			var (
				callers sync.WaitGroup
				done    atomic.Bool
			)
			defer callers.Wait()
			defer done.Store(true)
			for caller := range 8 {
				callers.Go(func() {
					for n := 0; !done.Load(); n++ {
						assert.NoError(t, get(t.Context(), client))
						account := fmt.Sprint(caller, "/", n)
						if err := pay(t.Context(), client, account); err == nil || graceful {
							assert.NoError(t, err)
							assert.Equal(t, 1, l.of(account))
						}
					}
				})
			}
			for restart := range 9 {
				replica := &replicas[restart%len(replicas)]
				if graceful {
					replica.server.GracefulStop()
				} else {
					replica.server.Stop()
				}
				time.Sleep(20 * ms)
				replica.start(t, service)
				require.Eventually(t, func() bool {
					var p peer.Peer
					return get(t.Context(), client, grpc.Peer(&p)) == nil && p.Addr.String() == replica.address
				}, time.Minute, ms)
			}
			done.Store(true)
			callers.Wait()
			l.mu.Lock()
			defer l.mu.Unlock()
			assert.NotEmpty(t, l.effects)
			for account, n := range l.effects {
				assert.Equal(t, 1, n, account)
			}
		})
	}
}
