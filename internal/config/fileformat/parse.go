package fileformat

import (
	"slices"
	"strings"

	"github.com/retrybudget/retrybudget/internal/config/document"
)

const (
	// Version is the newest that Parse reads.
	Version = 1
	// maxRules bounds entries and method rules together, since aliases make them cheap to write.
	maxRules = 50_000
	// maxEntries bounds a dependency's call paths, since each method's budget is kept for every one.
	maxEntries = 100
)

// A parser reads the file's structure. It goes on after an error, so that one run reports them all.
type parser struct {
	report *document.Report
	file   File
	// ceilings are the file's own limits. limits are those of a limits file, or nil.
	ceilings settings
	limits   *Limits
	rules    int
	// alike is byName with the names folded.
	byName, alike map[string]*Dependency
}

func (p *parser) readFile(root document.Value) {
	fields, ok := root.Fields()
	if !ok || !isPolicyFile(root, fields) || !readVersion(root, fields) {
		return
	}
	for _, v := range fields {
		switch {
		case readElsewhere(v.Name):
		case v.Name == "limits":
			p.ceilings = readCeilings(v)
		case v.Name == observe.name:
			p.file.own = settings{observe: {line: v.Line, apply: observe.read(v)}}
		case v.Name == "budgets":
			items, _ := v.Items()
			for _, item := range items {
				item.Name = "an entry of budgets"
				p.readEntry(item)
			}
		case v.Name == allowKey:
			v.Errorf("unknown field %q; only a limits file can grant exceptions", v.Name)
		case named(budgetFields, v.Name) != nil:
			v.Errorf("unknown field %q; it belongs in an entry of budgets, so indent it", v.Name)
		default:
			v.Errorf("unknown field %q; %s", v.Name, document.Suggest(v.Name, []string{"version", "observe", "limits", "budgets", "x-anything"}))
		}
	}
	// A service that calls nothing has no entries. Its file must show that this is meant, or it may have been cut short.
	if _, ok := find(fields, "budgets"); !ok && !p.file.own.has(observe) {
		root.Errorf("budgets is missing; add a list of entries, each with a dependency and a callPath, or budgets: [] if the service calls nothing")
	}
}

// readElsewhere reports whether a top-level field is the version, or is meant for an editor or as a YAML anchor.
func readElsewhere(name string) bool {
	return name == "version" || name == "$schema" || strings.HasPrefix(name, "x-")
}

// isPolicyFile reports an error for a file of another kind.
func isPolicyFile(root document.Value, fields []document.Value) bool {
	if v, ok := find(fields, "methodConfig"); ok {
		v.Errorf("this is a gRPC service config, not a policy file; convert it with: retrybudget import")
		return false
	}
	_, hasLimits := find(fields, "limits")
	if hasLimits && !slices.ContainsFunc(fields, func(v document.Value) bool { return !readElsewhere(v.Name) && v.Name != "limits" && v.Name != allowKey }) {
		root.Errorf("budgets is missing, so this looks like a limits file, not a policy file; give it to check --limits, or add budgets")
		return false
	}
	return true
}

// readVersion reports whether the rest is worth reading.
func readVersion(root document.Value, fields []document.Value) bool {
	v, ok := find(fields, "version")
	if !ok {
		root.Errorf(`version is missing; start the file with "version: %d"`, Version)
		return true
	}
	n, ok := v.Int()
	switch {
	case ok && n > Version:
		v.Errorf("the file is version %d, and this program reads only version %d; upgrade retrybudget", n, Version)
		return false
	case ok && n < Version:
		v.Errorf("version must be %d, not %d", Version, n)
	}
	return true
}

var entryKeys = []string{"dependency", "callPath", "preset", "allowance", "methods"}

func (p *parser) readEntry(item document.Value) {
	fields, ok := item.Fields()
	if !ok || !p.count(item) {
		return
	}
	e := &Entry{Rule: Rule{Line: item.Line, own: make(settings)}}
	for _, v := range fields {
		switch v.Name {
		case "dependency", "callPath", "preset":
		case "allowance":
			for _, v := range optionalFields(v) {
				v.Name = "allowance." + v.Name
				e.own.read(v, allowanceFields)
			}
		case "methods":
			e.Methods = p.readMethods(v)
		case AcceptKey:
			e.accepted = readAccepted(v)
		default:
			e.own.read(v, budgetFields, append(entryKeys, AcceptKey)...)
		}
	}
	name, named := readName(item, fields, "dependency", "the name of what is called")
	if readCallPath(item, fields, e) && named {
		p.add(name, e)
	}
}

func (p *parser) count(v document.Value) bool {
	if p.rules++; p.rules == maxRules+1 {
		v.Errorf("the file is over the limit of %d entries and method rules; split it, or use patterns", maxRules)
	}
	return p.rules <= maxRules
}

func (p *parser) add(name string, e *Entry) {
	d := p.byName[name]
	if d == nil {
		d = &Dependency{Name: name, shared: make(map[string]settings)}
		alike := document.Fold(strings.ReplaceAll(name, ".", ""))
		if other := p.alike[alike]; other != nil {
			place{d, e, &e.Rule}.warn(p.report, similarNames, e.Line, "%q and %q on line %d are two dependencies; if they are one, spell them alike",
				name, other.Name, other.Entries[0].Line)
		}
		p.byName[name], p.alike[alike] = d, d
		p.file.Dependencies = append(p.file.Dependencies, d)
	}
	switch i := slices.IndexFunc(d.Entries, func(other *Entry) bool { return other.CallPath == e.CallPath }); {
	case i >= 0:
		p.report.Errorf(e.Line, "%q already has an entry for %q on line %d; join the two, or change a callPath",
			name, e.CallPath, d.Entries[i].Line)
	case len(d.Entries) == maxEntries:
		p.report.Errorf(e.Line, "%q is over the limit of %d call paths; join some", name, maxEntries)
	default:
		d.Entries = append(d.Entries, e)
	}
}

func (p *parser) readMethods(methods document.Value) []*Rule {
	var rules []*Rule
	lines := make(map[string]int)
	for _, v := range optionalFields(methods) {
		if !p.count(v) {
			break
		}
		r := &Rule{Line: v.Line, own: make(settings)}
		fields, _ := v.Fields()
		for _, v := range fields {
			r.read(v)
		}
		var err error
		if r.Pattern, err = Pattern(v.Name); err != nil {
			v.Errorf("%v", err)
		} else if line := lines[r.Pattern]; line > 0 {
			v.Errorf("%s already has a rule on line %d; join the two", r.Pattern, line)
		} else {
			lines[r.Pattern] = v.Line
			rules = append(rules, r)
		}
	}
	return rules
}

var ruleFields = slices.DeleteFunc(slices.Clone(budgetFields), func(f *field) bool { return f.scope == ofDependency })

func (r *Rule) read(v document.Value) {
	if f := named(budgetFields, v.Name); f != nil && f.scope == ofDependency || slices.Contains(entryKeys, v.Name) {
		v.Errorf("%s cannot be set for one method; move it to the entry", v.Name)
		return
	}
	if v.Name == AcceptKey {
		r.accepted = readAccepted(v)
		return
	}
	r.own.read(v, ruleFields, AcceptKey)
}

// read takes v as one of fields. others are the further names that may stand beside it.
func (s settings) read(v document.Value, fields []*field, others ...string) {
	if f := named(fields, v.Name); f != nil {
		s[f] = setting{line: v.Line, apply: f.read(v)}
		return
	}
	names := slices.Clone(others)
	for _, f := range fields {
		if strings.EqualFold(f.goName, v.Name) {
			v.Errorf("unknown field %q; did you mean %q?", v.Name, f.name)
			return
		}
		names = append(names, f.name)
	}
	mend := document.Suggest(v.Name, names)
	if strings.Contains(v.Name, "/") {
		mend = `a method's rule goes one level under "methods:"`
	} else if strings.Contains(v.Name, ":") {
		mend = "put a space after the colon"
	}
	v.Errorf("unknown field %q; %s", v.Name, mend)
}

func readName(entry document.Value, fields []document.Value, key, what string) (string, bool) {
	v, ok := find(fields, key)
	if !ok {
		entry.Errorf("the entry has no %s; add %s", key, what)
		return "", false
	}
	name, ok := v.Text()
	if ok && (name == "" || !document.IsPrintable(name)) {
		v.Errorf("%s must be a name in printable characters, not %q", key, name)
		return "", false
	}
	return name, ok
}

// optionalFields lets a block be empty, as it is when all its lines are commented out.
func optionalFields(v document.Value) []document.Value {
	if v.IsNull() {
		return nil
	}
	fields, _ := v.Fields()
	return fields
}

func find(fields []document.Value, name string) (document.Value, bool) {
	if i := slices.IndexFunc(fields, func(v document.Value) bool { return v.Name == name }); i >= 0 {
		return fields[i], true
	}
	return document.Value{}, false
}

func named(fields []*field, name string) *field {
	if i := slices.IndexFunc(fields, func(f *field) bool { return f.name == name }); i >= 0 {
		return fields[i]
	}
	return nil
}
