package analyzer

import (
	"go/types"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// A delegateFact says that an interceptor, or a function that makes one, may be running one of ours:
// it uses retrybudget, or it runs an interceptor that it got from somewhere else.
type delegateFact struct{}

func (*delegateFact) AFact() {}

type options struct {
	*program
	delegates memo[bool]
}

// checkBare reports the gRPC clients and servers that certainly lack retrybudget. It does not judge
// an http.Client, whose Transport can be set later and which is rightly plain for a stream.
func checkBare(p *program, report *reporter) {
	o := &options{program: p, delegates: memo[bool]{}}
	for _, fn := range p.functions {
		if dealsInInterceptors(fn.Signature) && o.delegates.get(fn, o.mayDelegate) {
			p.export(fn, new(delegateFact))
		}
		for _, call := range callsIn(fn) {
			c, args := staticCallee(call), call.Common().Args
			switch {
			case !isFunc(c.object, grpcPath, "NewClient", "Dial", "DialContext", "NewServer") || !o.allForeign(args[len(args)-1]):
			case c.name() == "NewServer":
				report.add(bareCheck, p.position(call), "this server has none of retrybudget's options, so it sends no retry signals; "+
					"pass it ServerOptions from a Service or from interceptor.NewServer")
			default:
				report.add(bareCheck, p.position(call), "this connection has none of retrybudget's options, so its calls have no budget; "+
					"use Service.Dial, or pass it DialOptions from interceptor.New")
			}
		}
	}
}

// allForeign says whether every option or interceptor in a slice is in sight, and none is ours.
func (o *options) allForeign(slice ssa.Value) bool {
	values, complete := o.elements(slice, inFunction)
	return complete && !slices.ContainsFunc(values, func(v ssa.Value) bool { return !o.isForeign(v) })
}

func (o *options) isForeign(v ssa.Value) bool {
	for _, origin := range o.origins(v, inFunction) {
		if closure, ok := origin.(*ssa.MakeClosure); ok {
			origin = closure.Fn
		}
		if fn, ok := origin.(*ssa.Function); ok && !o.delegating(calleeOf(fn)) {
			continue
		}
		call, _ := resultOf(origin)
		if call == nil {
			return false
		}
		if c := staticCallee(call); isInterceptor(origin.Type()) {
			if o.delegating(c) {
				return false
			}
		} else if !within(pathOf(c.object), grpcPath) || slices.ContainsFunc(call.Call.Args, o.mayHoldOurs) {
			return false
		}
	}
	return true
}

// mayHoldOurs judges an argument of one of grpc-go's options. Only an interceptor can bring in retrybudget.
func (o *options) mayHoldOurs(arg ssa.Value) bool {
	if slice, ok := arg.Type().(*types.Slice); ok && isInterceptor(slice.Elem()) {
		return !o.allForeign(arg)
	}
	return isInterceptor(arg.Type()) && !o.isForeign(arg)
}

func (o *options) delegating(c callee) bool {
	switch {
	case c.body != nil:
		return o.delegates.get(c.body, o.mayDelegate)
	case c.object == nil || isOurs(pathOf(c.object)):
		return true
	}
	return isAbstract(c.object) || o.pass.ImportObjectFact(c.object, new(delegateFact))
}

func (o *options) mayDelegate(fn *ssa.Function) bool {
	for _, block := range fn.Blocks {
		for _, instr := range block.Instrs {
			if call, ok := instr.(ssa.CallInstruction); ok {
				c := staticCallee(call)
				if isOurs(pathOf(c.object)) || ((c.body != nil || dealsInInterceptors(c.signature)) && o.delegating(c)) {
					return true
				}
			}
			if load, ok := instr.(*ssa.UnOp); ok && isInterceptor(load.Type()) {
				return true
			}
		}
	}
	return slices.ContainsFunc(fn.Params, func(param *ssa.Parameter) bool { return isInterceptor(param.Type()) }) ||
		slices.ContainsFunc(fn.AnonFuncs, func(literal *ssa.Function) bool { return o.delegates.get(literal, o.mayDelegate) })
}

// isInterceptor goes by the parameter through which each of the four kinds calls the next in line.
func isInterceptor(t types.Type) bool {
	if sig, ok := t.Underlying().(*types.Signature); ok {
		for param := range sig.Params().Variables() {
			if isType(param.Type(), grpcPath, "UnaryInvoker", "Streamer", "UnaryHandler", "StreamHandler") {
				return true
			}
		}
	}
	return false
}

func dealsInInterceptors(sig *types.Signature) bool {
	return isInterceptor(sig) || slices.ContainsFunc(slices.Collect(sig.Results().Variables()), func(v *types.Var) bool { return isInterceptor(v.Type()) })
}
