package policyfile_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/policy/policyfile"
)

func TestObserveHoldsForTheWholeDependency(t *testing.T) {
	const rule = "    methods: {/a.B/C: {timeoutMs: 700}}\n"
	for text, want := range map[string]bool{
		entry + rule + job:                                         false,
		entry + rule + job + "    observe: true":                   true,
		entry + rule + job + "observe: true":                       true,
		entry + rule + job + "    observe: false\nobserve: true":   false,
		"observe: no\n" + entry + rule + job + "    observe: true": true,
	} {
		set := ledger(t, text)
		for _, path := range []policy.CallPath{policy.PathWebRequest, policy.PathScheduledJob} {
			assert.Equal(t, want, set.Lookup(path, "/a.B/C").Observe, text)
			assert.Equal(t, want, set.LookupHTTP(path, "GET", "/a").Observe, text)
		}
	}
}

func TestAFileMayHaveNoDependencies(t *testing.T) {
	for _, text := range []string{"version: 1\nobserve: true", "version: 1\nobserve: false", "version: 1\nbudgets: []"} {
		file := parse(t, text)
		assert.Empty(t, file.Dependencies())
		_, err := file.Dependency("ledger")
		assert.EqualError(t, err, `retry.yaml: unknown dependency "ledger"; the file has none, so add an entry to budgets`)
	}
	for _, cutShort := range []string{"version: 1\n", "version: 1\nobserve:", "version: 1\nobserve: true\nbudgets:\n"} {
		_, err := policyfile.Parse("retry.yaml", []byte(cutShort))
		assert.Error(t, err, cutShort)
	}
}
