package match

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// This file holds the wildcards of an HTTP pattern, which are those of http.ServeMux.

var wildcardName = regexp.MustCompile(`^[\pL_][\pL\p{Nd}_]*$`)

// CheckWildcards returns an error that says what is wrong with the braces in an HTTP pattern, or nil.
func CheckWildcards(pattern string) error {
	verb, path := SplitHTTP(pattern)
	if verb == "" {
		return nil
	}
	path, starred := strings.CutSuffix(path, "*")
	segments := strings.Split(path, "/")
	var names []string
	for i, segment := range segments {
		if !strings.ContainsAny(segment, "{}") {
			continue
		}
		inner, opened := strings.CutPrefix(segment, "{")
		inner, closed := strings.CutSuffix(inner, "}")
		name, takesRest := strings.CutSuffix(inner, "...")
		switch {
		case !opened || !closed:
			return fmt.Errorf("the wildcard in %q must be a whole segment in braces, as in /orders/{id}/items", segment)
		case (takesRest || inner == "$") && (starred || i < len(segments)-1):
			return fmt.Errorf("the wildcard %q must end the path", segment)
		case inner == "$":
		case name == "":
			return fmt.Errorf("the wildcard %q needs a name, as in {id} or {rest...}", segment)
		case !wildcardName.MatchString(name):
			return fmt.Errorf("the name of the wildcard %q may have only letters, digits and underscores, and no digit first", segment)
		case slices.Contains(names, name):
			return fmt.Errorf("the wildcard name %q is used twice", name)
		}
		names = append(names, name)
	}
	return nil
}

// A shape is a pattern's path without its spelling, so two paths that match the same requests have the same shape.
// The byte anySegment stands for {name}, anyRest stands for {name...} as well as for "*", and {$} is left out.
// For example, /a/{id}/{rest...} has the shape "/a/{/*". No literal in a pattern can hold either byte.
type shape string

const (
	anySegment = '{'
	anyRest    = '*'
)

var wildcard = regexp.MustCompile(`\{[^{}/]*\}`)

func shapeOf(path string) shape {
	if !strings.Contains(path, "{") {
		return shape(path)
	}
	return shape(wildcard.ReplaceAllStringFunc(path, func(text string) string {
		switch {
		case text == "{$}":
			return ""
		case strings.HasSuffix(text, "...}"):
			return string(anyRest)
		default:
			return string(anySegment)
		}
	}))
}

// covers reports whether s matches every path that narrow does.
func (s shape) covers(narrow shape) bool {
	for ; s != ""; s = s[1:] {
		switch s[0] {
		case anyRest:
			return true
		case anySegment:
			n := segmentLength(string(narrow))
			if n == 0 {
				return false
			}
			// "/b*" goes on past this segment, so it takes "/{id}*" to cover it. "/*" even matches an empty segment.
			if narrow[n-1] == anyRest {
				return n > 1 && s[1:] == shape(anyRest)
			}
			narrow = narrow[n:]
		default:
			if narrow == "" || narrow[0] != s[0] {
				return false
			}
			narrow = narrow[1:]
		}
	}
	return narrow == ""
}

// compare puts the more specific shape first. The first byte at which they differ decides: a literal beats
// anySegment, which beats anyRest. So a shape always comes before those that cover it.
func (s shape) compare(other shape) int {
	const byWidth = string(anySegment) + string(anyRest)
	for i := range min(len(s), len(other)) {
		if a, b := s[i], other[i]; a != b {
			return cmp.Or(cmp.Compare(strings.IndexByte(byWidth, a), strings.IndexByte(byWidth, b)), cmp.Compare(a, b))
		}
	}
	return cmp.Compare(len(s), len(other))
}

// segmentLength returns the number of bytes before the first slash in path.
func segmentLength(path string) int {
	if i := strings.IndexByte(path, '/'); i >= 0 {
		return i
	}
	return len(path)
}
