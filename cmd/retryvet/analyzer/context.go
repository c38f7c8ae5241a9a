package analyzer

import (
	"fmt"
	"go/types"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/tools/go/ssa"
)

// A contextFact says where the contexts of a function's remote calls come from. An *http.Request
// counts as a context throughout, since it carries one.
type contextFact struct {
	Sends  []sentArgument
	Loses  loss
	Fresh  bool  // Its first result is a fresh context.
	Passes []int // The indexes of the arguments that its first result descends from.
	Starts bool  // It runs a function argument in the background.
}

func (*contextFact) AFact() {}

// A loss is a remote call that is made with a fresh context, whatever its callers pass. The zero value means none.
type loss struct {
	Protocol protocol
	Where    string // The file and line, if that is inside a helper.
	Endless  bool   // It is in a loop that waits, so under a go statement it is a background worker.
}

// A sentArgument is one that becomes the context of a remote call.
type sentArgument struct {
	Index    int
	Protocol protocol
}

// A function that is passed to one of these runs once for the process, or later for some other cause.
var namesCallback = regexp.MustCompile(`^(On|Add|Register|Set|Subscribe|Schedule|Handle|AfterFunc|Once|New)([A-Z]|$)`)

type contexts struct {
	*program
	report    *reporter
	services  []*types.Interface
	summaries memo[contextFact]
}

func checkContexts(p *program, report *reporter) {
	x := &contexts{program: p, report: report, services: grpcServices(p.pass.Pkg), summaries: memo[contextFact]{}}
	// What a dependency does inside is not the user's to change, and is often deliberate, as when it renews a token.
	dependency := p.pass.Module != nil && p.pass.Module.Version != ""
	for _, fn := range p.functions {
		fact := x.summaries.get(fn, x.summarize)
		if dependency {
			fact.Loses = loss{}
		}
		if len(fact.Sends) > 0 || len(fact.Passes) > 0 || fact.Loses != (loss{}) || fact.Fresh || fact.Starts {
			p.export(fn, &fact)
		}
	}
}

// summarize also reports the lost contexts, if fn is a handler.
func (x *contexts) summarize(fn *ssa.Function) (fact contextFact) {
	ownContext := requestContextOf(fn, x.services)
	x.visit(fn, inline, map[*ssa.Function]bool{}, func(call ssa.CallInstruction, when timing) {
		fact.Starts = fact.Starts || (when == started && x.runsArgumentOf(fn, call) && !joins(fn))
		if ownContext != "" && x.dropsContext(call) {
			x.report.add(contextCheck, x.position(call), "%s runs the handler with a context that does not descend from the request's, "+
				"so the retry signals are lost; pass %s", x.describe(call), ownContext)
		}
		lost, sent := x.uses(call)
		for _, s := range sent {
			from := x.lineageOf(map[ssa.Value]bool{}, s.context)
			for _, index := range indexesOf(fn, from.parameters) {
				if arg := (sentArgument{index, s.protocol}); !slices.Contains(fact.Sends, arg) {
					fact.Sends = append(fact.Sends, arg)
				}
			}
			if from.isLost() {
				lost = loss{Protocol: s.protocol}
			}
		}
		if lost.Protocol == "" || x.report.excused(x.position(call)) {
			return
		}
		lost.Endless = lost.Endless || slices.ContainsFunc(loopsOf(call.Parent()), func(loop *cycle) bool { return loop.contains(call) && waits(loop) })
		switch {
		case when == started && lost.Endless:
		case ownContext != "":
			x.reportLoss(call, lost, ownContext)
		case when == inline && (fact.Loses.Protocol == "" || fact.Loses.Endless):
			// What a helper starts or defers is usually a worker or a clean-up, and is detached on purpose.
			if at := x.pass.Fset.Position(x.position(call)); lost.Where == "" {
				lost.Where = fmt.Sprintf("%s line %d", filepath.Base(at.Filename), at.Line)
			}
			fact.Loses = lost
		}
	})
	if results := fn.Signature.Results(); results.Len() > 0 && carriesContext(results.At(0).Type()) {
		from := x.lineageOf(map[ssa.Value]bool{}, returned(fn, 0)...)
		fact.Fresh = from.isLost()
		if !from.unknown {
			fact.Passes = indexesOf(fn, from.parameters)
		}
	}
	return fact
}

// dropsContext recognizes an interceptor's handler(context.Background(), req), which cuts off all of the handler's calls.
func (x *contexts) dropsContext(call ssa.CallInstruction) bool {
	common := call.Common()
	return isType(common.Value.Type(), grpcPath, "UnaryHandler") && !common.IsInvoke() &&
		x.lineageOf(map[ssa.Value]bool{}, common.Args[0]).isLost()
}

func (x *contexts) reportLoss(call ssa.CallInstruction, lost loss, ownContext string) {
	what, advice := aCall(lost.Protocol), ownContext
	if lost.Where != "" {
		what += " (in " + lost.Where + ")"
	}
	if lost.Protocol == httpProtocol {
		advice += " to http.NewRequestWithContext"
	}
	x.report.add(contextCheck, x.position(call), "%s makes %s that does not descend from the handler's context, so the retry signals are lost; "+
		"pass %s, through context.WithoutCancel if the call must outlive the request", x.describe(call), what, advice)
}

func indexesOf(fn *ssa.Function, params []*ssa.Parameter) (indexes []int) {
	for _, param := range params {
		if index := parameterIndex(fn, param); index >= 0 && !slices.Contains(indexes, index) {
			indexes = append(indexes, index)
		}
	}
	return indexes
}

func carriesContext(t types.Type) bool { return isContext(t) || isRequest(t) }

// A timing says when a call runs, relative to the function around it.
type timing int

const (
	inline   timing = iota
	deferred        // It is under a defer statement.
	started         // It is under a go statement, or a function that stands for one.
)

// visit yields the calls of fn, and of the function literals that it runs.
func (x *contexts) visit(fn *ssa.Function, outer timing, seen map[*ssa.Function]bool, yield func(ssa.CallInstruction, timing)) {
	seen[fn] = true
	for _, call := range callsIn(fn) {
		when := outer
		switch call.(type) {
		case *ssa.Go:
			when = started
		case *ssa.Defer:
			when = max(when, deferred)
		}
		if x.starts(call) {
			when = started
		}
		yield(call, when)
		for _, c := range append(x.callees(call), x.callbacks(call)...) {
			if c.body != nil && !seen[c.body] && seen[c.body.Parent()] && requestContextOf(c.body, x.services) == "" {
				x.visit(c.body, when, seen, yield)
			}
		}
	}
}

// callbacks returns the functions that the call is given, and probably runs on behalf of its caller.
func (x *contexts) callbacks(call ssa.CallInstruction) (found []callee) {
	c := staticCallee(call)
	if _, builtin := call.Common().Value.(*ssa.Builtin); builtin || namesCallback.MatchString(c.name()) ||
		(strings.HasPrefix(c.name(), "With") && !lendsResource(c)) || // It makes an option.
		isFunc(c.object, "sync", "Do") || pathOf(c.object) == "golang.org/x/sync/singleflight" {
		return nil
	}
	for _, arg := range call.Common().Args {
		found = append(found, x.functionsIn(arg)...)
	}
	return found
}

func (x *contexts) factOf(c callee) (fact contextFact) {
	switch {
	case c.body != nil:
		return x.summaries.get(c.body, x.summarize)
	case protocolOf(c.object, c.signature) == "":
		if c.object != nil {
			x.pass.ImportObjectFact(c.object, &fact)
		}
	case sendsWithoutContext(c.object, c.signature):
		fact.Loses.Protocol = httpProtocol
	default:
		fact.Sends = []sentArgument{{0, protocolOf(c.object, c.signature)}}
	}
	return fact
}

// A sentContext is a value that becomes the context of a remote call.
type sentContext struct {
	context  ssa.Value
	protocol protocol
}

// uses says whether the call loses the context whatever it is given, and which of its arguments it sends.
func (x *contexts) uses(call ssa.CallInstruction) (lost loss, sent []sentContext) {
	loses := func(c callee, fact contextFact) {
		if fact.Loses != (loss{}) && (c.body == nil || c.body.Parent() == nil) { // visit goes into function literals.
			lost = fact.Loses
		}
	}
	for _, c := range x.callees(call) {
		fact := x.factOf(c)
		loses(c, fact)
		for _, arg := range fact.Sends {
			sent = append(sent, sentContext{argument(call, c, arg.Index), arg.Protocol})
		}
	}
	for _, c := range x.callbacks(call) {
		fact := x.factOf(c)
		loses(c, fact)
		// As in policy.Do(ctx, p, func(ctx context.Context) error {...}), which hands its context on.
		if given := only(call.Common().Args, isContext); given != nil && len(fact.Sends) > 0 {
			sent = append(sent, sentContext{given, fact.Sends[0].Protocol})
		}
	}
	return lost, sent
}

// only returns the value whose type is wanted, or nil unless there is exactly one.
func only(values []ssa.Value, wanted func(types.Type) bool) ssa.Value {
	values = slices.DeleteFunc(slices.Clone(values), func(v ssa.Value) bool { return !wanted(v.Type()) })
	if len(values) != 1 {
		return nil
	}
	return values[0]
}
