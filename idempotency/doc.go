// Package idempotency lets a server recognize a repeated write by its key, and run it only once.
//
// On the client, package interceptor gives each Keyed or Confirmed call a key, which is the same on every attempt.
// Inside a policy.Do or a deduplicated handler, the key is derived from that work, so that a rerun sends it again.
// Otherwise it is random. The call options [Key], [FreshKey] and [Step] choose another.
//
// On the server, [UnaryServerInterceptor] runs a handler once for each key, and replays its answer to duplicates.
// It keeps the answers in a [Store]: [NewMemoryStore] for one process, or package pgstore or redisstore for
// several. A handler that deduplicates by itself reads the key with [KeyFromContext]. One that makes several writes
// reads prices and the like through [Remember], so that a rerun makes the same writes.
//
// docs/keys.md and docs/deduplication.md in the repository say what is promised, and when a write can still be
// repeated.
//
// # Rarer unrepeatable writes
//
// A handler or a Do is not run again after a write that a rerun could repeat. Besides those in docs/keys.md, these
// count:
//   - A write whose key is random because it has [FreshKey], has a request that is not protobuf and no [Step], or
//     comes after a run's 65,536th distinct write. A random key does not count for a Keyed method whose server has
//     shown that it ignores keys, by succeeding with no acknowledgement, since a retry would repeat that write
//     anyway. A stream's server is assumed to ignore keys until it says otherwise.
//   - Equal writes that differ only in their connection or metadata, and have no Step. If a Do reorders them, the
//     second fails with FailedPrecondition.
//   - A write whose body a proxy such as httputil.ReverseProxy streams through, and so cannot hash. If it carries the
//     key of the request being served, a gateway with a scope derives its key from the method and path. It is then
//     for the backend to refuse a key that comes again with another body. Several such writes to one path are
//     numbered in order, and a rerun might change that order.
//
// A server's report that it made such a write can be lost. So if one of a Keyed method's last 100 successes carried
// the report, an attempt that gets no answer is not retried. Nor is one that times out after its handler has sent
// headers by itself, until the method has had a success or acknowledged a key.
//
// # Rarer gaps in the promise
//
// A write can be repeated in these cases:
//   - A gateway makes an unrepeatable write, and its answer is lost, so its caller never hears the stop signal.
//     Remove that write, deduplicate in the gateway, or call the gateway as Confirmed or Unsafe.
//   - A method that makes an unrepeatable write is marked Idempotent, lies behind a replicated gateway, and times out
//     before that gateway has seen it succeed. Give it the Safety of a write.
//   - The request holds a map whose order cannot be fixed: one in an Any of a type that is not linked in, more than
//     eight Anys deep, or in a gogo type from another file. Use Step and [WithFingerprint].
//   - A stream's handler deduplicates by itself, and the streams of one run have no Step.
//   - The write bypasses the interceptor. Return policy.Permanent for any failure after it.
//
// A write can be taken for another, and so be lost, in these cases:
//   - A request is submitted again, and its handler forwards several unhashed bodies to one path in another order, or
//     skips one. Give each a key from [StepKey].
//   - Equal writes change order after a handler failed between them, or differ only in what credentials or an inner
//     interceptor add. They can then swap keys, which may also repeat one. Give each a Step.
package idempotency
