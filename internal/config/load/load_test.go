package load_test

import (
	"encoding/binary"
	"io/fs"
	"os"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/config/fileformat"
	"github.com/retrybudget/retrybudget/internal/config/load"
	"github.com/retrybudget/retrybudget/policy/policyfile"
)

const (
	// entry is four lines, so what a test adds starts on line 5.
	entry   = "version: 1\nbudgets:\n  - dependency: ledger\n    callPath: web request\n"
	methods = entry + "    methods:\n"

	noCeilings = "version: 1\nlimits: {}\n"
	ceilings   = "version: 1\nlimits:\n  maxAttempts: 3\n  totalBudgetMs: 10000\n  timeoutMs: 2000\n"
)

// readLimits loads text from a file named org.yaml.
func readLimits(t *testing.T, text string) (*fileformat.Limits, error) {
	t.Helper()
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("org.yaml", []byte(text), 0o600))
	return load.Limits("org.yaml")
}

func limitsOf(t *testing.T, text string) *fileformat.Limits {
	t.Helper()
	limits, err := readLimits(t, text)
	require.NoError(t, err)
	return limits
}

// errorsUnder returns the errors of a policy file named team.yaml that is valid without limits.
func errorsUnder(t *testing.T, limits *fileformat.Limits, text string) []string {
	t.Helper()
	_, err := load.Policy("team.yaml", []byte(text), nil)
	require.NoError(t, err, text)
	file, err := load.Policy("team.yaml", []byte(text), limits)
	require.Equal(t, err == nil, file != nil)
	return errorsIn(t, err)
}

func errorsIn(t *testing.T, err error) (texts []string) {
	t.Helper()
	if err == nil {
		return nil
	}
	var joined interface{ Unwrap() []error }
	require.ErrorAs(t, err, &joined)
	for _, err := range joined.Unwrap() {
		var e *policyfile.Error
		require.ErrorAs(t, err, &e)
		texts = append(texts, e.Error())
	}
	return texts
}

func TestEachMistakeInALimitsFileGetsOneMessage(t *testing.T) {
	for text, says := range map[string]string{
		"":                                       "org.yaml: the file is empty",
		"version: 1\n":                           "org.yaml:1: limits is missing",
		"version: 1\nlimits:\n":                  "org.yaml:2: limits is empty; give it ceilings, or write limits: {}",
		"limits: {}":                             "org.yaml:1: version is missing",
		"version: 2\nnovelty: 1":                 "org.yaml:1: the file is version 2",
		entry + "limits: {maxAttempts: 3}":       "org.yaml:2: this is a policy file, not a limits file",
		"version: 1\nobserve: true":              "org.yaml:2: this is a policy file, not a limits file",
		`{"methodConfig": []}`:                   "org.yaml:1: this is a gRPC service config, not a limits file",
		"version: 1\nlimits: {maxAtempts: 3}":    `org.yaml:2: unknown field "maxAtempts"; did you mean "maxAttempts"?`,
		"version: 1\nlimits: {timeoutMs: 3s}":    "so write 3000",
		"version: 1\nlimits: {maxAttempts: 0}":   "must be more than 0",
		ceilings + "  allow: {}":                 `org.yaml:6: unknown field "allow"; it stands at the top level of a limits file`,
		noCeilings + "maxAttempts: 3":            `org.yaml:3: unknown field "maxAttempts"; it belongs under limits`,
		noCeilings + "alow: {}":                  `did you mean "allow"?`,
		noCeilings + "allow: [final-codes]":      "org.yaml:3: allow must be a mapping",
		noCeilings + "allow: {a: [final-code]}":  `org.yaml:3: unknown exception "final-code"; did you mean "final-codes"?`,
		noCeilings + "allow:\n  a:":              "org.yaml:4: the exceptions of a are missing",
		noCeilings + `allow: {"*": final-codes}`: "allow takes the exact name of each dependency",
		noCeilings + `allow: {"": final-codes}`:  "allow takes the exact name of each dependency",
		noCeilings + "allow: {final-codes: [a]}": "put the dependency first",
		noCeilings + strings.Repeat("#", 1<<20):  "over the limit of 1 MiB",
		noCeilings + "x-a: &a [*a]":              "refer to themselves",
	} {
		limits, err := readLimits(t, text)
		assert.Nil(t, limits)
		all := errorsIn(t, err)
		require.Len(t, all, 1, says)
		assert.Contains(t, all[0], says)
	}

	_, err := load.Limits("absent.yaml")
	assert.ErrorIs(t, err, fs.ErrNotExist)
}

func TestALimitsFileIsNoPolicyFile(t *testing.T) {
	for _, text := range []string{noCeilings, ceilings, ceilings + "allow: {ledger: [final-codes]}"} {
		_, err := load.Policy("org.yaml", []byte(text), nil)
		all := errorsIn(t, err)
		require.Len(t, all, 1, text)
		assert.Contains(t, all[0], "a limits file, not a policy file")
	}
}

func TestLimitsFilesAsPeopleSaveAndTypeThem(t *testing.T) {
	const clean = "version: 1\nlimits: {maxAttempts: 3}\nallow: {ledger: [final-codes]}\n"
	wide, err := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\uFEFF"+clean)))
	require.NoError(t, err)
	for name, text := range map[string]string{
		"clean":       clean,
		"BOM":         "\uFEFF" + clean,
		"UTF-16":      string(wide),
		"CRLF":        strings.ReplaceAll(clean, "\n", "\r\n"),
		"JSON":        "{\"$schema\": \"a\", \"version\": 1, // ours\n\"limits\": {\"maxAttempts\": 3}, \"allow\": {\"ledger\": [\"final-codes\"]}}",
		"spelling":    strings.NewReplacer("3", `"3"`, "[final-codes]", "Final_Codes", "ledger", `" ledger "`).Replace(clean),
		"with anchor": "x-old: &old [final-codes]\nlimits: {maxAttempts: 3}\nallow: {ledger: *old}\nversion: 1\n...",
	} {
		assert.Equal(t, []string{"team.yaml:5: maxAttempts is 4, over the limit of 3 at org.yaml:2; lower it"},
			errorsUnder(t, limitsOf(t, text), entry+"    maxAttempts: 4\n    retryOn: [NOT_FOUND]"), name)
	}
}
