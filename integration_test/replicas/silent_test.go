package replicas_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/failover"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/scenario"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func TestAHungReplicaCostsOneReadInAThousandWithNoAttemptTimeout(t *testing.T) {
	for _, child := range children {
		bubble(t, child, func(t *testing.T) {
			target{scenario.OneHangs, 0.999, 1.03}.check(t, wiring.Stack(t, within5s, true, over(child)))
		})
	}
	bubble(t, "50 clients", func(t *testing.T) {
		target{scenario.OneHangsOnMany, 0.99, 1.1}.check(t, wiring.Stack(t, within5s, true, failover.DialOption()))
	})
}

// startHung returns a fixture whose first replica hangs, while the others answer in 20 ms.
func (s setup) startHung(t *testing.T) *fixture {
	s.dial = withFailover
	f := s.start(t)
	for _, method := range []string{rig.Get, rig.Charge} {
		f.all(method, retrytest.Pass().After(20*ms))
		f.replicas[0].Always(method, retrytest.Hang())
	}
	return f
}

func TestTheAttemptsAtASilentReplicaMove(t *testing.T) {
	bubble(t, "in a burst that no other call follows", func(t *testing.T) {
		f := setup{budget: within5s}.startHung(t)
		began, done := time.Now(), make(chan error)
		for i := range 300 {
			time.AfterFunc(time.Duration(i)*time.Microsecond, func() { done <- get(t.Context(), f) })
		}
		for range 300 {
			assert.NoError(t, <-done)
		}
		assert.Less(t, time.Since(began), 1500*ms)
		assert.Equal(t, []string{"-replica-0"}, f.changes)
	})
	bubble(t, "they are recorded as timeouts at that replica", func(t *testing.T) {
		f := setup{budget: within5s}.startHung(t)
		assert.Zero(t, f.reads(t, time.Second))
		moved := 0
		for _, r := range f.takeRecords() {
			if r.Decision == policy.Retry {
				moved++
				assert.Equal(t, []any{"replica-0", policy.ReasonTimeout, "DeadlineExceeded", time.Duration(0)}, []any{r.Peer, r.Reason, r.StatusCode, r.Delay})
			}
		}
		assert.Equal(t, f.arrivals(rig.Get)[0], moved)
	})
	bubble(t, "if they are streams that await their first response", func(t *testing.T) {
		f := setup{budget: within5s}.startHung(t)
		f.replicas[0].Always(rig.Watch, retrytest.Hang())
		assert.Zero(t, traffic(3*time.Second, func() error { return watch(t.Context(), f) }))
	})
	bubble(t, "whatever the classifier says of their error", func(t *testing.T) {
		never := interceptor.WithClassifier(func(error, bool) bool { return false })
		assert.Zero(t, setup{budget: within5s, options: []interceptor.Option{never}}.startHung(t).reads(t, time.Second))
	})
	bubble(t, "if they are writes to a shared store", func(t *testing.T) {
		b, store := within5s, oneStore()
		b.DefaultSafety = policy.Keyed
		f := setup{budget: b, server: func() []grpc.ServerOption { return wiring.Deduplicating(t, store()) }}.startHung(t)
		f.replicas[0].Script(rig.Charge, retrytest.Pass())
		require.NoError(t, pay(t.Context(), f, "first"))
		assert.Zero(t, traffic(time.Second, func() error { return pay(t.Context(), f, "a") }))
	})
}

func TestAnAttemptThatNothingCanReplaceStaysAtASilentReplica(t *testing.T) {
	withSafety := func(s policy.Safety) policy.Budget {
		b := within5s
		b.DefaultSafety = s
		return b
	}
	off := within5s
	off.RetriesOff = true
	write := func(ctx context.Context, f *fixture) error { return pay(ctx, f, "a") }
	for name, c := range map[string]struct {
		budget policy.Budget
		store  func() idempotency.Store
		call   func(context.Context, *fixture) error
	}{
		"an Unsafe write":                         {withSafety(policy.Unsafe), nil, write},
		"a Confirmed write with no deduplicator":  {within5s, nil, write},
		"a Keyed write whose server ignores keys": {withSafety(policy.Keyed), nil, write},
		"a Keyed write to a memory store":         {withSafety(policy.Keyed), idempotency.NewMemoryStore, write},
		"a read with one attempt":                 {within5s, nil, func(ctx context.Context, f *fixture) error { return get(ctx, f, interceptor.NoRetry()) }},
		"a read whose retries are off":            {off, nil, func(ctx context.Context, f *fixture) error { return get(ctx, f) }},
	} {
		bubble(t, name, func(t *testing.T) {
			s := setup{budget: c.budget}
			if c.store != nil {
				s.server = func() []grpc.ServerOption { return wiring.Deduplicating(t, c.store()) }
			}
			f := s.startHung(t)
			f.replicas[0].Always(rig.Get, retrytest.Pass().After(2*time.Second))
			f.replicas[0].Always(rig.Charge, retrytest.Pass().After(2*time.Second))
			assert.Zero(t, traffic(time.Second, func() error { return c.call(t.Context(), f) }))
			assert.Len(t, f.takeRecords(), 100)
			assert.Equal(t, "-replica-0", f.changes[0], "later calls still avoid it")
		})
	}
}

func TestAReplicaThatOnlyHasSlowRequestsIsNotTakenForSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{budget: within5s, dial: withFailover}.start(t)
		var calls atomic.Int32
		for _, r := range f.replicas {
			r.service.OnGet = func(context.Context, *testsvc.GetRequest) (*testsvc.GetResponse, error) {
				if calls.Add(1)%4 == 0 {
					time.Sleep(4 * time.Second)
				}
				time.Sleep(5 * ms)
				return new(testsvc.GetResponse), nil
			}
		}
		assert.Zero(t, f.reads(t, 10*time.Second))
		assert.EqualValues(t, 1000, calls.Load())
		assert.Empty(t, f.changes)
	})
}

func TestSlowCallsThatMeetOnOneReplicaAreNotMoved(t *testing.T) {
	// Round robin gives every third call to the same replica, which then answers nothing for 4.2 s.
	slowThenTwoQuick := func(t *testing.T, f *fixture, slowCall func(context.Context) error) (failed int) {
		var calls atomic.Int32
		return traffic(3*time.Second, func() error {
			if calls.Add(1)%3 == 0 {
				return slowCall(t.Context())
			}
			return get(t.Context(), f)
		})
	}
	bubble(t, "if their method has had no answer yet", func(t *testing.T) {
		f := setup{budget: within5s, dial: withFailover}.start(t)
		f.all(rig.Watch, retrytest.Pass().After(4200*ms))
		assert.Zero(t, slowThenTwoQuick(t, f, func(ctx context.Context) error { return watch(ctx, f) }))
	})
	bubble(t, "if their method has needed more time than they would have left", func(t *testing.T) {
		f := setup{budget: within5s, dial: withFailover}.start(t)
		f.all(rig.Watch, retrytest.Pass().After(4200*ms))
		require.NoError(t, watch(t.Context(), f))
		assert.Zero(t, slowThenTwoQuick(t, f, func(ctx context.Context) error { return watch(ctx, f) }))
	})
}

func TestAStreamThatNobodyIsReadingIsNotMoved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setup{budget: within5s}.startHung(t)
		var streams []testsvc.TestService_WatchClient
		for range 9 {
			stream, err := f.Watch(t.Context(), &testsvc.WatchRequest{Until: 1})
			require.NoError(t, err)
			streams = append(streams, stream)
		}
		assert.Zero(t, f.reads(t, 2*time.Second))
		for _, stream := range streams {
			_, err := stream.Recv()
			assert.NoError(t, err)
		}
		assert.Equal(t, []int{3, 3, 3}, f.arrivals(rig.Watch))
	})
}

func TestASilentReplicaOverTCP(t *testing.T) {
	var hung retrytest.Injector
	hung.Always(rig.Get, retrytest.Hang())
	cluster := rig.Cluster{rig.ServeTCP(t, new(rig.Service), hung.ServerOptions()...), rig.ServeTCP(t, new(rig.Service)), rig.ServeTCP(t, new(rig.Service))}
	conn, _ := cluster.Dial(t, wiring.NewClient(t, policy.Within(time.Minute)).DialOptions(failover.DialOption())...)
	client := testsvc.NewTestServiceClient(conn)

	var (
		wg     sync.WaitGroup
		inHand atomic.Int32
	)
	read := func() {
		inHand.Add(1)
		wg.Go(func() {
			defer inHand.Add(-1)
			assert.NoError(t, get(t.Context(), client))
		})
	}
	// The reads go on until none is left hanging, since only their answers can show that a late one is.
	for len(hung.Arrivals(rig.Get)) < 5 || inHand.Load() > 0 {
		read()
		time.Sleep(20 * ms)
	}
	wg.Wait()
}
