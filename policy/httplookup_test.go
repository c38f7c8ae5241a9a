package policy_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/policy"
)

// ruleByScan is the reference matcher. It compares a request with every pattern, and returns the path of the
// rule that names it: a whole path if one matches, and otherwise the longest prefix.
func ruleByScan(patterns []string, verb, path string) string {
	longest := "/*"
	for _, pattern := range patterns {
		ruleVerb, rulePath, hasVerb := strings.Cut(pattern, " ")
		if !hasVerb {
			ruleVerb, rulePath = "ANY", pattern
		}
		prefix, wildcard := strings.CutSuffix(rulePath, "*")
		switch {
		case ruleVerb != "ANY" && ruleVerb != verb:
		case !wildcard && rulePath == path:
			return rulePath
		case wildcard && strings.HasPrefix(path, prefix) && len(rulePath) > len(longest):
			longest = rulePath
		}
	}
	return longest
}

func TestAnHTTPRequestGetsTheRuleThatAScanOfAllRulesFinds(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	pick := func(choices ...string) string { return choices[r.IntN(len(choices))] }
	// The pieces are few, so that paths often nest. The two accented letters have the same first byte.
	randomPath := func(pieces ...string) string {
		path := "/"
		for range r.IntN(5) {
			path += pick(pieces...)
		}
		return path
	}
	var whole, prefixed, unmatched int
	for range 300 {
		var patterns []string
		budgets := []policy.Budget{web()}
		for range r.IntN(60) {
			b := web()
			b.Method = pick("GET ", "POST ", "ANY ", "") + randomPath("a", "b", "a/", "é", "è") + pick("", "*")
			if r.IntN(50) == 0 {
				b.Method = "*"
			}
			if b.Validate() == nil && !slices.Contains(patterns, b.Method) {
				patterns, budgets = append(patterns, b.Method), append(budgets, b)
			}
		}
		set, err := policy.NewSet(budgets...)
		require.NoError(t, err)

		for range 200 {
			verb, path := pick("GET", "POST", "PUT", "OTHER"), randomPath("a", "b", "a/", "é", "è", "*")
			want := ruleByScan(patterns, verb, path)
			require.Equal(t, verb+" "+want, set.LookupHTTP("", verb, path).Method, "%s %s among %q", verb, path, patterns)
			switch {
			case want == "/*":
				unmatched++
			case strings.HasSuffix(want, "*"):
				prefixed++
			default:
				whole++
			}
		}
	}
	assert.Greater(t, min(whole, prefixed, unmatched), 1000, "every kind of outcome is common")
}

func BenchmarkLookupHTTP(b *testing.B) {
	for _, rules := range []int{10, 100, 1000, 10_000} {
		budgets := []policy.Budget{web()}
		for i := range rules / 2 {
			budgets = append(budgets, rule(policy.PathWebRequest, fmt.Sprintf("POST /v1/things%d", i), 2),
				rule(policy.PathWebRequest, fmt.Sprintf("ANY /v1/things%d/*", i), 2))
		}
		set, err := policy.NewSet(budgets...)
		require.NoError(b, err)
		last := fmt.Sprintf("/v1/things%d", rules/2-1)
		for _, c := range []struct{ name, path string }{{"whole", last}, {"prefix", last + "/7/parts"}, {"none", "/v1/other/7"}} {
			b.Run(fmt.Sprintf("match=%s/rules=%d", c.name, rules), func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					set.LookupHTTP("", "POST", c.path)
				}
			})
		}
	}
}
