package analyzer

import (
	"go/token"
	"regexp"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// A pool hands its work to a goroutine through a queue, where the checks cannot follow, so they go by its name.
var namesGo = regexp.MustCompile(`^(Try|Safe)?Go([A-Z]|$)`)

// starts says whether the call stands for a go statement: it runs a function argument in the
// background, and its caller does not wait for that as the user of an errgroup does.
func (x *contexts) starts(call ssa.CallInstruction) bool {
	return len(x.callbacks(call)) > 0 &&
		slices.ContainsFunc(x.callees(call), func(c callee) bool { return namesGo.MatchString(c.name()) || x.factOf(c).Starts }) &&
		!joins(call.Parent())
}

// runsArgumentOf says whether the call runs one of fn's function parameters, or hands it on to be run.
func (x *contexts) runsArgumentOf(fn *ssa.Function, call ssa.CallInstruction) bool {
	return slices.ContainsFunc(append(x.callees(call), x.callbacks(call)...), func(c callee) bool {
		return c.parameter != nil && c.parameter.Parent() == fn
	})
}

// joins says whether fn may wait for the goroutines that it starts, by a Wait or on a channel.
func joins(fn *ssa.Function) bool {
	for _, block := range fn.Blocks {
		for _, instr := range block.Instrs {
			if call, ok := instr.(ssa.CallInstruction); receives(instr) || (ok && staticCallee(call).name() == "Wait") {
				return true
			}
		}
	}
	return false
}

// waits says whether a loop sleeps or reads a channel, as a background worker does and a batch does not.
func waits(loop *cycle) bool {
	for block := range loop.blocks {
		for _, instr := range block.Instrs {
			if call, ok := instr.(*ssa.Call); receives(instr) || (ok && isFunc(staticCallee(call).object, "time", "Sleep")) {
				return true
			}
		}
	}
	return false
}

func receives(instr ssa.Instruction) bool {
	if operation, ok := instr.(*ssa.UnOp); ok {
		return operation.Op == token.ARROW
	}
	_, ok := instr.(*ssa.Select)
	return ok
}
