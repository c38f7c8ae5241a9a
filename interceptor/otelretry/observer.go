package otelretry

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/retrybudget/retrybudget/policy"
)

type observer struct {
	attempts, calls, layers, replicas, unacknowledged, observed metric.Int64Counter
	down                                                        metric.Int64UpDownCounter
	retries                                                     metric.Int64Histogram
	retriesOff, observing                                       metric.Int64Gauge
	delay, duration                                             metric.Float64Histogram
	lostTime                                                    metric.Float64Counter
	level                                                       metric.Float64Gauge

	dependencies, methods names
	series                series
	server                serverMetrics
}

// NewObserver returns an observer that records metrics, and adds an event for each decision to the
// span in the call's context. It starts no span. One observer can serve any number of clients and servers, and is
// safe for concurrent use.
func NewObserver(opts ...Option) (policy.Observer, error) {
	meter, err := newMeter(opts)
	if err != nil {
		return policy.Observer{}, err
	}
	var (
		o    observer
		errs [15]error
	)
	o.attempts, errs[0] = meter.Int64Counter("retrybudget.attempts", metric.WithUnit("{attempt}"),
		metric.WithDescription("Attempts, by the decision that followed each."))
	o.calls, errs[1] = meter.Int64Counter("retrybudget.calls", metric.WithUnit("{call}"),
		metric.WithDescription("Calls, by their outcome and the decision that ended each."))
	o.retries, errs[2] = meter.Int64Histogram("retrybudget.call.retries", metric.WithUnit("{attempt}"),
		metric.WithDescription("Attempts that a call sent after its first, hedges included."),
		metric.WithExplicitBucketBoundaries(0, 1, 2, 3, 4, 7))
	o.delay, errs[3] = meter.Float64Histogram("retrybudget.call.delay", metric.WithUnit("s"),
		metric.WithDescription("The waits between a call's attempts, together."),
		metric.WithExplicitBucketBoundaries(0, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60))
	o.level, errs[4] = meter.Float64Gauge("retrybudget.allowance.level", metric.WithUnit("1"),
		metric.WithDescription("How full the allowance was after the latest attempt, from 0 to 1."))
	o.layers, errs[5] = meter.Int64Counter("retrybudget.second_layers", metric.WithUnit("{layer}"),
		metric.WithDescription("Other retry layers found, counted once by each client or server."))
	o.replicas, errs[6] = meter.Int64Counter("retrybudget.replica.changes", metric.WithUnit("{change}"),
		metric.WithDescription("Replicas that failover set aside or brought back."))
	o.down, errs[7] = meter.Int64UpDownCounter("retrybudget.dependency.down", metric.WithUnit("{client}"),
		metric.WithDescription("Clients that find the dependency down."))
	o.unacknowledged, errs[8] = meter.Int64Counter("retrybudget.unacknowledged_retries", metric.WithUnit("{attempt}"),
		metric.WithDescription("Retries of Keyed methods that have never acknowledged a key. Each may repeat a write."))
	o.observed, errs[9] = meter.Int64Counter("retrybudget.observed", metric.WithUnit("{call}"),
		metric.WithDescription("Observed calls that enforcing the policy would have changed."))
	o.duration, errs[10] = meter.Float64Histogram("retrybudget.attempt.duration", metric.WithUnit("s"),
		metric.WithDescription("How long attempts took. For a stream, that is until its first response."),
		metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 1.5, 2.5, 5, 10, 30, 60))
	o.retriesOff, errs[11] = meter.Int64Gauge("retrybudget.policy.retries_off", metric.WithUnit("{switch}"),
		metric.WithDescription("1 while the policy in force has retriesOff, and else 0."))
	o.observing, errs[12] = meter.Int64Gauge("retrybudget.policy.observing", metric.WithUnit("{switch}"),
		metric.WithDescription("1 while the policy only observes, and 0 while it is enforced."))
	o.lostTime, errs[13] = meter.Float64Counter("retrybudget.call.lost_time", metric.WithUnit("s"),
		metric.WithDescription("The time spent in calls that failed or were canceled."))
	errs[14] = o.server.create(meter)
	if err := errors.Join(errs[:]...); err != nil {
		return policy.Observer{}, err
	}
	return policy.Observer{
		OnAttempt: o.onAttempt, OnCall: o.onCall, OnSecondLayer: o.onSecondLayer, OnReplica: o.onReplica, OnDependency: o.onDependency,
		OnUnacknowledged: o.onUnacknowledged, OnObserved: o.onObserved, OnPolicy: o.onPolicy,
		OnArrival: o.server.onArrival, OnSignal: o.server.onSignal,
	}, nil
}

func (o *observer) labels(r *policy.Record) labels {
	return labels{
		dependency: o.dependencies.bound(r.Dependency), method: o.methods.bound(r.Method), callPath: string(r.CallPath),
		decision: string(r.Decision), reason: string(r.Reason),
	}
}

func (o *observer) onAttempt(ctx context.Context, r policy.Record) {
	l := o.labels(&r)
	l.kind, l.status = kind(&r), boundStatus(r.StatusCode)
	o.attempts.Add(ctx, 1, o.series.of(l).add...)
	o.level.Record(ctx, r.AllowanceLevel, o.series.of(labels{dependency: l.dependency}).record...)
	// An attempt that was not sent, or that its caller ended, says nothing of how long the method takes.
	if !r.Skipped && r.Outcome != policy.OutcomeCanceled {
		o.duration.Record(ctx, r.Duration.Seconds(), o.series.of(labels{dependency: l.dependency, method: l.method}).record...)
	}

	if span := trace.SpanFromContext(ctx); span.IsRecording() {
		attributes := l.attributes()
		if r.Peer != "" {
			attributes = append(attributes, attribute.String("retrybudget.peer", r.Peer))
		}
		span.AddEvent("retrybudget.decision", trace.WithAttributes(append(attributes,
			attribute.Int("retrybudget.attempt", r.Attempt),
			attribute.Int("retrybudget.attempts_left", r.AttemptsLeft),
			attribute.Int64("retrybudget.delay_ms", r.Delay.Milliseconds()),
			attribute.Int64("retrybudget.timeout_ms", r.Timeout.Milliseconds()),
			attribute.Int64("retrybudget.elapsed_ms", r.Elapsed.Milliseconds()),
		)...))
	}
}

func kind(r *policy.Record) string {
	switch {
	case r.Skipped:
		return "skipped"
	case r.Hedge:
		return "hedge"
	case r.Attempt > 1:
		return "retry"
	default:
		return "first"
	}
}

func (o *observer) onCall(ctx context.Context, r policy.Record) {
	l := o.labels(&r)
	if l.outcome = string(r.Outcome); r.Optional {
		l.optional = "true"
	}
	o.calls.Add(ctx, 1, o.series.of(l).add...)
	if r.Outcome == policy.OutcomeFailed || r.Outcome == policy.OutcomeCanceled {
		o.lostTime.Add(ctx, r.Elapsed.Seconds(), o.series.of(labels{dependency: l.dependency, optional: l.optional}).add...)
	}
	// Each further attribute would multiply a histogram's buckets.
	byMethod := o.series.of(labels{dependency: l.dependency, method: l.method}).record
	o.retries.Record(ctx, int64(r.Retries), byMethod...)
	o.delay.Record(ctx, r.Waited.Seconds(), byMethod...)
}

func (o *observer) onObserved(ctx context.Context, seen policy.Observation) {
	l := labels{dependency: o.dependencies.bound(seen.Dependency), method: o.methods.bound(seen.Method), change: string(seen.Change)}
	o.observed.Add(ctx, 1, o.series.of(l).add...)
}

func (o *observer) onPolicy(s policy.Switches) {
	for gauge, on := range map[*metric.Int64Gauge]bool{&o.retriesOff: s.RetriesOff, &o.observing: s.Observe} {
		var value int64
		if on {
			value = 1
		}
		(*gauge).Record(context.Background(), value, o.series.of(labels{dependency: o.dependencies.bound(s.Dependency)}).record...)
	}
}

func (o *observer) onSecondLayer(ctx context.Context, found policy.SecondLayer) {
	o.layers.Add(ctx, 1, o.series.of(labels{dependency: o.dependencies.bound(found.Dependency), layer: found.Name}).add...)
}

func (o *observer) onUnacknowledged(ctx context.Context, dependency, method string) {
	o.unacknowledged.Add(ctx, 1, o.series.of(labels{dependency: o.dependencies.bound(dependency), method: o.methods.bound(method)}).add...)
}

func (o *observer) onReplica(ctx context.Context, c policy.ReplicaChange) {
	l := labels{dependency: o.dependencies.bound(c.Dependency), change: "brought_back"}
	if c.SetAside {
		l.change = "set_aside"
	}
	o.replicas.Add(ctx, 1, o.series.of(l).add...)
}

func (o *observer) onDependency(ctx context.Context, c policy.DependencyChange) {
	change := int64(-1)
	if c.Down {
		change = 1
	}
	o.down.Add(ctx, change, o.series.of(labels{dependency: o.dependencies.bound(c.Dependency)}).add...)
}
