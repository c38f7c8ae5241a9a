package match

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
)

// This file holds the patterns for HTTP requests: a method, a space, and a path or the start of one and then "*".
// The path may have wildcards. To keep it apart from a gRPC method, the code calls an HTTP method a verb.

const (
	// AnyVerb in a pattern matches every verb.
	AnyVerb = "ANY"
	// otherVerb stands for the verbs that no pattern can name, since a verb can come from the network.
	otherVerb = "OTHER"
)

var (
	idempotentVerbs = []string{"GET", "HEAD", "OPTIONS", "PUT", "DELETE"}
	// Verbs are those that a pattern may have.
	Verbs = slices.Concat(idempotentVerbs, []string{"POST", "PATCH", "TRACE", "CONNECT", AnyVerb})
)

// validPath refuses a query, an escape and a placeholder such as <id>, which would never match.
var validPath = regexp.MustCompile(`^/[^\pZ\pC*?#%<>]*\*?$`)

func validHTTP(pattern string) bool {
	verb, path := SplitHTTP(pattern)
	return slices.Contains(Verbs, verb) && validPath.MatchString(path) && CheckWildcards(pattern) == nil &&
		!strings.Contains(path, "/:") && !strings.Contains(path, "//")
}

// SplitHTTP parts an HTTP pattern, or a request's name. Any other name has no verb, and is all path.
func SplitHTTP(name string) (verb, path string) {
	if strings.HasPrefix(name, "/") {
		return "", name
	}
	if verb, path, ok := strings.Cut(name, " "); ok {
		return verb, path
	}
	return "", name
}

// IsHTTP reports whether a pattern is for HTTP requests alone.
func IsHTTP(pattern string) bool {
	verb, _ := SplitHTTP(pattern)
	return verb != ""
}

// KnownVerb returns a request's verb in a form that is fit for a log.
func KnownVerb(verb string) string {
	if verb = cmp.Or(verb, "GET"); verb == AnyVerb || !slices.Contains(Verbs, verb) {
		return otherVerb
	}
	return verb
}

// HTTPSafety is Safety for an HTTP request. Most servers ignore keys, so a write that the policy says nothing
// about is unsafe, unless its caller has vouched for the server by giving it a key.
func HTTPSafety[S ~string](verb string, declared S, protoIdempotent bool, byDefault S, hasKey bool) S {
	if byDefault == "" && !hasKey {
		byDefault = "unsafe"
	}
	return Safety(declared, protoIdempotent || slices.Contains(idempotentVerbs, verb), byDefault)
}
