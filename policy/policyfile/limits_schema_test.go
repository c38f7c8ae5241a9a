package policyfile_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/internal/config/fileformat"
)

const limitsSchema = "limits.schema.json"

func limitsProblems(text string) []document.Problem {
	report := new(document.Report)
	fileformat.ParseLimits([]byte(text), report)
	return report.Problems()
}

// choicesAt returns what the loader offers in place of an unknown name, for which file has room.
func choicesAt(t *testing.T, file string) []string {
	t.Helper()
	problems := limitsProblems(fmt.Sprintf(file, "qqqqqqqqqqqqqqqqqqqqqqqq"))
	require.Len(t, problems, 1)
	_, list, found := strings.Cut(problems[0].Message, "use one of: ")
	require.True(t, found, problems[0].Message)
	return strings.Split(list, ", ")
}

func TestLimitsSchemaAndLoaderAgree(t *testing.T) {
	ceilings := choicesAt(t, "{version: 1, limits: {%s: 1}}")
	assert.ElementsMatch(t, ceilings, propertiesAt(t, limitsSchema, []string{"properties", "limits"}))

	example, err := os.ReadFile("../../examples/org/limits.yaml")
	require.NoError(t, err)
	const least = "version: 1\nlimits: {}\n"
	files := map[string]bool{
		string(example):                         true,
		least:                                   true,
		least + "$schema: a":                    true,
		least + "allow: {}":                     true,
		least + "allow: {a: []}":                true,
		least + "allow: {a: [many-attempts]}":   false,
		least + "allow: {a: }":                  false,
		least + "allow: {a: {b: c}}":            false,
		least + "allow: {a*: [final-codes]}":    false,
		least + `allow: {"": [final-codes]}`:    false,
		least + "allow: [final-codes]":          false,
		least + "budgets: []":                   false,
		least + "other: 1":                      false,
		"version: 1":                            false,
		"version: 1\nlimits:":                   false,
		"version: 2\nlimits: {}":                false,
		"limits: {}":                            false,
		"version: 1\nlimits: {other: 1}":        false,
		"version: 1\nlimits: {timeoutMs: 1e13}": false,
	}
	for _, field := range ceilings {
		for value, valid := range map[string]bool{"1": true, "9": true, "0": false, "-1": false, "1.5": false, "3s": false, "true": false, "[1]": false} {
			files[fmt.Sprintf("version: 1\nlimits: {%s: %s}", field, value)] = valid
		}
	}
	for _, exception := range choicesAt(t, least+"allow: {a: [%s]}") {
		files[least+"allow: {a: ["+exception+"]}"] = true
	}
	values := map[string]string{"version": "1", "limits": "{}", "allow": "{}", "x-anything": "[1]"}
	var whole string
	for _, field := range choicesAt(t, least+"%s: 1") {
		whole += field + ": " + values[field] + "\n"
	}
	files[whole] = true

	validate := compileSchema(t, limitsSchema)
	for text, valid := range files {
		assert.Equal(t, valid, len(limitsProblems(text)) == 0, "loader: %s", text)
		assert.Equal(t, valid, validate(text) == nil, "schema: %s", text)
	}
}

func FuzzParseLimits(f *testing.F) {
	f.Add("version: 1\nlimits: {maxAttempts: 3}\nallow: {ledger: [final-codes], a: all-idempotent}", fixture(f))
	f.Add("version: 1\nlimits: {}\nallow: {\"a\\e\": , b: [[]]}", entry)
	f.Add("version: 1\nlimits: {}", entry+"    methods: {\"POST /{a}/\": {safety: idempotent}, /a*: {safety: idempotent}}")
	f.Fuzz(func(t *testing.T, limitsText, policyText string) {
		report := new(document.Report)
		limits := fileformat.ParseLimits([]byte(limitsText), report)
		require.Equal(t, limits == nil, report.Failed())
		if fileformat.ParseUnder(limits, []byte(policyText), report) != nil {
			parse(t, policyText) // Limits only ever refuse.
		}
		for _, p := range report.Problems() {
			require.True(t, document.IsPrintable(p.Message), "%q", p.Message)
		}
	})
}
