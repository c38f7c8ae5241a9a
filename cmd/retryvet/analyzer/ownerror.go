package analyzer

import (
	"go/token"
	"go/types"
	"net/http"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// ownErrors names the sentinel errors and the error types that a helper makes itself. A helper may
// return ErrPending when the server answers "not yet", and ErrDown when the call fails. A loop that
// goes round only on the first is polling, whereas one that goes round on the second is retrying.
type ownErrors struct {
	All       []string
	OnFailure []string // Those that it may make after its remote call has failed.
}

func (e *ownErrors) merge(other ownErrors) {
	e.All, e.OnFailure = union(e.All, other.All), union(e.OnFailure, other.OnFailure)
}

// rulesOutFailure says whether the error with that name shows that the remote call did not fail. An
// error that the helper does not make, such as context.DeadlineExceeded, may come from the call.
func (e *ownErrors) rulesOutFailure(name string) bool {
	return slices.Contains(e.All, name) && !slices.Contains(e.OnFailure, name)
}

func union(a, b []string) []string {
	all := slices.Concat(a, b)
	slices.Sort(all)
	return slices.Compact(all)
}

// ownErrorsAfter returns the errors that the function around call makes once the call has ended.
func (a *attempts) ownErrorsAfter(call *ssa.Call) (own ownErrors) {
	for _, failure := range failuresOf(call) {
		own.OnFailure = union(own.OnFailure, a.simulate(call, failure, nil).made)
	}
	for _, answer := range []outcome{
		succeeded, {status: http.StatusAccepted}, {status: http.StatusUnauthorized}, {status: http.StatusForbidden},
		{status: http.StatusNotFound}, {code: codeNotFound}, {code: codeUnauthenticated},
	} {
		own.All = union(own.All, a.simulate(call, answer, nil).made)
	}
	return own
}

// errorMadeBy returns the name of the sentinel or of the error type that v brings into being, or "".
func errorMadeBy(v ssa.Value) string {
	if conversion, ok := v.(*ssa.MakeInterface); ok && isError(v.Type()) {
		return types.TypeString(conversion.X.Type(), nil)
	}
	if sentinel := sentinelOf(v); sentinel != nil && !isOnlyCompared(v) {
		return sentinel.String()
	}
	return ""
}

// sentinelOf returns the package-level error variable that v reads, or nil.
func sentinelOf(v ssa.Value) *ssa.Global {
	load, ok := v.(*ssa.UnOp)
	if !ok || load.Op != token.MUL || !isError(v.Type()) {
		return nil
	}
	global, _ := load.X.(*ssa.Global)
	return global
}

func isOnlyCompared(v ssa.Value) bool {
	return !slices.ContainsFunc(referrers(v), func(use ssa.Instruction) bool {
		if call, ok := use.(*ssa.Call); ok {
			return !isErrorsFunc(staticCallee(call).object, "Is")
		}
		_, comparison := use.(*ssa.BinOp)
		return !comparison
	})
}

// typeSoughtBy returns the type that a call of errors.As or errors.AsType looks for, or nil.
func typeSoughtBy(call *ssa.Call) types.Type {
	switch fn := staticCallee(call).object; {
	case isErrorsFunc(fn, "AsType") && len(call.Call.Args) == 1:
		return call.Call.Signature().Results().At(0).Type()
	case isErrorsFunc(fn, "As") && len(call.Call.Args) == 2:
		if target, ok := call.Call.Args[1].(*ssa.MakeInterface); ok {
			if pointer, ok := target.X.Type().(*types.Pointer); ok {
				return pointer.Elem()
			}
		}
	}
	return nil
}

// cannotBe says whether err is known not to have the type, which may be nil.
func (t *trace) cannotBe(err value, sought types.Type) bool {
	return sought != nil && (err.kind == null || (err.isFailure() && t.own.rulesOutFailure(types.TypeString(sought, nil))))
}

// isCodeInError says whether v reads an integer field of an error, such as the Code of an *APIError.
func isCodeInError(v *ssa.UnOp) bool {
	field, ok := v.X.(*ssa.FieldAddr)
	methods, _ := errorType.Underlying().(*types.Interface)
	return ok && isBasic(v.Type(), types.IsInteger) && types.Implements(field.X.Type(), methods)
}

// isFinalStatus recognizes the HTTP statuses that blame the request, such as 401 and 404.
func isFinalStatus(status int64) bool {
	return status >= http.StatusBadRequest && status < http.StatusInternalServerError &&
		status != http.StatusRequestTimeout && status != http.StatusTooManyRequests
}
