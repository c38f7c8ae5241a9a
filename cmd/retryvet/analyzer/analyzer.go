package analyzer

import (
	"cmp"
	"reflect"
	"slices"

	"golang.org/x/tools/go/analysis"
)

// Analyzer reports code that defeats retrybudget. A diagnostic's Category is the name of its check:
// loop, library, context or bare. To follow helpers across packages it uses facts, so the driver
// must also run it on the dependencies of the packages that it checks.
var Analyzer = &analysis.Analyzer{
	Name: "retryvet",
	Doc: `finds second retry layers and lost contexts around gRPC and HTTP calls

The checks are:

  loop     a loop that repeats a gRPC or HTTP call because it failed
  library  another library's retry around such a call, or a retryPolicy in a service config
  context  a handler whose call does not descend from the request's context
  bare     a gRPC client or server whose options are all in sight, and none is retrybudget's

Tests and generated files are not checked. The comment "//retryvet:ignore reason", on a
finding's line or the one above, silences it. The reason is required.`,
	Requires: []*analysis.Analyzer{scanner},
	Run: func(pass *analysis.Pass) (any, error) {
		findings, _ := pass.ResultOf[scanner].([]analysis.Diagnostic)
		for _, finding := range findings {
			pass.Report(finding)
		}
		return nil, nil
	},
}

// scanner does the work. It is separate from Analyzer to keep the facts private: drivers and
// analysistest show the facts of only those analyzers that they were asked to run.
var scanner = &analysis.Analyzer{
	Name:       "retryvetscan",
	Doc:        "summarizes functions and collects the findings of retryvet",
	ResultType: reflect.TypeFor[[]analysis.Diagnostic](),
	FactTypes:  []analysis.Fact{new(attemptFact), new(retryFact), new(contextFact), new(delegateFact), new(configFact)},
	Run:        func(pass *analysis.Pass) (any, error) { return scan(pass), nil },
}

func scan(pass *analysis.Pass) []analysis.Diagnostic {
	if isKnown(pass) {
		return nil
	}
	report := newReporter(pass)
	checkServiceConfigs(pass, report)
	if code := newProgram(pass); code != nil {
		attempts := newAttempts(code)
		checkRetries(attempts, report)
		checkRetryingClients(code, report)
		checkContexts(code, report)
		checkBare(code, report)
	}
	slices.SortStableFunc(report.findings, func(a, b analysis.Diagnostic) int {
		x, y := pass.Fset.Position(a.Pos), pass.Fset.Position(b.Pos)
		return cmp.Or(cmp.Compare(x.Filename, y.Filename), cmp.Compare(x.Offset, y.Offset))
	})
	return report.findings
}
