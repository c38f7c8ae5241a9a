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
//
// With hundreds of methods, you may need to raise the SDK's own limit with its WithCardinalityLimit.
//
// The attribute status is a gRPC code's name, an HTTP status or "other", and signal is a policy.Signal. stream and
// optional are true or absent, and any empty attribute is left out. attempt.duration leaves out attempts that were
// skipped or canceled, and calls includes each Do and Keep. allowance.level is that of the emptier bucket, as of the
// latest attempt. policy.observing with no dependency describes the service's own server. Under retrybudget.Open,
// policy.reloads and policy.stale have no dependency either.
//
// A span's retrybudget.decision event has the attributes of attempts, and attempt, attempts_left, delay_ms,
// timeout_ms, elapsed_ms and peer. otelgrpc sees each attempt as an RPC.
package otelretry
