package policyfile_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/policy/policyfile"
)

func numbered(n int, format string) string {
	var b strings.Builder
	for i := range n {
		fmt.Fprintf(&b, format, i, i+1)
	}
	return b.String()
}

func withRules(n int) string {
	return entry + "    methods: &rules\n" + numbered(n, "      /a.B/M%[1]d: {timeoutMs: 700}\n")
}

type refusal struct{ name, text, says string }

func refusals() []refusal {
	return []refusal{
		{"size", entry + strings.Repeat("#", 1<<20), "over the limit of 1 MiB"},
		{"nested aliases", entry + "x-0: &a0 [a, a]\n" + numbered(80, "x-%[2]d: &a%[2]d [*a%[1]d, *a%[1]d]\n"), "aliases expand"},
		{"nested merges", "x-0: &a0 {}\n" + numbered(80, "x-%[2]d: &a%[2]d {<<: [*a%[1]d, *a%[1]d]}\n") + "<<: *a80\n", "aliases expand"},
		{"long text", entry + "x-a: &a " + strings.Repeat("x", 100_000) + "\nx-b: [" + strings.Repeat("*a,", 50) + "]", "aliases expand"},
		{"cycle", "&a {<<: *a}", "refer to themselves"},
		{"open comments", strings.Repeat(`/* "a" `, 100_000), "must be a mapping"},
		{"open strings", `"` + strings.Repeat("\\\" //\n", 100_000), "not valid YAML or JSON"},
		{"depth", strings.Repeat("[", 20_000), "max depth"},
		{"call paths", entry + numbered(100, "  - {dependency: ledger, callPath: p%[1]d, preset: web request}\n"), "limit of 100 call paths"},
		{"errors", entry + numbered(5000, "    f%[1]d: 1\n"), "too many errors"},
		{"repeated errors", "x-a: &a {" + numbered(150, "f%[1]d: 1,") + "}\n" + entry + "    methods:\n" + numbered(3000, "      /a.B/M%[1]d: *a\n"), "too many errors"},
		{"rules", withRules(1000) + numbered(50, "  - {dependency: d%[1]d, callPath: web request, methods: *rules}\n"), "limit of 50000 entries and method rules"},
	}
}

func TestInputPastALimitIsRefused(t *testing.T) {
	underrace.Skip(t)
	for _, c := range refusals() {
		t.Run(c.name, func(t *testing.T) {
			_, err := policyfile.Parse("retry.yaml", []byte(c.text))
			assert.ErrorContains(t, err, c.says)
		})
	}
	parse(t, entry+strings.Repeat("#", 1<<20-len(entry)))
}

func TestHugeFileIsNotReadToItsEnd(t *testing.T) {
	path := filepath.Join(t.TempDir(), "retry.yaml")
	require.NoError(t, os.WriteFile(path, nil, 0o600))
	require.NoError(t, os.Truncate(path, 64<<30)) // sparse
	_, err := policyfile.Load(path)
	assert.ErrorContains(t, err, "over the limit of 1 MiB")
}

func TestLookupAmong5000RulesAllocatesNothing(t *testing.T) {
	underrace.Skip(t)
	set := ledger(t, withRules(5000))
	for method, want := range map[string]int{"/a.B/M4999": 700, "/a.B/Other": 1500} {
		var b policy.Budget
		assert.Zero(t, testing.AllocsPerRun(100, func() { b = set.Lookup("", method) }))
		assert.EqualValues(t, want, b.AttemptTimeout/ms)
	}
}

func BenchmarkRefusal(b *testing.B) {
	for _, c := range refusals() {
		b.Run(c.name, func(b *testing.B) {
			for data := []byte(c.text); b.Loop(); {
				_, err := policyfile.Parse("retry.yaml", data)
				require.Error(b, err)
			}
		})
	}
}

func BenchmarkParse5000Rules(b *testing.B) {
	for text := withRules(5000); b.Loop(); {
		parse(b, text)
	}
}

func BenchmarkLookup(b *testing.B) {
	for _, n := range []int{5, 5000} {
		b.Run(fmt.Sprint(n, " rules"), func(b *testing.B) {
			set := ledger(b, withRules(n))
			for i := range n { // as if every method were in use
				set.Lookup("", fmt.Sprint("/a.B/M", i))
			}
			b.ReportAllocs()
			for b.Loop() {
				set.Lookup("", "/a.B/M3")
			}
		})
	}
}
