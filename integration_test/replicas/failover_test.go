package replicas_test

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/balancer/weightedroundrobin"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/failover"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

var withFailover = []grpc.DialOption{failover.DialOption()}

// atRandom has a child that would often return to the same replica by itself.
var atRandom = []grpc.DialOption{over(children[1])}

func TestACallAvoidsTheReplicasThatItHasTried(t *testing.T) {
	unlimited := func(b *policy.Budget) { b.Allowance.Disabled = true }
	for name, c := range map[string]struct {
		budget policy.Budget
		method string
		fault  retrytest.Fault
		call   func(context.Context, testsvc.TestServiceClient, ...grpc.CallOption) error
	}{
		"retries": {web(unlimited), rig.Get, unavailable, get},
		"hedges":  {web(unlimited, hedged), rig.Get, retrytest.Hang(), get},
		"streams": {web(unlimited), rig.Watch, unavailable, watch},
	} {
		bubble(t, name, func(t *testing.T) {
			f := setup{budget: c.budget, dial: atRandom}.start(t)
			f.all(c.method, c.fault)
			for n := 1; n <= 20; n++ {
				require.Error(t, c.call(t.Context(), f))
				require.Equal(t, []int{n, n, n}, f.arrivals(c.method))
			}
		})
	}
	bubble(t, "resumes, which go on to the one tried longest ago", func(t *testing.T) {
		f := setup{budget: web(unlimited), dial: atRandom}.start(t)
		for _, r := range f.replicas {
			r.service.OnWatch = func(req *testsvc.WatchRequest, stream testsvc.TestService_WatchServer) error {
				if req.GetAfter() == 30 {
					return nil
				}
				return cmp.Or(stream.Send(&testsvc.WatchResponse{Sequence: req.GetAfter() + 1}), errDown)
			}
		}
		require.NoError(t, watch(t.Context(), f, interceptor.Resume(func(_ *testsvc.WatchRequest, last *testsvc.WatchResponse) (*testsvc.WatchRequest, bool) {
			return &testsvc.WatchRequest{After: last.GetSequence()}, true
		})))
		peers := peersOf(f.takeRecords())
		require.Len(t, peers, 31)
		for i := range peers[2:] {
			assert.Equal(t, 3, rig.Distinct(peers[i:i+3]), peers)
		}
	})
	for name, s := range map[string]setup{
		"one replica": {replicas: 1, dial: withFailover}, "pick_first": {dial: []grpc.DialOption{over("pick_first")}},
	} {
		bubble(t, "is not failed for want of an untried replica, with "+name, func(t *testing.T) {
			f := s.start(t)
			for _, r := range f.replicas {
				r.Script(rig.Get, unavailable, unavailable)
			}
			require.NoError(t, get(t.Context(), f))
			assert.Equal(t, 1, rig.Distinct(peersOf(f.takeRecords())))
		})
	}
}

func TestWhatSetsAReplicaAside(t *testing.T) {
	// run gives the first replica 20 calls, one at a time, and returns how many had arrived when it was set aside.
	run := func(t *testing.T, s setup, fault retrytest.Fault, opts ...grpc.CallOption) (arrivals int) {
		s.dial = withFailover
		f := s.start(t)
		f.replicas[0].Always(rig.Get, fault)
		for len(f.changes) == 0 && f.arrivals(rig.Get)[0] < 20 {
			_ = get(t.Context(), f, opts...)
			time.Sleep(ms)
		}
		if len(f.changes) == 0 {
			return 0
		}
		assert.Equal(t, []string{"-replica-0"}, f.changes)
		if lines := f.logged("replica set aside"); assert.Len(t, lines, 1) {
			assert.Regexp(t, `level=WARN .* dependency=retrybudget.testsvc.v1.TestService peer=replica-0`, lines[0])
		}
		return f.arrivals(rig.Get)[0]
	}
	classifier := func(retryable bool) setup {
		return setup{options: []interceptor.Option{interceptor.WithClassifier(func(error, bool) bool { return retryable })}}
	}
	for name, c := range map[string]struct {
		setup
		fault retrytest.Fault
		want  int
	}{
		"five retryable errors":                             {setup{}, unavailable, 5},
		"five errors that say stop":                         {setup{}, retrytest.PushBack(-1), 5},
		"five timeouts":                                     {setup{}, retrytest.Hang(), 5},
		"five losses to a hedge":                            {setup{budget: web(hedged)}, retrytest.Pass().After(time.Second), 5},
		"five errors that a classifier picks":               {classifier(true), retrytest.Fail(codes.Internal), 5},
		"errors that a classifier passes over do not count": {classifier(false), unavailable, 0},
		"an application's answers do not count":             {setup{}, retrytest.Fail(codes.NotFound), 0},
		"refusals do not count":                             {setup{}, retrytest.Fail(codes.ResourceExhausted), 0},
		"an application's Internal errors do not count":     {setup{}, retrytest.Fail(codes.Internal), 0},
	} {
		bubble(t, name, func(t *testing.T) { assert.Equal(t, c.want, run(t, c.setup, c.fault)) })
	}
	bubble(t, "five failures of calls that are not retried", func(t *testing.T) {
		assert.Equal(t, 5, run(t, setup{}, unavailable, interceptor.NoRetry()))
	})
	bubble(t, "five streams that never respond", func(t *testing.T) {
		f := setup{dial: withFailover}.start(t)
		f.replicas[0].Always(rig.Watch, retrytest.Hang())
		assert.Zero(t, traffic(5*time.Second, func() error { return watch(t.Context(), f) }))
		assert.Equal(t, []string{"-replica-0"}, f.changes)
	})
	bubble(t, "four failures in five, though never five in a row", func(t *testing.T) {
		f := setup{dial: withFailover}.start(t)
		f.replicas[0].Script(rig.Get, slices.Repeat([]retrytest.Fault{unavailable, unavailable, unavailable, unavailable, retrytest.Pass()}, 10)...)
		assert.Zero(t, f.reads(t, 3*time.Second))
		assert.Contains(t, f.changes, "-replica-0")
	})
	bubble(t, "one failure in twenty is too few", func(t *testing.T) {
		f := setup{dial: withFailover}.start(t)
		f.replicas[0].Script(rig.Get, slices.Repeat(append(slices.Repeat([]retrytest.Fault{retrytest.Pass()}, 19), unavailable), 10)...)
		assert.Zero(t, f.reads(t, 6*time.Second))
		assert.Empty(t, f.changes)
	})
	bubble(t, "calls that their callers cancel do not count", func(t *testing.T) {
		f := setup{dial: withFailover}.start(t)
		f.replicas[0].Always(rig.Get, retrytest.Hang())
		traffic(time.Second, func() error {
			ctx, cancel := context.WithCancel(t.Context())
			defer time.AfterFunc(ms, cancel).Stop()
			return get(ctx, f)
		})
		assert.Empty(t, f.changes)
	})
	bubble(t, "hedges that lose to the attempt before them do not count", func(t *testing.T) {
		f := setup{replicas: 2, budget: web(hedged, func(b *policy.Budget) { b.MaxAttempts = 2 }), dial: withFailover}.start(t)
		f.all(rig.Get, retrytest.Pass().After(30*ms))
		for range 20 {
			require.NoError(t, get(t.Context(), f))
		}
		assert.Equal(t, []int{20, 20}, f.arrivals(rig.Get))
		assert.Empty(t, f.changes)
	})
	bubble(t, "an outage of every replica sets none aside", func(t *testing.T) {
		f := setup{dial: withFailover}.start(t)
		f.all(rig.Get, retrytest.Pass().After(50*ms))
		time.AfterFunc(time.Second, func() { f.all(rig.Get, unavailable.After(50*ms)) })
		assert.NotZero(t, f.reads(t, 3*time.Second))
		assert.Empty(t, f.changes)
	})
}

func TestAtMostTwoThirdsAreSetAside(t *testing.T) {
	aside := func(f *fixture) (n int) {
		for _, change := range f.changes {
			n += map[byte]int{'-': 1, '+': -1}[change[0]]
		}
		return n
	}
	bubble(t, "of the replicas that are connected", func(t *testing.T) {
		f := setup{replicas: 9, dial: withFailover}.start(t)
		for _, r := range f.replicas[:7] {
			r.Always(rig.Get, unavailable)
		}
		f.reads(t, 3*time.Second)
		assert.Equal(t, 6, aside(f))

		f.replicas[8].server.Stop()
		f.reads(t, time.Second)
		assert.Equal(t, 5, aside(f))
	})
	bubble(t, "a replica that is set aside serves when no other can", func(t *testing.T) {
		f := setup{dial: withFailover}.start(t)
		f.replicas[0].Always(rig.Get, unavailable)
		f.reads(t, 10*time.Second)
		require.Equal(t, 1, aside(f))
		f.replicas[0].Always(rig.Get, retrytest.Pass())
		f.replicas[1].server.Stop()
		f.replicas[2].server.Stop()
		synctest.Wait()
		assert.NoError(t, get(t.Context(), f, interceptor.NoRetry()))
	})
}

// A sickReplica notes when each Get arrives.
type sickReplica struct {
	mu      sync.Mutex
	arrived []time.Time
	well    atomic.Bool
	// overlapped is set if one arrives while another is in hand.
	inHand     atomic.Int32
	overlapped atomic.Bool
}

// sicken makes the first replica take d to fail, and runs traffic until it is set aside.
func sicken(t *testing.T, f *fixture, d time.Duration) *sickReplica {
	t.Helper()
	s := new(sickReplica)
	f.replicas[0].service.OnGet = func(ctx context.Context, _ *testsvc.GetRequest) (*testsvc.GetResponse, error) {
		if s.well.Load() {
			return new(testsvc.GetResponse), nil
		}
		s.mu.Lock()
		s.arrived = append(s.arrived, time.Now())
		s.mu.Unlock()
		defer s.inHand.Add(-1)
		if s.inHand.Add(1) > 1 {
			s.overlapped.Store(true)
		}
		clock.Sleep(ctx, d)
		return nil, errDown
	}
	for len(f.changes) == 0 {
		require.NoError(t, get(t.Context(), f))
		time.Sleep(ms)
	}
	synctest.Wait()
	s.arrived = s.arrived[len(s.arrived)-1:]
	return s
}

func TestProbes(t *testing.T) {
	bubble(t, "come 100 ms apart, doubling to 5 s", func(t *testing.T) {
		underrace.Skip(t)
		f := setup{dial: withFailover}.start(t)
		s := sicken(t, f, 0)
		assert.Zero(t, f.reads(t, 20*time.Second))
		require.Len(t, s.arrived, 9)
		for i, want := range []int{100, 200, 400, 800, 1600, 3200, 5000, 5000} {
			assert.InDelta(t, want, s.arrived[i+1].Sub(s.arrived[i]).Milliseconds(), 40, "probe %d", i+1)
		}
	})
	bubble(t, "come one at a time, and are first attempts", func(t *testing.T) {
		f := setup{budget: policy.MessageHandler(), dial: withFailover}.start(t)
		s := sicken(t, f, time.Hour)
		f.replicas[1].Script(rig.Get, slices.Repeat([]retrytest.Fault{unavailable, retrytest.Pass()}, 1000)...)
		assert.Zero(t, f.reads(t, 30*time.Second))
		assert.Greater(t, len(s.arrived), 3)
		assert.False(t, s.overlapped.Load())
		for _, a := range f.replicas[0].Arrivals(rig.Get) {
			assert.Empty(t, a.Metadata["grpc-previous-rpc-attempts"])
		}
	})
	for name, c := range map[string]struct {
		deadline time.Duration
		option   grpc.CallOption
	}{
		"one attempt":                 {time.Hour, interceptor.NoRetry()},
		"a deadline within its first": {time.Second, grpc.EmptyCallOption{}},
		"a Total within its first":    {time.Hour, interceptor.Total(time.Second)},
	} {
		bubble(t, "spare a call with "+name, func(t *testing.T) {
			f := setup{dial: withFailover}.start(t)
			sicken(t, f, time.Hour)
			var n atomic.Int32
			assert.Zero(t, traffic(underrace.Shrink(20*time.Second, 5*time.Second), func() error {
				if n.Add(1)%5 == 0 {
					return get(t.Context(), f)
				}
				ctx, cancel := context.WithTimeout(t.Context(), c.deadline)
				defer cancel()
				return get(ctx, f, c.option)
			}))
		})
	}
	bubble(t, "go on after one whose caller panics", func(t *testing.T) {
		var explode atomic.Bool
		bomb := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			err := next(ctx, method, req, reply, cc, opts...)
			if err != nil && explode.Swap(false) {
				panic("boom")
			}
			return err
		}
		f := setup{dial: append(withFailover, grpc.WithChainUnaryInterceptor(bomb))}.start(t)
		s := sicken(t, f, 0)
		time.Sleep(time.Second)
		explode.Store(true)
		assert.Panics(t, func() {
			for range 3 {
				_ = get(t.Context(), f)
			}
		})
		s.well.Store(true)
		f.reads(t, 2*time.Second)
		assert.Equal(t, []string{"-replica-0", "+replica-0"}, f.changes)
	})
}

func TestARecoveredReplicaHasItsShareWithinSixSeconds(t *testing.T) {
	for _, child := range children {
		for name, takes := range map[string]time.Duration{"errors": 0, "a hang": time.Hour} {
			for kind, opts := range map[string][]grpc.CallOption{"retried": nil, "not retried": {interceptor.NoRetry()}} {
				if opts != nil && child != children[0] {
					continue
				}
				bubble(t, child+"/"+name+"/"+kind, func(t *testing.T) {
					// The race detector gets one case, with the child that no smaller test uses.
					if child != weightedroundrobin.Name || takes > 0 {
						underrace.Skip(t)
					}
					f := setup{dial: []grpc.DialOption{over(child)}}.start(t)
					s := sicken(t, f, takes)
					call := func() error { return get(t.Context(), f, opts...) }
					// The worst moment to recover is just after a probe has arrived, at the longest interval.
					var recovery sync.WaitGroup
					recovery.Go(func() {
						for probes := 0; probes < 10; time.Sleep(ms) {
							s.mu.Lock()
							probes = len(s.arrived)
							s.mu.Unlock()
						}
						s.well.Store(true)
						time.Sleep(6 * time.Second)
						before := f.arrivals(rig.Get)[0]
						time.Sleep(6 * time.Second)
						assert.InDelta(t, 200, f.arrivals(rig.Get)[0]-before, 60)
					})
					traffic(50*time.Second, call)
					recovery.Wait()
					assert.Equal(t, []string{"-replica-0", "+replica-0"}, f.changes)
					assert.Len(t, f.logged(`level=INFO msg="replica brought back"`), 1)
				})
			}
		}
	}
	bubble(t, "it recovers though the attempts that it left hanging time out later", func(t *testing.T) {
		f := setup{dial: withFailover}.start(t)
		f.replicas[0].Always(rig.Get, retrytest.Hang())
		time.AfterFunc(1600*ms, func() { f.replicas[0].Always(rig.Get, retrytest.Pass().After(200*ms)) })
		assert.Zero(t, f.reads(t, 5*time.Second))
		assert.Equal(t, []string{"-replica-0", "+replica-0"}, f.changes)
	})
	bubble(t, "a stream that is still open shows the recovery", func(t *testing.T) {
		f := setup{dial: withFailover}.start(t)
		sicken(t, f, 0)
		time.Sleep(time.Second)
		for range 3 {
			chat, err := f.Chat(t.Context())
			require.NoError(t, err)
			require.NoError(t, chat.Send(new(testsvc.ChatRequest)))
			_, err = chat.Recv()
			require.NoError(t, err)
		}
		assert.Equal(t, []string{"-replica-0", "+replica-0"}, f.changes)
	})
}

func TestCallsThatDoNotPassThroughTheInterceptor(t *testing.T) {
	bubble(t, "are balanced on a connection that has none", func(t *testing.T) {
		f := setup{}.start(t)
		conn, _ := f.cluster.Dial(t, failover.DialOption())
		conn.Connect()
		synctest.Wait()
		for range 30 {
			require.NoError(t, get(t.Context(), testsvc.NewTestServiceClient(conn)))
		}
		assert.Equal(t, []int{10, 10, 10}, f.arrivals(rig.Get))
	})
	bubble(t, "avoid a replica that is set aside, and can bring it back", func(t *testing.T) {
		f := setup{}.start(t)
		// Only unary calls pass through the Client.
		conn, _ := f.cluster.Dial(t, failover.DialOption(), grpc.WithChainUnaryInterceptor(wiring.NewClient(t, web()).UnaryClientInterceptor()))
		client := testsvc.NewTestServiceClient(conn)
		f.replicas[0].Always(rig.Get, unavailable)
		f.replicas[0].Always(rig.Watch, unavailable)
		traffic(time.Second, func() error { return get(t.Context(), client) })
		watches := func() error { return watch(t.Context(), client) }
		assert.InDelta(t, 3, traffic(10*time.Second, watches), 2, "only probes fail")

		f.replicas[0].Always(rig.Watch, retrytest.Pass())
		assert.Zero(t, traffic(6*time.Second, watches))
		before := f.arrivals(rig.Watch)[0]
		traffic(3*time.Second, watches)
		assert.Equal(t, 100, f.arrivals(rig.Watch)[0]-before)
	})
}
