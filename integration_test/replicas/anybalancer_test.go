package replicas_test

import (
	"cmp"
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

var roundRobin = []grpc.DialOption{rig.RoundRobin}

func TestAServerWhoseRetriesAreFailing(t *testing.T) {
	// after makes single attempts that end as given, and then a call whose first attempt hears that retries are failing.
	after := func(t *testing.T, earlier ...retrytest.Fault) error {
		f := setup{replicas: 1}.start(t)
		r := f.replicas[0]
		r.Script(rig.Get, earlier...)
		for range earlier {
			_ = get(t.Context(), f, interceptor.NoRetry())
		}
		failing := true
		r.service.OnGet = func(ctx context.Context, _ *testsvc.GetRequest) (*testsvc.GetResponse, error) {
			if failing {
				failing = false
				return nil, cmp.Or(grpc.SetTrailer(ctx, metadata.Pairs("retry-failing", "1")), errDown)
			}
			return new(testsvc.GetResponse), nil
		}
		return get(t.Context(), f)
	}
	ok, notFound, internal := retrytest.Pass(), retrytest.Fail(codes.NotFound), retrytest.Fail(codes.Internal)
	for name, earlier := range map[string][]retrytest.Fault{
		"a success": {ok}, "a success three attempts ago": {ok, unavailable, unavailable}, "an application's answer": {notFound},
	} {
		bubble(t, "is retried after "+name, func(t *testing.T) { assert.NoError(t, after(t, earlier...)) })
	}
	for name, earlier := range map[string][]retrytest.Fault{
		"no attempt": nil, "three failures": {ok, unavailable, unavailable, unavailable}, "an error that proves nothing": {internal},
	} {
		bubble(t, "is not after "+name, func(t *testing.T) { assert.Equal(t, policy.ReasonServerStop, reasonOf(t, after(t, earlier...))) })
	}
}

func TestARetryAfterATimeout(t *testing.T) {
	// spent returns how many tokens are missing after ten calls, one at a time. Only a refund earns any.
	spent := func(t *testing.T, replicas int, faults func(*fixture)) float64 {
		b := web(func(b *policy.Budget) { b.Allowance = policy.Allowance{PerSuccess: 1e-9, PerSecond: 1e-9} })
		f := setup{replicas: replicas, budget: b, dial: roundRobin}.start(t)
		faults(f)
		for range 10 {
			require.NoError(t, get(t.Context(), f))
		}
		records := f.takeRecords()
		return 50 * (1 - records[len(records)-1].AllowanceLevel)
	}
	hang, pass := retrytest.Hang(), retrytest.Pass()
	bubble(t, "is refunded if it escapes a peer that keeps timing out", func(t *testing.T) {
		assert.InDelta(t, 1, spent(t, 2, func(f *fixture) { f.replicas[0].Always(rig.Get, hang) }), 0.01, "the first timeout proves nothing")
	})
	bubble(t, "is not refunded if the peer that timed out answers in between", func(t *testing.T) {
		assert.InDelta(t, 3, spent(t, 2, func(f *fixture) { f.replicas[0].Script(rig.Get, hang, pass, hang, pass, hang) }), 0.01)
	})
	bubble(t, "is not refunded if it succeeds on the same peer", func(t *testing.T) {
		assert.InDelta(t, 2, spent(t, 1, func(f *fixture) { f.replicas[0].Script(rig.Get, hang, hang) }), 0.01)
	})
	bubble(t, "is not refunded if the timeouts are minutes apart", func(t *testing.T) {
		f := setup{replicas: 2, dial: roundRobin}.start(t)
		f.replicas[0].Always(rig.Get, hang)
		for range 4 {
			require.NoError(t, get(t.Context(), f))
			if records := f.takeRecords(); len(records) > 1 {
				assert.Less(t, records[1].AllowanceLevel, 1.0)
			}
			time.Sleep(3 * time.Minute)
		}
		assert.GreaterOrEqual(t, f.arrivals(rig.Get)[0], 3)
	})
}

func TestRecordsNameThePeer(t *testing.T) {
	bubble(t, "of unary calls and streams", func(t *testing.T) {
		f := setup{replicas: 2, dial: roundRobin}.start(t)
		for _, r := range f.replicas {
			r.Script(rig.Get, unavailable)
			r.Script(rig.Watch, unavailable)
		}
		for _, call := range []func(context.Context, testsvc.TestServiceClient, ...grpc.CallOption) error{get, watch} {
			require.NoError(t, call(t.Context(), f))
			peers := peersOf(f.takeRecords())
			assert.ElementsMatch(t, []string{rig.Address(0), rig.Address(1)}, peers[:2])
			assert.Equal(t, peers[0], peers[2])
		}
		assert.Len(t, f.logged("peer="+rig.Address(1)), 2)
	})
	bubble(t, "an attempt that reached no peer names none", func(t *testing.T) {
		f := setup{replicas: 1}.start(t)
		f.replicas[0].server.Stop()
		synctest.Wait()
		require.Error(t, get(t.Context(), f, interceptor.NoRetry()))
		require.Error(t, watch(t.Context(), f, interceptor.NoRetry()))
		assert.Equal(t, []string{"", ""}, peersOf(f.takeRecords()))
	})
}
