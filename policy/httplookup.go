package policy

import (
	"path"
	"slices"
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

// A route holds the budgets for one name of a request, by call path.
type route struct{ withoutKey, withKey []Budget }

func (s *Set) lookupHTTP(callPath CallPath, req Request) *Budget {
	verb := match.KnownVerb(req.Method)
	r := s.routes.Get(verb+" "+s.rulePath(verb, req.Path), s.resolveRoute)
	if req.HasKey {
		return s.onPath(callPath, r.withKey)
	}
	return s.onPath(callPath, r.withoutKey)
}

// rulePath returns the path of the most specific rule for a request, on any call path. It matches the same rules
// as the request's own path does, but there are few of them, and they hold no user's data.
func (s *Set) rulePath(verb, urlPath string) string {
	// A server takes /public/../charges for /charges, so such a path must not borrow the Safety of /public.
	if strings.Contains(urlPath, "/.") || strings.Contains(urlPath, "//") || !strings.HasPrefix(urlPath, "/") {
		clean := path.Clean("/" + urlPath)
		if strings.HasSuffix(urlPath, "/") && clean != "/" {
			clean += "/"
		}
		urlPath = clean
	}
	// Connect sends RPCs to the names of their methods, whose protos may say that they are idempotent.
	if descriptor.Method(urlPath) != nil {
		return urlPath
	}
	// Every path begins with a slash by now, so a rule for "*" says no more of it than one for "/*".
	if found := s.index.Find(verb, urlPath); found != "" && found != "*" {
		return found
	}
	return "/*"
}

func (s *Set) resolveRoute(name string) route {
	verb, rulePath := match.SplitHTTP(name)
	r := route{withoutKey: s.budgetsFor(name, httpDependency)}
	for i := range r.withoutKey {
		r.withoutKey[i].Method = name
		if r.withoutKey[i].RetryStatuses == nil {
			r.withoutKey[i].RetryStatuses = defaultRetryStatuses
		}
	}
	r.withKey = slices.Clone(r.withoutKey)
	for i := range r.withKey {
		declared, byProto := r.withKey[i].Safety, descriptor.Idempotent(rulePath)
		r.withoutKey[i].Safety = match.HTTPSafety(verb, declared, byProto, s.shared.DefaultSafety, false)
		r.withKey[i].Safety = match.HTTPSafety(verb, declared, byProto, s.shared.DefaultSafety, true)
	}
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
