package bench

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc"
	_ "google.golang.org/grpc/balancer/leastrequest"
	_ "google.golang.org/grpc/xds" // This registers outlier detection.

	"github.com/retrybudget/retrybudget/interceptor/failover"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/scenario"
	"github.com/retrybudget/retrybudget/policy"
)

// outlierDetection is tuned for three replicas. With its defaults it would eject none of them.
const outlierDetection = `{"outlier_detection_experimental": {"interval": "1s", "maxEjectionPercent": 67,
	"failurePercentageEjection": {"threshold": 50, "enforcementPercentage": 100, "minimumHosts": 2, "requestVolume": 5},
	"childPolicy": [{"round_robin": {}}]}}`

func balanced(b policy.Budget) []contender {
	stock := func(name, balancer string) contender {
		return peer(name, func() []grpc.DialOption { return builtIn(web, `"loadBalancingConfig": [`+balancer+`],`) })
	}
	return []contender{
		own("retrybudget, failover", b, failover.DialOption()),
		own("retrybudget, round_robin", b, rig.RoundRobin),
		stock("grpc-go, round_robin", `{"round_robin": {}}`),
		stock("grpc-go, least_request", `{"least_request_experimental": {}}`),
		stock("grpc-go, outlier detection", outlierDetection),
	}
}

var charted = map[string]string{scenario.OneHangs.Name: "One of three replicas hangs", scenario.TwoFail.Name: "Two of three replicas fail"}

// compareOnReplicas prints the replicas table of docs/benchmarks.md, and returns its successes for the chart.
func compareOnReplicas(t *testing.T) (results []measure) {
	hedged := web
	hedged.HedgeAfter = 20 * time.Millisecond
	all := names(balanced(web))
	rows := []string{"| | " + strings.Join(all, " | ") + " |", "|---|" + strings.Repeat("--:|", len(all))}
	for _, c := range []struct {
		scenario.Sickness
		budget       policy.Budget
		leastSuccess float64
	}{
		{scenario.OneFails, web, 0.999}, {scenario.OneHangs, web, 0.999}, {scenario.OneHangsOnMany, web, 0.999},
		{scenario.TwoFail, web, 0.999}, {scenario.OneSaysStop, web, 0.995}, {scenario.OneIsSlow, hedged, 1},
		{scenario.AllAreFlaky, web, 0.965}, {scenario.AllAreDown, web, 0.03}, {scenario.AllDownOnMany, web, 0.03},
	} {
		row := "| " + c.Name + " |"
		m := measure{title: charted[c.Name], unit: "calls that succeed; more is better", format: "%.1f%%", contenders: all}
		for i, contender := range balanced(c.budget) {
			synctest.Test(t, func(t *testing.T) {
				got := c.Run(t, contender.Stack)
				if i == 0 {
					assert.GreaterOrEqual(t, got.Success, c.leastSuccess, c.Name)
				}
				if strings.Contains(contender.name, "outlier") && c.Name == scenario.OneFails.Name {
					assert.Less(t, got.Load, 1.1, "outlier detection must be in effect, or the comparison is unfair")
				}
				m.values = append(m.values, 100*got.Success)
				row += fmt.Sprintf(" %.1f%%, %.2f×, %d ms |", 100*got.Success, got.Load, got.P99.Milliseconds())
			})
		}
		rows, results = append(rows, row), append(results, m)
	}
	fmt.Println(strings.Join(rows, "\n"))
	return results
}
