package outside

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	otelprom "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/otelretry"
	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
)

const scrapeInterval = 30 * time.Second

// A process is one program with OpenTelemetry's real Prometheus exporter.
type process struct {
	t        *testing.T
	job      string
	registry *prometheus.Registry
	meters   otelretry.Option
	observer policy.Observer
}

func (p *process) client(b policy.Budget) *interceptor.Client {
	return wiring.NewClient(p.t, b, interceptor.WithObserver(p.observer))
}

func (p *process) server() *interceptor.Server {
	return wiring.NewServer(p.t, interceptor.WithServerObserver(p.observer))
}

// A scraper keeps the samples of some processes, as Prometheus would.
type scraper struct {
	processes []*process
	scrapes   int
	// series holds one value for each scrape, and "_" from before the series began.
	series map[string][]string
}

func (s *scraper) process(t *testing.T, job string) *process {
	t.Helper()
	p := &process{t: t, job: job, registry: prometheus.NewRegistry()}
	exporter, err := otelprom.New(otelprom.WithRegisterer(p.registry))
	require.NoError(t, err)
	provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(exporter))
	t.Cleanup(func() { assert.NoError(t, provider.Shutdown(context.Background())) })
	p.meters = otelretry.WithMeterProvider(provider)
	p.observer, err = otelretry.NewObserver(p.meters)
	require.NoError(t, err)
	s.processes = append(s.processes, p)
	return p
}

func (s *scraper) scrape(t *testing.T) {
	t.Helper()
	if s.series == nil {
		s.series = make(map[string][]string)
	}
	for instance, p := range s.processes {
		families, err := p.registry.Gather()
		require.NoError(t, err)
		var page bytes.Buffer
		for _, family := range families {
			_, err := expfmt.MetricFamilyToText(&page, family)
			require.NoError(t, err)
		}
		for line := range strings.Lines(page.String()) {
			if !strings.HasPrefix(line, "retrybudget") {
				continue
			}
			series, value, _ := strings.Cut(strings.TrimSpace(line), "} ")
			series += fmt.Sprintf(`,job=%q,instance="%d"}`, p.job, instance)
			if s.series[series] == nil {
				s.series[series] = strings.Fields(strings.Repeat("_ ", s.scrapes))
			}
			s.series[series] = append(s.series[series], value)
		}
	}
	s.scrapes++
}

type sample struct {
	Labels string  `json:"labels"`
	Value  float64 `json:"value"`
}

type query struct {
	Expr    string   `json:"expr"`
	At      string   `json:"eval_time"`
	Samples []sample `json:"exp_samples"`
}

// holds is a query that must have at least one result.
func holds(expr string) query {
	return query{Expr: "count(" + expr + ") > bool 0", Samples: []sample{{"{}", 1}}}
}

// check has promtool run the alert rules over the samples, and then the queries as of the last scrape.
func (s *scraper) check(t *testing.T, queries ...query) {
	t.Helper()
	type input struct {
		Series string `json:"series"`
		Values string `json:"values"`
	}
	type group struct {
		Interval string  `json:"interval"`
		Inputs   []input `json:"input_series"`
		Queries  []query `json:"promql_expr_test"`
	}
	seconds := func(scrapes int) string { return strconv.Itoa(scrapes*int(scrapeInterval/time.Second)) + "s" }
	g := group{Interval: seconds(1), Queries: queries}
	for series, values := range s.series {
		g.Inputs = append(g.Inputs, input{series, strings.Join(values, " ")})
	}
	for i := range g.Queries {
		g.Queries[i].At = seconds(s.scrapes - 1)
	}
	rules, err := filepath.Abs("../../monitoring/alerts.yml")
	require.NoError(t, err)
	text, err := json.Marshal(struct {
		Rules    []string `json:"rule_files"`
		Interval string   `json:"evaluation_interval"`
		Tests    []group  `json:"tests"`
	}{[]string{rules}, seconds(1), []group{g}})
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "test.json")
	require.NoError(t, os.WriteFile(path, text, 0o600))

	output, err := exec.CommandContext(t.Context(), testdb.Find(t, "promtool", "", "prometheus"), "test", "rules", path).CombinedOutput()
	assert.NoError(t, err, "%s", output)
	assert.NotContains(t, string(output), "WARNING", "promtool only warns if it finds no rules")
}
