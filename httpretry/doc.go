// Package httpretry keeps net/http to the same retry budget as gRPC, and to one layer of retries across both.
// [NewTransport] is for clients and [NewHandler] for servers. Package policy makes their decisions, as it does for
// package interceptor. docs/http.md has recipes for an HTTP API, grpc-gateway and connect-go.
//
// # Keys
//
// Until a server has acknowledged a durable store, a Confirmed request with no body gets no random key, since that
// would let a proxy built on net/http send it twice. What a server says about keys holds for one endpoint: one rule
// for a whole path, or else the paths that differ only in segments with digits. A key of yours has 1 to 255 printable
// ASCII characters.
//
// A 409 to a keyed request whose earlier attempt got no answer, or a 5xx, means that the earlier one is still
// running. The attempts that are left ask again, spread over the time that is left.
//
// Inside a policy.Do, a Keyed request's key is derived from its path, query and body. If the body differs between
// runs, as a multipart boundary does, get a key from idempotency.StepKey.
//
// Each redirect is a new call with its own budget, and with the same key if the method stays. The response's
// Request.Header has that key.
//
// # Stale connections
//
// net/http sends a request again by itself if none of it was written, if HTTP/2 turned it away, or, over HTTP/1.1, if
// it is a GET or has a key. That last resend may repeat a write, so a [Transport] prevents it unless the Safety
// allows it. net/http's own marks, X-Idempotency-Key and an Idempotency-Key of nil, work as usual unless the policy
// says Unsafe. A resend uses no attempt. But if the attempt then fails, its sends count against MaxAttempts, so that
// the two kinds of retry do not multiply.
//
// If the base is not an *http.Transport itself, preventing that resend also fails a request whose write to a stale
// connection failed, and the error is then always io.EOF. net/http takes an HTTP/2 reset with PROTOCOL_ERROR to mean
// that the request was turned away, and resends even a POST, with or without a Transport.
//
// # Other details
//
//   - Each host pauses by itself, but all share the allowance. Only requests with no body are hedged.
//   - A forward proxy that answers CONNECT with 502, 503 or 504 is retried whatever the Safety. net/http reports only
//     the reason phrase, so that must be a usual one.
//   - If a Retry-After does not fit the budget, the caller gets the response at once. Stripe-Should-Retry and
//     X-Should-Retry count only on a status from 400.
//   - Up to 64 KiB of a retried response is read, so that its connection can be reused.
//   - A body that passes through httputil.ReverseProxy has no GetBody, and so gets one attempt.
//   - RetryOn, ExhaustedNeedsHint and the settings for streams, other than IdleTimeout, do not apply.
//   - For a stall, [NewHandler] takes a caller's time from Retry-Timeout-Ms. A caller that states none counts
//     whenever it leaves before its answer. A health check's success would hide a stall, so mount those outside it.
//   - An HTTP caller's timeout limits only the handler's retries. If the handler's first attempt may last longer than
//     its caller waits, the two layers' attempts can add up, though they never multiply.
package httpretry
