// Package match decides which rule of a policy applies to a method, and what its Safety is. The runtime
// and the tools that check policy files both use it, so that they cannot disagree.
//
// A pattern is a full method name, "/pkg.Service/Method", or the start of one followed by "*".
// For HTTP a verb comes first, and the path may have wildcards. A pattern with no verb matches the paths of all verbs.
// The empty pattern stands for the budget that has no Method, which covers everything.
package match

import (
	"cmp"
	"iter"
	"regexp"
	"strings"
)

var validPattern = regexp.MustCompile(`^(/[\w.-]+/[\w-]+|/([\w.-]+(/[\w-]*)?)?\*|\*)$`)

// Valid reports whether a user may write pattern in a rule.
func Valid(pattern string) bool { return validPattern.MatchString(pattern) || validHTTP(pattern) }

// Covers reports whether pattern matches method.
func Covers(pattern, method string) bool {
	return pattern == "" || shapeOf(pattern).covers(shape(method))
}

// Covering yields name, which is a gRPC method or pattern, and then each pattern that matches all that name
// does. The most specific comes first, and the empty pattern last. HTTP needs an Index instead, since too many
// patterns with wildcards could cover a path to list them all.
func Covering(name string) iter.Seq[string] {
	return func(yield func(string) bool) {
		prefix, isPrefix := strings.CutSuffix(name, "*")
		if name != "" {
			if !isPrefix && !yield(name) {
				return
			}
			for n := len(prefix); n >= 0; n-- {
				if !yield(prefix[:n] + "*") {
					return
				}
			}
		}
		yield("")
	}
}

// MostSpecific asks valueOf about each pattern that covers name, and returns the first answer that is not
// zero, with its pattern. If there is none, both results are zero.
func MostSpecific[T comparable](name string, valueOf func(pattern string) T) (value T, pattern string) {
	var zero T
	for pattern := range Covering(name) {
		if value := valueOf(pattern); value != zero {
			return value, pattern
		}
	}
	return zero, ""
}

// Safety returns a method's policy.Safety. What a rule declares comes first, then the idempotency_level in
// the method's proto, then the policy's DefaultSafety. If none of them speaks, the method is keyed.
func Safety[S ~string](declared S, protoIdempotent bool, byDefault S) S {
	if declared == "" && protoIdempotent {
		return "idempotent"
	}
	return cmp.Or(declared, byDefault, "keyed")
}

// Repeats reports whether sending a request again could repeat its write, so that the method's policy.Safety forbids a
// retry once the request may have run. deduplicated says that its server is known to keep keys durably.
func Repeats[S ~string](safety S, deduplicated bool) bool {
	return safety == "unsafe" || safety == "confirmed" && !deduplicated
}
