package otelretry

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/metric"

	"github.com/retrybudget/retrybudget/policy"
)

// serverMetrics has its own bound on methods, so that callers who make up names cannot use up that of the clients.
type serverMetrics struct {
	arrivals, signals metric.Int64Counter
	level             metric.Float64Gauge

	methods names
	series  series
}

func (s *serverMetrics) create(meter metric.Meter) error {
	var errs [3]error
	s.arrivals, errs[0] = meter.Int64Counter("retrybudget.server.arrivals", metric.WithUnit("{request}"),
		metric.WithDescription("Requests that reached a server, by first attempt or retry."))
	s.signals, errs[1] = meter.Int64Counter("retrybudget.server.signals", metric.WithUnit("{answer}"),
		metric.WithDescription("Answers that told the caller whether or when to retry."))
	s.level, errs[2] = meter.Float64Gauge("retrybudget.server.allowance.level", metric.WithUnit("1"),
		metric.WithDescription("How full a method's fleet allowance was at the latest arrival, from 0 to 1."))
	return errors.Join(errs[:]...)
}

func (s *serverMetrics) onArrival(ctx context.Context, a policy.Arrival) {
	l := labels{method: s.methods.bound(a.Method)}
	s.level.Record(ctx, a.AllowanceLevel, s.series.of(l).record...)
	if l.kind = "first"; a.Retry {
		l.kind = "retry"
	}
	if a.Stream {
		l.stream = "true"
	}
	s.arrivals.Add(ctx, 1, s.series.of(l).add...)
}

func (s *serverMetrics) onSignal(ctx context.Context, a policy.Arrival, signal policy.Signal) {
	s.signals.Add(ctx, 1, s.series.of(labels{method: s.methods.bound(a.Method), signal: string(signal)}).add...)
}
