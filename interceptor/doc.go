// Package interceptor retries gRPC calls within a budget, and keeps retries to one layer in a chain of services.
//
// Make one [Client] for each service that you call, and install it with [Client.DialOptions]. It covers unary calls
// and streams of every shape. Start from policy.Within. The other presets retry writes too, unless you set their
// DefaultSafety.
//
// Install a [Server] on each gRPC server. It tells the calls that a handler makes whether they may retry, and tells
// the handler's caller if they already have.
//
// Package policy makes the decisions, and this package acts on them. docs/tutorial.md in the repository walks
// through both, and docs/glossary.md defines the terms.
//
// # Calls that were never sent
//
// An attempt that never left the client is safe to retry under any Safety. The proof comes from grpc-go's own
// account of the attempt, and never from an error's text, which servers relay. So if an inner interceptor drops the
// call options, there is no proof, and an Unsafe call is not retried. A stream that the server turns away unread,
// by GOAWAY or REFUSED_STREAM, counts as never sent. grpc-go's transparent retry of such streams is turned off,
// because it can lose messages.
//
// An attempt that the balancer drops to shed load is not retried, and per-RPC credentials that fail with Unavailable
// look the same.
//
// # Streams
//
// A failure is noticed by the next Send, Recv or Header, which then waits for the retry. As with grpc-go, Send
// returns io.EOF once the stream has ended, and Recv returns the status. To free a stream, read it to its end,
// cancel its context or close its connection. A stream's timeouts are not sent to the server.
//
// Each message that is kept for a retry counts as its encoded size plus 96 bytes. Exceeding a cap never fails the
// stream, but if it happens during a retry, Send blocks until the new attempt has caught up.
//
// Observers, the classifier, codecs and inner interceptors can run on a stream's own goroutines. If one of them
// panics, the stream ends with Internal or with its last attempt's error. A panic on your goroutine reaches you,
// and a panic on another is logged at Error with its stack.
//
// # Hedged calls
//
// Only calls with protobuf replies are hedged. A retryable failure sends the next attempt at once, or after the
// server's hint, and a stop signal prevents any more.
//
// Each attempt has its own reply, headers and trailers, and the caller gets the winner's. The call returns only
// after the cancelled attempts have, so the caller may then change the request and the reply.
//
// # A handler's own retry loop
//
// Within one unary request, a unary call that equals one which gave up is taken for a retry by the handler. Equal
// calls have the same method, message, connection, metadata and key option. Such a call gets one attempt and keeps
// its own key. Calls under policy.Optional, and calls with idempotency.FreshKey or their own credentials, never
// count. The loop is not reported if the method has had an answer during the request, since the handler may be
// polling.
//
// Each request remembers its last 16 such failures. Without a [Server], all requests share 4,096 places, so a busy
// server may miss a loop.
package interceptor
