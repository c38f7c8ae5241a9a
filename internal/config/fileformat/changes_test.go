package fileformat_test

import (
	"fmt"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/internal/config/fileformat"
)

const (
	// ledgerEntry is four lines, so what a test adds starts on line 5.
	ledgerEntry = "version: 1\nbudgets:\n  - dependency: ledger\n    callPath: web request\n"
	ledgerJob   = "  - dependency: ledger\n    callPath: scheduled job step\n"
	mailerEntry = "  - dependency: mailer\n    callPath: web request\n"
)

func mustParse(t *testing.T, text string) *fileformat.File {
	t.Helper()
	report := new(document.Report)
	file := fileformat.Parse([]byte(text), report)
	require.NotNil(t, file, "%v", report.Problems())
	return file
}

func TestServerObserves(t *testing.T) {
	const on = "    observe: true\n"
	for text, want := range map[string]bool{
		"version: 1\nbudgets: []":                         false,
		"version: 1\nobserve: true":                       true,
		"version: 1\nobserve: false":                      false,
		ledgerEntry:                                       false,
		ledgerEntry + ledgerJob + on:                      true,
		ledgerEntry + on + mailerEntry:                    false,
		ledgerEntry + on + mailerEntry + on:               true,
		ledgerEntry + on + "observe: false":               false,
		ledgerEntry + "    observe: false\nobserve: true": true,
	} {
		assert.Equal(t, want, mustParse(t, text).ServerObserves(), text)
	}
}

func TestChanges(t *testing.T) {
	post := func(settings string) string { return "    methods: {/bank.v1.Ledger/Post: {" + settings + "}}\n" }
	for name, c := range map[string]struct {
		before, after string
		want          []string
	}{
		"only spelling and defaults": {"", "    timeoutMs: 1_500 # as before\n    factor: 2\n    allowance: {tokens: 50}\n    observe: no", nil},
		"switches first": {mailerEntry, "    timeoutMs: 900\n" + mailerEntry + "    retriesOff: true", []string{
			"mailer: retriesOff false -> true", "ledger: timeoutMs 1500 -> 900",
		}},
		"top-level switch": {"", "observe: true", []string{"this server: observe false -> true", "ledger: observe false -> true"}},
		"safety":           {post("safety: unsafe"), post("safety: keyed"), []string{"ledger /bank.v1.Ledger/Post: safety unsafe -> keyed"}},
		"safety on two call paths": {post("") + ledgerJob + post(""), post("") + ledgerJob + post("safety: keyed"), []string{
			"ledger /bank.v1.Ledger/Post: safety unset -> keyed",
		}},
		"whole dependency": {"", "    safety: unsafe\n    defaultSafety: keyed\n    allowance: {disabled: true}", []string{
			"ledger: safety unset -> unsafe", "ledger: defaultSafety unset -> keyed", "ledger: allowance.disabled false -> true",
		}},
		"inherited by a rule": {post("factor: 3"), post("factor: 3") + "    maxAttempts: 2", []string{"ledger: maxAttempts 3 -> 2"}},
		"dropped from a rule": {post("timeoutMs: 9"), post(""), []string{"ledger /bank.v1.Ledger/Post: timeoutMs 9 -> 1500"}},
		"no codes":            {"", "    retryOn: []", []string{"ledger: retryOn [UNAVAILABLE RESOURCE_EXHAUSTED DEADLINE_EXCEEDED] -> []"}},
		"one call path":       {ledgerJob, ledgerJob + "    maxAttempts: 1", []string{"ledger (scheduled job step): maxAttempts 3 -> 1"}},
		"rule added":          {"", post("safety: keyed, timeoutMs: 9"), []string{"ledger /bank.v1.Ledger/Post: rule added (timeoutMs 9, safety keyed)"}},
		"rule removed":        {post("safety: unsafe"), "", []string{"ledger /bank.v1.Ledger/Post: rule removed (safety unsafe)"}},
		"call path added":     {"", ledgerJob, []string{"ledger (scheduled job step): call path added"}},
		"call path removed":   {ledgerJob, "", []string{"ledger (scheduled job step): call path removed"}},
		"dependency added":    {"", mailerEntry + "    retriesOff: true", []string{"mailer: retriesOff false -> true", "mailer: dependency added"}},
		"dependency removed":  {mailerEntry, "", []string{"mailer: dependency removed"}},
	} {
		got := fileformat.Changes(mustParse(t, ledgerEntry+c.before), mustParse(t, ledgerEntry+c.after))
		assert.Equal(t, strings.Join(c.want, "\n"), strings.Join(got, "\n"), name)
	}

	swapped := mustParse(t, strings.Replace(ledgerEntry, "budgets:\n", "budgets:\n"+ledgerJob, 1))
	assert.Equal(t, []string{"ledger: default call path web request -> scheduled job step"}, fileformat.Changes(mustParse(t, ledgerEntry+ledgerJob), swapped))
	assert.Equal(t, []string{"ledger: dependency added"}, fileformat.Changes(nil, swapped))
}

func TestChangesAreBounded(t *testing.T) {
	version := func(timeout int, last string) *fileformat.File {
		var text strings.Builder
		text.WriteString(ledgerEntry + "    methods:\n")
		for i := range 500 {
			fmt.Fprintf(&text, "      GET /%s/%d: {timeoutMs: %d}\n", strings.Repeat("é", 200), i, timeout)
		}
		return mustParse(t, text.String()+mailerEntry+last)
	}
	lines := fileformat.Changes(version(700, ""), version(800, "    retriesOff: true"))
	require.Len(t, lines, 21)
	assert.Equal(t, "mailer: retriesOff false -> true", lines[0])
	assert.Regexp(t, `^ledger GET /é+\.\.\.é+/0: timeoutMs 700 -> 800$`, lines[1])
	assert.Equal(t, "and 481 more", lines[20])
	for _, line := range lines {
		assert.Less(t, len(line), 250)
		assert.True(t, utf8.ValidString(line), line)
	}
}
