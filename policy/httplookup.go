package policy

import (
	"cmp"
	"strings"

	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/descriptor"
	"github.com/retrybudget/retrybudget/internal/wire/match"
)

// This file finds the budget of an HTTP request.

// httpDependency is the default Dependency of an HTTP request. Its host will not do, since that is part of a URL.
const httpDependency = "http"

// LookupHTTP is [Set.Lookup] for an HTTP request that has no key of its caller's. The budget's Method is the name
// that records give the request: its method and the path of its rule, such as "POST /v1/*".
func (s *Set) LookupHTTP(callPath CallPath, method, urlPath string) Budget {
	return *s.lookupHTTP(callPath, Request{Method: method, Path: urlPath})
}

// A route is all that an HTTP request's budget depends on. It holds nothing of the request's URL but the name of a
// known RPC, so a Set has a limited number of routes, whatever paths it is asked about.
type route struct {
	verb, name string
	given      *Budget
	safety     Safety
	longLived  bool
}

func (s *Set) lookupHTTP(callPath CallPath, req Request) *Budget {
	r := s.routeOf(callPath, req)
	if b, ok := s.routes.Load(r); ok {
		return b.(*Budget)
	}
	r.name = strings.Clone(r.name) // The name of an RPC is part of a URL, which the Set must not keep alive.
	b := s.withDefaults(*r.given, httpDependency)
	b.Method, b.Safety, b.LongLived = r.verb+" "+r.name, r.safety, r.longLived
	if b.RetryStatuses == nil {
		b.RetryStatuses = defaultRetryStatuses
	}
	stored, _ := s.routes.LoadOrStore(r, &b)
	return stored.(*Budget)
}

// routeOf matches a request against the rules.
func (s *Set) routeOf(callPath CallPath, req Request) route {
	verb, urlPath := match.KnownVerb(req.Method), match.CleanPath(req.Path)
	// The budget with no Method matches every request, so there is at least one rule. The buffer stays on the stack.
	rules := s.index.Find(make([]*match.Rule, 0, 32), verb, urlPath, req.EscapedPath)

	// The most specific rule on any call path names the request.
	r, byProto := route{verb: verb, name: rules[0].Path}, false
	if descriptor.Method(urlPath) != nil {
		// Connect sends RPCs to the names of their methods, whose protos may say that they are idempotent.
		r.name, byProto = urlPath, descriptor.Idempotent(urlPath)
	} else if r.name == "" || r.name == "*" {
		r.name = "/*"
	}

	callPath = s.paths[s.pathIndex(callPath)]
	for _, matched := range rules {
		rule := s.rules[matched.Pattern]
		r.given, r.longLived = cmp.Or(r.given, rule.byPath[callPath]), r.longLived || rule.longLived
	}
	fallback := match.HTTPSafety(verb, "", byProto, s.shared.DefaultSafety, req.HasKey)
	declared, _ := match.DeclaredSafety(rules, fallback, func(pattern string) Safety { return s.rules[pattern].safety })
	r.safety = cmp.Or(declared, fallback)
	return r
}

var defaultRetryStatuses = func() (statuses []int) {
	for status := range wire.LastStatus + 1 {
		if wire.RetryableStatus(status) {
			statuses = append(statuses, status)
		}
	}
	return statuses
}()
