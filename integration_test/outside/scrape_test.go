package outside

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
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
	// unscraped is set for a process that is dead, or that exports no metrics.
	unscraped atomic.Bool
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
	// series holds one value for each scrape, and "_" where the series was missing.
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
	values := make(map[string]string)
	for instance, p := range s.processes {
		if p.unscraped.Load() {
			continue
		}
		families, err := p.registry.Gather()
		require.NoError(t, err)
		var page bytes.Buffer
		for _, family := range families {
			_, err := expfmt.MetricFamilyToText(&page, family)
			require.NoError(t, err)
		}
		maps.Copy(values, readPage(page.String(), p.job, instance))
	}
	s.add(values)
}

// readPage returns the value of each of our series on a metrics page, with the labels that Prometheus would add.
func readPage(page, job string, instance int) map[string]string {
	values := make(map[string]string)
	for line := range strings.Lines(page) {
		if end := strings.LastIndex(line, "} "); strings.HasPrefix(line, "retrybudget") {
			values[fmt.Sprintf(`%s,job=%q,instance="%d"}`, line[:end], job, instance)] = strings.TrimSpace(line[end+2:])
		}
	}
	return values
}

// add takes the values of one scrape. A series that has gone is marked stale, as Prometheus does.
func (s *scraper) add(values map[string]string) {
	if s.series == nil {
		s.series = make(map[string][]string)
	}
	for series := range values {
		if s.series[series] == nil {
			s.series[series] = slices.Repeat([]string{"_"}, s.scrapes)
		}
	}
	for series, past := range s.series {
		s.series[series] = append(past, cmp.Or(values[series], "stale"))
	}
	s.scrapes++
}
