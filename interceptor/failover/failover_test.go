package failover

import (
	"context"
	"fmt"
	"log/slog"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/balancer"
	_ "google.golang.org/grpc/balancer/leastrequest"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/health/replica"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func TestMain(m *testing.M) {
	rig.CollectLessOften()
	slog.SetDefault(slog.New(slog.DiscardHandler))
	balancer.Register(&spy)
	goleak.VerifyTestMain(m)
}

// spy is failover under another name, and keeps the last balancer that it built.
var spy spyBuilder

type spyBuilder struct {
	builder
	built *failoverBalancer
}

func (*spyBuilder) Name() string { return "spy" }

func (s *spyBuilder) Build(cc balancer.ClientConn, opts balancer.BuildOptions) balancer.Balancer {
	s.built = newBalancer(cc, opts)
	return s.built
}

func TestABadConfigNamesItsCause(t *testing.T) {
	for config, want := range map[string]string{
		`{"childPolicy": "round_robin"}`:                                        `takes {"childPolicy": [`,
		`{"childPolicy": [{"round_robbin": {}}]}`:                               `["round_robbin"] is registered`,
		`{"child_policy": [{"round_robbin": {}}]}`:                              `["round_robbin"] is registered`,
		`{"childPolicy": [{"round_robin": {}, "pick_first": {}}]}`:              "names one policy, not 2",
		`{"childPolicy": [{"retrybudget_failover": {}}]}`:                       "cannot be its own child",
		`{"childPolicy": [{"least_request_experimental": {"choiceCount": 1}}]}`: "child policy least_request_experimental",
	} {
		_, err := grpc.NewClient("passthrough:///", grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithDefaultServiceConfig(fmt.Sprintf(`{"loadBalancingConfig": [{%q: %s}]}`, Name, config)))
		assert.ErrorContains(t, err, want, config)
	}
}

func TestReplacingAThousandAddressesLeaksNothing(t *testing.T) {
	const rounds = 4
	addresses := underrace.Shrink(1000, 100)
	synctest.Test(t, func(t *testing.T) {
		var sick retrytest.Injector
		sick.Always(rig.Get, retrytest.Fail(codes.Unavailable))
		cluster := rig.Cluster{rig.Serve(t, new(rig.Service), sick.ServerOptions()...), rig.Serve(t, new(rig.Service))}
		client, err := interceptor.New(policy.WebRequest())
		require.NoError(t, err)
		conn, r := cluster.Dial(t, client.DialOptions(grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"spy": {}}]}`))...)
		conn.Connect()
		synctest.Wait()

		var seen []weak.Pointer[replica.Replica]
		for round := range rounds {
			var calls sync.WaitGroup
			for range 100 {
				calls.Go(func() { _, _ = testsvc.NewTestServiceClient(conn).Get(t.Context(), new(testsvc.GetRequest)) })
			}
			r.UpdateState(rig.Addresses((round+1)*addresses, addresses))
			calls.Wait()
			synctest.Wait()
			for _, l := range spy.built.links.Range {
				seen = append(seen, weak.Make(l.(*link).replica))
			}
			require.Len(t, seen, (round+1)*addresses)
		}
		r.UpdateState(rig.Addresses(0, 2))
		time.Sleep(time.Minute)

		// Goroutines are left to the bubble, which fails the test if one outlives it.
		runtime.GC()
		runtime.GC() // What grpc-go has put in a sync.Pool survives one collection.
		kept := 0
		for _, p := range seen {
			if p.Value() != nil {
				kept++
			}
		}
		assert.Zero(t, kept)
	})
}

// A fixedPicker is a child that costs nothing.
type fixedPicker struct{ sc balancer.SubConn }

func (p fixedPicker) Pick(balancer.PickInfo) (balancer.PickResult, error) {
	return balancer.PickResult{SubConn: p.sc}, nil
}

// healthyPick returns a pick of a healthy replica and its success, for a call of ours.
func healthyPick(t testing.TB) func() func() {
	set, sc := replica.NewSet(nil), new(struct{ balancer.SubConn })
	p := &picker{child: fixedPicker{sc}, links: new(sync.Map)}
	p.links.Store(sc, &link{replica: set.Add("a")})
	set.Add("b")
	return func() func() {
		route := new(replica.Route)
		info := balancer.PickInfo{Ctx: context.WithValue(context.Background(), replica.RouteKey{}, route)}
		return func() {
			*route = replica.Route{}
			if _, err := p.Pick(info); err != nil || route.Replica() == nil {
				t.Error("no pick", err)
			}
			route.End(health.Succeeded)
		}
	}
}

func TestAHealthyPickAllocatesNothing(t *testing.T) {
	assert.Zero(t, testing.AllocsPerRun(1000, healthyPick(t)()))
}

func BenchmarkHealthyPick(b *testing.B) {
	newCaller := healthyPick(b)
	b.ReportAllocs()
	b.RunParallel(func(pb *testing.PB) {
		for pick := newCaller(); pb.Next(); {
			pick()
		}
	})
}
