package policy_test

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
)

// setOf makes a Set from rules such as "POST /a" and "POST /a=unsafe".
func setOf(t *testing.T, rules ...string) *policy.Set {
	t.Helper()
	budgets := []policy.Budget{web()}
	for _, text := range rules {
		b := web()
		method, safety, _ := strings.Cut(text, "=")
		b.Method, b.Safety = method, policy.Safety(safety)
		budgets = append(budgets, b)
	}
	set, err := policy.NewSet(budgets...)
	require.NoError(t, err)
	return set
}

func TestAWildcardRuleNamesTheRequestsThatItMatches(t *testing.T) {
	set := setOf(t, "POST /c/{id}/refund", "POST /c/all/refund", "POST /c/{id}", "POST /c/{$}", "POST /c/{id}/re*",
		"POST /files/{rest...}", "POST /dir/", "POST /u/{id}*", "GET /c/{other}", "POST /x/a/{y}", "POST /x/{y}/b")
	for path, want := range map[string]string{
		"/c/7/refund": "/c/{id}/refund", "/c/all/refund": "/c/all/refund", "/c/allx/refund": "/c/{id}/refund",
		"/c/all": "/c/{id}", "/c/*": "/c/{id}", "/c/{": "/c/{id}", "/c/": "/c/{$}", "/c": "/*", "/c/7/": "/*", "/c/7/8/refund": "/*",
		"/c/7/refund/": "/c/{id}/re*", "/c/7/x/../refund": "/c/{id}/refund", "/c//refund": "/c/{id}",
		"/files/": "/files/{rest...}", "/files/a/b": "/files/{rest...}", "/files": "/*",
		"/dir/": "/dir/", "/dir/a": "/*", "/u/7": "/u/{id}*", "/u/7/a": "/u/{id}*", "/u/": "/*", "/x/a/b": "/x/a/{y}",
	} {
		assert.Equal(t, "POST "+want, set.LookupHTTP("", "POST", path).Method, path)
	}
	assert.Equal(t, "GET /c/{other}", set.LookupHTTP("", "GET", "/c/7").Method)
}

// register reports whether mux takes the pattern. It panics at one that conflicts with an earlier one.
func register(mux *http.ServeMux, pattern string) (ok bool) {
	defer func() { ok = recover() == nil }()
	mux.Handle(strings.TrimPrefix(pattern, "ANY "), http.NotFoundHandler())
	return true
}

func TestAnHTTPRequestGetsTheRuleThatServeMuxChooses(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	pick := func(choices ...string) string { return choices[r.IntN(len(choices))] }
	var wildcards, unmatched int
	for range 200 {
		mux, patterns := http.NewServeMux(), []string{}
		for range r.IntN(25) {
			pattern := pick("GET ", "POST ", "ANY ")
			for i := range r.IntN(3) {
				pattern += "/" + pick("a", "ab", "é", fmt.Sprintf("{x%d}", i))
			}
			if pattern += "/" + pick("a", "ab", "{last}", "{rest...}", "{$}"); register(mux, pattern) {
				patterns = append(patterns, pattern)
			}
		}
		set := setOf(t, patterns...)
		for range 100 {
			verb, path := pick("GET", "POST", "PUT"), ""
			for range 1 + r.IntN(3) {
				path += "/" + pick("a", "ab", "abc", "é", "*", "{")
			}
			path += pick("", "", "/")
			handler, pattern := mux.Handler(&http.Request{Method: verb, URL: &url.URL{Path: path}})
			want := "/*"
			if _, isOurs := handler.(http.HandlerFunc); !isOurs {
				continue // ServeMux redirects /a to /a/, which is a request of its own.
			} else if pattern == "" {
				unmatched++
			} else if want = pattern[max(strings.Index(pattern, "/"), 0):]; strings.Contains(want, "{") {
				wildcards++
			}
			require.Equal(t, verb+" "+want, set.LookupHTTP("", verb, path).Method, "%s %s among %q", verb, path, patterns)
		}
	}
	assert.Greater(t, min(wildcards, unmatched), 1000, "both outcomes are common")
}

func TestSafetyAmongWildcardRules(t *testing.T) {
	for name, c := range map[string]struct {
		rules []string
		want  policy.Safety
	}{
		"inherited from a prefix":             {[]string{"POST /a/{x}/c", "ANY /a/*=keyed"}, policy.Keyed},
		"inherited from a wildcard":           {[]string{"POST /a/b/c", "POST /a/{x}/c=keyed", "ANY /*=unsafe"}, policy.Keyed},
		"a narrower rule may be laxer":        {[]string{"POST /a/b/c=idempotent", "POST /a/{x}/c=unsafe"}, policy.Idempotent},
		"the path counts before the method":   {[]string{"ANY /a/b/c=idempotent", "POST /a/{x}/c=unsafe"}, policy.Idempotent},
		"the stricter of two that conflict":   {[]string{"POST /a/b/*=idempotent", "POST /a/{x}/c=confirmed"}, policy.Confirmed},
		"the stricter of two to inherit from": {[]string{"POST /a/b/c", "POST /a/b/*=idempotent", "POST /a/{x}/c=keyed"}, policy.Keyed},
		"a rival does not relax the default":  {[]string{"POST /a/b/*", "POST /a/{x}/c=idempotent"}, policy.Unsafe},
		"a rival does not relax a wider rule": {[]string{"POST /a/b/*", "POST /a/{x}/c=idempotent", "ANY /*=keyed"}, policy.Keyed},
		"a silent rival changes nothing":      {[]string{"POST /a/b/*=idempotent", "POST /a/{x}/c"}, policy.Idempotent},
		"a narrower rule settles a conflict":  {[]string{"POST /a/b/c=idempotent", "POST /a/b/*=keyed", "POST /a/{x}/c=unsafe"}, policy.Idempotent},
	} {
		assert.Equal(t, c.want, setOf(t, c.rules...).LookupHTTP("", "POST", "/a/b/c").Safety, name)
	}
}

func TestARuleOnAnotherCallPathDoesNotHideAWildcardRule(t *testing.T) {
	set, err := policy.NewSet(rule("web", "", 1), rule("web", "GET /a/{x}/c", 2), rule("job", "", 3), rule("job", "GET /a/b/*", 4))
	require.NoError(t, err)
	assert.Equal(t, 2, set.LookupHTTP("web", "GET", "/a/b/c").MaxAttempts)
	assert.Equal(t, 1, set.LookupHTTP("web", "GET", "/a/b/d").MaxAttempts)
	assert.Equal(t, 4, set.LookupHTTP("job", "GET", "/a/b/c").MaxAttempts)
}

func TestRulesThatDifferOnlyInSpellingAreDuplicates(t *testing.T) {
	for first, second := range map[string]string{"GET /a/{x}": "GET /a/{y}", "GET /a/*": "GET /a/{rest...}", "GET /a/": "GET /a/{$}"} {
		_, err := policy.NewSet(rule("web", "", 1), rule("web", first, 2), rule("web", second, 2))
		assert.ErrorContains(t, err, "matches the same requests as "+first)
	}
}

func TestAMalformedWildcardIsRefusedWithItsCause(t *testing.T) {
	for path, cause := range map[string]string{
		"/a/{id": "whole segment", "/a/id}": "whole segment", "/a/v{n}": "whole segment", "/a/{id}.json": "whole segment",
		"/a/{}": "needs a name", "/a/{...}": "needs a name", "/a/{1st}": "letters, digits", "/a/{id:[0-9]+}": "letters, digits",
		"/{r...}/a": "must end the path", "/{$}/a": "must end the path", "/{r...}*": "must end the path", "/{x}/{x}": "twice",
	} {
		assert.ErrorContains(t, rule("web", "GET "+path, 1).Validate(), cause, path)
	}
}

func TestLookupHTTPDoesNotAllocate(t *testing.T) {
	underrace.Skip(t)
	set := setOf(t, "POST /v1/charges/{id}/refund=keyed", "POST /v1/charges/ch*=idempotent", "ANY /v1/*")
	assert.Zero(t, testing.AllocsPerRun(100, func() { set.LookupHTTP("", "POST", "/v1/charges/ch_1/refund") }))
}

func TestLookupHTTPDoesNotTryEveryMixOfLiteralsAndWildcards(t *testing.T) {
	// Each of the 60 segments matches both a literal and a wildcard, and every rule fails only at its end.
	var rules []string
	for i := range 60 {
		rules = append(rules, "GET "+strings.Repeat("/a", i)+"/{x}"+strings.Repeat("/a", 59-i)+"/end")
	}
	assert.Equal(t, "GET /*", setOf(t, rules...).LookupHTTP("", "GET", strings.Repeat("/a", 61)).Method)
}
