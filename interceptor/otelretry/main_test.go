package otelretry_test

import (
	"context"
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.uber.org/goleak"
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/otelretry"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

var get = rig.CallGet

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

// A meter is the real SDK, with an observer that reports to it.
type meter struct {
	t        testing.TB
	reader   *sdkmetric.ManualReader
	provider *sdkmetric.MeterProvider
	observer policy.Observer
	faults   retrytest.Injector
}

func newMeter(t testing.TB) *meter {
	t.Helper()
	m := &meter{t: t, reader: sdkmetric.NewManualReader()}
	m.provider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(m.reader))
	var err error
	m.observer, err = otelretry.NewObserver(otelretry.WithMeterProvider(m.provider))
	require.NoError(t, err)
	return m
}

func (m *meter) retry(b policy.Budget) *interceptor.Client {
	b.Dependency = "ledger"
	retry, err := interceptor.New(b, interceptor.WithObserver(m.observer))
	require.NoError(m.t, err)
	return retry
}

func (m *meter) client(b policy.Budget, opts ...grpc.DialOption) testsvc.TestServiceClient {
	return rig.Serve(m.t, new(rig.Service), m.faults.ServerOptions()...).Client(m.t, m.retry(b).DialOptions(opts...)...)
}

func (m *meter) collect() map[string]metricdata.Metrics {
	var all metricdata.ResourceMetrics
	require.NoError(m.t, m.reader.Collect(context.Background(), &all))
	byName := make(map[string]metricdata.Metrics)
	for _, scope := range all.ScopeMetrics {
		for _, metric := range scope.Metrics {
			require.NotContains(m.t, byName, metric.Name)
			byName[metric.Name] = metric
		}
	}
	return byName
}

// sums adds up a counter by the values of some of its attributes.
func (m *meter) sums(name string, keys ...string) map[string]int64 {
	sums := make(map[string]int64)
	for _, point := range data[metricdata.Sum[int64]](m, name).DataPoints {
		sums[values(point.Attributes, keys...)] += point.Value
	}
	return sums
}

func data[T metricdata.Aggregation](m *meter, name string) T {
	aggregation, ok := m.collect()[name].Data.(T)
	require.True(m.t, ok, name)
	return aggregation
}

func values(set attribute.Set, keys ...string) string {
	var all []string
	for _, key := range keys {
		value, _ := set.Value(attribute.Key("retrybudget." + key))
		all = append(all, value.String())
	}
	return strings.Join(all, " ")
}
