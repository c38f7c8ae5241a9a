package fileformat_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/internal/config/fileformat"
	"github.com/retrybudget/retrybudget/policy"
)

const httpFile = `version: 1
budgets:
- dependency: d
  callPath: web request
  allowance: {tokens: 7}
  methods:
    POST /c/{id}/refund: {safety: keyed, retryStatuses: [4XX, 5xx]}
    POST /c/old/*: {safety: idempotent, idleTimeoutMs: 300}
    POST /c/{id}: {maxAttempts: 1}
    POST /c/{rest...}: {criticality: low}
    POST /c/{$}: {criticality: high}
    POST /c/new/*: {}
`

func httpDependency(t *testing.T) *fileformat.Dependency {
	t.Helper()
	report := new(document.Report)
	file := fileformat.Parse([]byte(httpFile), report)
	require.NotNil(t, file, "%v", report.Problems())
	return file.Dependencies[0]
}

func TestExplainGivesAnHTTPRequestTheBudgetThatTheSetDoes(t *testing.T) {
	d := httpDependency(t)
	for _, path := range []string{"/c/7/refund", "/c/old/refund", "/c/new/refund", "/c/old/x", "/c/7", "/c/7/x", "/c/", "/other", "/c/x/../7"} {
		got, _ := d.Explain(d.Entries[0], "POST "+path, false)
		want := d.Set.LookupHTTP("", "POST", path)
		got.Method = want.Method
		assert.Equal(t, want, got, path)
	}
}

func TestExplainNamesTheWildcardRuleBehindAValue(t *testing.T) {
	d := httpDependency(t)
	for _, c := range []struct {
		method, field, rule string
		value               any
	}{
		{"POST /c/old/refund", "safety", "POST /c/{id}/refund", policy.Keyed},
		{"POST /c/new/refund", "safety", "", policy.Unsafe},
		{"POST /c/{other}/refund", "retryStatuses", "POST /c/{id}/refund", []string{"400-599"}},
		{"POST /c/{rest...}", "criticality", "POST /c/{rest...}", policy.Low},
		{"POST /c/*", "criticality", "POST /c/{rest...}", policy.Low},
		{"POST /c/{$}", "criticality", "POST /c/{$}", policy.High},
	} {
		_, settings := d.Explain(d.Entries[0], c.method, false)
		byName := make(map[string]fileformat.Setting)
		for _, s := range settings {
			byName[s.Name] = s
		}
		assert.Equal(t, c.rule, byName[c.field].Rule, c.method)
		assert.EqualValues(t, c.value, byName[c.field].Value, c.method)
	}
}

func TestAnHTTPRuleMayHaveAnIdleTimeout(t *testing.T) {
	d := httpDependency(t)
	b, settings := d.Explain(d.Entries[0], "POST /c/old/x", false)
	assert.Equal(t, 300*time.Millisecond, b.IdleTimeout)
	var names []string
	for _, s := range settings {
		names = append(names, s.Name)
	}
	assert.Contains(t, names, "idleTimeoutMs")
}
