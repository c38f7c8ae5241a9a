package match

import "slices"

// This file settles a request's Safety when its rules conflict. Two rules conflict if both match the request and
// neither covers the other, as /a/b/* and /a/{id}/c do for /a/b/c.

var byStrictness = []string{"idempotent", "keyed", "confirmed", "unsafe"}

func stricter[S ~string](a, b S) bool {
	return slices.Index(byStrictness, string(a)) > slices.Index(byStrictness, string(b))
}

// DeclaredSafety returns the policy.Safety that rules give a request, and the pattern that declares it. rules come
// from an Index. If both results are zero, the request gets fallback, which is its Safety when no rule declares one.
//
// The first rule has its own Safety, or else inherits that of the most specific rule that covers it, or else has
// fallback. A rule that conflicts with those can make the result stricter, but never laxer, since a wrong guess
// would repeat a write.
func DeclaredSafety[S ~string](rules []*Rule, fallback S, safetyOf func(pattern string) S) (safety S, pattern string) {
	inherits := false
	for i, r := range rules {
		declared := safetyOf(r.Pattern)
		if declared == "" {
			continue
		}
		coversFirst := r.shape.covers(rules[0].shape)
		inherits = inherits || coversFirst
		overrules := func(narrow *Rule) bool {
			// What the first rule inherits can be overruled only by another rule that it inherits from.
			return safetyOf(narrow.Pattern) != "" && r.shape.covers(narrow.shape) && (!coversFirst || narrow.shape.covers(rules[0].shape))
		}
		if stricter(declared, safety) && !slices.ContainsFunc(rules[:i], overrules) {
			safety, pattern = declared, r.Pattern
		}
	}
	if !inherits && stricter(fallback, safety) {
		return "", ""
	}
	return safety, pattern
}
