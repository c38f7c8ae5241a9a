package analyzer

import (
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"
)

// An attemptFact says that a function is worth retrying: it makes a remote call, or runs one of its
// arguments, and tells its caller when that fails. A function that only logs the failure has no
// such fact, since no loop around it can be repeating it because of that failure.
type attemptFact struct {
	Protocol  protocol
	Runs      []int         // The indexes of the function arguments whose failure it reports.
	OnSuccess []knownResult // For example, false for the first result of (retry bool, err error).
	Marked    bool          // It wraps the failure in RetryableError, as sethvargo/go-retry requires.
	Logs      []int         // The indexes of the integer arguments that it only logs.
	Errors    ownErrors
}

func (*attemptFact) AFact() {}

type knownResult struct {
	Index int
	Value int64 // A bool is 0 or 1.
}

// An attempt is what one call amounts to, once the helpers in between have been seen through.
type attempt struct {
	attemptFact
	// parameters holds the function parameters that the call runs. Whether those make remote calls
	// is up to whoever supplies them.
	parameters []*ssa.Parameter
}

func (a attempt) exists() bool { return a.Protocol != "" || len(a.parameters) > 0 }

func (a *attempt) merge(other attempt) {
	if a.Protocol == "" {
		a.Protocol = other.Protocol
	}
	a.Marked = a.Marked || other.Marked
	a.Errors.merge(other.Errors)
	for _, param := range other.parameters {
		if !slices.Contains(a.parameters, param) {
			a.parameters = append(a.parameters, param)
		}
	}
}

// attempts works out which of a package's calls are attempts.
type attempts struct {
	*program
	summaries memo[attempt]
}

func newAttempts(code *program) *attempts {
	a := &attempts{program: code, summaries: memo[attempt]{}}
	for _, fn := range code.functions {
		if summary := a.summaries.get(fn, a.summarize); summary.Protocol != "" || len(summary.Runs) > 0 {
			code.export(fn, &summary.attemptFact)
		}
	}
	return a
}

func (a *attempts) ofCall(call *ssa.Call) (total attempt) {
	for _, c := range a.callees(call) {
		own := a.ofCallee(c)
		total.merge(own)
		total.OnSuccess, total.Logs = own.OnSuccess, own.Logs
		for _, index := range own.Runs {
			total.merge(a.ofValue(argument(call, c, index)))
		}
		if isFunc(c.object, errgroupPath, "Wait") && len(call.Call.Args) == 1 {
			total.merge(a.ofGroup(call))
		}
	}
	return total
}

// ofValue says what calling the function v would amount to.
func (a *attempts) ofValue(v ssa.Value) (total attempt) {
	if v != nil {
		for _, c := range a.functionsIn(v) {
			total.merge(a.ofCallee(c))
		}
	}
	return total
}

func (a *attempts) ofCallee(c callee) (result attempt) {
	switch {
	case c.body != nil:
		result = a.summaries.get(c.body, a.summarize)
	case c.parameter != nil && returnsError(c.signature):
		result.parameters = []*ssa.Parameter{c.parameter}
	case c.object == nil:
	case isOurs(pathOf(c.object)) || retryLibraryOf(c.object) != "" || (isAbstract(c.object) && lendsResource(c)):
		result.Runs = operationsOf(c.signature)
	default:
		a.pass.ImportObjectFact(c.object, &result.attemptFact)
	}
	if direct := protocolOf(c.object, c.signature); direct != "" && c.body == nil {
		// The signature settles it, so there is no need to ask who supplies the function.
		result.Protocol, result.parameters = direct, nil
	}
	return result
}

// lendsResource recognizes a function such as WithClient(func(Client) error) error. Even behind an
// interface, it is safe to assume that it runs its argument and returns that error.
func lendsResource(c callee) bool {
	return strings.HasPrefix(strings.ToLower(c.name()), "with") && c.signature.Results().Len() == 1 && returnsError(c.signature)
}

const errgroupPath = "golang.org/x/sync/errgroup"

// ofGroup says what an errgroup's Wait amounts to: it reports the failures of the group's functions.
func (a *attempts) ofGroup(wait *ssa.Call) (total attempt) {
	group := a.origins(wait.Call.Args[0], inFunction)
	for _, call := range callsIn(wait.Parent()) {
		args := call.Common().Args
		if isFunc(staticCallee(call).object, errgroupPath, "Go", "TryGo") && len(args) == 2 && slices.Equal(a.origins(args[0], inFunction), group) {
			total.merge(a.ofValue(args[1]))
		}
	}
	return total
}

func (a *attempts) summarize(fn *ssa.Function) (summary attempt) {
	results := fn.Signature.Results()
	if !returnsError(fn.Signature) && (results.Len() == 0 || !isBasic(results.At(results.Len()-1).Type(), types.IsBoolean)) {
		return summary
	}
	for _, instr := range callsIn(fn) {
		call, ok := instr.(*ssa.Call)
		if !ok {
			continue
		}
		inner := a.ofCall(call)
		if !inner.exists() {
			continue
		}
		success := a.simulate(call, succeeded, nil)
		reports, marked := a.reportsFailure(call, success)
		if !reports {
			continue
		}
		inner.Marked = marked
		inner.Errors.merge(a.ownErrorsAfter(call))
		summary.merge(inner)
		summary.OnSuccess = success.knownResults()
	}
	// The function's own parameters are filled in at each call. Any others belong to the functions around it.
	var outer []*ssa.Parameter
	for _, param := range summary.parameters {
		if index := parameterIndex(fn, param); index >= 0 {
			summary.Runs = append(summary.Runs, index)
		} else if encloses(param.Parent(), fn) {
			outer = append(outer, param)
		}
	}
	summary.parameters = outer
	if summary.Protocol != "" {
		summary.Logs = loggedParameters(fn)
	}
	return summary
}

// reportsFailure says whether the last result of the function around call shows that call has failed.
func (a *attempts) reportsFailure(call *ssa.Call, success *trace) (reports, marked bool) {
	last := call.Parent().Signature.Results().Len() - 1
	usual := success.result(last)
	for _, failure := range failuresOf(call) {
		for ret, results := range a.simulate(call, failure, nil).returns {
			_, alsoOnSuccess := success.returns[ret]
			result := results[last]
			if result.isFailure() || (result.kind == otherError && !alsoOnSuccess) ||
				(result.kind == number && usual.kind == number && result.n != usual.n) {
				reports, marked = true, marked || result.marked
			}
		}
		if reports {
			break
		}
	}
	return reports, marked
}
