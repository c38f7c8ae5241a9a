package debugpage

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/policy"
)

// inForce answers questions about the policy that a dependency has now, which may be newer than its last call.
type inForce struct {
	retrier *policy.Retrier
	// rules is empty if no Retrier is attached.
	rules []policy.Budget
}

// describe fills in the dependency's switches and rules.
func (f inForce) describe(d *dependencyReport) {
	d.Rules = make([]ruleReport, 0, len(f.rules))
	for _, b := range f.rules {
		d.Observe, d.RetriesOff = d.Observe || b.Observe, d.RetriesOff || b.RetriesOff
		d.DefaultSafety = cmp.Or(d.DefaultSafety, b.DefaultSafety)
		// The operator's ceiling on attempts shows only in a budget that was looked up.
		b.MaxAttempts = min(b.MaxAttempts, f.budget(b.CallPath, b.Method).MaxAttempts)
		d.Rules = append(d.Rules, ruleReport{Method: printable(b.Method), Safety: b.Safety, budgetReport: reportBudget(b)})
	}
}

// describeMethod fills in the method's Safety, and its budget on each of the call paths that it has used.
func (f inForce) describeMethod(m *methodReport, name string, used []policy.CallPath) {
	m.Budgets = []budgetReport{}
	if len(f.rules) == 0 {
		return
	}
	// A call path that has left the policy gets the default. Asking for it by name would put a warning in the log.
	paths := []policy.CallPath{}
	for _, path := range used {
		if !slices.ContainsFunc(f.rules, func(b policy.Budget) bool { return b.CallPath == path }) {
			path = f.rules[0].CallPath
		}
		paths = append(paths, path)
	}
	if len(paths) == 0 {
		paths = append(paths, f.rules[0].CallPath)
	}
	slices.Sort(paths)
	for _, path := range slices.Compact(paths) {
		b := f.budget(path, name)
		m.Safety, m.Budgets = b.Safety, append(m.Budgets, reportBudget(b))
	}
}

// maxDepth is how many segments budget will add to a path, to get beneath the rules that hide the one it wants.
const maxDepth = 8

// budget returns what a call would get now. name is a Record's Method, or a rule's.
func (f inForce) budget(path policy.CallPath, name string) policy.Budget {
	ctx := policy.WithCallPath(context.Background(), path)
	verb, rulePath := match.SplitHTTP(name)
	if verb == "" || !strings.HasPrefix(rulePath, "/") {
		return f.retrier.Budget(ctx, name)
	}
	lookup := func(urlPath string) policy.Budget {
		return f.retrier.Begin(ctx, policy.Request{Method: verb, Path: urlPath}, time.Now()).Budget()
	}
	// An HTTP request is named after its rule, and a rule's path usually matches that rule. But "/a/{$}" is matched
	// only by "/a/", and the path "/a/*" goes to the rule "/a/{id}" if there is one, whereas "/a/*/*" does not.
	urlPath := strings.TrimSuffix(rulePath, "{$}")
	for depth := range maxDepth {
		b := lookup(urlPath + strings.Repeat("/*", depth))
		if _, found := match.SplitHTTP(b.Method); found == rulePath {
			return b
		}
	}
	// The rule has left the policy, so its requests now fall under another.
	return lookup(urlPath)
}

func reportBudget(b policy.Budget) budgetReport {
	return budgetReport{
		CallPath: printable(string(b.CallPath)), AttemptTimeout: millis(b.AttemptTimeout), Total: millis(b.Total),
		MaxAttempts: b.MaxAttempts, LongLived: b.LongLived,
	}
}
