package main

import (
	"os"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func doc(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile("../../docs/" + name)
	require.NoError(t, err)
	return string(text)
}

func TestDocsShowWhatTheToolDoes(t *testing.T) {
	reference := doc(t, "policy-file.md")
	examples := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(reference, -1)
	require.NotEmpty(t, examples)
	for _, example := range examples {
		got := tool(example[1], "check", "--strict", "-")
		assert.Equal(t, exitOK, got.code, got.stdout)
	}

	explained := tool("", "explain", sample, "ledger", "/bank.v1.Ledger/Charge", "--call-path", "web request")
	require.Equal(t, exitOK, explained.code)
	drawing := regexp.MustCompile("(?s)```text\n( +Worst case.*?)```").FindStringSubmatch(doc(t, "cli.md"))
	require.NotNil(t, drawing)
	assert.Contains(t, explained.stdout, drawing[1])
}
