package httpretry_test

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/scenario"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
)

// The bounds are those of TestScenarios in integration_test, which runs the same traffic over gRPC.
func TestScenariosMatchThoseOfGRPC(t *testing.T) {
	for _, c := range []struct {
		scenario.Scenario
		mostLoad, leastSuccess float64
	}{
		{scenario.Burst, 3, 0.99},
		{scenario.Flaky, 1.5, 0.965},
		{scenario.Blip, 1.2, 0.999},
		{scenario.Outage, 1.02, 0},
		{scenario.Overload, 1.16, 0.66},
		{scenario.Fleet, 1.15, 0},
	} {
		rig.Bubble(t, c.Name, func(t *testing.T) {
			if c.Calls > scenario.Burst.Calls {
				underrace.Skip(t)
			}
			got := c.RunHTTP(t, scenario.HTTPStack{
				Transport: func(base http.RoundTripper) http.RoundTripper { return newClient(t, web(), base, "").transport },
				Handler:   func(next http.Handler) http.Handler { return wrap(t, next) },
			})
			t.Logf("load %.3f, success %.4f", got.Load, got.Success)
			assert.LessOrEqual(t, got.Load, c.mostLoad)
			assert.GreaterOrEqual(t, got.Success, c.leastSuccess)
		})
	}
}
