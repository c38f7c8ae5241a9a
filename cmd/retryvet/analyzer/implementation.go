package analyzer

import (
	"go/ast"
	"go/types"
	"slices"

	"golang.org/x/tools/go/analysis"
)

// Many packages hide their client behind an interface, so that tests can replace it. If the package
// that declares an interface puts exactly one type into it, the checks assume that a call through
// the interface runs that type's method. With two or more they assume nothing. Nor do they for a type
// that merely has the right methods, since a small interface fits many types by accident.
type implementations map[*types.Func][]*types.Func

// add records that the package puts a value of one type into another, which may be an interface.
func (all implementations) add(pkg *types.Package, from, into types.Type) {
	methods, ok := into.Underlying().(*types.Interface)
	if !ok {
		return
	}
	for method := range methods.Methods() {
		if method.Pkg() != pkg || protocolOf(method, method.Signature()) != "" {
			continue
		}
		found, _, _ := types.LookupFieldOrMethod(from, false, pkg, method.Name())
		method = method.Origin()
		if concrete, ok := found.(*types.Func); ok && concrete.Origin() != method && !slices.Contains(all[method], concrete.Origin()) {
			all[method] = append(all[method], concrete.Origin())
		}
	}
}

// addDeclared records a declaration such as "var _ Store = (*client)(nil)", which leaves no trace in SSA.
func (all implementations) addDeclared(pass *analysis.Pass, spec *ast.ValueSpec) {
	if spec.Type == nil || len(spec.Values) != len(spec.Names) {
		return
	}
	for _, v := range spec.Values {
		if from := pass.TypesInfo.TypeOf(v); !types.IsInterface(from) {
			all.add(pass.Pkg, from, pass.TypesInfo.TypeOf(spec.Type))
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
