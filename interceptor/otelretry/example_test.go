package otelretry_test

import (
	"context"
	"fmt"
	"log"

	"go.opentelemetry.io/otel"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/otelretry"
	"github.com/retrybudget/retrybudget/policy"
)

func ExampleNewObserver() {
	ctx, reader := context.Background(), sdkmetric.NewManualReader()
	otel.SetMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)))

	observer, err := otelretry.NewObserver()
	if err != nil {
		log.Fatal(err)
	}
	// For gRPC: interceptor.New(budget, interceptor.WithObserver(observer)).
	retrier, err := policy.NewRetrier(policy.WebRequest(), policy.WithObserver(observer))
	if err != nil {
		log.Fatal(err)
	}
	if err := retrier.Do(ctx, func(context.Context) error { return nil }); err != nil {
		log.Fatal(err)
	}

	var collected metricdata.ResourceMetrics
	if err := reader.Collect(ctx, &collected); err != nil {
		log.Fatal(err)
	}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		fmt.Println(m.Name)
	}
	// Unordered output:
	// retrybudget.policy.retries_off
	// retrybudget.policy.observing
	// retrybudget.attempts
	// retrybudget.attempt.duration
	// retrybudget.calls
	// retrybudget.call.retries
	// retrybudget.call.delay
	// retrybudget.allowance.level
}

// One observer serves all of a program's clients and servers.
func Example() {
	observer, err := otelretry.NewObserver()
	if err != nil {
		log.Fatal(err)
	}
	retry, err := interceptor.New(policy.WebRequest(), interceptor.WithObserver(observer))
	if err != nil {
		log.Fatal(err)
	}
	signals, err := interceptor.NewServer(interceptor.WithServerObserver(observer))
	if err != nil {
		log.Fatal(err)
	}
	_, _ = retry.DialOptions(), signals.ServerOptions() // Give these to grpc.NewClient and grpc.NewServer.
}
