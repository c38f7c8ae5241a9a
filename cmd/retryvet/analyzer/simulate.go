package analyzer

import (
	"go/constant"
	"go/token"
	"go/types"
	"maps"
	"net/http"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// An outcome is one way for an attempt to end.
type outcome struct {
	code   int64 // The gRPC code of its error. It is 0 if there is no error.
	status int64 // The status of its HTTP response, if it has one.
	broken bool  // It opens a stream, which then fails with the code.
}

func (o outcome) ok() bool { return o.code == 0 && o.status < http.StatusBadRequest }

var succeeded = outcome{status: http.StatusOK}

// These are the gRPC codes that the checks try out.
const (
	codeUnknown           = 2
	codeDeadlineExceeded  = 4
	codeNotFound          = 5
	codeResourceExhausted = 8
	codeAborted           = 10
	codeInternal          = 13
	codeUnavailable       = 14
	codeUnauthenticated   = 16
)

// retriedCodes are the failures that people retry. NotFound and the like are missing on purpose: a
// loop that goes round only on those is waiting for something, or repairing it.
var retriedCodes = []outcome{
	{code: codeUnavailable}, {code: codeDeadlineExceeded}, {code: codeResourceExhausted},
	{code: codeAborted}, {code: codeInternal}, {code: codeUnknown},
}

// failuresOf lists the ways for the call to fail that a retry loop might look for.
func failuresOf(call *ssa.Call) []outcome {
	failures := slices.Clone(retriedCodes)
	for result := range call.Call.Signature().Results().Variables() {
		if isResponse(result.Type()) {
			for _, status := range []int64{
				http.StatusServiceUnavailable, http.StatusTooManyRequests, http.StatusInternalServerError,
				http.StatusBadGateway, http.StatusGatewayTimeout,
			} {
				failures = append(failures, outcome{status: status})
			}
		} else if isStream(result.Type()) {
			failures = append(failures, outcome{code: codeUnavailable, broken: true})
		}
	}
	return failures
}

func isStream(t types.Type) bool {
	method, _, _ := types.LookupFieldOrMethod(t, true, nil, "RecvMsg")
	return method != nil
}

// A slot names something whose value a trace can know: a register, one result of a call, or a place.
type slot struct {
	register ssa.Value
	index    int
	place    place
}

// A state holds what is known at one point in a function. An absent slot is unknown.
type state map[slot]value

func (s state) set(key slot, v value) {
	if v.kind == unknown {
		delete(s, key)
	} else {
		s[key] = v
	}
}

// An edge leads from one block to another. A trace keeps a state for each edge, not each block, so
// that it can decide the condition of "for err == nil" separately for the first turn and the later ones.
type edge struct{ from, to *ssa.BasicBlock }

// A trace answers the question "if this call ends that way, where can the function go next?". It
// follows both sides of a branch unless the outcome decides the condition, as it does for
// err != nil. Where paths join it keeps only what they agree on, so it always ends.
type trace struct {
	*attempts
	subject *ssa.Call
	outcome outcome
	own     ownErrors // The errors that the subject makes itself.
	region  region    // The trace does not leave these blocks. It is nil for the whole function.
	depth   int       // How many predicates deep this trace is.
	entries map[edge]state
	queue   []edge

	calls    map[ssa.CallInstruction]bool // The calls that are reached, which may include the subject again.
	returns  map[*ssa.Return][]value
	compared []int64  // The constants that the subject's status was compared with.
	made     []string // The sentinels and error types that are made on the way.
}

func (a *attempts) newTrace(o outcome) *trace {
	return &trace{
		attempts: a, outcome: o, entries: map[edge]state{},
		calls: map[ssa.CallInstruction]bool{}, returns: map[*ssa.Return][]value{},
	}
}

func (a *attempts) simulate(subject *ssa.Call, o outcome, within region) *trace {
	t := a.newTrace(o)
	what := a.ofCall(subject)
	t.subject, t.region, t.own = subject, within, what.Errors
	known := state{}
	t.setResults(known, subject, t.resultsOfAttempt(subject, what))
	block := subject.Block()
	t.run(block, slices.Index(block.Instrs, ssa.Instruction(subject))+1, known)
	return t
}

func (t *trace) run(block *ssa.BasicBlock, start int, known state) {
	t.walk(block, start, known)
	for ; len(t.queue) > 0; t.queue = t.queue[1:] {
		t.walk(t.queue[0].to, 0, maps.Clone(t.entries[t.queue[0]]))
	}
}

func (t *trace) walk(block *ssa.BasicBlock, start int, known state) {
	next := block.Succs
	for _, instr := range block.Instrs[start:] {
		switch instr := instr.(type) {
		case *ssa.Phi: // enter has set it.
		case *ssa.Go:
			t.calls[instr] = true
		case *ssa.Call:
			t.calls[instr] = true
			if instr == t.subject || neverReturns(staticCallee(instr).object) {
				return
			}
			t.setResults(known, instr, t.resultsOf(known, instr))
			t.forgetAssignedBy(known, instr)
		case *ssa.Store:
			if target, ok := t.placeOf(instr.Addr); ok {
				known.set(slot{place: target}, t.read(known, instr.Val))
			}
		case *ssa.If:
			if condition := t.read(known, instr.Cond); condition.kind == number {
				next = next[1-condition.n:][:1]
			}
		case *ssa.Return:
			results := t.readAll(known, instr.Results)
			for i, earlier := range t.returns[instr] {
				results[i] = meet(results[i], earlier)
			}
			t.returns[instr] = results
		case ssa.Value:
			if name := errorMadeBy(instr); name != "" {
				t.made = append(t.made, name)
			}
			known.set(slot{register: instr}, t.evaluate(known, instr))
		}
	}
	for _, successor := range next {
		if t.region == nil || t.region[successor] {
			t.enter(edge{block, successor}, known)
		}
	}
}

// enter follows one edge, and queues its target if that changes what is known there.
func (t *trace) enter(e edge, known state) {
	arriving := maps.Clone(known)
	for _, instr := range e.to.Instrs {
		phi, ok := instr.(*ssa.Phi)
		if !ok {
			break
		}
		arriving.set(slot{register: phi}, t.read(known, phi.Edges[slices.Index(e.to.Preds, e.from)]))
	}
	if before, visited := t.entries[e]; visited {
		agreed := state{}
		for _, side := range []state{before, arriving} {
			for key := range side {
				agreed.set(key, meet(before[key], arriving[key]))
			}
		}
		arriving = agreed
		if maps.Equal(arriving, before) {
			return
		}
	}
	t.entries[e] = arriving
	if len(t.queue) == 0 || !slices.Contains(t.queue[1:], e) {
		t.queue = append(t.queue, e)
	}
}

func (t *trace) setResults(known state, call *ssa.Call, results []value) {
	for i, result := range results {
		known.set(slot{register: call, index: i}, result)
	}
}

// forgetAssignedBy drops the variables that a closure, which the call runs or is given, may assign.
func (t *trace) forgetAssignedBy(known state, call *ssa.Call) {
	for _, v := range append([]ssa.Value{call.Call.Value}, call.Call.Args...) {
		if closure, ok := v.(*ssa.MakeClosure); ok {
			for _, binding := range closure.Bindings {
				target, _ := t.placeOf(binding)
				if slices.ContainsFunc(t.stores[target], func(store *ssa.Store) bool { return store.Parent() == closure.Fn }) {
					delete(known, slot{place: target})
				}
			}
		}
	}
}

func (t *trace) read(known state, v ssa.Value) value {
	literal, ok := v.(*ssa.Const)
	switch {
	case !ok:
		return known[slot{register: v}]
	case literal.IsNil():
		return value{kind: null}
	case literal.Value == nil:
	case literal.Value.Kind() == constant.Bool:
		return boolean(constant.BoolVal(literal.Value))
	case literal.Value.Kind() == constant.Int:
		if n, exact := constant.Int64Val(literal.Value); exact {
			return value{kind: number, n: n}
		}
	}
	return value{}
}

func (t *trace) readAll(known state, operands []ssa.Value) []value {
	values := make([]value, len(operands))
	for i, operand := range operands {
		values[i] = t.read(known, operand)
	}
	return values
}

// evaluate works out the value of any instruction but a call or a phi.
func (t *trace) evaluate(known state, v ssa.Value) value {
	switch v := v.(type) {
	case *ssa.Extract:
		if assertion, ok := v.Tuple.(*ssa.TypeAssert); ok && v.Index == 1 && t.cannotBe(t.read(known, assertion.X), assertion.AssertedType) {
			return boolean(false)
		}
		if _, ok := v.Tuple.(*ssa.Call); ok || v.Index == 1 {
			return known[slot{register: v.Tuple, index: v.Index}]
		}
	case *ssa.ChangeType:
		return t.read(known, v.X)
	case *ssa.ChangeInterface:
		return t.read(known, v.X)
	case *ssa.Convert:
		return t.read(known, v.X)
	case *ssa.MakeInterface:
		if isError(v.Type()) {
			return value{kind: otherError}
		}
	case *ssa.Lookup:
		return t.lookUp(known, v)
	case *ssa.BinOp:
		x, y := t.read(known, v.X), t.read(known, v.Y)
		if x.kind == statusCode && y.kind == number && (v.Op == token.EQL || v.Op == token.NEQ) {
			t.compared = append(t.compared, y.n)
		}
		return operate(v.Op, x, y)
	case *ssa.UnOp:
		if x := t.read(known, v.X); v.Op == token.NOT && x.kind == number {
			return boolean(x.n == 0)
		}
		return t.load(known, v)
	}
	return value{}
}

func (t *trace) load(known state, v *ssa.UnOp) value {
	from, ok := t.loadedFrom(v)
	if !ok {
		return value{}
	}
	if field, ok := v.X.(*ssa.FieldAddr); ok && from.field.Name() == "StatusCode" {
		if owner := t.read(known, field.X); owner.kind == response {
			return value{kind: statusCode, n: owner.n}
		}
	}
	if !t.outcome.ok() && isCodeInError(v) {
		return value{kind: failureCode}
	}
	if global := sentinelOf(v); global != nil {
		switch {
		case global.Name() == "EOF":
			return value{kind: endOfStream}
		case namesFinalError.MatchString(global.Name()), t.own.rulesOutFailure(global.String()) && isOnlyCompared(v):
			return value{kind: finalError}
		}
		return value{kind: otherError}
	}
	return known[slot{place: from}]
}

// result returns what all of the return statements that were reached agree on.
func (t *trace) result(index int) (agreed value) {
	first := true
	for _, results := range t.returns {
		if first {
			agreed, first = results[index], false
		}
		agreed = meet(agreed, results[index])
	}
	return agreed
}

func (t *trace) knownResults() (known []knownResult) {
	for i := range t.subject.Parent().Signature.Results().Len() {
		if result := t.result(i); result.isNumeric() {
			known = append(known, knownResult{i, result.n})
		}
	}
	return known
}

func neverReturns(fn *types.Func) bool {
	return isFunc(fn, "os", "Exit") || isFunc(fn, "log", "Fatal", "Fatalf", "Fatalln", "Panic", "Panicf", "Panicln")
}
