// Package reload_test runs clients whose policy comes from a file against a real server.
package reload_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/policy/policyfile"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func TestMain(m *testing.M) {
	rig.CollectLessOften()
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

const ms = time.Millisecond

// A live is a client that follows a file.
type live struct {
	testsvc.TestServiceClient
	t       *testing.T
	path    string
	reloads chan error
}

func follow(t *testing.T, server *rig.Server, settings string, observer policy.Observer) *live {
	t.Helper()
	l := &live{t: t, path: filepath.Join(t.TempDir(), "retry.yaml"), reloads: make(chan error, 1)}
	l.write(settings)
	retry, err := interceptor.New(policy.WebRequest(), interceptor.WithObserver(observer))
	require.NoError(t, err)
	stop, err := policyfile.Watch(l.path, "ledger", retry,
		policyfile.WithInterval(ms), policyfile.WithObserver(func(err error) { l.reloads <- err }))
	require.NoError(t, err)
	t.Cleanup(stop)
	l.TestServiceClient = server.Client(t, retry.DialOptions()...)
	return l
}

func (l *live) write(settings string) {
	text := "version: 1\nbudgets:\n  - {dependency: ledger, callPath: web request, " + settings + "}\n"
	require.NoError(l.t, os.WriteFile(l.path, []byte(text), 0o600))
}

func (l *live) reload(settings string) error {
	l.write(settings)
	return <-l.reloads
}

func failing(t *testing.T, fault retrytest.Fault) (*rig.Server, *retrytest.Injector) {
	faults := new(retrytest.Injector)
	faults.Always(rig.Get, fault)
	faults.Always(rig.Charge, fault)
	return rig.Serve(t, new(rig.Service), faults.ServerOptions()...), faults
}

func TestThousandReloadsUnderLoadFailNoCall(t *testing.T) {
	reloads := underrace.Shrink(1000, 300)
	synctest.Test(t, func(t *testing.T) {
		// Each call needs its retry, and outlasts a reload.
		server := rig.Serve(t, &rig.Service{OnGet: func(ctx context.Context, _ *testsvc.GetRequest) (*testsvc.GetResponse, error) {
			time.Sleep(2 * ms)
			if len(metadata.ValueFromIncomingContext(ctx, wire.PreviousAttempts)) == 0 {
				return nil, status.Error(codes.Unavailable, "try again")
			}
			return new(testsvc.GetResponse), nil
		}})
		version := func(n int) string {
			return fmt.Sprintf("timeoutMs: %d, totalBudgetMs: %d, baseDelayMs: 0, allowance: {tokens: %d}", 100+n, 10*(100+n), 50+n%7)
		}
		var (
			seen         sync.Map
			calls, mixed atomic.Int64
		)
		client := follow(t, server, version(0), policy.Observer{OnAttempt: func(_ context.Context, r policy.Record) {
			seen.Store(r.Timeout, true)
			if r.Total != 10*r.Timeout {
				mixed.Add(1)
			}
		}})

		var (
			wg   sync.WaitGroup
			done atomic.Bool
		)
		for i := range 8 {
			wg.Go(func() {
				for time.Sleep(time.Duration(i) * ms); !done.Load(); calls.Add(1) {
					assert.NoError(t, rig.CallGet(t.Context(), client))
					time.Sleep(ms)
				}
			})
		}
		for n := 1; n <= reloads; n++ {
			assert.NoError(t, client.reload(version(n)))
		}
		done.Store(true)
		wg.Wait()

		versions := 0
		for range seen.Range {
			versions++
		}
		t.Logf("%d calls under %d versions", calls.Load(), versions)
		assert.GreaterOrEqual(t, versions, reloads-1, "the versions were really in use")
		assert.Zero(t, mixed.Load(), "attempts with parts of two versions")
	})
}

func TestCallInFlightKeepsItsPolicy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, faults := failing(t, retrytest.Hang())
		client := follow(t, server, "maxAttempts: 3", policy.Observer{})
		result := make(chan error)
		go func() { result <- rig.CallGet(t.Context(), client) }()
		synctest.Wait()

		require.NoError(t, client.reload("maxAttempts: 1"))
		require.Error(t, <-result)
		assert.Len(t, faults.Arrivals(rig.Get), 3)
		require.Error(t, rig.CallGet(t.Context(), client))
		assert.Len(t, faults.Arrivals(rig.Get), 3+1)
	})
}

func TestReloadDoesNotRefillTheAllowance(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const small = "allowance: {tokens: 4, perSecond: 0.001}"
		server, faults := failing(t, retrytest.Fail(codes.Unavailable))
		client := follow(t, server, small, policy.Observer{})
		for range 10 {
			require.Error(t, rig.CallGet(t.Context(), client))
		}
		require.Len(t, faults.Arrivals(rig.Get), 10+4)

		require.NoError(t, client.reload(small+", timeoutMs: 900"))
		require.Error(t, rig.CallGet(t.Context(), client))
		assert.Len(t, faults.Arrivals(rig.Get), 10+4+1)
	})
}

func TestMisspeltMethodDoesNotCostARuleItsSafety(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, faults := failing(t, retrytest.Fail(codes.Unavailable))
		client := follow(t, server, "methods: {"+rig.Charge+": {safety: unsafe}}", policy.Observer{})
		assert.ErrorContains(t, client.reload("methods: {"+rig.Charge+"r: {safety: unsafe}}"), "matches no method")

		_, err := client.Charge(t.Context(), new(testsvc.ChargeRequest), grpc.WaitForReady(true))
		require.Error(t, err)
		assert.Len(t, faults.Arrivals(rig.Charge), 1)
	})
}
