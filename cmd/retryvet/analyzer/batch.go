package analyzer

import (
	"go/token"
	"go/types"
	"regexp"
	"slices"

	"golang.org/x/tools/go/ssa"
)

var (
	namesAttempt  = regexp.MustCompile(`(?i)attempt|retr[yi]|^(num)?tr(y|ies)|backoff|delay`)
	namesIterator = regexp.MustCompile(`^(Next|Scan|Pop|Dequeue|Take|Recv|ReadLine|ReadString)`)
)

// movesOn says whether each turn of the cycle makes a different call, for the next item or to the
// next endpoint. Such a loop may well stop at its first success, but it does not repeat anything.
func (p *program) movesOn(loop *cycle, call *ssa.Call, what attempt) bool {
	changing := map[ssa.Value]bool{}
	for variable, next := range loop.carried {
		if !p.advances(loop, variable, next) {
			continue
		}
		changing[variable] = true
		if _, ok := variable.(*ssa.Parameter); ok && isItem(variable.Type()) && len(referrers(variable)) > 0 {
			return true
		}
	}
	for _, block := range call.Parent().Blocks {
		for _, instr := range block.Instrs {
			v, ok := instr.(ssa.Value)
			if !ok || !loop.contains(instr) || !p.takesNext(loop, v, changing) {
				continue
			}
			// An item that is taken before the call counts even if the call does not mention it, since
			// a statement such as client.SetEndpoint(item) may have passed it on.
			if block.Dominates(call.Block()) && yieldsItem(v) {
				return true
			}
			changing[v] = true
			if step, ok := v.(*ssa.Call); ok {
				changing[receiverOf(step)] = true // As in: for rows.Next() { send(rows.Value()) }.
				for _, variable := range p.filledBy(step) {
					changing[variable] = true
				}
			}
		}
	}
	c := staticCallee(call)
	inputs := []ssa.Value{call.Call.Value}
	for i, arg := range call.Call.Args {
		if !p.isAttemptNumber(call, c, i, what.Logs) {
			inputs = append(inputs, arg)
		}
	}
	return slices.ContainsFunc(inputs, func(v ssa.Value) bool { return p.dependsOn(loop, v, changing) })
}

// advances says whether a variable steps through something, as i++ and node = node.Next do. A
// connection that is dialled again, or a token that is renewed, does not come from its old value.
func (p *program) advances(loop *cycle, variable ssa.Value, next []ssa.Value) bool {
	name := variable.Name()
	if phi, ok := variable.(*ssa.Phi); ok {
		name = phi.Comment
	}
	if namesAttempt.MatchString(name) || isBookkeeping(variable.Type()) {
		return false
	}
	return slices.ContainsFunc(next, func(v ssa.Value) bool {
		return v == nil || slices.ContainsFunc(p.origins(v, inFunction), func(origin ssa.Value) bool {
			_, param := variable.(*ssa.Parameter)
			return origin != variable && (param || p.dependsOn(loop, origin, map[ssa.Value]bool{variable: true}))
		})
	})
}

// takesNext says whether v takes something new out of a collection, a channel or an iterator on each turn.
func (p *program) takesNext(loop *cycle, v ssa.Value, changing map[ssa.Value]bool) bool {
	switch v := v.(type) {
	case *ssa.IndexAddr:
		return p.dependsOn(loop, v.X, changing) || p.varies(loop, v.Index)
	case *ssa.Index:
		return p.varies(loop, v.Index)
	case *ssa.Next:
		iterator, ok := v.Iter.(*ssa.Range)
		return ok && !loop.contains(iterator)
	case *ssa.UnOp:
		if v.Op == token.ARROW {
			return true
		}
		return p.isCursor(loop, v)
	case *ssa.Phi:
		return p.isChosenByTurn(loop, v)
	case *ssa.Select:
		return true
	case *ssa.Call:
		return receiverOf(v) != nil && namesIterator.MatchString(staticCallee(v).name())
	}
	return false
}

// varies says whether an index depends on any variable of the loop. Here even the attempt's number
// counts, since endpoints[attempt] is a different endpoint each time. So does a random number.
func (p *program) varies(loop *cycle, index ssa.Value) bool {
	variables := map[ssa.Value]bool{}
	for _, call := range loop.calls() {
		if path := pathOf(staticCallee(call).object); within(path, "math/rand") || path == "crypto/rand" {
			variables[call.Value()] = true
		}
	}
	for variable := range loop.carried {
		variables[variable] = true
	}
	return p.dependsOn(loop, index, variables)
}

// yieldsItem says whether the code uses a piece of work that v has taken, and not only a tick or a delay.
func yieldsItem(v ssa.Value) bool {
	switch v := v.(type) {
	case *ssa.Call, *ssa.Phi:
		return false
	case *ssa.UnOp:
		if v.Op != token.ARROW {
			return false
		}
	case *ssa.IndexAddr:
		pointer, ok := v.Type().Underlying().(*types.Pointer)
		return ok && isItem(pointer.Elem()) && slices.ContainsFunc(referrers(v), func(use ssa.Instruction) bool {
			_, written := use.(*ssa.Store)
			return !written
		})
	}
	if _, tuple := v.Type().(*types.Tuple); !tuple {
		return isItem(v.Type()) && len(referrers(v)) > 0
	}
	return slices.ContainsFunc(referrers(v), func(use ssa.Instruction) bool {
		part, ok := use.(*ssa.Extract)
		return ok && yieldsItem(part)
	})
}

func isItem(t types.Type) bool { return !isBookkeeping(t) && !isBasic(t, types.IsNumeric) }

// isBookkeeping recognizes the types that change from one attempt to the next without changing what is asked.
func isBookkeeping(t types.Type) bool {
	if fields, ok := t.Underlying().(*types.Struct); ok && fields.NumFields() == 0 {
		return true
	}
	name := nameOf(t)
	return isError(t) || isContext(t) || isBasic(t, types.IsBoolean) || isType(t, "time", "Duration", "Time") ||
		isType(t, grpcPath, "CallOption") || (name != nil && namesAttempt.MatchString(name.Name()))
}

// isAttemptNumber says whether the source, or the callee's signature, calls an argument the number of the attempt,
// or whether it is one of those that the callee only logs.
func (p *program) isAttemptNumber(call *ssa.Call, c callee, arg int, logged []int) bool {
	params := c.signature.Params()
	index := arg - (len(call.Call.Args) - params.Len())
	if index < 0 {
		return false
	}
	if slices.Contains(logged, index) {
		return true
	}
	expr := p.syntax[call.Pos()]
	return namesAttempt.MatchString(params.At(index).Name()) || (isBasic(params.At(index).Type(), types.IsInteger) &&
		expr != nil && index < len(expr.Args) && namesAttempt.MatchString(types.ExprString(expr.Args[index])))
}

// dependsOn says whether v is computed, within the cycle, from one of the sources.
func (p *program) dependsOn(loop *cycle, v ssa.Value, sources map[ssa.Value]bool) bool {
	seen := map[ssa.Value]bool{}
	for queue := []ssa.Value{v}; len(queue) > 0; queue = queue[1:] {
		v := queue[0]
		if v == nil || seen[v] || isBookkeeping(v.Type()) {
			continue
		}
		if sources[v] {
			return true
		}
		seen[v] = true
		queue = append(queue, p.assignedWithin(loop, v)...)
		if instr, ok := v.(ssa.Instruction); ok && loop.contains(instr) {
			for _, operand := range instr.Operands(nil) {
				queue = append(queue, *operand)
			}
		}
	}
	return false
}

// assignedWithin returns what the cycle stores in the variable v, or in the fields and elements of v.
func (p *program) assignedWithin(loop *cycle, v ssa.Value) (values []ssa.Value) {
	for _, use := range referrers(v) {
		switch use := use.(type) {
		case *ssa.Store:
			if use.Addr == v && loop.contains(use) {
				values = append(values, use.Val)
			}
		case *ssa.IndexAddr:
			values = append(values, p.assignedWithin(loop, use)...)
		case *ssa.FieldAddr:
			if target, ok := p.placeOf(use); ok && !namesAttempt.MatchString(target.field.Name()) {
				values = append(values, p.assignedWithin(loop, use)...)
			}
		}
	}
	return values
}

// receiverOf returns the receiver of a call of a method, or nil.
func receiverOf(call *ssa.Call) ssa.Value {
	if call.Call.IsInvoke() {
		return call.Call.Value
	}
	if call.Call.Signature().Recv() != nil {
		return call.Call.Args[0]
	}
	return nil
}
