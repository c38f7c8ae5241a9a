package match_test

import (
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/wire/match"
)

func indexOf(patterns ...string) *match.Index {
	var x match.Index
	for _, pattern := range patterns {
		x.Add(pattern)
	}
	return &x
}

func patternsOf(rules []*match.Rule) (patterns []string) {
	for _, r := range rules {
		patterns = append(patterns, r.Pattern)
	}
	return patterns
}

func TestAnEscapedSlashPartsSegmentsOnlyForRulesWithoutBraces(t *testing.T) {
	x := indexOf("GET /c/{id}/é", "GET /c/{a}/{b}/é", "GET /c/a/*")
	for escaped, want := range map[string][]string{
		"/c/x%2Fy/%C3%A9":      {"GET /c/{id}/é"},
		"/c/x%2f%2fy/%C3%A9":   {"GET /c/{id}/é"},
		"/c/x%252Fy/%C3%A9":    {"GET /c/{id}/é"},
		"/c/z/../x%2Fy/%C3%A9": {"GET /c/{id}/é"},
		"/c/x/y/%C3%A9":        {"GET /c/{a}/{b}/é"},
		"/c/a%2Fy/%C3%A9":      {"GET /c/a/*", "GET /c/{id}/é"},
	} {
		u, err := url.Parse(escaped)
		require.NoError(t, err)
		assert.Equal(t, want, patternsOf(x.Find(nil, "GET", match.CleanPath(u.Path), escaped)), escaped)
	}
}

func TestAPatternIsCoveredOnlyByRulesThatMatchAllItsRequests(t *testing.T) {
	x := indexOf("", "*", "ANY /a/*", "GET /a/{r...}", "GET /a/{x}*", "GET /a/{x}", "GET /a/{x}/*", "GET /a/b*", "GET /a/{$}")
	wide := []string{"GET /a/{r...}", "ANY /a/*", "*", ""}
	for name, narrow := range map[string][]string{
		"GET /a/*":   {},
		"GET /a/":    {"GET /a/{$}"},
		"GET /a/{y}": {"GET /a/{x}", "GET /a/{x}*"},
		"GET /a/b*":  {"GET /a/b*", "GET /a/{x}*"},
		"GET /a/b/c": {"GET /a/b*", "GET /a/{x}/*", "GET /a/{x}*"},
	} {
		assert.Equal(t, append(narrow, wide...), patternsOf(x.Covering(name)), name)
	}
	assert.Equal(t, []string{"*", ""}, patternsOf(x.Covering("/a/b")))
	assert.Equal(t, []string{""}, patternsOf(x.Covering("")))
}
