package analyzer

import (
	"cmp"
	"go/ast"
	"go/token"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// A region is a set of blocks.
type region map[*ssa.BasicBlock]bool

// A cycle is one way for a function to run the same code again.
type cycle struct {
	fn      *ssa.Function
	blocks  region    // It is nil if the cycle is the whole function.
	keyword token.Pos // Where its "for" is, if it has one.
	// carried holds the variables that pass from one turn to the next, each with its new values.
	carried map[ssa.Value][]ssa.Value
	// goesRound says whether a trace of the subject comes back for another turn.
	goesRound func(*trace) bool
}

func (c *cycle) contains(instr ssa.Instruction) bool {
	return c.blocks == nil || c.blocks[instr.Block()]
}

func (c *cycle) calls() []ssa.CallInstruction {
	return slices.DeleteFunc(callsIn(c.fn), func(call ssa.CallInstruction) bool { return !c.contains(call) })
}

// cyclesOf returns the loops of fn, innermost first, and then its recursion.
func (p *program) cyclesOf(fn *ssa.Function) []*cycle {
	cycles := loopsOf(fn)
	findKeywords(fn, cycles)
	if isRangeBody(fn) {
		return append(cycles, rangeCycle(fn))
	}
	for _, call := range callsIn(fn) {
		// A call through an interface is more likely to reach a wrapped value than the same one.
		if !call.Common().IsInvoke() && slices.ContainsFunc(p.callees(call), func(c callee) bool { return c.body == fn }) {
			cycles = append(cycles, recursion(fn, call))
		}
	}
	return cycles
}

// loopsOf finds each block that a later one jumps back to, and the blocks in between.
func loopsOf(fn *ssa.Function) (loops []*cycle) {
	for _, header := range fn.Blocks {
		queue := slices.DeleteFunc(slices.Clone(header.Preds), func(b *ssa.BasicBlock) bool { return !header.Dominates(b) })
		if len(queue) == 0 {
			continue
		}
		loop := &cycle{
			fn: fn, blocks: region{header: true}, carried: map[ssa.Value][]ssa.Value{},
			goesRound: func(t *trace) bool { return t.calls[t.subject] },
		}
		for ; len(queue) > 0; queue = queue[1:] {
			if !loop.blocks[queue[0]] {
				loop.blocks[queue[0]] = true
				queue = append(queue, queue[0].Preds...)
			}
		}
		for _, instr := range header.Instrs {
			if phi, ok := instr.(*ssa.Phi); ok {
				for i, edge := range phi.Edges {
					if loop.blocks[header.Preds[i]] {
						loop.carried[phi] = append(loop.carried[phi], edge)
					}
				}
			}
		}
		loops = append(loops, loop)
	}
	slices.SortStableFunc(loops, func(a, b *cycle) int { return cmp.Compare(len(a.blocks), len(b.blocks)) })
	return loops
}

// findKeywords matches loops, innermost first, to their for statements, which SSA does not record.
// Each takes the innermost statement that holds all of its calls and is not yet taken.
func findKeywords(fn *ssa.Function, loops []*cycle) {
	if len(loops) == 0 || fn.Syntax() == nil {
		return
	}
	var statements []ast.Node
	for node := range ast.Preorder(fn.Syntax()) {
		switch node.(type) {
		case *ast.ForStmt, *ast.RangeStmt:
			statements = append(statements, node)
		}
	}
	slices.Reverse(statements) // Now an inner statement comes before those around it.
	for _, loop := range loops {
		calls := slices.DeleteFunc(loop.calls(), func(call ssa.CallInstruction) bool { return !call.Pos().IsValid() })
		i := slices.IndexFunc(statements, func(s ast.Node) bool {
			return !slices.ContainsFunc(calls, func(call ssa.CallInstruction) bool { return call.Pos() < s.Pos() || call.Pos() >= s.End() })
		})
		if i >= 0 && len(calls) > 0 {
			loop.keyword = statements[i].Pos()
			statements = slices.Delete(statements, i, i+1)
		}
	}
}

// isRangeBody says whether fn is the body of a range over an iterator. SSA turns that into a
// function, which takes the loop's variables and returns true to continue.
func isRangeBody(fn *ssa.Function) bool { return fn.Synthetic == "range-over-func yield" }

func rangeCycle(body *ssa.Function) *cycle {
	loop := &cycle{fn: body, keyword: body.Syntax().Pos(), carried: map[ssa.Value][]ssa.Value{}, goesRound: func(t *trace) bool {
		for _, results := range t.returns {
			if results[0] != boolean(false) {
				return true
			}
		}
		return false
	}}
	for _, param := range body.Params {
		loop.carried[param] = []ssa.Value{nil} // The iterator makes the next value, out of sight.
	}
	return loop
}

func recursion(fn *ssa.Function, again ssa.CallInstruction) *cycle {
	loop := &cycle{fn: fn, carried: map[ssa.Value][]ssa.Value{}, goesRound: func(t *trace) bool { return t.calls[again] }}
	args := again.Common().Args
	for i, param := range fn.Params {
		if j := len(args) - len(fn.Params) + i; j >= 0 && args[j] != param {
			loop.carried[param] = []ssa.Value{args[j]}
		}
	}
	return loop
}
