package httpretry

import (
	"maps"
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
	canonicalResponseSignals = func() (names []string) {
		for _, name := range responseSignals {
			names = append(names, http.CanonicalHeaderKey(name))
		}
		return names
	}()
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

// hasRetrySignal saves most requests a lookup of each signal.
func hasRetrySignal(h http.Header) bool {
	for name := range h {
		if wire.NamesRetrySignal(name) {
			return true
		}
	}
	return false
}

// attemptHeader returns the caller's headers with the key of one attempt, and with its other signals if all is set.
func attemptHeader(given http.Header, plan engine.Plan, all bool) http.Header {
	h := make(http.Header, len(given)+2)
	for name, values := range given {
		// A name with no values is not sent, but it may be a mark: see isMarked.
		if len(values) == 0 || !slices.ContainsFunc(requestSignals, func(signal string) bool { return len(name) == len(signal) && strings.EqualFold(name, signal) }) {
			h[name] = slices.Clip(values)
		}
	}
	if !all {
		plan = engine.Plan{Key: plan.Key}
	}
	pairs := plan.AppendHeaders(make([]string, 0, 4))
	if all {
		pairs = append(pairs, wire.TimeoutMs, wire.FormatHint(time.Until(plan.Deadline)))
	}
	for i := 0; i < len(pairs); i += 2 {
		h[canonical(pairs[i])] = pairs[i+1 : i+2 : i+2]
	}
	return h
}

const otherKeyName = "X-Idempotency-Key"

// isMarked reports whether a caller has used one of net/http's ways to say that a request may be sent again, other
// than giving it an Idempotency-Key.
func isMarked(h http.Header) bool {
	key, named := h[canonical(wire.Key)]
	_, other := h[otherKeyName]
	return other || named && len(key) == 0
}

// invitesResend reports whether net/http would send a request again after HTTP/1.1 has lost its response.
func invitesResend(method string, h http.Header) bool {
	_, key := h[canonical(wire.Key)]
	return key || isMarked(h) || slices.Contains([]string{"", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace}, method)
}

// hideKey spells the key's name in lower case. A server reads it all the same, but net/http does not see it.
func hideKey(h http.Header) {
	if key := h[canonical(wire.Key)]; len(key) > 0 {
		delete(h, canonical(wire.Key))
		h[wire.Key] = key
	}
}

// withKeyInSight returns h as it was before hideKey. It leaves h alone, since net/http may still be reading that.
func withKeyInSight(h http.Header) http.Header {
	if key := h[wire.Key]; len(key) > 0 { //nolint:staticcheck // hideKey has chosen this spelling
		h = maps.Clone(h)
		delete(h, wire.Key)
		h[canonical(wire.Key)] = key
	}
	return h
}

const retryAfterMs = "Retry-After-Ms"

// signalsIn returns what a response's headers say about retrying, or nil.
func signalsIn(h http.Header) (md metadata.MD) {
	for i, name := range canonicalResponseSignals {
		if values := h[name]; len(values) > 0 {
			if md == nil {
				md = make(metadata.MD)
			}
			md[responseSignals[i]] = values
		}
	}
	// An API that sends both rounds Retry-After to whole seconds.
	if values := h[retryAfterMs]; len(values) > 0 {
		if wait, ok := wire.ParseWait(values[0], "ms"); ok {
			md = metadata.Join(md)
			md[wire.RetryAfter] = []string{strconv.FormatFloat(wait.Seconds(), 'f', -1, 64)}
		}
	}
	if md == nil {
		return nil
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
