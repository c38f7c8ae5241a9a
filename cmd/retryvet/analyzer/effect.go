package analyzer

import (
	"go/types"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"
)

// A trace cannot read the functions of other packages, or a function that is held in a variable, so
// it goes by their names. isRetryable(nil) is taken to be false, but nothing is assumed of isOK(nil).
var (
	namesFailure    = regexp.MustCompile(`(?i)retr[yi]|transient|temporary|recoverable|unavailable|timeout|^is.*err`)
	namesOpposite   = regexp.MustCompile(`^(?i:is)?(?:[nN]o[nt]?[A-Z]|[uU]n[rR]|[sS]top|[sS]kip)|Not?[A-Z]|OK|Ok|Nil|Success`)
	namesFinalError = regexp.MustCompile(`NotFound|NotExist|Exists?$|Unauth|PermissionDenied|Unimplemented|NotImplemented`)
)

func asksAboutFailure(name string) bool {
	return namesFailure.MatchString(name) && !namesOpposite.MatchString(name)
}

// maxPredicateDepth bounds how far a trace follows predicates that call other predicates.
const maxPredicateDepth = 3

// resultsOfAttempt returns what an attempt returns when it has the trace's outcome.
func (t *trace) resultsOfAttempt(call *ssa.Call, what attempt) []value {
	sig := call.Call.Signature()
	results := make([]value, sig.Results().Len())
	fails := t.outcome.code != 0 && !t.outcome.broken
	for i := range results {
		switch result := sig.Results().At(i).Type(); {
		case isError(result) && fails:
			results[i] = value{kind: failure, n: t.outcome.code, marked: what.Marked}
		case isError(result):
			results[i] = value{kind: null}
		case isResponse(result) && !fails:
			results[i] = value{kind: response, n: t.outcome.status}
		case !fails && protocolOf(nil, sig) == grpcProtocol:
			results[i] = value{kind: reply}
		}
	}
	for _, usual := range what.OnSuccess {
		switch {
		case usual.Index >= len(results):
		case t.outcome.ok():
			results[usual.Index] = value{kind: number, n: usual.Value}
		case usual.Index == len(results)-1: // This bool stands in for an error.
			results[usual.Index] = boolean(usual.Value == 0)
		}
	}
	return results
}

// resultsOf returns what is known about the results of a call other than the subject.
func (t *trace) resultsOf(known state, call *ssa.Call) []value {
	sig, c := call.Call.Signature(), staticCallee(call)
	results := make([]value, sig.Results().Len())
	if len(results) == 0 {
		return nil
	}
	last := &results[len(results)-1]
	args := t.readAll(known, call.Call.Args)

	if call.Call.IsInvoke() && returnsError(sig) && isStream(call.Call.Value.Type()) {
		switch {
		case t.outcome.broken:
			*last = value{kind: failure, n: t.outcome.code}
		case t.outcome.ok() && (c.name() == "Recv" || c.name() == "RecvMsg"):
			*last = value{kind: endOfStream} // What counts is whether the loop reopens a stream that has ended well.
		case t.outcome.ok():
			*last = value{kind: null}
		}
		return results
	}
	if t.outcome.ok() {
		// A loop that retries several calls as one goes round if any of them fails. So success means that all succeed.
		if what := t.ofCall(call); what.Protocol != "" {
			return t.resultsOfAttempt(call, what)
		}
	}
	if sought := typeSoughtBy(call); sought != nil && t.cannotBe(args[0], sought) {
		*last = boolean(false)
		return results
	}
	if isFunc(c.object, "slices", "Contains") {
		if *last = t.isListed(call.Call.Args[0], args[1]); last.kind != unknown {
			return results
		}
	}
	if inspected, ok := inspect(c.object, args, results); ok {
		return inspected
	}
	if c.body != nil && t.depth < maxPredicateDepth && len(args) == len(c.body.Params) && slices.ContainsFunc(args, tellsOutcome) {
		results = t.follow(c.body, args)
	}
	for i, result := range results {
		if result.kind == unknown {
			results[i] = t.guess(call, sig.Results().At(i).Type(), args)
		}
	}
	return results
}

func tellsOutcome(v value) bool { return v.kind != unknown && v.kind != number && v.kind != reply }

// follow traces a function of this package, such as shouldRetry(resp, err), on the given arguments.
func (t *trace) follow(fn *ssa.Function, args []value) []value {
	inner := t.newTrace(t.outcome)
	inner.depth, inner.own = t.depth+1, t.own
	known := state{}
	for i, param := range fn.Params {
		known.set(slot{register: param}, args[i])
	}
	inner.run(fn.Blocks[0], 0, known)
	t.compared = append(t.compared, inner.compared...)
	t.made = append(t.made, inner.made...)
	results := make([]value, fn.Signature.Results().Len())
	for i := range results {
		results[i] = inner.result(i)
	}
	return results
}

// inspect models the well-known functions that make or examine an error.
func inspect(fn *types.Func, args, results []value) ([]value, bool) {
	if fn == nil || len(args) == 0 {
		return nil, false
	}
	path, name, first := pathOf(fn), fn.Name(), args[0]
	isStatus := strings.HasSuffix(path, "/status")
	switch {
	case isStatus && (name == "Code" || name == "FromError" || name == "Convert"):
		if first.kind == null || first.kind == failure || first.kind == response {
			results[0] = value{kind: response, n: first.n}
			if name == "Code" {
				results[0].kind = statusCode
			}
		}
		if len(results) == 2 && first.kind == null {
			results[1] = boolean(true)
		}
	case isErrorsFunc(fn, "Is", "As", "AsType"):
		if first.kind == null {
			results[len(results)-1] = boolean(false)
		} else if name == "Is" && len(args) == 2 {
			if same, known := equal(first, args[1]); known {
				results[0] = boolean(same)
			}
		}
	case !returnsError(fn.Signature()) || len(results) != 1:
		return nil, false
	case name == "Errorf" || name == "New" || (isStatus && name == "Error"):
		results[0] = value{kind: otherError}
	case (name == "Permanent" || name == "Unrecoverable") && first.kind != null:
		results[0] = value{kind: finalError}
	case name == "RetryableError" && libraryOf(path) == sethvargo:
		first.marked = first.kind != null && first.kind != unknown
		results[0] = first
	default:
		return nil, false
	}
	return results, true
}

// isErrorsFunc recognizes the functions of package errors, and of its stand-ins such as pkg/errors.
func isErrorsFunc(fn *types.Func, names ...string) bool {
	return strings.HasSuffix(pathOf(fn), "errors") && slices.Contains(names, fn.Name())
}

// guess returns what a function that the trace cannot follow probably gives as a result of that type.
func (t *trace) guess(call *ssa.Call, result types.Type, args []value) value {
	var failed, healthy, hasError bool
	for i, arg := range args {
		failed = failed || arg.isFailure()
		hasError = hasError || isError(call.Call.Args[i].Type())
		healthy = healthy || arg.isHealthy() || (arg.kind == null && isError(call.Call.Args[i].Type()))
	}
	healthy = healthy && t.outcome.ok()
	c := staticCallee(call)
	name := c.name()
	if name == "" {
		name = t.nameOfValue(call.Call.Value)
	} else if isFunc(c.object, "slices", "Contains") {
		name = t.nameOfValue(call.Call.Args[0])
	}
	switch {
	case isError(result) && failed: // It wraps or translates the error.
		return value{kind: maybeFailure}
	case isError(result) && (healthy || (t.outcome.ok() && !hasError && readsResponse(c))):
		return value{kind: null}
	case !isBasic(result, types.IsBoolean):
	case healthy && asksAboutFailure(name), failed && namesFinalError.MatchString(name):
		return boolean(false)
	}
	return value{}
}

// readsResponse recognizes the steps that belong to an attempt, such as reading and decoding its
// body. A loop that also goes round when one of them fails is still a retry loop.
func readsResponse(c callee) bool {
	for param := range c.signature.Params().Variables() {
		if isType(param.Type(), "io", "Reader", "ReadCloser") {
			return true
		}
	}
	return within(pathOf(c.object), "encoding") || c.name() == "Unmarshal"
}

// nameOfValue returns the name of the parameter, variable or field that holds v, or "".
func (p *program) nameOfValue(v ssa.Value) string {
	if param, ok := v.(*ssa.Parameter); ok {
		return param.Name()
	}
	from, _ := p.loadedFrom(v)
	switch variable := from.variable.(type) {
	case *ssa.Alloc:
		return variable.Comment
	case *ssa.Global:
		return variable.Name()
	}
	if from.field != nil {
		return from.field.Name()
	}
	return ""
}
