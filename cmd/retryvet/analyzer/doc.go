// Package analyzer holds the checks of retryvet, for drivers other than its own command. docs/retryvet.md introduces
// them.
//
// # What is left alone
//
//   - loop: paging, polling, heartbeats, workers, reading a stream, a new item or endpoint on each turn, and repeats
//     only on NotFound, 401, or a helper's own error such as ErrPending. Polling through a retry helper that repeats
//     on every error is reported, because it repeats failed calls too.
//   - library knows go-grpc-middleware, go-retryablehttp, cenkalti/backoff, avast/retry-go, sethvargo/go-retry and
//     failsafe-go. It leaves a back-off around other work, a RetryIf that rejects every failed call, and failsafe-go
//     with no retry or hedge policy.
//   - context: context.WithoutCancel, start-up code, sync.Once, and what a helper defers or starts in a goroutine.
//   - bare: options that come from elsewhere, and any http.Client.
//
// # Where a finding sits
//
// It sits at a call: the one that a loop repeats, the one that hands a function to a retry helper, or the one in a
// handler that leads to a lost context. In a chain of calls that spans lines, it sits at the method's name. A service
// config is reported at the call that installs it, and a client written as a literal at that literal. An ignore
// comment for a loop can also go on or above its "for".
//
// # False alarms
//
//   - A loop whose endpoint changes out of sight, such as in another package or more than one call away.
//   - A loop that goes round only on a sentinel error that the called helper does not make itself, unless its name
//     says NotFound or the like.
//   - A RetryIf whose predicate is in another package, or that is given to a wrapper of the library.
//   - A call through an interface that is followed to its package's one implementation, when the program uses
//     another.
//
// # What it cannot see
//
//   - A call through an interface, unless its signature shows gRPC or HTTP, or the package that declares it puts
//     exactly one type into it. A type that merely has the right methods is not followed, since it may fit by
//     accident.
//   - A loop that can also go round after a success, such as a compare-and-swap, an endless watch, or one that finds
//     its error inside the reply.
//   - A loop with no test of err against nil, which leaves the decision to a predicate or a list of codes that is out
//     of sight, unless its name says retry, transient or the like. Predicates are followed three deep.
//   - A loop that puts its counter into the request, unless the counter's name says attempt or retry.
//   - A failure that travels through a channel or a closure's variable, mutual recursion, and state machines.
//   - Retries in a function whose name begins with the word wait, await, poll, until or eventually.
//   - Loops and lost contexts inside other modules, contexts kept in fields or exported variables, and a stream
//     interceptor that replaces the stream's context.
//   - A service config that is loaded at run time.
package analyzer
