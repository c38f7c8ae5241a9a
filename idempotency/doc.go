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
package idempotency
