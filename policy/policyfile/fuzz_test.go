package policyfile_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/policy/policyfile"
)

func requireClearErrors(t *testing.T, err error) {
	t.Helper()
	for _, e := range errorsIn(t, err) {
		require.NotEmpty(t, e.Message)
		require.True(t, document.IsPrintable(e.Message), "%q", e.Message)
		require.False(t, strings.HasPrefix(e.Message, "budget "), "only NewSet caught this, and it knows no line: %s", e.Message)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(fixture(f))
	f.Add(entry + "    hedgeAfterMs: 5\n    methods: {a.B/*: &a {safety: unsafe}, a.B/C: {<<: [*a], longLived: no}}\n" + job)
	f.Add(`{"version": 1, "budgets": [{"dependency": "a", "callPath": "command line", "factor": 1e300}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		file, err := policyfile.Parse("f", []byte(text))
		if err != nil {
			requireClearErrors(t, err)
			return
		}
		all := budgets(t, file)
		require.GreaterOrEqual(t, len(all), len(file.Dependencies()))
		for _, b := range all {
			require.NoError(t, b.Validate())
		}
	})
}

func FuzzImportServiceConfig(f *testing.F) {
	f.Add(serviceConfig, "")
	f.Add(`{"methodConfig":[{"name":[{}],"timeout":"0.001s","hedgingPolicy":{"hedgingDelay":"9s"}}]}`, "null")
	f.Add(`{"retryThrottling":{"maxTokens":1,"tokenRatio":1e-9},"x\n: y":1}`, "a: #b")
	f.Fuzz(func(t *testing.T, config, dependency string) {
		text, err := policyfile.ImportServiceConfig("f", []byte(config), dependency)
		if err != nil {
			requireClearErrors(t, err)
			if strings.Contains(err.Error(), "would not load") {
				require.ErrorContains(t, err, "over the limit")
			}
			return
		}
		file := parse(t, string(text))
		require.Len(t, file.Dependencies(), 1)
		if name := strings.TrimSpace(dependency); name != "" {
			require.Equal(t, name, file.Dependencies()[0])
		}
		for _, b := range budgets(t, file) {
			require.True(t, b.MaxAttempts == 1 || b.Method != "" && b.RetryOn != nil, "a retry that the config did not have: %+v", b)
		}
	})
}
