package policyfile_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/policy/policyfile"
)

const (
	// bare is three lines, and its entry has neither a call path nor a preset.
	bare = "version: 1\nbudgets:\n  - dependency: ledger\n"
	// within is five lines, so what a test adds starts on line 6.
	within = bare + "    preset: within\n    totalBudgetMs: 5000\n"
)

// withinFor is policy.Within under the names that a file gives it.
func withinFor(method string, total time.Duration) policy.Budget {
	b := policy.Within(total)
	b.Dependency, b.Method = "ledger", method
	return b
}

func TestAWithinEntryIsPolicyWithin(t *testing.T) {
	for _, naming := range []string{"preset: within", "callPath: within", "callPath: Within", "preset: WITHIN", "callPath: Within\n    preset: within"} {
		for text, total := range map[string]time.Duration{"1": ms, "1234": 1234 * ms, "9223372036854": 9223372036854 * ms} {
			set := ledger(t, bare+"    "+naming+"\n    totalBudgetMs: "+text)
			assert.Equal(t, []policy.Budget{withinFor("", total)}, set.Budgets(), naming)
		}
	}
	want := withinFor("", 5*time.Second)
	want.CallPath = "checkout"
	assert.Equal(t, []policy.Budget{want}, ledger(t, within+"    callPath: checkout").Budgets())
}

func TestWithinFollowsTheTotalOfEachRuleButKeepsWhatIsWritten(t *testing.T) {
	const rules = "    methods:\n      /a.B/Slow: {totalBudgetMs: 60000}\n      /a.B/Own: {totalBudgetMs: 9000, timeoutMs: 700, shrinkDelays: false}\n      /a.B/Same: {}\n"
	want := []policy.Budget{withinFor("", 5000*ms), withinFor("/a.B/Slow", time.Minute), withinFor("/a.B/Own", 9000*ms), withinFor("/a.B/Same", 5000*ms)}
	want[2].AttemptTimeout, want[2].ShrinkDelays = 700*ms, false
	assert.Equal(t, want, ledger(t, within+rules).Budgets())

	for i := range want {
		want[i].BaseDelay = 7 * ms
	}
	assert.Equal(t, want, ledger(t, within+"    baseDelayMs: 7\n"+rules).Budgets())
}

func TestAPresetNamesTheCallPathOfAnEntryThatHasNone(t *testing.T) {
	assert.Equal(t, ledger(t, entry).Budgets(), ledger(t, bare+"    preset: Web_Request").Budgets())
}

func TestACallPathNamedWithinKeepsItsSpellingAndItsOwnPreset(t *testing.T) {
	set := ledger(t, bare+"    callPath: within\n    preset: web request\n  - {dependency: ledger, callPath: With-In, preset: web request}")
	first, second := policy.WebRequest(), policy.WebRequest()
	first.Dependency, first.CallPath, second.Dependency, second.CallPath = "ledger", "within", "ledger", "With-In"
	assert.Equal(t, []policy.Budget{first, second}, set.Budgets())
}

func TestWithinGivesTheDependencyItsDefaultSafetyUnlessTheFileDoes(t *testing.T) {
	const (
		rule   = "    methods: {/a.B/Ruled: {totalBudgetMs: 900}}\n"
		unsafe = "    defaultSafety: unsafe\n"
		second = "  - dependency: ledger\n    preset: within\n    totalBudgetMs: 5000\n"
	)
	byPreset := policy.Within(time.Second).DefaultSafety
	for text, want := range map[string]policy.Safety{
		within + rule + job:            byPreset,
		entry + second + rule:          byPreset,
		within + unsafe + rule + job:   policy.Unsafe,
		within + rule + job + unsafe:   policy.Unsafe,
		entry + unsafe + second + rule: policy.Unsafe,
		entry + "  - {dependency: other, preset: within, totalBudgetMs: 9}": policy.Keyed,
	} {
		set := ledger(t, text)
		for _, b := range set.Budgets() {
			assert.Equal(t, want, set.Lookup(b.CallPath, "/a.B/Ruled").Safety, text)
			assert.Equal(t, want, set.Lookup(b.CallPath, "/a.B/Other").Safety, text)
		}
	}
}

func TestEachMistakeUnderWithinGetsOneMessage(t *testing.T) {
	const noTotal = bare + "    preset: within\n"
	for _, c := range []struct {
		name, text string
		line       int
		says       string
	}{
		{"no total", noTotal, 4, "the within preset needs totalBudgetMs"},
		{"no total for the call path", bare + "    callPath: within", 4, "the within preset needs totalBudgetMs"},
		{"a total only in a rule", noTotal + "    methods: {/a.B/C: {totalBudgetMs: 900}, /a.B/D: {maxAttempts: 2}}", 4, "in this entry"},
		{"no total, and other times", noTotal + "    timeoutMs: 800\n    baseDelayMs: 5\n    hedgeAfterMs: 50\nlimits: {timeoutMs: 900}", 4, "needs totalBudgetMs"},
		{"no total, and a hedge", noTotal + "    hedgeAfterMs: 50", 4, "needs totalBudgetMs"},
		{"total with a unit", noTotal + "    totalBudgetMs: 5s", 5, "so write 5000"},
		{"total of zero", noTotal + "    totalBudgetMs: 0", 5, "totalBudgetMs must be positive"},
		{"rule's total of zero", within + "    methods: {/a.B/C: {totalBudgetMs: 0}}", 6, "totalBudgetMs must be positive"},
		{"rule's total with a unit", within + "    methods: {/a.B/C: {totalBudgetMs: 1s}}", 6, "so write 1000"},
		{"misspelt", bare + "    preset: withn", 4, `did you mean "within"?`},
		{"twice", within + "  - {dependency: ledger, callPath: within, totalBudgetMs: 9}", 6, `already has an entry for "within" on line 3`},
		{"delay against the preset", within + "    baseDelayMs: 6000", 6, "maxDelayMs comes from the within preset, so set it too"},
		{"rule's total against a delay", within + "    baseDelayMs: 100\n    methods:\n      /a.B/C:\n        totalBudgetMs: 50", 9, "maxDelayMs comes from the within preset, so set it too; baseDelayMs is on line 6"},
		{"rule's total against a timeout", within + "    timeoutMs: 800\n    methods: {/a.B/C: {totalBudgetMs: 500}}", 7, "timeoutMs is on line 6"},
		{"total over a limit", within + "limits: {totalBudgetMs: 4000}", 5, "totalBudgetMs is 5000, over the limit of 4000"},
		{"timeout over a limit", within + "    methods: {/a.B/C: {}}\nlimits: {timeoutMs: 100}", 5, "over the limit of 100 on line 7; lower the total, or set timeoutMs here"},
		{"rule's timeout over a limit", within + "    methods: {/a.B/C: {totalBudgetMs: 60000}}\nlimits: {timeoutMs: 5000}", 6, "over the limit of 5000 on line 7"},
		{"a fraction over a limit", noTotal + "    totalBudgetMs: 2\nlimits: {timeoutMs: 1}", 5, "timeoutMs is 1."},
	} {
		t.Run(c.name, func(t *testing.T) {
			_, err := policyfile.Parse("retry.yaml", []byte(c.text+"\n"))
			all := errorsIn(t, err)
			require.Len(t, all, 1, "%v", err)
			assert.Equal(t, c.line, all[0].Line, "%v", err)
			assert.Contains(t, all[0].Message, c.says)
		})
	}
}
