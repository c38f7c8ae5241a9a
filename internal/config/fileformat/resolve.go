package fileformat

import (
	"iter"
	"slices"

	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/policy"
)

// resolve turns a dependency's entries into its Set.
func (p *parser) resolve(d *Dependency) {
	p.index(d)
	for at := range d.places() {
		p.share(d, at.rule)
	}
	d.inherit(p.file.own)
	var budgets []policy.Budget
	for at := range d.places() {
		b := at.budget()
		p.check(at, b)
		budgets = append(budgets, b)
	}
	if p.report.Failed() {
		return
	}
	var err error
	if d.Set, err = policy.NewSet(budgets...); err != nil {
		p.report.Errorf(d.Entries[0].Line, "%v", err)
	}
}

func (e *Entry) rules() []*Rule { return slices.Concat([]*Rule{&e.Rule}, e.Methods) }

func (d *Dependency) places() iter.Seq[place] {
	return func(yield func(place) bool) {
		for _, e := range d.Entries {
			for _, r := range e.rules() {
				if !yield(place{d, e, r}) {
					return
				}
			}
		}
	}
}

// index fills d.index, and reports the rules that differ from an earlier one only in their spelling.
func (p *parser) index(d *Dependency) {
	lines := make(map[string]int)
	for at := range d.places() {
		r := at.rule
		if earlier := d.index.Add(r.Pattern); earlier != r.Pattern {
			p.report.Errorf(r.Line, "%s matches the same requests as %s on line %d; join the two, or on different call paths spell them alike",
				r.Pattern, earlier, lines[earlier])
		}
		lines[r.Pattern] = r.Line
	}
}

// share notes the settings of r that hold on all call paths, where they must agree.
func (p *parser) share(d *Dependency, r *Rule) {
	for _, f := range allFields {
		if f.scope == ofRule || r.own[f].apply == nil {
			continue
		}
		shared := d.shared[r.Pattern]
		if shared == nil {
			shared = make(settings)
			d.shared[r.Pattern] = shared
		}
		if !shared.has(f) {
			shared[f] = r.own[f]
		} else if here, there := f.value(r.own.budget(f)), f.value(shared.budget(f)); here != there {
			p.report.Errorf(r.own[f].line, "%s is %v here and %v on line %d, but holds on all of the dependency's call paths; keep one",
				f.name, here, there, shared[f].line)
		}
	}
}

// inherit takes each of the file's top-level settings that none of the dependency's entries has.
func (d *Dependency) inherit(top settings) {
	d.inherited = make(settings)
	for f, s := range top {
		if s.apply == nil || d.shared[""].has(f) {
			continue
		}
		if d.shared[""] == nil {
			d.shared[""] = make(settings)
		}
		d.shared[""][f], d.inherited[f] = s, s
	}
}

// safetyOf returns the safety that the rules give pattern, if any, and the pattern that it was given for.
func (d *Dependency) safetyOf(pattern string) (policy.Safety, string) {
	return d.safetyOfMethod(Method{Name: pattern})
}

// safetyOfMethod is safetyOf for a method whose proto may be known.
func (d *Dependency) safetyOfMethod(m Method) (policy.Safety, string) {
	return match.DeclaredSafety(d.index.Covering(m.Name), d.fallbackSafety(m), func(wider string) policy.Safety {
		return d.shared[wider].budget(safety).Safety
	})
}

// fallbackSafety returns the safety that a method gets if no rule gives it one.
func (d *Dependency) fallbackSafety(m Method) policy.Safety {
	byDefault, _ := d.defaultSafety()
	if verb, _ := match.SplitHTTP(m.Name); verb != "" {
		return match.HTTPSafety(verb, "", m.Idempotent, byDefault, false)
	}
	return match.Safety("", m.Idempotent, byDefault)
}

// longLivedBy returns the pattern that makes pattern long-lived, if any does.
func (d *Dependency) longLivedBy(pattern string) (string, bool) {
	return d.mostSpecific(pattern, func(wider string) bool { return d.shared[wider].budget(longLived).LongLived })
}

// mostSpecific returns the most specific of the dependency's patterns that covers name and is wanted, if any is.
func (d *Dependency) mostSpecific(name string, wanted func(pattern string) bool) (string, bool) {
	for _, r := range d.index.Covering(name) {
		if wanted(r.Pattern) {
			return r.Pattern, true
		}
	}
	return "", false
}

// A place is a rule with all that surrounds it. The rule may be the entry's own.
type place struct {
	dependency *Dependency
	entry      *Entry
	rule       *Rule
}

// setting returns what gives f its value here. It is zero for a preset's value or a default.
func (at place) setting(f *field) setting {
	switch {
	case at.rule.own[f].apply == nil && at.rule.own.has(f):
		return at.rule.own[f]
	case f.scope == ofDependency && at.rule.Pattern == "":
		return at.dependency.shared[""][f]
	case f.scope == ofRule && !at.rule.own.has(f):
		return at.entry.own[f]
	default:
		// A safety is never copied down: the Set finds the most specific one, on any call path.
		return at.rule.own[f]
	}
}

func (at place) budget() policy.Budget {
	b := at.entry.preset.budget(at.writtenTotal())
	// The budgets of a Set must agree on DefaultSafety, so the preset's gives way to the file's, in rules too.
	if b.DefaultSafety != "" {
		b.DefaultSafety, _ = at.dependency.defaultSafety()
	}
	b.Dependency, b.CallPath, b.Method = at.dependency.Name, at.entry.CallPath, at.rule.Pattern
	for _, f := range allFields {
		if apply := at.setting(f).apply; apply != nil {
			apply(&b)
		}
	}
	// A rule that did not ask for hedging is not wrong for being a write, or for timing out sooner.
	if !at.rule.own.has(hedgeAfter) && (isWrite(at.declaredSafety()) || b.HedgeAfter >= b.AttemptTimeout) {
		b.HedgeAfter = 0
	}
	return b
}

// declaredSafety is what any call path says of the rule's very pattern.
func (at place) declaredSafety() policy.Safety {
	return at.dependency.shared[at.rule.Pattern].budget(safety).Safety
}

func isWrite(s policy.Safety) bool { return s != "" && s != policy.Idempotent }
