package fileformat

import (
	"fmt"
	"reflect"

	"github.com/retrybudget/retrybudget/internal/config/document"
)

// This file holds the ceilings under "limits", which a policy file and a limits file spell alike.

func readCeilings(v document.Value) settings {
	ceilings := make(settings)
	for _, v := range optionalFields(v) {
		if v.Name == allowKey {
			v.Errorf("unknown field %q; it stands at the top level of a limits file, and nowhere in a policy file", v.Name)
			continue
		}
		ceilings.read(v, limitFields)
	}
	for _, f := range limitFields {
		if ceilings[f].apply != nil && magnitude(f, ceilings.budget(f)) <= 0 {
			v.Line = ceilings[f].line
			v.Errorf("the limit on %s must be more than 0; remove it to have none", f.name)
			delete(ceilings, f)
		}
	}
	return ceilings
}

// checkCeilings reports each value of b, the budget at a place, that is too high. A rule that only inherits such a
// value gets no error, since its entry has one. file names the limits file, and is "" for the policy file's own.
func (p *parser) checkCeilings(at place, b *budget, ceilings settings, file string) {
	for _, f := range limitFields {
		if ceilings[f].apply == nil || at.unreadable([]*field{f}) || magnitude(f, b) <= magnitude(f, ceilings.budget(f)) {
			continue
		}
		where := fmt.Sprintf("on line %d", ceilings[f].line)
		if file != "" {
			where = fmt.Sprintf("at %s:%d", file, ceilings[f].line)
		}
		switch value, most := f.value(b), f.value(ceilings.budget(f)); {
		case at.derives(f) && at.rule.own.has(total):
			p.report.Errorf(at.rule.own[total].line, "%s is %v in the %s preset for this total, over the limit of %v %s; lower the total, or set %[1]s here",
				f.name, value, at.entry.preset.name, most, where)
		case at.rule.own.has(f):
			p.report.Errorf(at.rule.own[f].line, "%s is %v, over the limit of %v %s; lower it", f.name, value, most, where)
		case at.rule.Pattern == "":
			p.report.Errorf(at.rule.Line, "%s is %v in the %s preset, over the limit of %v %s; set it in this entry",
				f.name, value, at.entry.preset.name, most, where)
		}
	}
}

// magnitude returns the value in b of a field that is a number.
func magnitude(f *field, b *budget) float64 {
	return reflect.ValueOf(f.value(b)).Convert(reflect.TypeFor[float64]()).Float()
}
