package analyzer

import (
	"go/ast"
	"go/token"
	"go/types"
	"slices"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/ssa"
)

// A program is one package in SSA form, with the indexes that the checks share. In that form a for
// statement, a range and a goto are all the same thing, a cycle of blocks.
type program struct {
	pass            *analysis.Pass
	functions       []*ssa.Function // Those outside tests, with their function literals.
	syntax          map[token.Pos]*ast.CallExpr
	closures        map[*ssa.Function]*ssa.MakeClosure
	stores          map[place][]*ssa.Store
	shared          map[place]bool // The variables whose address is handed to other code.
	implementations implementations
}

// newProgram returns nil for a package that can neither make a remote call nor retry one.
func newProgram(pass *analysis.Pass) *program {
	if !mayMatter(pass) {
		return nil
	}
	whole := ssa.NewProgram(pass.Fset, 0)
	for _, imported := range pass.Pkg.Imports() {
		whole.CreatePackage(imported, nil, nil, true)
	}
	pkg := whole.CreatePackage(pass.Pkg, withoutTestBodies(pass), pass.TypesInfo, false)
	pkg.Build()

	p := &program{
		pass: pass, syntax: map[token.Pos]*ast.CallExpr{}, closures: map[*ssa.Function]*ssa.MakeClosure{},
		stores: map[place][]*ssa.Store{}, shared: map[place]bool{}, implementations: implementations{},
	}
	p.add(pkg.Func("init")) // It holds the initializers of the package's variables.
	for _, file := range sourceFiles(pass) {
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.CallExpr:
				p.syntax[node.Lparen] = node
			case *ast.ValueSpec:
				p.implementations.addDeclared(pass, node)
			case *ast.FuncDecl:
				if fn, ok := pass.TypesInfo.Defs[node.Name].(*types.Func); ok {
					p.add(whole.FuncValue(fn))
				}
			}
		}
	}
	return p
}

// mayMatter is a cheap test that spares most of a program's dependencies the cost of SSA. A package
// matters if it uses contexts, HTTP or gRPC, calls a function that a fact describes, or takes a
// function that can fail.
func mayMatter(pass *analysis.Pass) bool {
	for _, imported := range pass.Pkg.Imports() {
		if path := imported.Path(); path == "context" || path == httpPath || path == grpcPath || libraryOf(path) != "" {
			return true
		}
	}
	for _, obj := range pass.TypesInfo.Uses {
		switch obj := obj.(type) {
		case *types.Var:
			if obj.Kind() == types.ParamVar && isOperation(obj.Type()) {
				return true
			}
		case *types.Func:
			fn := obj.Origin()
			if protocolOf(fn, fn.Signature()) != "" || pass.ImportObjectFact(fn, new(attemptFact)) || pass.ImportObjectFact(fn, new(contextFact)) {
				return true
			}
		}
	}
	return false
}

// withoutTestBodies returns the package's files, with the functions of its tests reduced to their
// declarations. Tests are often the larger half of a package, and the checks never look at them.
func withoutTestBodies(pass *analysis.Pass) []*ast.File {
	files := slices.Clone(pass.Files)
	for i, file := range files {
		if !isTest(pass.Fset, file.Pos()) {
			continue
		}
		files[i] = new(*file)
		files[i].Decls = slices.Clone(file.Decls)
		for j, decl := range file.Decls {
			if fn, ok := decl.(*ast.FuncDecl); ok {
				fn = new(*fn)
				fn.Body = nil
				files[i].Decls[j] = fn
			}
		}
	}
	return files
}

func (p *program) add(fn *ssa.Function) {
	if fn == nil || fn.Blocks == nil || isTest(p.pass.Fset, fn.Pos()) {
		return
	}
	p.functions = append(p.functions, fn)
	for _, block := range fn.Blocks {
		for _, instr := range block.Instrs {
			switch instr := instr.(type) {
			case *ssa.MakeClosure:
				if literal, ok := instr.Fn.(*ssa.Function); ok {
					p.closures[literal] = instr
				}
			case *ssa.MakeInterface:
				p.implementations.add(p.pass.Pkg, instr.X.Type(), instr.Type())
			case *ssa.Store:
				if target, ok := p.placeOf(instr.Addr); ok && !isTest(p.pass.Fset, instr.Pos()) {
					p.stores[target] = append(p.stores[target], instr)
				}
				p.share(instr.Val)
			case ssa.CallInstruction:
				p.share(instr.Common().Args...)
			}
		}
	}
	for _, literal := range fn.AnonFuncs {
		p.add(literal)
	}
}

func (p *program) share(values ...ssa.Value) {
	for _, v := range values {
		if address, ok := p.placeOf(v); ok {
			p.shared[address] = true
		}
	}
}

// callsIn returns the calls that fn itself makes, including those of go and defer statements.
func callsIn(fn *ssa.Function) (calls []ssa.CallInstruction) {
	for _, block := range fn.Blocks {
		for _, instr := range block.Instrs {
			if call, ok := instr.(ssa.CallInstruction); ok {
				calls = append(calls, call)
			}
		}
	}
	return calls
}

// position returns where a finding about the call belongs: at the name of the function. In a chain
// of calls that spans lines, that is the line on which the user would put an ignore directive.
func (p *program) position(call ssa.CallInstruction) token.Pos {
	expr := p.syntax[call.Common().Pos()]
	if expr == nil {
		return call.Pos()
	}
	if selector, ok := expr.Fun.(*ast.SelectorExpr); ok {
		return selector.Sel.Pos()
	}
	return expr.Pos()
}

// describe names the called function briefly, as the source does.
func (p *program) describe(call ssa.CallInstruction) string {
	if expr := p.syntax[call.Common().Pos()]; expr != nil {
		switch fun := ast.Unparen(expr.Fun).(type) {
		case *ast.FuncLit:
		case *ast.SelectorExpr:
			if x, ok := fun.X.(*ast.Ident); ok {
				return x.Name + "." + fun.Sel.Name
			}
			return fun.Sel.Name
		default:
			return types.ExprString(fun)
		}
	}
	return "this function"
}

// export records a fact about fn, and the interface methods that stand for it, if another package can call it.
func (p *program) export(fn *ssa.Function, fact analysis.Fact) {
	if obj, ok := fn.Object().(*types.Func); ok && obj.Exported() {
		for _, name := range append(p.implementations.by(obj), obj) {
			p.pass.ExportObjectFact(name, fact)
		}
	}
}

// A memo computes a summary once for each function. While a recursive function's summary is being
// computed, its inner calls see the zero value, which always means that nothing is known.
type memo[T any] map[*ssa.Function]T

func (m memo[T]) get(fn *ssa.Function, compute func(*ssa.Function) T) T {
	summary, ok := m[fn]
	if !ok {
		m[fn] = summary
		summary = compute(fn)
		m[fn] = summary
	}
	return summary
}
