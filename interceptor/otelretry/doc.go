// Package otelretry reports retries and deduplication to OpenTelemetry.
//
// Give [NewObserver]'s result to interceptor.WithObserver, interceptor.WithServerObserver or
// policy.WithObserver, [NewDeduplicationObserver]'s to idempotency.WithObserver, and [NewReloadObserver]'s to
// policyfile.WithObserver. docs/metrics.md lists the metrics and their attributes.
// All are named retrybudget.*, so they stand beside those of grpc-go and otelgrpc.
//
// Every attribute has a bounded set of values. A proxy takes method names from the network, so an
// observer keeps the first 500 methods and the first 500 dependencies that it meets, and calls the
// rest "other".
package otelretry
