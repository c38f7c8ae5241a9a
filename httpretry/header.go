package httpretry

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/wire"
)

// This file carries the engine's metadata in HTTP headers, under the same names.

var (
	// requestSignals are set anew for each attempt.
	requestSignals = []string{wire.Key, wire.PreviousAttempts, wire.Upstream, wire.TimeoutMs}
	// responseSignals are those that the engine reads.
	responseSignals = []string{
		wire.PushbackMs, wire.RetryAfter, wire.Spent, wire.RetriesFailing, wire.Stalled, wire.Ack, wire.Rerun,
		wire.EnvoyRateLimited, wire.EnvoyOverloaded,
	}
	canonicalNames = func() map[string]string {
		names := make(map[string]string)
		for _, name := range slices.Concat(requestSignals, responseSignals, wire.MiddlewareAttempts[:], []string{wire.EnvoyAttempt}) {
			names[name] = http.CanonicalHeaderKey(name)
		}
		return names
	}()
)

// canonical is http.CanonicalHeaderKey, with no allocation for the names that every request looks up.
func canonical(name string) string {
	if known, ok := canonicalNames[name]; ok {
		return known
	}
	return http.CanonicalHeaderKey(name)
}

// valuesInAnyCase also finds a header that a caller has put straight into the map, which net/http sends as it is.
func valuesInAnyCase(h http.Header, name string) (values []string) {
	for given, some := range h {
		if len(given) == len(name) && strings.EqualFold(given, name) {
			values = append(values, some...)
		}
	}
	return values
}

// attemptHeader returns the caller's headers with the signals of one attempt.
func attemptHeader(given http.Header, plan engine.Plan) http.Header {
	h := make(http.Header, len(given)+2)
	for name, values := range given {
		if !slices.ContainsFunc(requestSignals, func(signal string) bool { return len(name) == len(signal) && strings.EqualFold(name, signal) }) {
			h[name] = slices.Clip(values)
		}
	}
	pairs := plan.AppendHeaders(append(make([]string, 0, 8), wire.TimeoutMs, wire.FormatHint(time.Until(plan.Deadline))))
	for i := 0; i < len(pairs); i += 2 {
		h[canonical(pairs[i])] = pairs[i+1 : i+2 : i+2]
	}
	return h
}

// signalsIn returns what a response's headers say about retrying, or nil.
func signalsIn(h http.Header) (md metadata.MD) {
	for _, name := range responseSignals {
		if values := h[canonical(name)]; len(values) > 0 {
			if md == nil {
				md = make(metadata.MD)
			}
			md[name] = values
		}
	}
	// NewHandler sends each hint twice. Retry-After is rounded up to seconds, and so must not outweigh the exact one.
	if exact := wire.FromPushbackMs(md[wire.PushbackMs], nil); exact.Hinted && slices.Equal(md[wire.RetryAfter], []string{wholeSeconds(exact.Hint)}) {
		delete(md, wire.RetryAfter)
	}
	return md
}

// wholeSeconds writes a hint as Retry-After. It rounds up, so that no hint is shortened.
func wholeSeconds(d time.Duration) string {
	seconds := int64(d / time.Second)
	if d%time.Second > 0 {
		seconds++
	}
	return strconv.FormatInt(seconds, 10)
}
