// Package wire holds the metadata that retrybudget sends and reads. docs/protocol.md specifies it.
package wire

import "strconv"

// Request metadata.
const (
	Key              = "idempotency-key"
	PreviousAttempts = "grpc-previous-rpc-attempts"
	Upstream         = "retry-upstream"
	// MiddlewareAttempt is the retry signal of go-grpc-middleware's retry interceptor.
	MiddlewareAttempt = "x-retry-attempt"
)

// Response metadata.
const (
	PushbackMs = "grpc-retry-pushback-ms"
	RetryAfter = "retry-after"
	Spent      = "retry-spent"
	Ack        = "idempotency-ack"
	Replayed   = "idempotent-replayed"
	// Rerun says what sending the request again would do, where no store keeps its result.
	Rerun = "idempotency-rerun"
	// RetriesFailing says that the server's fleet allowance is empty.
	RetriesFailing = "retry-failing"
	// Stalled, beside a stop, says that the server is stalled and did not run the retry.
	Stalled = "retry-stalled"
	// Local says that the server keeps its records in its own process, and whether it may have one for the key.
	Local = "idempotency-local"
	// Envoy adds one of these to an answer that it makes itself to shed load.
	EnvoyRateLimited = "x-envoy-ratelimited"
	EnvoyOverloaded  = "x-envoy-overloaded"
)

// Values of the response metadata.
const (
	DoNotRetry   = "-1"
	AckDurable   = "durable"
	AckVolatile  = "volatile"
	RerunSameKey = "same-key"
	RerunNever   = "never"
	Yes          = "1"
	LocalHeld    = "held"
	LocalFree    = "free"
)

// IsRetrySignal reports whether the values of PreviousAttempts, Upstream or MiddlewareAttempt say that a
// request is a retry. That takes a positive number, so a malformed value is as good as none.
func IsRetrySignal(values []string) bool {
	for _, v := range values {
		if n, err := strconv.ParseUint(v, 10, 64); err == nil && n > 0 {
			return true
		}
	}
	return false
}
