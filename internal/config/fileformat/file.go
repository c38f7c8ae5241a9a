// Package fileformat is version 1 of the policy file and of the limits file. Unlike package policyfile, it keeps
// the line of every setting, for the command-line tool.
package fileformat

import (
	"fmt"
	"slices"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/policy"
)

// A File is a policy file with no error in it.
type File struct {
	Dependencies []*Dependency

	// own holds the settings at the top level, of which observe is the only one.
	own settings
}

// A Dependency is the entries of one name. The first is its default call path.
type Dependency struct {
	Name    string
	Entries []*Entry
	Set     *policy.Set

	// shared holds the settings that reach across call paths, by pattern. The entries' own are under "".
	shared map[string]settings
	// index holds the patterns of all the entries.
	index match.Index
	// inherited holds those of the shared settings that come from the top level of the file.
	inherited settings
}

// An Entry is one item of the budgets list. Its own settings are a Rule with no pattern.
type Entry struct {
	Rule
	CallPath policy.CallPath
	Methods  []*Rule

	preset *preset
}

// A Rule is the settings for the methods that match Pattern.
type Rule struct {
	Pattern string
	Line    int

	own      settings
	accepted []Warning
}

// ReachesAllPaths reports whether r has a setting that holds on the dependency's other call paths too.
func (r *Rule) ReachesAllPaths() bool { return r.own.has(safety) || r.own.has(longLived) }

// Parse returns nil if, and only if, it has added an error to report.
func Parse(data []byte, report *document.Report) *File { return ParseUnder(nil, data, report) }

// ParseUnder is Parse for a file that must also keep within limits, unless they are nil.
func ParseUnder(limits *Limits, data []byte, report *document.Report) *File {
	root, ok := document.Parse(data, report)
	if !ok {
		return nil
	}
	p := parser{report: report, limits: limits, byName: make(map[string]*Dependency), alike: make(map[string]*Dependency)}
	if p.readFile(root); p.rules > maxRules || report.Full() {
		return nil
	}
	for _, d := range p.file.Dependencies {
		p.resolve(d)
	}
	if report.Failed() {
		return nil
	}
	return &p.file
}

// ServerObserves reports whether the service's own server observes. The top-level observe decides. Without one, the
// server observes if the file has dependencies and all of them do.
func (f *File) ServerObserves() bool {
	if f.own.has(observe) {
		return f.own.budget(observe).Observe
	}
	enforces := func(d *Dependency) bool { return !d.shared[""].budget(observe).Observe }
	return len(f.Dependencies) > 0 && !slices.ContainsFunc(f.Dependencies, enforces)
}

// Names returns the names of the dependencies, in the file's order.
func (f *File) Names() []string {
	names := make([]string, len(f.Dependencies))
	for i, d := range f.Dependencies {
		names[i] = d.Name
	}
	return names
}

// Dependency returns the dependency of that name, or an error that says which there are.
func (f *File) Dependency(name string) (*Dependency, error) {
	if len(f.Dependencies) == 0 {
		return nil, fmt.Errorf("unknown dependency %q; the file has none, so add an entry to budgets", name)
	}
	i := slices.IndexFunc(f.Dependencies, func(d *Dependency) bool { return d.Name == name })
	if i < 0 {
		return nil, fmt.Errorf("unknown dependency %q; %s", name, document.SuggestAndList(name, f.Names()))
	}
	return f.Dependencies[i], nil
}

// Entry returns the entry for a call path, spelt in any way that the file may spell it.
func (d *Dependency) Entry(callPath string) (*Entry, error) {
	// The exact spelling comes first, since "Within" can be a call path of its own beside "within".
	if i := slices.IndexFunc(d.Entries, func(e *Entry) bool { return string(e.CallPath) == callPath }); i >= 0 {
		return d.Entries[i], nil
	}
	var paths []string
	for _, e := range d.Entries {
		if e.CallPath == canonicalPath(callPath, e.preset) {
			return e, nil
		}
		paths = append(paths, string(e.CallPath))
	}
	return nil, fmt.Errorf("%s has no call path %q; %s", d.Name, callPath, document.SuggestAndList(callPath, paths))
}
