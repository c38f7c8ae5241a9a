package main

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/policy"
)

const (
	withinUpToTotal = "version: 1\nbudgets:\n  - dependency: ledger\n    preset: within\n    totalBudgetMs: "
	// within is five lines, so what a test adds starts on line 6.
	within = withinUpToTotal + "5000\n"
)

func TestWarningsUnderWithin(t *testing.T) {
	descriptors := "--descriptors=" + descriptorSet(t, "Ledger")
	for added, want := range map[string]string{
		"":                      "",
		"    maxAttempts: 2\n":  "",
		"    timeoutMs: 500\n":  "",
		"    timeoutMs: 2000\n": "6 attempts-do-not-fit",
		"  - {dependency: ledger, callPath: web request}\n":                                 "",
		"    methods: {/bank.v1.Ledger/Get: {totalBudgetMs: 300}}\n":                        "",
		"    methods: {/bank.v1.Ledger/Get: {timeoutMs: 2000}}\n":                           "6 attempts-do-not-fit",
		"    timeoutMs: 500\n    methods: {/bank.v1.Ledger/Get: {totalBudgetMs: 900}}\n":    "7 attempts-do-not-fit",
		"    hedgeAfterMs: 500\n    methods: {/bank.v1.Ledger/Get: {totalBudgetMs: 300}}\n": "7 idle-hedge",
		"    defaultSafety: idempotent\n":                                                   "6 all-idempotent",
	} {
		got := tool(within+added, "check", "--strict", descriptors, "-")
		assert.Equal(t, want, strings.TrimSpace(warningName.ReplaceAllString(got.stdout, "$1 $2")), added)
		assert.Equal(t, want == "", got.code == exitOK, added)
	}
}

func TestExplainNamesWithinAsASource(t *testing.T) {
	file := within + "    methods: {/a.B/C: {totalBudgetMs: 60000}}\n  - {dependency: ledger, callPath: web request}\n"
	b := policy.Within(time.Minute)
	got := tool(file, "explain", "-", "ledger", "/a.B/C", "--call-path", "Within").stdout
	assert.Regexp(t, `totalBudgetMs +line 6, /a.B/C +60000\n`, got)
	assert.Regexp(t, fmt.Sprintf(`timeoutMs +within preset +%d\b`, b.AttemptTimeout.Milliseconds()), got)
	assert.Regexp(t, fmt.Sprintf(`shrinkDelays +within preset +%t\n`, b.ShrinkDelays), got)
	assert.Contains(t, got, "set timeoutMs")
	assert.NotContains(t, tool(within+"    timeoutMs: 4990", "explain", "-", "ledger").stdout, "set timeoutMs")

	for _, method := range []string{"/a.B/C", "POST /a"} {
		for _, path := range []string{"within", "web request"} {
			args := []string{"explain", "-", "ledger", method, "--call-path", path}
			got := tool(file, args...).stdout
			assert.Regexp(t, fmt.Sprintf(`safety +default +%s\n +defaultSafety +within preset +%[1]s\n`, b.DefaultSafety), got)
			got = tool(file+"  - {dependency: ledger, preset: command line, defaultSafety: unsafe}", args...).stdout
			assert.Regexp(t, `safety +default +unsafe\n +defaultSafety +line 8 +unsafe\n`, got)
		}
	}
}

func TestExplainShowsFractionsOfAMillisecond(t *testing.T) {
	for _, total := range []time.Duration{time.Millisecond, 10 * time.Millisecond, 1234 * time.Millisecond} {
		file, b := fmt.Sprint(withinUpToTotal, total.Milliseconds()), policy.Within(total)
		var r explainResult
		require.NoError(t, json.Unmarshal([]byte(tool(file, "explain", "--json", "-", "ledger").stdout), &r))
		require.Len(t, r.Budgets, 1)
		values := make(map[string]any)
		for _, s := range r.Budgets[0].Settings {
			values[s.Name] = s.Value
		}
		for name, want := range map[string]time.Duration{"timeoutMs": b.AttemptTimeout, "baseDelayMs": b.BaseDelay, "maxDelayMs": b.MaxDelay} {
			assert.InDelta(t, want.Seconds()*1000, values[name], 0.001, name)
		}
		assert.InDelta(t, b.AttemptTimeout.Seconds()*1000, float64(r.Budgets[0].WorstCase.Attempts[0].EndMs), 0.001)
		assert.Contains(t, tool(file, "explain", "-", "ledger").stdout, fmt.Sprintf("| 0s to %v\n", b.AttemptTimeout.Truncate(time.Microsecond)))
	}
}

func TestExplainTellsApartCallPathsThatResembleWithin(t *testing.T) {
	file := within + "  - {dependency: ledger, callPath: Within, preset: web request}\n"
	assert.Contains(t, tool(file, "explain", "-", "ledger", "--call-path", "Within").stdout, "ledger, Within,")
	assert.Contains(t, tool(file, "explain", "-", "ledger", "--call-path", "within").stdout, "ledger, within (the default")
}
