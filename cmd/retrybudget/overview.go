package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"

	"github.com/retrybudget/retrybudget/internal/config/fileformat"
	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/policy"
)

// An overview is what explain shows of a whole file: a row for each entry and each rule.
type overview struct {
	outcome
	Rows []overviewRow `json:"rows,omitempty"`
	// ServerObserves is the switch of the service's own server.
	ServerObserves bool `json:"serverObserves,omitempty"`
}

type overviewRow struct {
	Dependency string          `json:"dependency"`
	CallPath   policy.CallPath `json:"callPath"`
	// Rule is "" for the methods that have none.
	Rule      string               `json:"rule"`
	Settings  []fileformat.Setting `json:"settings"`
	WorstCase worstCase            `json:"worstCase"`

	budget     policy.Budget
	speaksHTTP bool
}

func explainFile(in *input, path, callPath string, methods *catalog) overview {
	var o overview
	file, report := in.load(path)
	if file != nil {
		for _, d := range file.Dependencies {
			only, _ := d.Entry(callPath) // Not every dependency need have that call path.
			for _, e := range d.Entries {
				if callPath == "" || e == only {
					o.addEntry(d, e, methods)
				}
			}
		}
		o.ServerObserves = file.ServerObserves()
		if len(o.Rows) == 0 && callPath != "" {
			report.Errorf(0, "no dependency has the call path %q", callPath)
		}
	}
	if o.outcome = in.outcome(); !o.OK {
		o.Rows, o.ServerObserves = nil, false
	}
	return o
}

func (o *overview) addEntry(d *fileformat.Dependency, e *fileformat.Entry, methods *catalog) {
	// A rule of another entry can set a method's safety here too.
	patterns := []string{""}
	speaksHTTP := d.SpeaksHTTP()
	if speaksHTTP {
		patterns = append(patterns, rowsFor(match.AnyVerb+" /*")...)
	}
	for _, other := range d.Entries {
		for _, r := range other.Methods {
			if other == e || r.ReachesAllPaths() {
				patterns = append(patterns, rowsFor(r.Pattern)...)
			}
		}
	}
	slices.Sort(patterns)
	for _, pattern := range slices.Compact(patterns) {
		row := overviewRow{Dependency: d.Name, CallPath: e.CallPath, Rule: pattern, speaksHTTP: speaksHTTP}
		m, _ := methods.find(pattern)
		row.budget, row.Settings = d.Explain(e, pattern, m.Idempotent)
		row.WorstCase = worstCaseOf(row.budget)
		o.Rows = append(o.Rows, row)
	}
}

// rowsFor gives a rule for any HTTP method two rows, since its reads and its writes differ in their safety.
func rowsFor(pattern string) []string {
	if verb, path := match.SplitHTTP(pattern); verb == match.AnyVerb {
		return []string{"GET " + path, "POST " + path}
	}
	return []string{pattern}
}

func (o overview) print(stdout, stderr io.Writer) {
	o.printProblems(stderr)
	table := tabwriter.NewWriter(stdout, 0, 0, 2, ' ', 0)
	for i, row := range o.Rows {
		b := row.budget
		if row.Rule == "" && row.speaksHTTP {
			row.Rule = "gRPC, with no rule"
		}
		if i == 0 || row.Dependency != o.Rows[i-1].Dependency || row.CallPath != o.Rows[i-1].CallPath {
			if i > 0 {
				printf(table, "\n")
			}
			printf(table, "%s, %s", row.Dependency, row.CallPath)
			if b.Observe {
				printf(table, " (observing, so not enforced)")
			}
			printf(table, "\n  methods\tsafety\tattempts\ttimeout\ttotal\thedge\tpause\tfails by\n")
		}
		attempts, hedge, pause := fmt.Sprint(b.MaxAttempts), "-", "-"
		if b.RetriesOff {
			attempts = "1 (retries off)"
		}
		if row.WorstCase.Hedged {
			hedge = b.HedgeAfter.String()
		}
		if b.MaxPause > 0 {
			pause = b.MaxPause.String()
		}
		printf(table, "  %s\t%s\t%s\t%v\t%v\t%s\t%s\t%v\n",
			cmp.Or(row.Rule, "with no rule"), b.Safety, attempts, b.AttemptTimeout, b.Total, hedge, pause, row.WorstCase.EndMs.Duration())
	}
	_ = table.Flush() // into a buffer
	if len(o.Rows) > 0 {
		printf(stdout, "\nA pause can put off the failure until the total. A method with an idempotency_level is idempotent unless the file says otherwise.\n")
	} else if o.OK {
		printf(stdout, "The file has no dependencies.\n")
	}
	if o.ServerObserves {
		printf(stdout, "The service's own server observes: it sends no signal and refuses nothing.\n")
	}
}
