package bench

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/failsafe-go/failsafe-go/budget"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	failsafetimeout "github.com/failsafe-go/failsafe-go/timeout"
	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/assert"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/internal/testkit/scenario"
)

// httpContenders are set up as near to web as each allows. The first is ours.
var httpContenders = []struct {
	name string
	scenario.HTTPStack
}{
	{"retrybudget", scenario.HTTPStack{
		Transport: func(base http.RoundTripper) http.RoundTripper {
			return must(httpretry.NewTransport(web, base, httpretry.WithLogger(quiet)))
		},
		Handler: func(next http.Handler) http.Handler {
			return must(httpretry.NewHandler(next, httpretry.WithHandlerLogger(quiet)))
		},
	}},
	{"go-retryablehttp", scenario.HTTPStack{Transport: func(base http.RoundTripper) http.RoundTripper {
		c := retryablehttp.NewClient()
		c.HTTPClient, c.Logger = &http.Client{Transport: base, Timeout: web.AttemptTimeout}, nil
		c.RetryMax, c.RetryWaitMin, c.RetryWaitMax = web.MaxAttempts-1, web.BaseDelay, web.MaxDelay
		return &retryablehttp.RoundTripper{Client: c}
	}}},
	{"failsafe-go", scenario.HTTPStack{Transport: func(base http.RoundTripper) http.RoundTripper {
		retries := failsafehttp.NewRetryPolicyBuilder().WithMaxAttempts(web.MaxAttempts).WithBackoff(web.BaseDelay, web.MaxDelay).
			WithJitterFactor(jitter).WithBudget(budget.New()).ReturnLastFailure().Build()
		return failsafehttp.NewRoundTripper(base,
			failsafetimeout.New[*http.Response](web.Total), retries, failsafetimeout.New[*http.Response](web.AttemptTimeout))
	}}},
	{"net/http", scenario.HTTPStack{Transport: func(base http.RoundTripper) http.RoundTripper { return base }}},
}

// TestCompareHTTP prints the HTTP table of docs/benchmarks.md. Our figures must be those that we have over gRPC.
func TestCompareHTTP(t *testing.T) {
	var (
		all     = []string{"retrybudget over gRPC"}
		results []measure
	)
	for _, c := range httpContenders {
		all = append(all, c.name)
	}
	for _, s := range []scenario.Scenario{scenario.Flaky, scenario.Blip, scenario.Outage} {
		m := measure{name: s.Name, unit: "calls that succeed", format: "%.1f%%"}
		figure := func(r scenario.Result) float64 { return 100 * r.Success }
		if s.Name == scenario.Outage.Name {
			m.unit, m.format, figure = "load on the server", "%.2f×", func(r scenario.Result) float64 { return r.Load }
		}
		synctest.Test(t, func(t *testing.T) { m.values = append(m.values, figure(s.Run(t, own("", web).Stack))) })
		for _, c := range httpContenders {
			synctest.Test(t, func(t *testing.T) { m.values = append(m.values, figure(s.RunHTTP(t, c.HTTPStack))) })
		}
		assert.InEpsilon(t, m.values[0], m.values[1], 0.005, s.Name)
		results = append(results, m)
	}
	fmt.Print(table(all, results))
}

type answersAtOnce struct{}

func (answersAtOnce) RoundTrip(r *http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader("{}")), Request: r}, nil
}

func httpVariants(base http.RoundTripper, url string) (variants []variant) {
	for _, c := range httpContenders {
		client := &http.Client{Transport: c.Transport(base)}
		variants = append(variants, variant{strings.ReplaceAll(c.name, "/", "-"), func(context.Context) error { return scenario.Get(client, url) }})
	}
	return variants
}

// BenchmarkHTTPAlone makes a GET through a base transport that does nothing.
func BenchmarkHTTPAlone(b *testing.B) {
	measureAll(b, httpVariants(answersAtOnce{}, "http://api.test/v1/orders/7"), 1)
}

// BenchmarkHTTP makes it over loopback TCP, to a server that has no middleware.
func BenchmarkHTTP(b *testing.B) { measureAll(b, httpVariantsOverTCP(b), 1) }

func httpVariantsOverTCP(b *testing.B) []variant {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "{}") }))
	b.Cleanup(server.Close)
	base := &http.Transport{MaxIdleConnsPerHost: 64}
	b.Cleanup(base.CloseIdleConnections)
	return httpVariants(base, server.URL+"/v1/orders/7")
}
