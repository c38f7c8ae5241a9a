package analyzer

import (
	"go/types"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis"
)

const (
	ourModule = "github.com/retrybudget/retrybudget"
	grpcPath  = "google.golang.org/grpc"
	httpPath  = "net/http"
)

// A library is another retry library, named as the findings name it.
type library string

const (
	middleware    library = "go-grpc-middleware"
	cenkalti      library = "cenkalti/backoff"
	avast         library = "avast/retry-go"
	sethvargo     library = "sethvargo/go-retry"
	failsafe      library = "failsafe-go"
	retryableHTTP library = "go-retryablehttp"
)

var libraryRoots = map[string]library{
	"github.com/grpc-ecosystem/go-grpc-middleware/retry":              middleware,
	"github.com/grpc-ecosystem/go-grpc-middleware/interceptors/retry": middleware,
	"github.com/cenkalti/backoff":                                     cenkalti,
	"gopkg.in/cenkalti/backoff":                                       cenkalti,
	"github.com/avast/retry-go":                                       avast,
	"github.com/sethvargo/go-retry":                                   sethvargo,
	"github.com/failsafe-go/failsafe-go":                              failsafe,
	"github.com/hashicorp/go-retryablehttp":                           retryableHTTP,
}

var majorVersion = regexp.MustCompile(`[/.]v\d+\b`)

// libraryOf returns the retry library, in any major version, that a package belongs to, or "".
func libraryOf(path string) library {
	if !strings.Contains(path, "retry") && !strings.Contains(path, "backoff") && !strings.Contains(path, "failsafe") {
		return "" // This spares nearly every call the regular expression.
	}
	path = majorVersion.ReplaceAllString(path, "")
	for root, name := range libraryRoots {
		if within(path, root) {
			return name
		}
	}
	return ""
}

func within(path, root string) bool {
	rest, ok := strings.CutPrefix(path, root)
	return ok && (rest == "" || rest[0] == '/')
}

// isOurs says whether a package is part of retrybudget. Its examples stand for users' programs.
func isOurs(path string) bool {
	return within(path, ourModule) && !within(path, ourModule+"/examples")
}

// isKnown says whether the package is one that the checks know by name, and so do not read. Their
// loops and contexts are not the user's concern, and skipping them saves much of the running time.
func isKnown(pass *analysis.Pass) bool {
	path := pass.Pkg.Path()
	lib := libraryOf(path)
	return len(pass.Files) == 0 || isOurs(path) || within(path, grpcPath) || within(path, "google.golang.org/protobuf") ||
		(lib != "" && lib != retryableHTTP) || isStandard(pass)
}

// isStandard recognizes the standard library. Its paths have no dot, but a user's module may be
// called "shop" too, so the package must also be in no module and under a folder named src.
func isStandard(pass *analysis.Pass) bool {
	first, _, _ := strings.Cut(pass.Pkg.Path(), "/")
	dir := filepath.ToSlash(filepath.Dir(pass.Fset.Position(pass.Files[0].Package).Filename))
	inModule := pass.Module != nil && pass.Module.Path != "" && pass.Module.Path != "std"
	return !strings.Contains(first, ".") && !inModule && strings.HasSuffix(dir, "/src/"+pass.Pkg.Path())
}

func pathOf(obj types.Object) string {
	if fn, ok := obj.(*types.Func); obj == nil || (ok && fn == nil) || obj.Pkg() == nil {
		return ""
	}
	return obj.Pkg().Path()
}

// isFunc says whether fn, which may be nil, is a function or method of that package with one of those names.
func isFunc(fn *types.Func, path string, names ...string) bool {
	return fn != nil && pathOf(fn) == path && slices.Contains(names, fn.Name())
}

// nameOf returns the declaration of a named type or of the one that it points to, or nil.
func nameOf(t types.Type) *types.TypeName {
	if pointer, ok := types.Unalias(t).(*types.Pointer); ok {
		t = pointer.Elem()
	}
	if named, ok := types.Unalias(t).(*types.Named); ok {
		return named.Obj()
	}
	return nil
}

// isType says whether t is, or points to, a type of that package with one of those names.
func isType(t types.Type, path string, names ...string) bool {
	name := nameOf(t)
	return name != nil && slices.Contains(names, name.Name()) && pathOf(name) == path
}

var errorType = types.Universe.Lookup("error").Type()

func isError(t types.Type) bool    { return types.Identical(t, errorType) }
func isContext(t types.Type) bool  { return isType(t, "context", "Context") }
func isRequest(t types.Type) bool  { return isType(t, httpPath, "Request") }
func isResponse(t types.Type) bool { return isType(t, httpPath, "Response") }

func isBasic(t types.Type, info types.BasicInfo) bool {
	basic, ok := t.Underlying().(*types.Basic)
	return ok && basic.Info()&info != 0
}

func returnsError(sig *types.Signature) bool {
	n := sig.Results().Len()
	return n > 0 && isError(sig.Results().At(n-1).Type())
}

// A protocol says what kind of remote call something makes. It is empty if there is none.
type protocol string

const (
	grpcProtocol protocol = "gRPC"
	httpProtocol protocol = "HTTP"
)

// protocolOf recognizes the functions that send a request themselves. It goes by the signature
// where it can, which covers a generated client, its interface, a narrower interface of the
// user's, and an interceptor's invoker alike. fn is nil for a call of a function value.
func protocolOf(fn *types.Func, sig *types.Signature) protocol {
	params, results := sig.Params(), sig.Results()
	switch {
	case !returnsError(sig) || params.Len() == 0:
		return ""
	case sig.Variadic() && isContext(params.At(0).Type()):
		if options, ok := params.At(params.Len() - 1).Type().(*types.Slice); ok && isType(options.Elem(), grpcPath, "CallOption") {
			return grpcProtocol
		}
	case results.Len() == 2 && isResponse(results.At(0).Type()):
		if sendsWithoutContext(fn, sig) || (params.Len() == 1 && isRequest(params.At(0).Type())) {
			return httpProtocol
		}
	}
	return ""
}

// sendsWithoutContext recognizes http.Get and its kin, also as the methods of an interface.
func sendsWithoutContext(fn *types.Func, sig *types.Signature) bool {
	if fn == nil || !slices.Contains([]string{"Get", "Head", "Post", "PostForm"}, fn.Name()) ||
		sig.Params().Len() == 0 || !isBasic(sig.Params().At(0).Type(), types.IsString) {
		return false
	}
	return pathOf(fn) == httpPath || libraryOf(pathOf(fn)) == retryableHTTP || isAbstract(fn)
}

// isAbstract says whether fn is the method of an interface.
func isAbstract(fn *types.Func) bool {
	receiver := fn.Signature().Recv()
	return receiver != nil && types.IsInterface(receiver.Type())
}

// retryLibraryOf returns the library if fn is one of its functions that retry a function argument.
// For failsafe-go, the policies decide whether it really does.
func retryLibraryOf(fn *types.Func) library {
	lib := libraryOf(pathOf(fn))
	if lib == "" {
		return ""
	}
	prefixes := map[library][]string{
		cenkalti:  {"Retry"},
		avast:     {"Do"},
		sethvargo: {"Do", "Constant", "Exponential", "Fibonacci"},
		failsafe:  {"Run", "Get"},
	}
	if slices.ContainsFunc(prefixes[lib], func(prefix string) bool { return strings.HasPrefix(fn.Name(), prefix) }) {
		return lib
	}
	return ""
}

// operationsOf returns the indexes of the parameters that are functions that can fail.
func operationsOf(sig *types.Signature) (indexes []int) {
	for i := range sig.Params().Len() {
		if isOperation(sig.Params().At(i).Type()) {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

func isOperation(t types.Type) bool {
	sig, ok := t.Underlying().(*types.Signature)
	return ok && returnsError(sig)
}
