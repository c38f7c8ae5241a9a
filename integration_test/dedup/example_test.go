package dedup_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
)

func read(t *testing.T, path string) string {
	text, err := os.ReadFile("../../" + path)
	require.NoError(t, err)
	return string(text)
}

// block returns the first fenced block of a page that holds the given text.
func block(t *testing.T, page, holding string) string {
	for i, part := range strings.Split(read(t, page), "```") {
		if _, body, _ := strings.Cut(part, "\n"); i%2 == 1 && strings.Contains(body, holding) {
			return body
		}
	}
	require.FailNow(t, "no such block", "%s: %s", page, holding)
	return ""
}

func TestPaymentsExampleIsAsDocumented(t *testing.T) {
	underrace.Skip(t) // The program that it runs is built without the detector anyway.
	t.Parallel()
	const page = "docs/recipes.md"
	// Reading the files tells go test's cache that this test depends on them.
	read(t, "examples/payments/ledger.go")
	read(t, "examples/payments/main.go")

	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), "go", "run", "../../examples/payments")
	cmd.Env, cmd.Stderr = append(os.Environ(), "DATABASE_URL="+testdb.StartPostgres(t).Schema(t)), &stderr
	output, err := cmd.Output()
	require.NoError(t, err, stderr.String())
	assert.Equal(t, block(t, page, "Charges in the ledger"), string(output))
}
