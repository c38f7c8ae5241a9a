package analyzer

import (
	"go/types"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"
)

// grpcServices returns the generated server interfaces that the package can name. The generator
// writes a function RegisterFooServer beside each interface FooServer.
func grpcServices(pkg *types.Package) (services []*types.Interface) {
	for _, candidate := range append([]*types.Package{pkg}, pkg.Imports()...) {
		scope := candidate.Scope()
		for _, name := range scope.Names() {
			service, ok := strings.CutPrefix(name, "Register")
			if !ok || !strings.HasSuffix(service, "Server") {
				continue
			}
			if declared, ok := scope.Lookup(service).(*types.TypeName); ok {
				if methods, ok := declared.Type().Underlying().(*types.Interface); ok {
					services = append(services, methods)
				}
			}
		}
	}
	return services
}

// requestContextOf says how a handler spells its request's context. It returns "" if fn is no handler.
func requestContextOf(fn *ssa.Function, services []*types.Interface) string {
	find := func(wanted func(types.Type) bool) *types.Var {
		for param := range fn.Signature.Params().Variables() {
			if wanted(param.Type()) {
				return param
			}
		}
		return nil
	}
	if request := find(isRequest); request != nil && find(func(t types.Type) bool { return isType(t, httpPath, "ResponseWriter") }) != nil {
		return spell(request, ".Context()")
	}
	intercepts := find(func(t types.Type) bool { return isType(t, grpcPath, "UnaryServerInfo", "StreamServerInfo") }) != nil
	if !intercepts && !slices.ContainsFunc(services, func(service *types.Interface) bool { return serves(fn, service) }) {
		return ""
	}
	if ctx := find(isContext); ctx != nil {
		return spell(ctx, "")
	}
	return spell(find(isStream), ".Context()")
}

func spell(param *types.Var, suffix string) string {
	if param == nil || param.Name() == "" || param.Name() == "_" {
		return "the request's context"
	}
	return param.Name() + suffix
}

// serves says whether fn is a method of the service, on a type that implements all of it.
func serves(fn *ssa.Function, service *types.Interface) bool {
	receiver := fn.Signature.Recv()
	if receiver == nil || !slices.ContainsFunc(slices.Collect(service.Methods()), func(m *types.Func) bool { return m.Name() == fn.Name() }) {
		return false
	}
	return types.Implements(receiver.Type(), service) || types.Implements(types.NewPointer(receiver.Type()), service)
}
