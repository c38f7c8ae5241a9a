package analyzer_test

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/tools/go/analysis/analysistest"

	"github.com/retrybudget/retrybudget/cmd/retryvet/analyzer"
)

// The folder testdata is a module that requires the real libraries. Each line there that should be
// reported has a "want" comment, and a finding on any other line fails the test. Its packages are
// loaded together, because loading grpc-go takes most of the time.
func TestEachFormIsFoundOrLeftAlone(t *testing.T) {
	// analysistest turns the module proxy off, so on a new machine it would find none of those libraries.
	output, err := exec.CommandContext(t.Context(), "go", "-C", analysistest.TestData(), "mod", "download").CombinedOutput()
	require.NoError(t, err, "%s", output)

	checks := map[string]bool{}
	for _, result := range analysistest.Run(t, analysistest.TestData(), analyzer.Analyzer, "./...") {
		require.NoError(t, result.Action.Err)
		for _, finding := range result.Action.Diagnostics {
			checks[finding.Category] = true
			assert.True(t, strings.HasPrefix(finding.Message, finding.Category+": "), finding.Message)
		}
	}
	assert.Equal(t, map[string]bool{"loop": true, "library": true, "context": true, "bare": true}, checks)
}
