package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/retrybudget/retrybudget/internal/config/fileformat"
	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/policy"
)

// barWidth is the columns that stand for the total.
const barWidth = 40

func (r explainResult) print(stdout, stderr io.Writer) {
	r.printProblems(stderr)
	for i, x := range r.Budgets {
		if i > 0 {
			printf(stdout, "\n")
		}
		path := string(x.CallPath)
		if x.Default {
			path += " (the default call path)"
		}
		printf(stdout, "%s, %s, %s\n\n", r.Dependency, path, cmp.Or(r.Method, "methods with no rule"))
		printSettings(stdout, x.Settings)
		printf(stdout, "\n")
		x.drawWorstCase(stdout)
		for _, remark := range x.remarks(r) {
			printf(stdout, "  %s\n", remark)
		}
		if len(x.Rules) > 0 {
			printf(stdout, "\n  Rules; give one as METHOD to see it:\n    %s\n", strings.Join(x.Rules, "\n    "))
		}
	}
}

func printSettings(w io.Writer, settings []fileformat.Setting) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, s := range settings {
		source := string(s.Source)
		switch s.Source {
		case fileformat.FromPreset:
			source = fmt.Sprintf("%s preset", s.Preset)
		case fileformat.FromEntry, fileformat.FromFile:
			source = fmt.Sprintf("line %d", s.Line)
		case fileformat.FromRule:
			source = fmt.Sprintf("line %d, %s", s.Line, s.Rule)
		case fileformat.FromProto:
			source = "idempotency_level"
		default:
		}
		value := fmt.Sprint(s.Value)
		if list, ok := s.Value.([]string); ok {
			value = "[" + strings.Join(list, ", ") + "]"
		}
		// The value comes last, since a list of codes would push every source off the screen.
		printf(table, "  %s\t%s\t%s\n", s.Name, source, value)
	}
	_ = table.Flush() // into a buffer
}

func (x explanation) drawWorstCase(w io.Writer) {
	total, worst := fileformat.InMilliseconds(x.budget.Total), x.WorstCase
	column := func(ms fileformat.Milliseconds) int { return int(ms * barWidth / total) }

	if worst.Hedged {
		printf(w, "  Worst case: every attempt (#) hangs, and is hedged after %v.\n", x.budget.HedgeAfter)
	} else {
		printf(w, "  Worst case: every attempt (#) hangs, and every wait (.) is at its longest.\n")
	}
	printf(w, "            0%*v\n", barWidth+1, x.budget.Total)
	for i, a := range worst.Attempts {
		from, start := column(a.StartMs-a.WaitMs), column(a.StartMs)
		bar := strings.Repeat(" ", from) + strings.Repeat(".", start-from) + strings.Repeat("#", max(column(a.EndMs)-start, 1))
		cut := ""
		if a.Cut {
			cut = ", cut short"
		}
		printf(w, "  attempt %d |%-*s| %v to %v%s\n", i+1, barWidth, bar, a.StartMs.Duration(), a.EndMs.Duration(), cut)
	}
	for i := range worst.Unsent {
		printf(w, "  attempt %d |%*s| no time left\n", len(worst.Attempts)+i+1, barWidth, "")
	}
	printf(w, "  The call has failed by %v.\n", worst.EndMs.Duration())
}

// remarks says where a call departs from the drawing.
func (x explanation) remarks(r explainResult) []string {
	var remarks []string
	add := func(applies bool, remark string) {
		if applies {
			remarks = append(remarks, remark)
		}
	}
	b, retries := x.budget, x.budget.MaxAttempts > 1 && !x.budget.RetriesOff
	undeclared := slices.ContainsFunc(x.Settings, func(s fileformat.Setting) bool {
		return s.Name == "safety" && s.Source == fileformat.FromDefault
	})
	add(b.Observe, "Observing: calls are sent as they would be without this library. All of this holds once observe is false.")
	add(b.RetriesOff, "Retries are off: a call gets one attempt, and a failure tells the layers above to stop.")
	isHTTP := match.IsHTTP(r.Method)
	byDefault := !slices.ContainsFunc(x.Settings, func(s fileformat.Setting) bool { return s.Name == "defaultSafety" })
	add(r.speaksHTTP && !isHTTP, "This is for gRPC. For HTTP, give a method and a path as METHOD, such as 'POST /v1/orders'.")
	add(undeclared && strings.HasPrefix(r.Method, match.AnyVerb), "Safety is idempotent instead for GET, HEAD, OPTIONS, PUT and DELETE.")
	add(undeclared && byDefault && isHTTP && b.Safety == policy.Unsafe, "Safety is keyed instead if the caller sets Idempotency-Key.")
	add(undeclared && !r.protoKnown && !isHTTP, "Safety is idempotent instead if the method has an idempotency_level; see --descriptors.")
	presetTimeout := slices.ContainsFunc(x.Settings, func(s fileformat.Setting) bool {
		return s.Name == "timeoutMs" && s.Source == fileformat.FromPreset
	})
	add(presetTimeout && len(x.WorstCase.Attempts) == 1 && x.WorstCase.Unsent > 0,
		"Only an attempt that fails early leaves time for a retry. To retry one that hangs, set timeoutMs.")
	add(b.ShrinkDelays && retries, "The waits are shorter for a caller whose deadline is near.")
	add(retries && b.Safety == policy.Keyed, "Keyed: a retry repeats a write unless the server deduplicates.")
	add(retries && b.Safety == policy.Confirmed, "Confirmed: a sent attempt is retried only once the server has said that it deduplicates.")
	add(retries && b.Safety == policy.Unsafe, "Unsafe: only an attempt that never left the client is retried.")
	add(retries && b.HedgeAfter > 0 && !x.WorstCase.Hedged, "Not hedged: only idempotent methods are.")
	add(x.WorstCase.Hedged && !isHTTP, "Only unary calls are hedged; a stream is retried in turn.")
	add(x.WorstCase.Hedged && isHTTP, "Only requests with no body are hedged.")
	add(b.MaxPause > 0, fmt.Sprintf("While the dependency is down, a call may also pause, for up to %v of its total.", min(b.MaxPause, b.Total)))
	add(b.LongLived && b.IdleTimeout == 0, "Long-lived: a stream that has opened waits for its first response with no timeout.")
	add(b.IdleTimeout > 0 && isHTTP, fmt.Sprintf("Reading a response's body fails if the caller waits %v for more of it.", b.IdleTimeout))
	add(b.IdleTimeout > 0 && !isHTTP, fmt.Sprintf("A stream's attempt ends if its caller waits %v for one message.", b.IdleTimeout))
	return remarks
}
