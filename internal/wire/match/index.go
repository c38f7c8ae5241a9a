package match

import (
	"cmp"
	"slices"
	"strings"
)

// An Index finds the rules for a request. A search follows only the branches of a tree that fit the request's path,
// so rules for other paths cost it nothing.
// The zero value is empty. Once the last pattern has been added, it is safe for concurrent use.
type Index struct {
	// The patterns with braces have a tree of their own, since only they keep an escaped slash inside its segment.
	plain, braced node
	// spellings holds each pattern under its verb and its shape.
	spellings map[string]string
}

// A Rule is a pattern in an Index.
type Rule struct {
	// Pattern is as the user wrote it, and Path is the part after its verb.
	Pattern, Path string

	verb  string
	shape shape
}

// Add takes in a pattern that is Valid or empty, and returns it. If the index already has a pattern that differs
// at most in spelling, as "GET /{a}" does from "GET /{b}", Add changes nothing and returns that one.
func (x *Index) Add(pattern string) string {
	verb, path := SplitHTTP(pattern)
	key := verb + " " + string(shapeOf(path))
	if earlier, ok := x.spellings[key]; ok {
		return earlier
	}
	if x.spellings == nil {
		x.spellings = make(map[string]string)
	}
	x.spellings[key] = pattern
	tree := &x.plain
	if strings.Contains(path, "{") {
		tree = &x.braced
	}
	tree.add(&Rule{Pattern: pattern, Path: path, verb: verb, shape: shapeOf(cmp.Or(path, "*"))})
	return pattern
}

// Find returns the rules that match a request, the most specific first. It uses the memory of buffer, so that a
// caller need not allocate. path is decoded, and has been through CleanPath. escapedPath is the path as it is sent,
// and may be empty if it has no escaped slash.
func (x *Index) Find(buffer []*Rule, verb, path, escapedPath string) []*Rule {
	rules := x.plain.collect(buffer[:0], verb, path)
	rules = x.braced.collect(rules, verb, hideEscapedSlashes(path, escapedPath))
	slices.SortFunc(rules, func(a, b *Rule) int {
		return cmp.Or(a.shape.compare(b.shape), cmp.Compare(a.verbWidth(), b.verbWidth()))
	})
	return rules
}

// Covering returns the rules that match all that name does, the most specific first. name is a method or a pattern.
func (x *Index) Covering(name string) []*Rule {
	verb, path := SplitHTTP(name)
	s := shapeOf(path)
	// Read as a path, a shape is one of the requests that it matches. Some rules match that one, but not all the others.
	return slices.DeleteFunc(x.Find(nil, verb, string(s), ""), func(r *Rule) bool {
		return !r.shape.covers(s) || name == "" && r.Pattern != ""
	})
}

// verbWidth orders the rules that have the same shape.
func (r *Rule) verbWidth() int {
	switch {
	case r.Pattern == "":
		return 3
	case r.verb == "":
		return 2
	case r.verb == AnyVerb:
		return 1
	default:
		return 0
	}
}
