package otelretry

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/metric"
)

// NewReloadObserver returns a function for policyfile.WithObserver that counts the reloads of a dependency's
// policy, and says whether the policy in force is older than the file. It is safe for concurrent use.
func NewReloadObserver(dependency string, opts ...Option) (func(error), error) {
	meter, err := newMeter(opts)
	if err != nil {
		return nil, err
	}
	reloads, counterErr := meter.Int64Counter("retrybudget.policy.reloads", metric.WithUnit("{reload}"),
		metric.WithDescription("Changes to a watched policy file, by whether they took effect."))
	stale, gaugeErr := meter.Int64Gauge("retrybudget.policy.stale", metric.WithUnit("{file}"),
		metric.WithDescription("1 while the latest version of a watched policy file is refused, and else 0."))
	if err := errors.Join(counterErr, gaugeErr); err != nil {
		return nil, err
	}
	dependency = new(names).bound(dependency)
	with := func(outcome string) metric.MeasurementOption {
		return metric.WithAttributes(labels{dependency: dependency, outcome: outcome}.attributes()...)
	}

	// A series that began with its first failure would show no increase.
	ctx := context.Background()
	reloads.Add(ctx, 0, with("failed"))
	stale.Record(ctx, 0, with(""))
	return func(err error) {
		outcome, isStale := "ok", int64(0)
		if err != nil {
			outcome, isStale = "failed", 1
		}
		reloads.Add(ctx, 1, with(outcome))
		stale.Record(ctx, isStale, with(""))
	}, nil
}
