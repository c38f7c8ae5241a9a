package replicas_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc"
	"google.golang.org/grpc/balancer/leastrequest"
	"google.golang.org/grpc/balancer/weightedroundrobin"

	"github.com/retrybudget/retrybudget/interceptor/failover"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/scenario"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
)

var anyLoad = math.Inf(1)

type target struct {
	scenario.Sickness
	leastSuccess, mostLoad float64
}

func (c target) check(t *testing.T, stack scenario.Stack) scenario.ClusterResult {
	t.Helper()
	underrace.Skip(t)
	got := c.Run(t, stack)
	t.Logf("success %.4f, load %.3f, p99 %v, imbalance %.2f", got.Success, got.Load, got.P99, got.Imbalance)
	assert.GreaterOrEqual(t, got.Success, c.leastSuccess)
	assert.LessOrEqual(t, got.Load, c.mostLoad)
	return got
}

func TestTargetsUnderRoundRobin(t *testing.T) {
	for _, c := range []target{
		{scenario.OneFails, 0.95, anyLoad},
		{scenario.OneHangs, 0.95, anyLoad}, // If the hung replica's stop held for the others too, this would be 0.89.
		{scenario.AllDownOnMany, 0, 1.15},
	} {
		bubble(t, c.Name, func(t *testing.T) { c.check(t, wiring.Stack(t, web(), true, rig.RoundRobin)) })
	}
	bubble(t, "one answers Unavailable to a stock client", func(t *testing.T) {
		stack := wiring.Stack(t, web(), true, nil)
		stack.Dial = func() []grpc.DialOption {
			return []grpc.DialOption{grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}],
				"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 3, "initialBackoff": "0.1s", "maxBackoff": "1s",
				"backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"]}}]}`)}
		}
		target{scenario.OneFails, 0.95, anyLoad}.check(t, stack)
	})
}

// children are the policies that failover must work over. least_request and weighted_round_robin are
// registered by their imports.
var children = []string{"round_robin", leastrequest.Name, weightedroundrobin.Name}

func over(child string) grpc.DialOption {
	return grpc.WithDefaultServiceConfig(fmt.Sprintf(`{"loadBalancingConfig": [{%q: {"childPolicy": [{%q: {}}]}}]}`, failover.Name, child))
}

func TestTargetsUnderFailover(t *testing.T) {
	for _, child := range children {
		for _, c := range []target{
			{scenario.OneFails, 0.999, 1.01},
			{scenario.OneHangs, 0.999, 1.03},
			{scenario.OneHangsOnMany, 0.999, 1.15},
			{scenario.TwoFail, 0.999, 1.01},
			{scenario.OneSaysStop, 0.995, anyLoad},
			{scenario.AllAreDown, 0, 1.02},
		} {
			bubble(t, child+"/"+c.Name, func(t *testing.T) { c.check(t, wiring.Stack(t, web(), true, over(child))) })
		}
		bubble(t, child+"/"+scenario.OneIsSlow.Name, func(t *testing.T) {
			got := target{scenario.OneIsSlow, 1, 1.05}.check(t, wiring.Stack(t, web(hedged), true, over(child)))
			assert.LessOrEqual(t, got.P99, 100*ms)
		})
		bubble(t, child+"/"+scenario.AllAreFlaky.Name, func(t *testing.T) {
			got := target{scenario.AllAreFlaky, 0.965, anyLoad}.check(t, wiring.Stack(t, web(), true, over(child)))
			assert.LessOrEqual(t, got.Imbalance, 1.5)
		})
	}
}
