package policyfile_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy/policyfile"
)

// blocks are the mappings of the format: where each is in the schema, and a file with room for one more pair.
// The numbers are such that no value clashes with another field, which a schema could not see.
var blocks = []struct {
	schema []string
	file   string
}{
	{[]string{"definitions", "entry"}, `{version: 1, budgets: [{<<: {dependency: a, callPath: web request, ` + loose + `}, %s}]}`},
	{[]string{"definitions", "rule"}, `{version: 1, budgets: [{dependency: a, callPath: web request, ` + loose + `, methods: {/a.B/C: {%s}}}]}`},
	{[]string{"definitions", "entry", "properties", "allowance"}, `{version: 1, budgets: [{dependency: a, callPath: web request, allowance: {%s}}]}`},
	{[]string{"properties", "limits"}, `{version: 1, limits: {%s}, budgets: [{dependency: a, callPath: web request, maxAttempts: 1, timeoutMs: 1, totalBudgetMs: 1}]}`},
}

const loose = "totalBudgetMs: 1000, timeoutMs: 1, baseDelayMs: 0, maxDelayMs: 1000, maxAttempts: 1"

func compileSchema(t *testing.T, file string) func(text string) error {
	t.Helper()
	schema, err := jsonschema.NewCompiler().Compile(file)
	require.NoError(t, err)
	return func(text string) error {
		var tree any
		require.NoError(t, yaml.Unmarshal([]byte(text), &tree))
		return schema.Validate(tree)
	}
}

func propertiesAt(t *testing.T, file string, path []string) []string {
	t.Helper()
	data, err := os.ReadFile(file)
	require.NoError(t, err)
	var object map[string]json.RawMessage
	for _, key := range slices.Concat(path, []string{"properties", ""}) {
		object = nil
		require.NoError(t, json.Unmarshal(data, &object))
		data = object[key]
	}
	return slices.Sorted(maps.Keys(object))
}

func TestSchemaHasTheLoadersFields(t *testing.T) {
	for _, block := range blocks {
		_, err := policyfile.Parse("f", fmt.Appendf(nil, block.file, "qqqqqqqqqqqqqqqqqqqqqqqq: 1"))
		require.Error(t, err)
		_, list, _ := strings.Cut(strings.ReplaceAll(err.Error(), "allowance.", ""), "use one of: ")
		assert.ElementsMatch(t, strings.Split(list, ", "), propertiesAt(t, "schema.json", block.schema))
	}
}

func TestSchemaAndLoaderAgreeOnEveryField(t *testing.T) {
	underrace.Skip(t)
	validate := compileSchema(t, "schema.json")
	values := []string{
		"-1", "0", "1", "2", "8", "9", "0.5", "1.5", "3s", "true", "high", "medium", "low", "idempotent", "keyed", "confirmed", "unsafe",
		"web request", "message handler", "scheduled job step", "command line", "within", `""`, "[]", "[OK]", "[NOPE]", "{}", "{a: 1}",
		"[CANCELLED, UNKNOWN, INVALID_ARGUMENT, DEADLINE_EXCEEDED, NOT_FOUND, ALREADY_EXISTS, PERMISSION_DENIED, RESOURCE_EXHAUSTED, " +
			"FAILED_PRECONDITION, ABORTED, OUT_OF_RANGE, UNIMPLEMENTED, INTERNAL, UNAVAILABLE, DATA_LOSS, UNAUTHENTICATED]",
		`{"*": {}, /*: {}, /a.*: {}, /a.B/*: {}, /a.B/C*: {}, /a.B/C: {}}`, "{/a.B: {}}", "{/a.*/C: {}}",
		"[408, 502-504, 599]", "[399]", "[600]", "[5xx]", "{POST /v1/a: {}, ANY /v1/a/*: {}, GET /*: {}}", "{SEND /a: {}}", `{"GET /a?b": {}}`,
		"[4XX, 5Xx]", "[3xx]", "[50x]", "[4xx-5xx]", `{"GET /a/{id}/b": {}, "GET /{é}/b*": {}, "GET /{a}*": {}, "GET /a/{r...}": {}, "GET /{$}": {}}`,
		`{"GET /a{id}": {}}`, `{"GET /{id}a": {}}`, `{"GET /{}": {}}`, `{"GET /{1}": {}}`, `{"GET /{r...}/a": {}}`, `{"GET /{$}*": {}}`,
	}
	// The loader also takes a number for a name, and one code for a list.
	lenient := regexp.MustCompile(`^(dependency: ([-\d.]+|true)|retryOn: \d)$`)
	for _, block := range blocks {
		for _, field := range append(propertiesAt(t, "schema.json", block.schema), "other") {
			accepted := false
			for _, value := range values {
				pair := field + ": " + value
				if field == "hedgeAfterMs" {
					pair += ", timeoutMs: 100"
				}
				text := fmt.Sprintf(block.file, pair)
				_, err := policyfile.Parse("f", []byte(text))
				if verdict := validate(text); !lenient.MatchString(pair) {
					assert.Equal(t, verdict == nil, err == nil, "%s\nschema: %v\nloader: %v", text, verdict, err)
				}
				accepted = accepted || err == nil
			}
			assert.Equal(t, field != "other", accepted, field)
		}
	}
}

func TestSchemaAndLoaderAgreeOnWholeFiles(t *testing.T) {
	validate := compileSchema(t, "schema.json")
	imported, err := policyfile.ImportServiceConfig("f", []byte(serviceConfig), "")
	require.NoError(t, err)
	for text, valid := range map[string]bool{
		fixture(t):                        true,
		string(imported):                  true,
		entry + "$schema: ./schema.json":  true,
		within:                            true,
		bare:                              false,
		bare + "    preset: command line": true,
		bare + "    preset: within":       false,
		bare + "    callPath: within":     false,
		bare + "    callPath: own\n    preset: within":         false,
		bare + "    callPath: within\n    totalBudgetMs: 9":    true,
		bare + "    callPath: within\n    preset: web request": true,
		entry + "other: 1":                    false,
		"version: 1":                          false,
		"version: 1\nbudgets: []":             true,
		"version: 1\nobserve: false":          true,
		"version: 1\nobserve: 7":              false,
		"version: 1\nobserve: true\nbudgets:": false,
		entry + "observe: true":               true,
		"version: 1\nbudgets: [{}]":           false,
		entry[len("version: 1\n"):]:           false,
		strings.Replace(entry, "1", "2", 1):   false,
	} {
		_, err := policyfile.Parse("f", []byte(text))
		assert.Equal(t, valid, err == nil, "loader: %s", text)
		assert.Equal(t, valid, validate(text) == nil, "schema: %s", text)
	}
}
