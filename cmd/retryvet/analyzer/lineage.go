package analyzer

import (
	"go/token"
	"maps"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// A lineage says what a context descends from. A fresh one descends from Background or TODO.
type lineage struct {
	fresh, unknown bool
	parameters     []*ssa.Parameter
}

// isLost says whether the context is fresh on every path. So a default for a nil context is not lost.
func (l lineage) isLost() bool { return l.fresh && !l.unknown && len(l.parameters) == 0 }

// lineageOf returns the lineage of a context that may be any of the values. A nil one is unknown.
func (x *contexts) lineageOf(seen map[ssa.Value]bool, values ...ssa.Value) (total lineage) {
	for _, v := range values {
		if v == nil {
			total.unknown = true
			continue
		}
		for _, origin := range x.origins(v, inFunction) {
			if !seen[origin] {
				seen[origin] = true
				from := x.lineageOfOrigin(origin, seen)
				total = lineage{total.fresh || from.fresh, total.unknown || from.unknown, append(total.parameters, from.parameters...)}
			}
		}
	}
	return total
}

func (x *contexts) lineageOfOrigin(v ssa.Value, seen map[ssa.Value]bool) lineage {
	if isOverwritten(v) {
		return lineage{unknown: true}
	}
	switch v := v.(type) {
	case *ssa.Const: // It is the nil that goes with an error.
		return lineage{}
	case *ssa.Parameter:
		return lineage{parameters: []*ssa.Parameter{v}}
	case *ssa.Alloc:
		return lineage{fresh: isRequest(v.Type()), unknown: !isRequest(v.Type())}
	}
	if x.isFreshGlobal(v, seen) {
		return lineage{fresh: true}
	}
	call, index := resultOf(v)
	if call == nil {
		return lineage{unknown: true}
	}
	c := staticCallee(call)
	fact := x.factOf(c)
	switch {
	case isFunc(c.object, "context", "Background", "TODO"), isFunc(c.object, httpPath, "NewRequest"), index == 0 && fact.Fresh:
		return lineage{fresh: true}
	case index == 0 && len(fact.Passes) > 0:
		var parents []ssa.Value
		for _, i := range fact.Passes {
			parents = append(parents, argument(call, c, i))
		}
		return x.lineageOf(seen, parents...)
	case isFunc(c.object, httpPath, "NewRequestWithContext", "WithContext", "Clone"):
		return x.lineageOf(seen, only(call.Call.Args, isContext))
	case isContext(v.Type()) && c.body == nil: // It is context.WithTimeout, a tracer's Start, r.Context or the like.
		return x.lineageOf(seen, only(call.Call.Args, carriesContext))
	}
	return lineage{unknown: true}
}

// isFreshGlobal says whether v reads a package variable that is only ever given a fresh context. An
// exported variable does not count, since another package may assign it.
func (x *contexts) isFreshGlobal(v ssa.Value, seen map[ssa.Value]bool) bool {
	from, _ := x.loadedFrom(v)
	global, ok := from.variable.(*ssa.Global)
	if !ok || token.IsExported(global.Name()) || x.shared[from] || !isContext(v.Type()) {
		return false
	}
	var values []ssa.Value
	for _, store := range x.stores[from] {
		values = append(values, store.Val)
	}
	return x.lineageOf(maps.Clone(seen), values...).isLost()
}

// isOverwritten recognizes *req = *req.WithContext(ctx), which changes a request's context in place.
func isOverwritten(v ssa.Value) bool {
	return slices.ContainsFunc(referrers(v), func(use ssa.Instruction) bool {
		store, ok := use.(*ssa.Store)
		return ok && store.Addr == v
	})
}
