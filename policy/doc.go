// Package policy holds retry budgets, and makes every decision about retrying.
//
// A [Budget] says how long and how often a call may try. Start from [Within] or another preset. A [Set] holds
// the budgets of one dependency by call path and method. Package interceptor applies either to gRPC calls, [Do]
// applies it to any function, and [Retrier.Keep] to long-lived work such as a watch.
//
// A call that gives up on a retryable error returns an [*Error]. Any other error comes back untouched.
// docs/glossary.md in the repository defines the terms.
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
//   - A timeout does not count towards an outage if the caller allowed under a tenth of AttemptTimeout and under a
//     second.
//   - Probes are at most a twentieth of the waiting call's deadline apart, but one that hangs holds up the others
//     until it times out.
//   - When the dependency is back, each answer releases two waiting calls, and the number that may be in flight also
//     doubles every 200 ms.
//   - After a minute with no call, calls go straight through again.
//
// # The allowance
//
// docs/allowance.md explains [Allowance]. These are its finer points:
//   - A replica that has timed out twice in a row is taken for dead, not overloaded. So a retry that then succeeds on
//     another gets its token back.
//   - A retry that only collects the reply of a slow deduplicated write is free while the bucket is over half full,
//     once the server has acknowledged a key. Such a call counts among the five that empty the bucket only if it
//     gives up.
//   - The text of a refusal is held to a tenth of its bucket once ten retries after it have been refused again, over
//     at least a second, and none has succeeded for a minute. The wait after a refusal takes at most half of the time
//     left.
//   - Strain also shows in a longer run of attempts, of which about three in five are slow. It lasts for one
//     attempt's time after the last slow one, and twice as long each time that it comes back soon, up to a minute. It
//     does not hold back retries after timeouts, refusals, hints or broken connections, nor those of watches.
//   - A hedge that finds no token uses no attempt.
//
// # Hints
//
// Jitter can lengthen a server's hint by 20%, but never shortens it. A hint adds no attempts, and makes no code
// retryable. A Retry-After holds seconds or an HTTP date, and is ignored if it is unreadable or past.
//
// # A transport of your own
//
// [Call] is the state machine behind all of these, and you can drive it yourself: see the example of [Call.Fail].
// Give each call a Method, or DefaultSafety does not apply. Your transport sends no idempotency keys or retry
// signals unless you add them. A Do around it does not learn of a write that succeeded, so return [Permanent] for
// any failure after one.
package policy
