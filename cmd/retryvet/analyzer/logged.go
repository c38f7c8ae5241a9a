package analyzer

import (
	"go/types"
	"regexp"
	"slices"

	"golang.org/x/tools/go/ssa"
)

var (
	namesLogging    = regexp.MustCompile(`^(?i:log|print|debug|info|warn|warning|error)(f|w|ln|Context)?$`)
	namesLogPackage = regexp.MustCompile(`(^|/)([gks]?log|zap|zerolog|logrus)$`)
)

// loggedParameters returns the indexes of fn's integer parameters that go nowhere but into a log. A
// loop that passes its counter for one of those makes the same remote call each time.
func loggedParameters(fn *ssa.Function) (indexes []int) {
	for _, param := range fn.Params {
		if index := parameterIndex(fn, param); index >= 0 && isBasic(param.Type(), types.IsInteger) && isOnlyLogged(param) {
			indexes = append(indexes, index)
		}
	}
	return indexes
}

func isOnlyLogged(v ssa.Value) bool {
	return !slices.ContainsFunc(referrers(v), func(use ssa.Instruction) bool { return !onlyLogs(use) })
}

func onlyLogs(use ssa.Instruction) bool {
	switch use := use.(type) {
	case *ssa.MakeInterface, *ssa.Convert, *ssa.BinOp, *ssa.Slice:
		result, _ := use.(ssa.Value)
		return isOnlyLogged(result)
	case *ssa.Store: // Variadic arguments are stored in an array, and the callee gets a slice of it.
		element, ok := use.Addr.(*ssa.IndexAddr)
		if !ok {
			return false
		}
		array, ok := element.X.(*ssa.Alloc)
		return ok && array.Comment == "varargs" && slices.ContainsFunc(referrers(array), func(next ssa.Instruction) bool {
			slice, ok := next.(*ssa.Slice)
			return ok && isOnlyLogged(slice)
		})
	case *ssa.Call: // The result matters for a field of a log line, such as slog.Int("turn", n).
		c := staticCallee(use)
		return (namesLogging.MatchString(c.name()) || namesLogPackage.MatchString(pathOf(c.object))) && isOnlyLogged(use)
	}
	return false
}
