package analyzer

import (
	"go/types"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// This file recognizes the ways for a cycle to reach its next item without a loop variable that holds it.

// filledBy returns the variables whose addresses an iterator is given, as in rows.Scan(&url).
func (p *program) filledBy(step *ssa.Call) (variables []ssa.Value) {
	for _, arg := range step.Call.Args {
		values, _ := p.elements(arg, inFunction)
		for _, v := range append(values, arg) {
			for _, origin := range p.origins(v, inFunction) {
				if _, ok := p.placeOf(origin); ok {
					variables = append(variables, origin)
				}
			}
		}
	}
	return variables
}

// isCursor says whether v reads a field or a captured variable that the cycle moves forward, itself
// or in a function that it calls. Both p.i++ and p.url = p.urls[p.i] move a cursor.
func (p *program) isCursor(loop *cycle, v ssa.Value) bool {
	from, ok := p.loadedFrom(v)
	if !ok || namesAttempt.MatchString(p.nameOfValue(v)) {
		return false
	}
	return slices.ContainsFunc(p.stores[from], func(store *ssa.Store) bool {
		return isStep(store.Val) && (loop.blocks[store.Block()] || slices.ContainsFunc(loop.calls(), func(call ssa.CallInstruction) bool {
			return staticCallee(call).body == store.Parent()
		}))
	})
}

// isStep recognizes a sum of integers, and an element of a list whose index is not a constant.
func isStep(v ssa.Value) bool {
	switch v := v.(type) {
	case *ssa.BinOp:
		return isBasic(v.Type(), types.IsInteger)
	case *ssa.UnOp:
		if element, ok := v.X.(*ssa.IndexAddr); ok {
			_, fixed := element.Index.(*ssa.Const)
			return !fixed
		}
	}
	return false
}

// isChosenByTurn recognizes a fallback, as in "if second { id = backupID }", where second differs from
// one turn to the next. Every choice must exist beforehand, because a connection or a token that is
// made anew for the later turns still serves the same request.
func (p *program) isChosenByTurn(loop *cycle, choice *ssa.Phi) bool {
	fork := choice.Block().Idom()
	if fork == nil {
		return false
	}
	branch, ok := fork.Instrs[len(fork.Instrs)-1].(*ssa.If)
	if !ok || !loop.contains(branch) {
		return false
	}
	tested := []ssa.Value{branch.Cond}
	if comparison, ok := branch.Cond.(*ssa.BinOp); ok {
		tested = []ssa.Value{comparison.X, comparison.Y}
	}
	return slices.ContainsFunc(tested, func(v ssa.Value) bool { return loop.carried[v] != nil }) &&
		!slices.ContainsFunc(choice.Edges, func(v ssa.Value) bool {
			switch v.(type) {
			case *ssa.Const, *ssa.Parameter:
				return false
			}
			_, stored := p.loadedFrom(v)
			return !stored
		})
}
