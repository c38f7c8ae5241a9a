package fileformat

import (
	"slices"

	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/policy"
)

// A Source is the kind of place that a value came from.
type Source string

// The sources.
const (
	FromDefault Source = "default"
	FromPreset  Source = "preset"
	FromFile    Source = "file"
	FromEntry   Source = "entry"
	FromRule    Source = "rule"
	FromProto   Source = "proto"
)

// A Setting is one field of an effective budget.
type Setting struct {
	Name   string `json:"name"`
	Value  any    `json:"value"`
	Source Source `json:"source"`
	// Line is set for the file's top level, an entry or a rule, Rule for a rule, and Preset for a preset.
	Line   int             `json:"line,omitempty"`
	Rule   string          `json:"rule,omitempty"`
	Preset policy.CallPath `json:"preset,omitempty"`
}

// Explain returns the budget of a method on the call path of e, and where each value came from.
// The method "" stands for those that no rule matches. protoIdempotent is what its idempotency_level says.
func (d *Dependency) Explain(e *Entry, method string, protoIdempotent bool) (policy.Budget, []Setting) {
	verb, path := match.SplitHTTP(method)
	if verb != "" {
		method = verb + " " + match.CleanPath(path)
	}
	m, at := Method{Name: method, Idempotent: protoIdempotent}, d.governing(e, method)
	b := d.Set.Lookup(e.CallPath, method)
	fields := slices.Clone(allFields)
	byDefault, safetyPreset := d.defaultSafety()
	if verb != "" {
		b = at.httpBudget()
		b.Method, b.LongLived = method, false
		// HTTP has no one default for safety, so that row is shown only if the file or a preset sets it.
		fields = slices.DeleteFunc(fields, func(f *field) bool {
			return slices.Contains(grpcFields, f) || f == defaultSafety && byDefault == ""
		})
	} else if b.RetryStatuses == nil {
		fields = slices.DeleteFunc(fields, func(f *field) bool { return f == retryStatuses })
	}
	// The Set knows only the protos that are compiled into this program.
	b.Safety = d.effectiveSafety(m)

	all := make([]Setting, len(fields))
	for i, f := range fields {
		s := Setting{Name: f.name, Value: f.value(&b), Source: FromDefault}
		switch s.Line, s.Rule = at.origin(f, m, b); {
		case s.Rule != "":
			s.Source = FromRule
		case d.inherited.has(f):
			s.Source = FromFile
		case s.Line > 0:
			s.Source = FromEntry
		case f == safety && protoIdempotent:
			s.Source = FromProto
		case f == defaultSafety && safetyPreset != nil:
			s.Source, s.Preset = FromPreset, safetyPreset.name
		case f == maxPause, f != hedgeAfter && slices.Contains(timingFields, f):
			s.Source, s.Preset = FromPreset, e.preset.name
		}
		all[i] = s
	}
	return b, all
}

// governing returns the place of the most specific rule of e that covers method.
func (d *Dependency) governing(e *Entry, method string) place {
	for _, wider := range d.index.Covering(method) {
		if i := slices.IndexFunc(e.Methods, func(r *Rule) bool { return r.Pattern == wider.Pattern }); i >= 0 {
			return place{d, e, e.Methods[i]}
		}
	}
	return place{d, e, &e.Rule}
}

// httpBudget returns the rule's budget with the defaults that an HTTP request gets. It asks a Set that has no other
// rule, because the dependency's own Set takes only requests, and would match the pattern /a/* to a rule for /a/{id}.
func (at place) httpBudget() policy.Budget {
	b := at.budget()
	for f, shared := range at.dependency.shared[""] {
		if f.scope == ofDependency {
			shared.apply(&b)
		}
	}
	b.Method = ""
	b.DefaultSafety, _ = at.dependency.defaultSafety()
	alone, _ := policy.NewSet(b) // Parse has checked every value in b.
	return alone.LookupHTTP(b.CallPath, "", "/")
}

// origin returns the line that gives f its value in b, or 0, and the pattern of the rule on that line.
func (at place) origin(f *field, m Method, b policy.Budget) (line int, pattern string) {
	d := at.dependency
	switch {
	case f == longLived && b.LongLived:
		pattern, _ = d.longLivedBy(m.Name)
		return d.shared[pattern][f].line, pattern
	case f == safety:
		declared, pattern := d.safetyOfMethod(m)
		if declared == "" {
			return 0, ""
		}
		return d.shared[pattern][f].line, pattern
	case f.scope != ofRule:
		pattern, _ = d.mostSpecific(m.Name, func(wider string) bool { return d.shared[wider].has(f) })
		return d.shared[pattern][f].line, pattern
	case at.rule.own.has(f):
		return at.rule.own[f].line, at.rule.Pattern
	case f == hedgeAfter && b.HedgeAfter != at.entry.own.budget(f).HedgeAfter:
		return at.rule.Line, at.rule.Pattern // the rule dropped what it inherited
	default:
		return at.entry.own[f].line, ""
	}
}
