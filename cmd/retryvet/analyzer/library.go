package analyzer

import (
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"
)

const (
	insteadOfInterceptor = "use Service.Dial or Client.DialOptions of retrybudget instead"
	insteadOfTransport   = "use an http.Client on Service.Transport or httpretry.NewTransport instead"
)

// checkRetryingClients reports the interceptors, transports and clients of other libraries. Unlike
// their general retry functions, these can only be retrying remote calls.
func checkRetryingClients(p *program, report *reporter) {
	if libraryOf(p.pass.Pkg.Path()) != "" {
		return
	}
	for _, fn := range p.functions {
		for _, call := range callsIn(fn) {
			c := staticCallee(call)
			lib := libraryOf(pathOf(c.object))
			if instead := p.replacementFor(call, c, lib); instead != "" {
				report.add(libraryCheck, p.position(call), "%s retries with %s, which adds a retry layer; %s", p.describe(call), lib, instead)
			}
		}
	}
	// A client that is written as a literal retries only if its RetryMax is set.
	for target, stores := range p.stores {
		for _, store := range stores {
			if field, ok := store.Addr.(*ssa.FieldAddr); ok && isRetryMax(target) && !isZero(store.Val) {
				if literal, ok := field.X.(*ssa.Alloc); ok {
					report.add(libraryCheck, literal.Pos(), "this client retries with %s, which adds a retry layer; %s", retryableHTTP, insteadOfTransport)
				}
			}
		}
	}
}

// replacementFor says what to write instead of the call, or returns "" if it sets up no retries.
func (p *program) replacementFor(call ssa.CallInstruction, c callee, lib library) string {
	switch name := c.name(); {
	case lib == "" || c.signature.Recv() != nil:
	case lib == middleware && strings.HasSuffix(name, "ClientInterceptor") && !p.middlewareIsOff(call):
		return insteadOfInterceptor
	case lib == retryableHTTP && (sendsWithoutContext(c.object, c.signature) || (name == "NewClient" && !p.retryMaxIsZero(call))):
		return insteadOfTransport
	case lib != failsafe || !p.hasRetryPolicy(call, map[ssa.CallInstruction]bool{}):
	case strings.HasPrefix(name, "NewUnaryClientInterceptor"):
		return insteadOfInterceptor
	case strings.HasPrefix(name, "NewRoundTripper"), strings.HasPrefix(name, "NewRequest"):
		return insteadOfTransport
	}
	return ""
}

func (p *program) middlewareIsOff(call ssa.CallInstruction) bool {
	options, _ := p.elements(call.Common().Args[0], inFunction)
	return slices.ContainsFunc(options, func(v ssa.Value) bool {
		option, _ := resultOf(v)
		if option == nil || libraryOf(pathOf(staticCallee(option).object)) != middleware {
			return false
		}
		name := staticCallee(option).name()
		return name == "Disable" || (name == "WithMax" && isZero(option.Call.Args[0]))
	})
}

// retryMaxIsZero says whether the package turns off the retries of the client that the call makes.
func (p *program) retryMaxIsZero(newClient ssa.CallInstruction) bool {
	for target, stores := range p.stores {
		for _, store := range stores {
			if field, ok := store.Addr.(*ssa.FieldAddr); ok && isRetryMax(target) && isZero(store.Val) &&
				slices.Contains(p.origins(field.X, inPackage), ssa.Value(newClient.Value())) {
				return true
			}
		}
	}
	return false
}

func isRetryMax(target place) bool {
	return target.field != nil && target.field.Name() == "RetryMax" && libraryOf(pathOf(target.field)) == retryableHTTP
}

func isZero(v ssa.Value) bool {
	literal, ok := v.(*ssa.Const)
	return ok && literal.Value != nil && literal.Value.String() == "0"
}

// declinesFailures says whether a call of avast/retry-go has a RetryIf option that says no to every
// failed call. Version 5 takes its options in New, and the earlier versions take them in Do.
func (a *attempts) declinesFailures(call ssa.CallInstruction, what attempt) bool {
	inputs := slices.Clone(call.Common().Args)
	for _, input := range call.Common().Args {
		if constructor, _ := resultOf(input); constructor != nil && libraryOf(pathOf(staticCallee(constructor).object)) == avast {
			inputs = append(inputs, constructor.Call.Args...)
		}
	}
	for _, input := range inputs {
		options, _ := a.elements(input, inFunction)
		for _, v := range options {
			if option, _ := resultOf(v); option != nil && staticCallee(option).name() == "RetryIf" && len(option.Call.Args) == 1 {
				predicates := a.functionsIn(option.Call.Args[0])
				return len(predicates) == 1 && a.rejectsFailures(predicates[0].body, what)
			}
		}
	}
	return false
}

// rejectsFailures says whether a func(error) bool, which is nil if out of sight, is false for every failed call.
func (a *attempts) rejectsFailures(predicate *ssa.Function, what attempt) bool {
	if predicate == nil || len(predicate.Params) == 0 || predicate.Signature.Results().Len() != 1 {
		return false
	}
	return !slices.ContainsFunc(retriedCodes, func(o outcome) bool {
		t := a.newTrace(o)
		t.own = what.Errors
		args := make([]value, len(predicate.Params)) // A method's receiver comes before the error.
		args[len(args)-1] = value{kind: failure, n: o.code}
		return t.follow(predicate, args)[0] != boolean(false)
	})
}

// hasRetryPolicy says whether a call of failsafe-go is given a retry or hedge policy, itself or through
// the executor that it uses. With only a circuit breaker or a timeout, it repeats nothing.
func (p *program) hasRetryPolicy(call ssa.CallInstruction, seen map[ssa.CallInstruction]bool) bool {
	if seen[call] || libraryOf(pathOf(staticCallee(call).object)) != failsafe {
		return false
	}
	seen[call] = true
	for _, input := range append([]ssa.Value{call.Common().Value}, call.Common().Args...) {
		policies, _ := p.elements(input, inPackage)
		for _, v := range append(policies, input) {
			for _, origin := range p.origins(v, inPackage) {
				name := nameOf(origin.Type())
				if name != nil && libraryOf(pathOf(name)) == failsafe && (name.Name() == "RetryPolicy" || name.Name() == "HedgePolicy") {
					return true
				}
				if builder, _ := resultOf(origin); builder != nil && p.hasRetryPolicy(builder, seen) {
					return true
				}
			}
		}
	}
	return false
}
