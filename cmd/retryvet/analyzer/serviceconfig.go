package analyzer

import (
	"go/ast"
	"go/constant"
	"go/token"
	"go/types"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/types/typeutil"
)

// A configFact says that a variable holds, or a function returns, a service config with a retryPolicy.
type configFact struct{}

func (*configFact) AFact() {}

// grpc-go reads the key in any case. It is not quoted where it is the key of a map that becomes JSON.
var retryPolicyKey = regexp.MustCompile(`(?i)"retryPolicy"\s*:\s*([^n\s]|$)|^retryPolicy$`)

// configs traces the text of service configs. It works on the syntax, since a config is often in a
// package of constants, for which building SSA would be a waste.
type configs struct {
	pass     *analysis.Pass
	sources  map[types.Object][]ast.Expr // What is assigned to each variable, or returned by each function.
	embedded map[types.Object]string     // The file that each variable embeds.
}

func checkServiceConfigs(pass *analysis.Pass, report *reporter) {
	c := &configs{pass: pass, sources: map[types.Object][]ast.Expr{}, embedded: map[types.Object]string{}}
	var uses []*ast.CallExpr
	for _, file := range sourceFiles(pass) {
		for _, decl := range file.Decls {
			uses = append(uses, c.index(decl)...)
		}
	}
	for _, name := range pass.Pkg.Scope().Names() {
		obj := pass.Pkg.Scope().Lookup(name)
		if _, isConst := obj.(*types.Const); !isConst && obj.Exported() && c.holdsPolicy(obj, map[types.Object]bool{}) {
			pass.ExportObjectFact(obj, new(configFact))
		}
	}
	for _, use := range uses {
		if c.mentionsPolicy(use.Args[0], map[types.Object]bool{}) {
			report.add(libraryCheck, use.Lparen, "this service config has a retryPolicy, which adds a retry layer; "+
				"convert it with `retrybudget import`, and remove it from the config")
		}
	}
}

// index records where the declaration's text comes from, and returns the calls that hand a service
// config to grpc-go. It returns none if the declaration also turns off grpc-go's retries.
func (c *configs) index(decl ast.Decl) (uses []*ast.CallExpr) {
	info, disabled := c.pass.TypesInfo, false
	for node := range ast.Preorder(decl) {
		switch node := node.(type) {
		case *ast.GenDecl:
			for _, spec := range node.Specs {
				if spec, ok := spec.(*ast.ValueSpec); ok {
					c.indexEmbed(spec, node.Doc, spec.Doc)
				}
			}
		case *ast.ValueSpec:
			for i, name := range node.Names {
				c.assign(info.Defs[name], node.Values, i)
			}
		case *ast.AssignStmt:
			for i, target := range node.Lhs {
				if name, ok := target.(*ast.Ident); ok {
					c.assign(info.ObjectOf(name), node.Rhs, i)
				}
			}
		case *ast.ReturnStmt:
			if fn, ok := decl.(*ast.FuncDecl); ok {
				c.assign(info.Defs[fn.Name], node.Results, 0)
			}
		case *ast.CallExpr:
			fn, _ := typeutil.Callee(info, node).(*types.Func)
			disabled = disabled || isFunc(fn, grpcPath, "WithDisableRetry")
			if len(node.Args) == 1 && (isFunc(fn, grpcPath, "WithDefaultServiceConfig") || isFunc(fn, grpcPath+"/resolver", "ParseServiceConfig")) {
				uses = append(uses, node)
			}
		}
	}
	if disabled {
		return nil
	}
	return uses
}

func (c *configs) assign(obj types.Object, values []ast.Expr, i int) {
	if obj != nil && len(values) > 0 && canHoldConfig(obj.Type()) {
		c.sources[obj] = append(c.sources[obj], values[min(i, len(values)-1)])
	}
}

// canHoldConfig accepts text, a map that may become JSON, and a function that returns one of those.
func canHoldConfig(t types.Type) bool {
	switch t := t.Underlying().(type) {
	case *types.Signature:
		return t.Results().Len() > 0 && isText(t.Results().At(0).Type())
	case *types.Map:
		return isText(t.Key()) && types.IsInterface(t.Elem())
	}
	return isText(t)
}

func isText(t types.Type) bool {
	slice, ok := t.Underlying().(*types.Slice)
	return isBasic(t, types.IsString) || (ok && types.Identical(slice.Elem(), types.Typ[types.Byte]))
}

func (c *configs) indexEmbed(spec *ast.ValueSpec, docs ...*ast.CommentGroup) {
	obj := c.pass.TypesInfo.Defs[spec.Names[0]]
	for _, doc := range docs {
		if doc == nil || obj == nil || !isText(obj.Type()) {
			continue
		}
		for _, comment := range doc.List {
			if pattern, ok := strings.CutPrefix(comment.Text, "//go:embed "); ok {
				c.embedded[obj] = c.beside(spec.Pos(), strings.Trim(pattern, " \t\"`"))
			}
		}
	}
}

func (c *configs) beside(pos token.Pos, name string) string {
	return filepath.Join(filepath.Dir(c.pass.Fset.Position(pos).Filename), filepath.FromSlash(name))
}

func (c *configs) holdsPolicy(obj types.Object, seen map[types.Object]bool) bool {
	if obj == nil || seen[obj] {
		return false
	}
	seen[obj] = true
	if obj.Pkg() != c.pass.Pkg {
		return obj.Pkg() != nil && c.pass.ImportObjectFact(obj, new(configFact))
	}
	if file, ok := c.embedded[obj]; ok {
		return fileHasPolicy(file)
	}
	return slices.ContainsFunc(c.sources[obj], func(source ast.Expr) bool { return c.mentionsPolicy(source, seen) })
}

// mentionsPolicy looks at every part of the expression, which covers +, fmt.Sprintf and conversions alike.
func (c *configs) mentionsPolicy(expr ast.Expr, seen map[types.Object]bool) (found bool) {
	info := c.pass.TypesInfo
	ast.Inspect(expr, func(node ast.Node) bool {
		part, ok := node.(ast.Expr)
		if found || !ok {
			return !found
		}
		if text, ok := c.constantText(part); ok {
			found = retryPolicyKey.MatchString(text)
			return false
		}
		switch part := part.(type) {
		case *ast.Ident:
			found = c.holdsPolicy(info.Uses[part], seen)
		case *ast.CallExpr:
			if fn, _ := typeutil.Callee(info, part).(*types.Func); isFunc(fn, "embed", "ReadFile") {
				name, ok := c.constantText(part.Args[0])
				found = ok && fileHasPolicy(c.beside(part.Pos(), name))
			}
		}
		return !found
	})
	return found
}

func (c *configs) constantText(expr ast.Expr) (string, bool) {
	v := c.pass.TypesInfo.Types[expr].Value
	if v == nil || v.Kind() != constant.String {
		return "", false
	}
	return constant.StringVal(v), true
}

// fileHasPolicy reads the file directly, since Pass.ReadFile does not allow embedded files. A file
// that cannot be read is out of sight, like one that is loaded at run time.
func fileHasPolicy(name string) bool {
	text, err := os.ReadFile(name)
	return err == nil && retryPolicyKey.Match(text)
}
