package fileformat

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/retrybudget/retrybudget/policy"
)

// These keep the log line of a reload readable. A line is a place and what happened there, each of up to maxPart bytes.
const (
	maxChanges = 20
	maxPart    = 120
)

// switchFields are what people turn in an incident or a rollout, so their changes come first.
var switchFields = []*field{retriesOff, observe}

// Changes says how after differs from before, in short lines such as "ledger: retriesOff false -> true".
// It compares the values in force, so a new comment or spelling is no change, and a rule gets no line for what it
// inherits. The switches come first. After 20 lines, one more counts the rest. A nil file counts as an empty one.
func Changes(before, after *File) []string {
	before, after = cmp.Or(before, new(File)), cmp.Or(after, new(File))
	var c changes
	if was, is := before.ServerObserves(), after.ServerObserves(); was != is {
		c.switches = append(c.switches, fmt.Sprintf("this server: observe %v -> %v", was, is))
	}
	pair(before.Dependencies, after.Dependencies, func(d *Dependency) string { return d.Name }, c.dependency)
	return c.lines()
}

// DependencyChanges is Changes for two versions of one dependency.
func DependencyChanges(before, after *Dependency) []string {
	var c changes
	c.dependency(before, after)
	return c.lines()
}

type changes struct{ switches, others []string }

func (c *changes) lines() []string {
	lines := slices.Concat(c.switches, c.others)
	if rest := len(lines) - maxChanges; rest > 0 {
		return append(lines[:maxChanges:maxChanges], fmt.Sprintf("and %d more", rest))
	}
	return lines
}

func (c *changes) add(where, what string) {
	c.others = append(c.others, shorten(where, maxPart)+": "+shorten(what, maxPart))
}

// compare adds a line if the value of f has changed.
func (c *changes) compare(where string, f *field, before, after *budget) {
	was, is := f.text(before), f.text(after)
	if was == is {
		return
	}
	list := &c.others
	if slices.Contains(switchFields, f) {
		list = &c.switches
	}
	room := (maxPart - len(f.name+"  -> ")) / 2
	*list = append(*list, fmt.Sprintf("%s: %s %s -> %s", shorten(where, maxPart), f.name, shorten(was, room), shorten(is, room)))
}

// pair calls visit for each item of after, with the item of before that has its key, and then for the items that
// only before has. The one that is missing is nil.
func pair[T any](before, after []*T, key func(*T) string, visit func(before, after *T)) {
	left := make(map[string]*T, len(before))
	for _, item := range before {
		left[key(item)] = item
	}
	for _, item := range after {
		visit(left[key(item)], item)
		delete(left, key(item))
	}
	for _, item := range before {
		if left[key(item)] != nil {
			visit(item, nil)
		}
	}
}

func (c *changes) dependency(before, after *Dependency) {
	if after == nil {
		c.add(before.Name, "dependency removed")
		return
	}
	is := after.wide()
	if before == nil {
		c.add(after.Name, "dependency added")
		for _, f := range switchFields {
			c.compare(after.Name, f, new(budget), &is)
		}
		return
	}
	was := before.wide()
	for _, f := range allFields {
		if f.scope != ofRule {
			c.compare(after.Name, f, &was, &is)
		}
	}
	if was.CallPath != is.CallPath {
		c.add(after.Name, fmt.Sprintf("default call path %s -> %s", was.CallPath, is.CallPath))
	}

	// A method's safety is the same on all call paths, so it is compared once, and its line names none.
	compared := map[string]bool{"": true}
	for at := range after.places() {
		pattern := at.rule.Pattern
		if !compared[pattern] && before.hasRule(pattern) {
			for _, f := range []*field{safety, longLived} {
				c.compare(after.Name+" "+pattern, f, before.shared[pattern].budget(f), after.shared[pattern].budget(f))
			}
		}
		compared[pattern] = true
	}

	pair(before.Entries, after.Entries, func(e *Entry) string { return string(e.CallPath) }, func(was, is *Entry) {
		where := after.Name
		if len(before.Entries) > 1 || len(after.Entries) > 1 || was == nil || is == nil {
			where += fmt.Sprintf(" (%s)", cmp.Or(is, was).CallPath)
		}
		switch {
		case was == nil:
			c.add(where, "call path added")
		case is == nil:
			c.add(where, "call path removed")
		default:
			c.entry(where, place{before, was, &was.Rule}, place{after, is, &is.Rule})
		}
	})
}

func (c *changes) entry(where string, before, after place) {
	c.rule(where, before, after)
	pair(before.entry.Methods, after.entry.Methods, func(r *Rule) string { return r.Pattern }, func(was, is *Rule) {
		before.rule, after.rule = was, is
		switch where := where + " " + cmp.Or(is, was).Pattern; {
		case was == nil:
			c.add(where, "rule added"+is.summary())
		case is == nil:
			c.add(where, "rule removed"+was.summary())
		default:
			c.rule(where, before, after)
		}
	})
}

// rule compares the settings that hold at one place only. An entry has all of them, and a rule those that it writes.
func (c *changes) rule(where string, before, after place) {
	fields := slices.DeleteFunc(slices.Clone(allFields), func(f *field) bool {
		return f.scope != ofRule || after.rule.Pattern != "" && !before.rule.own.has(f) && !after.rule.own.has(f)
	})
	if len(fields) == 0 {
		return
	}
	// The budget of an HTTP request is the one that has every default filled in.
	was, is := before.httpBudget(), after.httpBudget()
	for _, f := range fields {
		c.compare(where, f, &was, &is)
	}
}

// wide returns a budget with the settings that hold for all of the dependency, and its default call path.
// The two safeties stay empty if the file leaves them out, since their defaults differ from method to method.
func (d *Dependency) wide() policy.Budget {
	b := d.Set.Lookup("", "")
	b.Safety = d.shared[""].budget(safety).Safety
	b.DefaultSafety, _ = d.defaultSafety()
	return b
}

// hasRule reports whether any of the dependency's entries has a rule with that very pattern.
func (d *Dependency) hasRule(pattern string) bool {
	_, ok := d.mostSpecific(pattern, func(wider string) bool { return wider == pattern })
	return ok
}

// summary lists what the rule writes, as in " (timeoutMs 250, safety keyed)".
func (r *Rule) summary() string {
	var written []string
	for _, f := range allFields {
		if r.own.has(f) {
			written = append(written, f.name+" "+f.text(r.own.budget(f)))
		}
	}
	if written == nil {
		return ""
	}
	return " (" + strings.Join(written, ", ") + ")"
}

// text returns the value of f in b for a message.
func (f *field) text(b *budget) string { return cmp.Or(fmt.Sprint(f.value(b)), "unset") }

// shorten takes out the middle of a text that has over most bytes, since names and lists tend to differ at their ends.
func shorten(text string, most int) string {
	if len(text) <= most {
		return text
	}
	half := (most - len("...")) / 2
	return strings.ToValidUTF8(text[:half]+"..."+text[len(text)-half:], "")
}
