package analyzer

import (
	"go/types"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// isListed says whether a slice or a map holds the attempt's code, as in
// slices.Contains(transient, status.Code(err)). It is unknown unless the package spells the codes out.
func (t *trace) isListed(collection ssa.Value, code value) value {
	if code.kind != statusCode {
		return value{}
	}
	var codes []int64
	for _, member := range t.membersOf(collection) {
		constant := t.read(nil, member)
		if constant.kind != number {
			return value{}
		}
		codes = append(codes, constant.n)
	}
	t.compared = append(t.compared, codes...)
	// What a field is given in this package is often only a default, so any failure may be listed there.
	from, _ := t.loadedFrom(collection)
	if len(codes) == 0 || (from.field != nil && !code.isHealthy()) {
		return value{}
	}
	return boolean(slices.Contains(codes, code.n))
}

// membersOf returns the elements of a slice, or the keys of a map less those that are set to false.
func (t *trace) membersOf(collection ssa.Value) []ssa.Value {
	members, _ := t.elements(collection, inPackage)
	for _, origin := range t.origins(collection, inPackage) {
		for _, use := range referrers(origin) {
			if update, ok := use.(*ssa.MapUpdate); ok && update.Map == origin && t.read(nil, update.Value) != boolean(false) {
				members = append(members, update.Key)
			}
		}
	}
	return members
}

// lookUp evaluates m[code], and records the second result of "_, ok := m[code]".
func (t *trace) lookUp(known state, v *ssa.Lookup) value {
	code := t.read(known, v.Index)
	listed := t.isListed(v.X, code)
	if listed.kind == unknown && code.isHealthy() && asksAboutFailure(t.nameOfValue(v.X)) {
		listed = boolean(false)
	}
	known.set(slot{register: v, index: 1}, listed)
	if listed == boolean(true) && !isBasic(v.Type(), types.IsBoolean) {
		return value{} // The map holds something else for the code, such as a delay.
	}
	return listed
}
