package fileformat

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/internal/wire/descriptor"
	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/policy"
)

// A Method is what a descriptor says about one method.
type Method struct {
	// Name is /pkg.Service/Method.
	Name string
	// Idempotent says that it has an idempotency_level.
	Idempotent, Stream bool
}

func (m Method) service() string {
	service, _ := descriptor.Split(m.Name)
	return service
}

// Advise adds the warnings that take the methods to find. methods are in the order of their names.
func (f *File) Advise(methods []Method, report *document.Report) {
	o := f.ownership(methods)
	for _, d := range f.Dependencies {
		own := slices.DeleteFunc(slices.Clone(methods), func(m Method) bool { return !o.calls(d, m.service()) })
		d.adviseOnSafety(own, report)
		for at := range d.places() {
			at.adviseOnHedge(own, report)
			if service := ruleService(at.rule); o.owner(d, service) != d {
				other := o.owner(d, service)
				at.warn(report, foreignService, at.rule.Line, "%s seems to belong to %q on line %d, whose calls this rule does not reach; move it there",
					service, other.Name, other.Entries[0].Line)
			}
		}
	}
}

// effectiveSafety returns the safety that a method gets.
func (d *Dependency) effectiveSafety(m Method) policy.Safety {
	declared, _ := d.safetyOfMethod(m)
	return cmp.Or(declared, d.fallbackSafety(m))
}

// adviseOnSafety warns of the writes that would be retried although nobody has thought about them.
func (d *Dependency) adviseOnSafety(methods []Method, report *document.Report) {
	var unstated []string
	stated, _ := d.defaultSafety()
	sweeping := make(map[int][]string) // by the line that makes them idempotent
	for _, m := range methods {
		declared, pattern := d.safetyOf(m.Name)
		retried := slices.ContainsFunc(d.Entries, func(e *Entry) bool { return d.governing(e, m.Name).budget().MaxAttempts > 1 })
		switch byDefault := d.shared[""][defaultSafety]; {
		case m.Idempotent, !retried:
		case declared == "" && stated == "":
			unstated = append(unstated, m.Name)
		case d.effectiveSafety(m) != policy.Idempotent:
		case declared == "":
			sweeping[byDefault.line] = append(sweeping[byDefault.line], m.Name)
		case pattern == "", pattern == "*", pattern == "/*":
			line := d.shared[pattern][safety].line
			sweeping[line] = append(sweeping[line], m.Name)
		}
	}
	// Safety holds for the whole dependency, so any of its entries may accept this.
	if first := d.Entries[0]; len(unstated) > 0 && !slices.ContainsFunc(d.Entries, func(e *Entry) bool { return slices.Contains(e.accepted, unstatedSafety) }) {
		place{d, first, &first.Rule}.warn(report, unstatedSafety, first.Line,
			"%s no stated safety, so a retry repeats the write unless the server deduplicates; set defaultSafety, or a safety for each", listHas(unstated))
	}
	for at := range d.places() {
		for _, f := range []*field{safety, defaultSafety} {
			line := at.rule.own[f].line
			if names := sweeping[line]; len(names) > 0 {
				at.warn(report, allIdempotent, line,
					"%s is idempotent for the whole dependency, but %s no idempotency_level, and a retry would repeat a write; name the reads in rules", f.name, listHas(names))
			}
		}
	}
}

// listHas returns the start of a sentence, such as "a and b have".
func listHas(names []string) string {
	const most = 3
	switch n := len(names); {
	case n == 1:
		return names[0] + " has"
	case n <= most:
		return strings.Join(names[:n-1], ", ") + " and " + names[n-1] + " have"
	default:
		return fmt.Sprintf("%s and %d more have", strings.Join(names[:most], ", "), n-most)
	}
}

// adviseOnHedge warns of a hedge that none of the methods it is written for can use.
func (at place) adviseOnHedge(methods []Method, report *document.Report) {
	// A write that the file itself declares has been reported already.
	if declared, _ := at.dependency.safetyOf(at.rule.Pattern); at.rule.own.budget(hedgeAfter).HedgeAfter == 0 || at.rule.Pattern != "" && isWrite(declared) {
		return
	}
	var why string
	for _, m := range methods {
		switch {
		case at.rule.Pattern != "" && !match.Covers(at.rule.Pattern, m.Name):
		case m.Stream:
			why = m.Name + " is a stream"
		case isWrite(at.dependency.effectiveSafety(m)):
			why = m.Name + " is a write"
		default:
			return
		}
	}
	if why != "" {
		at.warn(report, idleHedge, at.rule.own[hedgeAfter].line, "hedgeAfterMs does nothing, since only idempotent unary methods are hedged, and %s; remove it", why)
	}
}
