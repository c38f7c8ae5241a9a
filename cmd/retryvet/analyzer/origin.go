package analyzer

import (
	"go/token"
	"go/types"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// A place is a variable in memory, or a field. All the structs of one type share a field's place.
type place struct {
	variable ssa.Value // An Alloc or a Global.
	field    *types.Var
}

func (p *program) placeOf(address ssa.Value) (place, bool) {
	switch address := address.(type) {
	case *ssa.Alloc, *ssa.Global:
		return place{variable: address}, true
	case *ssa.FreeVar:
		if closure := p.closures[address.Parent()]; closure != nil {
			return p.placeOf(closure.Bindings[slices.Index(address.Parent().FreeVars, address)])
		}
	case *ssa.FieldAddr:
		if pointer, ok := address.X.Type().Underlying().(*types.Pointer); ok {
			if fields, ok := pointer.Elem().Underlying().(*types.Struct); ok {
				return place{field: fields.Field(address.Field).Origin()}, true
			}
		}
	}
	return place{}, false
}

// loadedFrom returns the place that v reads, if it reads one.
func (p *program) loadedFrom(v ssa.Value) (place, bool) {
	if load, ok := v.(*ssa.UnOp); ok && load.Op == token.MUL {
		return p.placeOf(load.X)
	}
	if field, ok := v.(*ssa.Field); ok {
		if fields, ok := field.X.Type().Underlying().(*types.Struct); ok {
			return place{field: fields.Field(field.Field).Origin()}, true
		}
	}
	return place{}, false
}

// A reach says how far origins looks.
type reach int

const (
	// inFunction looks through local variables only, so the origins are all that the value can be.
	inFunction reach = iota
	// inPackage also looks through fields, package variables and the package's functions. Code that
	// is out of sight may set those too, so the origins are only some of what the value can be.
	inPackage
)

// origins returns the values that v is a copy of, looking through branches, conversions and variables.
func (p *program) origins(v ssa.Value, r reach) (found []ssa.Value) {
	seen := map[ssa.Value]bool{}
	var visit func(ssa.Value)
	visit = func(v ssa.Value) {
		if seen[v] {
			return
		}
		seen[v] = true
		sources, complete := p.copiedFrom(v, r)
		if !complete {
			found = append(found, v)
		}
		for _, source := range sources {
			visit(source)
		}
	}
	visit(v)
	return found
}

// copiedFrom takes one step for origins. complete says that v can be nothing but those sources.
func (p *program) copiedFrom(v ssa.Value, r reach) (sources []ssa.Value, complete bool) {
	switch v := v.(type) {
	case *ssa.Phi:
		return v.Edges, true
	case *ssa.ChangeType:
		return []ssa.Value{v.X}, true
	case *ssa.ChangeInterface:
		return []ssa.Value{v.X}, true
	case *ssa.MakeInterface:
		return []ssa.Value{v.X}, true
	}
	if from, ok := p.loadedFrom(v); ok {
		_, local := from.variable.(*ssa.Alloc)
		if local || r == inPackage {
			for _, store := range p.stores[from] {
				sources = append(sources, store.Val)
			}
		}
		return sources, local && !p.shared[from]
	}
	if call, index := resultOf(v); call != nil && r == inPackage {
		if body := staticCallee(call).body; body != nil {
			return returned(body, index), false
		}
	}
	return nil, false
}

// resultOf returns the call that produced v, or nil, and which of its results v is.
func resultOf(v ssa.Value) (*ssa.Call, int) {
	index := 0
	if extract, ok := v.(*ssa.Extract); ok {
		v, index = extract.Tuple, extract.Index
	}
	call, _ := v.(*ssa.Call)
	return call, index
}

// returned lists what each return statement of fn gives as the result with that index.
func returned(fn *ssa.Function, index int) (values []ssa.Value) {
	for _, block := range fn.Blocks {
		if ret, ok := block.Instrs[len(block.Instrs)-1].(*ssa.Return); ok && index < len(ret.Results) {
			values = append(values, ret.Results[index])
		}
	}
	return values
}

// elements returns what a slice holds, if it is built from literals, variadic arguments and append.
// complete says that it can hold nothing else.
func (p *program) elements(slice ssa.Value, r reach) (values []ssa.Value, complete bool) {
	complete = true
	seen := map[ssa.Value]bool{}
	for queue := []ssa.Value{slice}; len(queue) > 0; queue = queue[1:] {
		for _, origin := range p.origins(queue[0], r) {
			if seen[origin] {
				continue
			}
			seen[origin] = true
			values = append(values, storedIn(origin)...)
			switch origin := origin.(type) {
			case *ssa.Const, *ssa.Alloc:
			case *ssa.MakeSlice:
				length, ok := origin.Len.(*ssa.Const)
				complete = complete && ok && length.Int64() == 0 // Otherwise copy may fill it.
			case *ssa.Slice:
				queue = append(queue, origin.X)
			case *ssa.Call:
				if builtin, ok := origin.Call.Value.(*ssa.Builtin); ok && builtin.Name() == "append" {
					queue = append(queue, origin.Call.Args...)
				} else {
					complete = false
				}
			default:
				complete = false
			}
		}
	}
	return values, complete
}

// storedIn returns the values that are assigned to the elements or fields of v.
func storedIn(v ssa.Value) (values []ssa.Value) {
	for _, part := range referrers(v) {
		switch part.(type) {
		case *ssa.IndexAddr, *ssa.FieldAddr:
			address, _ := part.(ssa.Value)
			for _, use := range referrers(address) {
				if store, ok := use.(*ssa.Store); ok && store.Addr == address {
					values = append(values, store.Val)
				}
			}
		}
	}
	return values
}

func referrers(v ssa.Value) []ssa.Instruction {
	if list := v.Referrers(); list != nil {
		return *list
	}
	return nil
}

// A callee is something that a call may run. Any of its fields but signature may be nil.
type callee struct {
	signature *types.Signature
	object    *types.Func    // It is set for a declared function or method, even an interface's.
	body      *ssa.Function  // It is set if the code is in this package.
	parameter *ssa.Parameter // It is set if the function was handed in by a caller.
}

func (c callee) name() string {
	if c.object == nil {
		return ""
	}
	return c.object.Name()
}

// calleeOf sees through the wrappers that SSA makes for method values and instantiations.
func calleeOf(fn *ssa.Function) callee {
	c := callee{signature: fn.Signature, body: fn}
	if obj, ok := fn.Object().(*types.Func); ok {
		c.object = obj.Origin()
		c.signature, c.body = obj.Signature(), fn.Prog.FuncValue(c.object)
	}
	if c.body != nil && c.body.Blocks == nil {
		c.body = nil
	}
	return c
}

func staticCallee(call ssa.CallInstruction) callee {
	common := call.Common()
	if common.IsInvoke() {
		return callee{signature: common.Signature(), object: common.Method.Origin()}
	}
	if fn := common.StaticCallee(); fn != nil {
		return calleeOf(fn)
	}
	return callee{signature: common.Signature()}
}

// callees returns what the call may run, as far as this package shows.
func (p *program) callees(call ssa.CallInstruction) []callee {
	c := staticCallee(call)
	if concrete := p.implementations.of(c.object); concrete != nil {
		if fn := call.Parent().Prog.FuncValue(concrete); fn != nil {
			c = calleeOf(fn)
		}
	}
	if c.object != nil || c.body != nil {
		return []callee{c}
	}
	return p.functionsIn(call.Common().Value)
}

// functionsIn returns the functions that v may hold. It returns none if v is not a function.
func (p *program) functionsIn(v ssa.Value) (found []callee) {
	sig, ok := v.Type().Underlying().(*types.Signature)
	if !ok {
		return nil
	}
	for _, origin := range p.origins(v, inPackage) {
		if closure, ok := origin.(*ssa.MakeClosure); ok {
			origin = closure.Fn
		}
		switch origin := origin.(type) {
		case *ssa.Function:
			found = append(found, calleeOf(origin))
		case *ssa.Parameter:
			found = append(found, callee{signature: sig, parameter: origin})
		default:
			found = append(found, callee{signature: sig})
		}
	}
	return found
}

// argument returns what the call passes for the callee's parameter with that index, or nil. Indexes
// never count the receiver, which SSA puts first in some calls and leaves out of others.
func argument(call ssa.CallInstruction, c callee, index int) ssa.Value {
	args := call.Common().Args
	if i := len(args) - c.signature.Params().Len() + index; i >= 0 && i < len(args) {
		return args[i]
	}
	return nil
}

// parameterIndex is the inverse of argument. It is negative if param is not one of fn's.
func parameterIndex(fn *ssa.Function, param *ssa.Parameter) int {
	return slices.Index(fn.Params, param) - (len(fn.Params) - fn.Signature.Params().Len())
}

// encloses says whether inner is outer, or a function literal inside it.
func encloses(outer, inner *ssa.Function) bool {
	for inner != nil && inner != outer {
		inner = inner.Parent()
	}
	return inner != nil
}
