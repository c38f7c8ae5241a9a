// Package policy holds retry budgets, and makes every decision about retrying.
//
// A [Budget] says how long and how often a call may try. Start from a preset such as [WebRequest]. A [Set] holds
// the budgets of one dependency by call path and method. Package interceptor applies either to gRPC calls, [Do]
// applies it to any function, and [Retrier.Keep] to long-lived work such as a watch.
//
// A call that gives up on a retryable error returns an [*Error]. Any other error comes back untouched.
// docs/concepts.md in the repository defines the terms.
//
// # Pausing
//
// docs/outages.md explains [Budget.MaxPause]. These are its finer points:
//   - All the calls of one [Retrier] share one view of the dependency. If a Do makes calls on its own Retrier,
//     their results count instead of its own, and they pause within its attempt timeout.
//   - Probes are BaseDelay apart, but at least 10 ms and at most a second. A call that has not been sent yet is
//     chosen as the probe before one that is on its last attempt. A probe that cannot connect uses no attempt.
//   - A stream that is in use and stays open for a second counts as an answer, unless its first response is being
//     timed. So quiet streams to a hung server can make it seem to be back.
//   - After the outage, at most 1,000 released calls are in flight. New calls do not queue behind them, and retries
//     that waited their turn take no token.
//   - The retry of a write that timed out does not pause if its server may deduplicate and there is a token, since
//     it only asks for the reply.
//   - After a minute with no call, calls go straight through again.
//
// # A transport of your own
//
// [Call] is the state machine behind all of these, and you can drive it yourself: see the example of [Call.Fail].
// Give each call a Method, or DefaultSafety does not apply. Your transport sends no idempotency keys or retry
// signals unless you add them. A Do around it does not learn of a write that succeeded, so return [Permanent] for
// any failure after one.
package policy
