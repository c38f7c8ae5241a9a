package match

import "strings"

// A node is part of a radix tree of shapes. It stands for the shape that is spelt from the root down to it.
type node struct {
	label string
	// firsts holds the first byte of each child's label, in the order of children. No two are the same.
	firsts   string
	children []*node
	// wild is the child for {name}, or nil. It has no label.
	wild *node
	// whole holds the rules for this very shape, and prefix those for this shape followed by "*".
	whole, prefix []*Rule
}

func (n *node) add(r *Rule) {
	rest, isPrefix := strings.CutSuffix(string(r.shape), string(anyRest))
	for rest != "" {
		if literal, _, _ := strings.Cut(rest, string(anySegment)); literal != "" {
			n = n.grow(literal)
			rest = rest[len(n.label):]
			continue
		}
		if n.wild == nil {
			n.wild = new(node)
		}
		n, rest = n.wild, rest[1:]
	}
	if isPrefix {
		n.prefix = append(n.prefix, r)
	} else {
		n.whole = append(n.whole, r)
	}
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

// collect appends the rules at and beneath n that match a request, of whose path rest is left.
// A wildcard takes exactly one segment, so there is only one way to reach a node, and none is visited twice.
func (n *node) collect(found []*Rule, verb, rest string) []*Rule {
	if rest == "" {
		found = appendForVerb(found, n.whole, verb)
	} else if i := strings.IndexByte(n.firsts, rest[0]); i >= 0 && strings.HasPrefix(rest, n.children[i].label) {
		found = n.children[i].collect(found, verb, rest[len(n.children[i].label):])
	}
	if n.wild != nil {
		if length := segmentLength(rest); length > 0 {
			found = n.wild.collect(found, verb, rest[length:])
		}
	}
	return appendForVerb(found, n.prefix, verb)
}

// appendForVerb appends those of rules that match verb. A gRPC method has no verb, so ANY does not match it.
func appendForVerb(found, rules []*Rule, verb string) []*Rule {
	for _, r := range rules {
		if r.verb == verb || r.verb == "" || r.verb == AnyVerb && verb != "" {
			found = append(found, r)
		}
	}
	return found
}
