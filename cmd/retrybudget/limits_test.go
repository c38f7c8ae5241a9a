package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	exampleLimits = "../../examples/org/limits.yaml"
	examplePolicy = "../../examples/retry.yaml"
	reckless      = entry + `    maxAttempts: 8
    allowance: {disabled: true}
    defaultSafety: idempotent
    acceptWarnings: [many-attempts, attempts-do-not-fit, all-idempotent]
`
)

func TestLimitsRefuseWhatStrictLetsPass(t *testing.T) {
	require.Equal(t, exitOK, tool(reckless, "check", "--strict", "-").code)

	got := tool(reckless, "check", "--limits", exampleLimits, examplePolicy, "-")
	assert.Equal(t, exitProblems, got.code)
	assert.Regexp(t, `^<stdin>:5: maxAttempts.*limits.yaml:\d.*\n<stdin>:6: allowance.*limits.yaml:\d.*\n<stdin>:7: defaultSafety.*limits.yaml:\d.*\n$`, got.stdout)
	assert.Equal(t, "2 files checked: 3 errors, 0 warnings\n", got.stderr)

	asJSON := tool(reckless, "check", "-", "--json", "--strict", "--descriptors", descriptorSet(t, "Ledger"), "--limits="+exampleLimits)
	assert.Equal(t, exitProblems, asJSON.code)
	var o outcome
	require.NoError(t, json.Unmarshal([]byte(asJSON.stdout), &o))
	assert.False(t, o.OK)
	require.Len(t, o.Problems, 3)
	for i, p := range o.Problems {
		assert.Equal(t, problem{File: "<stdin>", Line: 5 + i, Severity: severityError, Message: p.Message}, p)
		assert.Contains(t, got.stdout, p.Message)
	}
}

func TestTheExamplePassesUnderTheExampleLimits(t *testing.T) {
	assert.Equal(t, ran{exitOK, "", "1 file checked: 0 errors, 0 warnings\n"}, tool("", "check", "--strict", "--limits", exampleLimits, examplePolicy))
}

func TestCheckNeverPassesWithoutTheLimitsItWasGiven(t *testing.T) {
	for name, c := range map[string]struct {
		args []string
		code int
		says string
	}{
		"absent":         {[]string{"--limits", "absent.yaml", examplePolicy}, exitProblems, "absent.yaml: cannot be read"},
		"a policy file":  {[]string{"--limits", examplePolicy, examplePolicy}, exitProblems, "this is a policy file, not a limits file"},
		"the reverse":    {[]string{exampleLimits}, exitProblems, "a limits file, not a policy file"},
		"unset variable": {[]string{"--limits", "", examplePolicy}, exitUsage, "the name of the file is empty"},
		"overridden":     {[]string{"--limits", exampleLimits, "--limits", "-", examplePolicy}, exitUsage, "only once"},
		"no policy file": {[]string{"--limits", exampleLimits}, exitUsage, "it takes FILE..."},
	} {
		got := tool("", append([]string{"check"}, c.args...)...)
		assert.Equal(t, c.code, got.code, name)
		assert.Contains(t, got.stdout+got.stderr, c.says, name)
	}
}

func TestDocsShowWhatLimitsDo(t *testing.T) {
	page := doc(t, "limits.md")
	limits := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindStringSubmatch(page)
	require.NotNil(t, limits)
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "org.yaml"), []byte(limits[1]), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "team.yaml"), []byte(reckless), 0o600))
	t.Chdir(dir)

	got := tool("", "check", "--limits", "org.yaml", "team.yaml")
	assert.Equal(t, exitProblems, got.code)
	first, _, _ := strings.Cut(got.stdout, "\n")
	assert.Contains(t, page, "\n"+first+"\n")
}
