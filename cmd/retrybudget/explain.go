package main

import (
	"flag"
	"strings"

	"github.com/retrybudget/retrybudget/internal/config/fileformat"
	"github.com/retrybudget/retrybudget/internal/config/timeline"
	"github.com/retrybudget/retrybudget/policy"
)

var explainCommand = command{
	name: "explain", operands: "FILE [DEPENDENCY [METHOD]]", least: 1, most: 3,
	about: "Show the budget that a call gets on each call path, where each value came from, and the worst case.\n" +
		"METHOD is /pkg.Service/Method, or for HTTP a method and a path in quotes, such as 'POST /v1/orders'.\n" +
		"Without it, the budget is that of gRPC methods with no rule.\n" +
		"Without DEPENDENCY, show a line for each entry and rule of the file.",
	define: func(flags *flag.FlagSet) func(*input, []string) result {
		callPath := flags.String("call-path", "", "show only the call path of this `NAME`")
		descriptors := descriptorsFlag(flags, "for the method's idempotency_level")
		return func(in *input, operands []string) result {
			if len(operands) == 1 {
				return explainFile(in, operands[0], *callPath, in.catalog(*descriptors))
			}
			var r explainResult
			r.explain(in, operands, *callPath, in.catalog(*descriptors))
			r.outcome = in.outcome()
			return r
		}
	},
}

type explainResult struct {
	outcome
	Dependency string        `json:"dependency,omitempty"`
	Method     string        `json:"method,omitempty"`
	Budgets    []explanation `json:"budgets,omitempty"`

	protoKnown, speaksHTTP bool
}

// An explanation is the budget on one call path.
type explanation struct {
	CallPath policy.CallPath      `json:"callPath"`
	Default  bool                 `json:"default"`
	Settings []fileformat.Setting `json:"settings"`
	// Rules lists the entry's patterns if no method was asked for.
	Rules     []string  `json:"rules,omitempty"`
	WorstCase worstCase `json:"worstCase"`

	budget policy.Budget
}

type worstCase struct {
	Hedged   bool      `json:"hedged"`
	Attempts []attempt `json:"attempts"`
	// Unsent counts the attempts that the total has no time for.
	Unsent int                     `json:"unsent"`
	EndMs  fileformat.Milliseconds `json:"endMs"`
}

type attempt struct {
	WaitMs  fileformat.Milliseconds `json:"waitMs"`
	StartMs fileformat.Milliseconds `json:"startMs"`
	EndMs   fileformat.Milliseconds `json:"endMs"`
	Cut     bool                    `json:"cut"`
}

func (r *explainResult) explain(in *input, operands []string, callPath string, methods *catalog) {
	file, report := in.load(operands[0])
	if file == nil {
		return
	}
	d, err := file.Dependency(operands[1])
	if err != nil {
		report.Errorf(0, "%v", err)
		return
	}
	entries := d.Entries
	if callPath != "" {
		e, err := d.Entry(callPath)
		if err != nil {
			report.Errorf(0, "%v", err)
		}
		entries = []*fileformat.Entry{e}
	}
	var method string
	if len(operands) > 2 {
		if method, err = fileformat.Pattern(strings.TrimSpace(operands[2])); err != nil {
			report.Errorf(0, "%v", err)
		} else if methods != nil {
			methods.require(method, report, 0)
		}
	}
	if !in.outcome().OK {
		return
	}

	described, known := methods.find(method)
	r.Dependency, r.Method, r.protoKnown, r.speaksHTTP = d.Name, method, known, d.SpeaksHTTP()
	for _, e := range entries {
		x := explanation{CallPath: e.CallPath, Default: e == d.Entries[0]}
		x.budget, x.Settings = d.Explain(e, method, described.Idempotent)
		x.WorstCase = worstCaseOf(x.budget)
		if method == "" {
			for _, rule := range e.Methods {
				x.Rules = append(x.Rules, rule.Pattern)
			}
		}
		r.Budgets = append(r.Budgets, x)
	}
}

func worstCaseOf(b policy.Budget) worstCase {
	t, ms := timeline.Worst(b), fileformat.InMilliseconds
	w := worstCase{Hedged: t.Hedged, Unsent: t.Allowed - len(t.Attempts), EndMs: ms(t.End)}
	for _, a := range t.Attempts {
		w.Attempts = append(w.Attempts, attempt{ms(a.Wait), ms(a.Start), ms(a.End), a.Cut})
	}
	return w
}
