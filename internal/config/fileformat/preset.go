package fileformat

import (
	"cmp"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/policy"
)

// A preset gives an entry the values that it leaves out.
type preset struct {
	name policy.CallPath
	// budget returns those values for a place whose totalBudgetMs is total.
	budget func(total time.Duration) policy.Budget
	// fromTotal lists the fields whose values depend on total. A preset that has any needs a totalBudgetMs.
	fromTotal []*field
	// safety is the preset's DefaultSafety, which most leave empty.
	safety policy.Safety
}

func newPreset(budget func(time.Duration) policy.Budget) *preset {
	// Comparing two budgets finds the fields, so that only package policy needs to know how they are derived.
	short, long := budget(time.Second), budget(time.Hour)
	fromTotal := slices.DeleteFunc(slices.Clone(allFields), func(f *field) bool {
		return f == total || reflect.DeepEqual(f.value(&short), f.value(&long))
	})
	return &preset{name: short.CallPath, budget: budget, fromTotal: fromTotal, safety: short.DefaultSafety}
}

func fixedPreset(b policy.Budget) *preset {
	return newPreset(func(time.Duration) policy.Budget { return b })
}

var within = newPreset(policy.Within)

var presets, presetNames = func() (byName map[string]*preset, names []string) {
	job := fixedPreset(policy.ScheduledJob())
	byName = map[string]*preset{"scheduledjob": job} // as Go spells it
	for _, p := range []*preset{fixedPreset(policy.WebRequest()), fixedPreset(policy.MessageHandler()), job, fixedPreset(policy.CommandLine()), within} {
		byName[document.Fold(string(p.name))] = p
		names = append(names, string(p.name))
	}
	return byName, names
}()

// canonicalPath returns the call path that name stands for in an entry that has the preset own.
func canonicalPath(name string, own *preset) policy.CallPath {
	// Beside another preset, "Within" is a name of the user's own. Programs ask for it by that very spelling.
	if p := presets[document.Fold(name)]; p != nil && (p != within || own == within) {
		return p.name
	}
	return policy.CallPath(name)
}

// readCallPath gives e its call path and its preset, either of which may stand for both. It asks a name of the
// user's own for a preset, or a misspelt call path would pass for one.
func readCallPath(entry document.Value, fields []document.Value, e *Entry) bool {
	v, explicit := find(fields, "preset")
	path, hasPath := find(fields, "callPath")
	var pathName string
	if hasPath || !explicit {
		var ok bool
		if pathName, ok = readName(entry, fields, "callPath", "one of: "+strings.Join(presetNames, ", ")); !ok {
			return false
		}
	}
	if !explicit {
		v = path
	}
	name, ok := v.Text()
	if !ok {
		return false
	}
	if e.preset = presets[document.Fold(name)]; e.preset == nil {
		mend := document.Suggest(name, presetNames)
		if !explicit {
			mend += " (a name of your own needs a preset beside it)"
		}
		v.Errorf("unknown %s %q; %s", v.Name, name, mend)
		return false
	}
	e.CallPath = canonicalPath(cmp.Or(pathName, name), e.preset)

	if len(e.preset.fromTotal) > 0 && !e.own.has(total) {
		v.Errorf("the %s preset needs totalBudgetMs; say in this entry how long a call may take, such as totalBudgetMs: 5000", e.preset.name)
		// A total that counts as unreadable keeps further errors from following from this one.
		e.own[total] = setting{line: v.Line}
	}
	return true
}

// writtenTotal returns the totalBudgetMs of the rule or else of its entry, or zero if there is none that can be read.
func (at place) writtenTotal() time.Duration {
	return settings{total: at.setting(total)}.budget(total).Total
}

// derives reports whether the preset works out f from the total here, since neither the rule nor its entry sets f.
func (at place) derives(f *field) bool {
	return at.setting(f).line == 0 && slices.Contains(at.entry.preset.fromTotal, f)
}

// lineBehind returns the line by which the rule itself decides f, or 0. That is the line of f, or else the line
// of a total from which f derives.
func (at place) lineBehind(f *field) int {
	if at.derives(f) {
		f = total
	}
	return at.rule.own[f].line
}

// defaultSafety returns the dependency's defaultSafety, or "" if it has none. A value that is written in any entry
// wins. Failing that, one entry's preset gives it for all entries, as in a policy.Set, and is returned too.
func (d *Dependency) defaultSafety() (policy.Safety, *preset) {
	if shared := d.shared[""]; shared.has(defaultSafety) {
		return shared.budget(defaultSafety).DefaultSafety, nil
	}
	for _, e := range d.Entries {
		if s := e.preset.safety; s != "" {
			return s, e.preset
		}
	}
	return "", nil
}
