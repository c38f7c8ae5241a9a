package match

import (
	"slices"
	"strings"
)

// An Index finds the most specific pattern for an HTTP request. It is a radix tree of the patterns' paths, so a
// search takes time for the length of the request's path, and not for the number of patterns.
// The zero value is empty. Once the last pattern has been added, it is safe for concurrent use.
type Index struct{ root node }

// A node stands for the path that the labels spell from the root down to it.
type node struct {
	label string
	// firsts holds the first byte of each child's label, in the order of children. No two are the same.
	firsts   string
	children []*node
	// whole holds the patterns for this very path, and prefix those for this path followed by "*".
	whole, prefix patterns
}

// patterns are those that have the same path, and differ only in their verbs.
type patterns struct {
	path  string
	verbs []string
}

func (p *patterns) cover(verb string) bool {
	return slices.ContainsFunc(p.verbs, func(v string) bool { return v == verb || v == AnyVerb || v == "" })
}

// Add takes in a pattern that is Valid. It ignores the empty pattern, which has no path.
func (x *Index) Add(pattern string) {
	if pattern == "" {
		return
	}
	verb, path := SplitHTTP(pattern)
	rest, wildcard := strings.CutSuffix(path, "*")
	n := &x.root
	for rest != "" {
		n = n.grow(rest)
		rest = rest[len(n.label):]
	}
	p := &n.whole
	if wildcard {
		p = &n.prefix
	}
	p.path, p.verbs = path, append(p.verbs, verb)
}

// grow returns the child whose label is the start of rest, and makes one if there is none.
func (n *node) grow(rest string) *node {
	i := strings.IndexByte(n.firsts, rest[0])
	if i < 0 {
		child := &node{label: rest}
		n.firsts, n.children = n.firsts+rest[:1], append(n.children, child)
		return child
	}
	child, shared := n.children[i], 0
	for shared < min(len(rest), len(child.label)) && rest[shared] == child.label[shared] {
		shared++
	}
	// If the child is "orders" and rest is "organs", a new node "or" takes its place, with "ders" beneath it.
	if shared < len(child.label) {
		child.label = child.label[shared:]
		n.children[i] = &node{label: rest[:shared], firsts: child.label[:1], children: []*node{child}}
	}
	return n.children[i]
}

// Find returns the path of the most specific pattern that matches a request, or "" if none does. That is the
// request's whole path if a pattern has it, and otherwise the longest that ends in "*".
func (x *Index) Find(verb, path string) string {
	longest := ""
	for n, rest := &x.root, path; ; rest = rest[len(n.label):] {
		if n.prefix.cover(verb) {
			longest = n.prefix.path
		}
		if rest == "" {
			if n.whole.cover(verb) {
				return n.whole.path
			}
			return longest
		}
		i := strings.IndexByte(n.firsts, rest[0])
		if i < 0 || !strings.HasPrefix(rest, n.children[i].label) {
			return longest
		}
		n = n.children[i]
	}
}
