package analyzer

import (
	"go/types"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// Many packages hide their client behind an interface, so that tests can replace it. If the package
// that declares an interface puts exactly one type into it, the checks assume that a call through
// the interface runs that type's method. With two or more they assume nothing.
type implementations map[*types.Func][]*types.Func

// add records that the conversion puts a type into an interface.
func (all implementations) add(pkg *types.Package, conversion *ssa.MakeInterface) {
	methods, ok := conversion.Type().Underlying().(*types.Interface)
	if !ok {
		return
	}
	for method := range methods.Methods() {
		if method.Pkg() != pkg || protocolOf(method, method.Signature()) != "" {
			continue
		}
		found, _, _ := types.LookupFieldOrMethod(conversion.X.Type(), false, pkg, method.Name())
		method = method.Origin()
		if concrete, ok := found.(*types.Func); ok && concrete.Origin() != method && !slices.Contains(all[method], concrete.Origin()) {
			all[method] = append(all[method], concrete.Origin())
		}
	}
}

// of returns the only implementation of an interface's method, or nil.
func (all implementations) of(method *types.Func) *types.Func {
	if len(all[method]) != 1 {
		return nil
	}
	return all[method][0]
}

// by returns the interface methods whose only implementation is concrete.
func (all implementations) by(concrete *types.Func) (methods []*types.Func) {
	for method := range all {
		if all.of(method) == concrete {
			methods = append(methods, method)
		}
	}
	return methods
}
