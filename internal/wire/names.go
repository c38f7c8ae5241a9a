// Package wire holds the metadata that retrybudget sends and reads. docs/protocol.md specifies it.
package wire

import (
	"slices"
	"strconv"
	"strings"
)

// Request metadata.
const (
	Key              = "idempotency-key"
	PreviousAttempts = "grpc-previous-rpc-attempts"
	Upstream         = "retry-upstream"
	// TimeoutMs is how long an HTTP client will wait for the response's headers.
	TimeoutMs = "retry-timeout-ms"
	// EnvoyAttempt counts Envoy's attempts from 1, where the other retry signals count those that came before.
	EnvoyAttempt = "x-envoy-attempt-count"
)

// MiddlewareAttempts are the retry signals of go-grpc-middleware's retry interceptor: those of v2 and of v1.
var MiddlewareAttempts = [...]string{"x-retry-attempt", "x-retry-attempty"}

// envoyTraces are the headers that Envoy adds to a request. Which of them come depends on its settings.
var envoyTraces = [...]string{EnvoyAttempt, "x-envoy-expected-rq-timeout-ms", "x-envoy-internal", "x-envoy-external-address"}

// Response metadata.
const (
	PushbackMs = "grpc-retry-pushback-ms"
	RetryAfter = "retry-after"
	Spent      = "retry-spent"
	Ack        = "idempotency-ack"
	Replayed   = "idempotent-replayed"
	// Rerun says what sending the request again would do, where no store keeps its result.
	Rerun = "idempotency-rerun"
	// EarlyStop, in the headers and beside a stop, says that the stop holds if no answer follows.
	EarlyStop = "retry-early-stop"
	// LateHeader, before a name in the trailers, marks a header that the handler set after an EarlyStop had gone out.
	LateHeader = "retry-late-header-"
	// RetriesFailing says that the server's fleet allowance is empty.
	RetriesFailing = "retry-failing"
	// Stalled, beside a stop, says that the server is stalled and did not run the retry.
	Stalled = "retry-stalled"
	// Local says that the server keeps its records in its own process, and whether it may have one for the key.
	Local = "idempotency-local"
	// Envoy adds one of these to an answer that it makes itself to shed load. It does not retry an answer that
	// has the first.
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

// IsRetrySignal reports whether the values of PreviousAttempts, Upstream or one of MiddlewareAttempts say that
// a request is a retry. That takes a positive number, so a malformed value is as good as none.
func IsRetrySignal(values []string) bool { return anyAbove(values, 0) }

func anyAbove(values []string, floor uint64) bool {
	for _, v := range values {
		if n, err := strconv.ParseUint(v, 10, 64); err == nil && n > floor {
			return true
		}
	}
	return false
}

// retrySignals are the headers that count the attempts before a request. EnvoyAttempt counts the request too.
var retrySignals = [...]string{PreviousAttempts, Upstream, MiddlewareAttempts[0], MiddlewareAttempts[1]}

// NamesRetrySignal reports whether ReadRetrySignals looks at the header of this name, in any case.
func NamesRetrySignal(name string) bool {
	is := func(signal string) bool { return len(name) == len(signal) && strings.EqualFold(name, signal) }
	return is(EnvoyAttempt) || slices.ContainsFunc(retrySignals[:], is)
}

// ReadRetrySignals reports whether a request is a retry, and whether Envoy made it one.
// header returns the values of one of its headers.
func ReadRetrySignals(header func(name string) []string) (retry, byEnvoy bool) {
	if anyAbove(header(EnvoyAttempt), 1) {
		return true, true
	}
	for _, name := range retrySignals {
		if IsRetrySignal(header(name)) {
			return true, false
		}
	}
	return false, false
}

// CameThroughEnvoy reports whether a request has a header that Envoy adds.
func CameThroughEnvoy(header func(name string) []string) bool {
	return slices.ContainsFunc(envoyTraces[:], func(name string) bool { return len(header(name)) > 0 })
}
