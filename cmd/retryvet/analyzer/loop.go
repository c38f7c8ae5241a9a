package analyzer

import (
	"go/types"
	"net/http"
	"regexp"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// A retryFact says that a function retries some of its function arguments. That is no finding in
// itself, since it may serve for files or locks. The finding is where it is given a remote call.
type retryFact struct{ Retries []retriedArgument }

func (*retryFact) AFact() {}

type retriedArgument struct {
	Index   int
	Library library // It is empty if the loop is handwritten.
}

type retriedParameter struct {
	parameter *ssa.Parameter
	library   library
}

var (
	// A function with such a name waits for something. It asks again after an error too, but only
	// because an error is one more way of hearing "not yet".
	namesPolling     = regexp.MustCompile(`^(?i:wait|await|poll|until|eventually)([A-Z_]|$)`)
	namesTransaction = regexp.MustCompile(`Txn?$|Transaction$|^STM$`)
)

// retries finds the loops, helpers and libraries that repeat an attempt.
type retries struct {
	*attempts
	report  *reporter
	retried memo[[]retriedParameter]
}

func checkRetries(a *attempts, report *reporter) {
	r := &retries{attempts: a, report: report, retried: memo[[]retriedParameter]{}}
	for _, fn := range a.functions {
		if own := r.argumentsRetriedBy(calleeOf(fn)); len(own) > 0 {
			a.export(fn, &retryFact{own})
		}
	}
}

func (r *retries) argumentsRetriedBy(c callee) (arguments []retriedArgument) {
	if c.body != nil {
		for _, retried := range r.retried.get(c.body, r.check) {
			if index := parameterIndex(c.body, retried.parameter); index >= 0 {
				arguments = append(arguments, retriedArgument{index, retried.library})
			}
		}
		return arguments
	}
	if lib := retryLibraryOf(c.object); lib != "" {
		for _, index := range operationsOf(c.signature) {
			arguments = append(arguments, retriedArgument{index, lib})
		}
		return arguments
	}
	var fact retryFact
	if c.object != nil {
		r.pass.ImportObjectFact(c.object, &fact)
	}
	return fact.Retries
}

// check reports the retries of remote calls in fn, and returns the function parameters that it retries.
func (r *retries) check(fn *ssa.Function) (retried []retriedParameter) {
	for _, literal := range fn.AnonFuncs {
		retried = append(retried, r.retried.get(literal, r.check)...)
	}
	if isPolling(fn) {
		return nil
	}
	note := func(call ssa.CallInstruction, what attempt, lib library) {
		for _, param := range what.parameters {
			if !r.report.excused(r.position(call)) && !runsTransaction(param) {
				retried = append(retried, retriedParameter{param, lib})
			}
		}
	}
	cycles := r.cyclesOf(fn)
	reported := map[*cycle]bool{}
	for _, instr := range callsIn(fn) {
		for _, c := range r.callees(instr) {
			for _, arg := range r.argumentsRetriedBy(c) {
				if what := r.ofValue(argument(instr, c, arg.Index)); r.takesEffect(instr, c, what) {
					r.reportHelper(instr, what.Protocol, arg.Library)
					note(instr, what, arg.Library)
				}
			}
		}
		call, ok := instr.(*ssa.Call)
		if !ok || len(cycles) == 0 {
			continue
		}
		what := r.ofCall(call)
		for _, loop := range cycles {
			if !what.exists() || !loop.contains(call) || r.report.excused(loop.keyword) || !r.repeatsOnFailure(loop, call) || r.movesOn(loop, call, what) {
				continue
			}
			note(call, what, "")
			if what.Protocol != "" && !reported[loop] {
				reported[loop] = true
				r.report.addInLoop(loopCheck, r.position(call), loop.keyword, "%s makes %s and is repeated when it fails, which adds a retry layer; %s",
					r.describe(call), aCall(what.Protocol), insteadOfLoop(call))
			}
			break
		}
	}
	return retried
}

// repeatsOnFailure is the heart of the check: the cycle goes round after a failure, and cannot after a
// success. Paging, polling, heartbeats and workers all go round after a success too.
func (r *retries) repeatsOnFailure(loop *cycle, call *ssa.Call) bool {
	goesRound := func(o outcome) bool { return loop.goesRound(r.simulate(call, o, loop.blocks)) }
	success := r.simulate(call, succeeded, loop.blocks)
	expects := func(status int64) bool { return slices.Contains(success.compared, status) }
	if loop.goesRound(success) && (!expects(http.StatusCreated) || goesRound(outcome{status: http.StatusCreated})) {
		return false
	}
	// A loop that acquires a lease in one branch and renews it in another goes on after a success, too.
	for next := range success.calls {
		if fn := staticCallee(call).object; next != call && fn != nil && staticCallee(next).object == fn && !precedes(call, next) {
			return false
		}
	}
	// A loop that looks for 202 Accepted, and then asks again, is polling.
	if accepted := r.simulate(call, outcome{status: http.StatusAccepted}, loop.blocks); loop.goesRound(accepted) && slices.Contains(accepted.compared, http.StatusAccepted) {
		return false
	}
	return slices.ContainsFunc(failuresOf(call), goesRound)
}

// precedes says whether first comes before second in the same turn of a loop.
func precedes(first, second ssa.Instruction) bool {
	if block := first.Block(); block == second.Block() {
		return slices.Index(block.Instrs, first) < slices.Index(block.Instrs, second)
	}
	return first.Block().Dominates(second.Block())
}

// takesEffect says whether a call of a retry library is set up so that it would retry the attempt.
func (r *retries) takesEffect(call ssa.CallInstruction, c callee, what attempt) bool {
	switch retryLibraryOf(c.object) {
	case sethvargo:
		return what.Marked || what.Protocol == ""
	case avast:
		return !r.declinesFailures(call, what)
	case failsafe:
		return r.hasRetryPolicy(call, map[ssa.CallInstruction]bool{})
	default:
		return true
	}
}

func (r *retries) reportHelper(call ssa.CallInstruction, p protocol, lib library) {
	const instead = "pass the function to policy.Do instead, or make the call once and let the client retry it"
	switch {
	case p == "":
	case lib == "":
		r.report.add(loopCheck, r.position(call), "%s repeats %s when it fails, which adds a retry layer; %s", r.describe(call), aCall(p), instead)
	default:
		r.report.add(libraryCheck, r.position(call), "%s retries %s with %s, which adds a retry layer; %s", r.describe(call), aCall(p), lib, instead)
	}
}

func aCall(p protocol) string {
	if p == httpProtocol {
		return "an HTTP call"
	}
	return "a gRPC call"
}

func insteadOfLoop(call *ssa.Call) string {
	if results := call.Call.Signature().Results(); results.Len() > 0 && isStream(results.At(0).Type()) {
		return "use interceptor.Resume or Retrier.Keep to reopen the stream"
	}
	return "make the call once and let the client retry it, or use policy.Do"
}

func isPolling(fn *ssa.Function) bool {
	for fn.Parent() != nil {
		fn = fn.Parent()
	}
	return namesPolling.MatchString(fn.Name())
}

// runsTransaction recognizes the body of a database transaction. Its runner repeats it after a
// conflict in the database, and not because a remote call inside it has failed.
func runsTransaction(param *ssa.Parameter) bool {
	if sig, ok := param.Type().Underlying().(*types.Signature); ok {
		for input := range sig.Params().Variables() {
			if name := nameOf(input.Type()); name != nil && namesTransaction.MatchString(name.Name()) {
				return true
			}
		}
	}
	return false
}
