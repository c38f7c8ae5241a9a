package integration_test

import (
	"context"
	"net"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func TestConnectionDown(t *testing.T) {
	for _, s := range []policy.Safety{policy.Idempotent, policy.Confirmed, policy.Unsafe} {
		bubble(t, "back 50 ms after a refused dial, "+string(s), func(t *testing.T) {
			f := start(t, web(safety(s)))
			f.server.Stop()
			time.AfterFunc(50*ms, f.server.Start)
			require.NoError(t, charge(t.Context(), f))
			assert.Equal(t, []string{"retry/never_sent", "stop/ok"}, f.reasons())
			arrival := f.Arrivals(rig.Charge)[0]
			assert.Equal(t, 1500*ms, arrival.Deadline.Sub(arrival.Time), "the wait is outside the attempt timeout")
		})
	}
	for _, limit := range []time.Duration{300 * ms, time.Second, time.Minute} {
		bubble(t, "never back, within "+limit.String(), func(t *testing.T) {
			f, began := start(t, web()), time.Now()
			f.server.Stop()
			ctx, cancel := context.WithTimeout(t.Context(), limit)
			defer cancel()
			err := get(ctx, f)
			assert.Equal(t, codes.Unavailable, status.Code(err))
			assert.ErrorContains(t, err, rig.ErrRefused.Error())
			assert.Less(t, time.Since(began), min(limit, 5*time.Second))
		})
	}
	bubble(t, "WaitForReady(false) does not wait", func(t *testing.T) {
		f, began := start(t, web()), time.Now()
		f.server.Stop()
		gaveUp(t, get(t.Context(), f, grpc.WaitForReady(false)), policy.Escalate, policy.ReasonAttemptsUsed)
		assert.Less(t, time.Since(began), 400*ms)
	})
	bubble(t, "calls fail at once after Total of it, until a pause", func(t *testing.T) {
		f := start(t, web())
		f.server.Stop()
		for began := time.Now(); time.Since(began) < 5*time.Second; {
			require.Error(t, get(t.Context(), f))
		}
		began := time.Now()
		gaveUp(t, get(t.Context(), f), policy.Escalate, policy.ReasonUnreachable)
		assert.Zero(t, time.Since(began))

		other := start(t, web())
		other.server.Stop()
		time.AfterFunc(50*ms, other.server.Start)
		require.NoError(t, get(t.Context(), other.server.Client(t, f.retry.DialOptions()...)), "another connection has its own clock")

		time.Sleep(5 * time.Second)
		gaveUp(t, get(t.Context(), f), policy.Escalate, policy.ReasonAttemptsUsed)
	})
}

func TestRestartOnTCPLosesNothing(t *testing.T) {
	var (
		mu   sync.Mutex
		runs = make(map[string][]time.Time) // the deadline of each run, by account
	)
	// The timeouts are long so that a busy machine cannot make an attempt time out, which would rightly repeat a Keyed call.
	const calls, attemptTimeout = 250, 20 * time.Second
	patient := func(b *policy.Budget) { b.AttemptTimeout, b.Total = attemptTimeout, 4*attemptTimeout }
	service := &rig.Service{OnCharge: func(ctx context.Context, req *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
		deadline, _ := ctx.Deadline()
		mu.Lock()
		runs[req.GetAccount()] = append(runs[req.GetAccount()], deadline)
		mu.Unlock()
		return new(testsvc.ChargeResponse), nil
	}}
	serve := func(address string) (*grpc.Server, string) {
		listener, err := net.Listen("tcp", address)
		require.NoError(t, err)
		server := grpc.NewServer(grpc.WaitForHandlers(true))
		testsvc.RegisterTestServiceServer(server, service)
		go server.Serve(listener) //nolint:errcheck // it ends with Stop
		t.Cleanup(server.Stop)
		return server, listener.Addr().String()
	}
	server, address := serve("127.0.0.1:0")

	var conns []*grpc.ClientConn
	for _, s := range []policy.Safety{policy.Keyed, policy.Unsafe} {
		conn, err := grpc.NewClient(address, newClient(t, web(safety(s), patient)).DialOptions(grpc.WithTransportCredentials(insecure.NewCredentials()), quickRedial)...)
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, conn.Close()) })
		require.NoError(t, get(t.Context(), testsvc.NewTestServiceClient(conn)))
		conns = append(conns, conn)
	}
	server.Stop()
	for _, conn := range conns {
		require.True(t, conn.WaitForStateChange(t.Context(), connectivity.Ready))
	}

	var wg sync.WaitGroup
	wg.Go(func() {
		inParallel(calls, func(i int) {
			time.Sleep(time.Duration(i) * 2 * ms)
			req := &testsvc.ChargeRequest{Account: strconv.Itoa(i)}
			_, err := testsvc.NewTestServiceClient(conns[i%2]).Charge(t.Context(), req)
			assert.NoError(t, err)
		})
	})
	time.Sleep(450 * ms)
	restarted := time.Now()
	serve(address)
	wg.Wait()

	mu.Lock()
	defer mu.Unlock()
	assert.Len(t, runs, calls)
	whole := 0
	for account, deadlines := range runs {
		assert.Len(t, deadlines, 1, account)
		if deadlines[0].Sub(restarted) >= attemptTimeout {
			whole++
		}
	}
	// Nine calls in ten began before the restart. An attempt that begins during a dial does wait on its own time.
	assert.Greater(t, whole, calls/2, "waiting for the connection must not use the next attempt's time")
}
