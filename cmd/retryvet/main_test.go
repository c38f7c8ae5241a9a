package main_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	library  = "github.com/retrybudget/retrybudget"
	checkout = "../.."
)

var retryvet string // The path of the program under test.

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "retryvet")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)                       //nolint:errcheck // it is only a temporary folder
	retryvet = filepath.Join(dir, "retryvet.exe") // Windows needs the suffix, and the others do not mind it.
	if output, err := exec.Command("go", "build", "-o", retryvet, ".").CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v: %s", err, output))
	}
	m.Run()
}

func run(t *testing.T, dir, program string, args ...string) (output string, status int) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir = dir
	text, err := cmd.CombinedOutput()
	if _, exited := errors.AsType[*exec.ExitError](err); !exited {
		require.NoError(t, err)
	}
	return string(text), cmd.ProcessState.ExitCode()
}

// findings lists the file and the check of each finding in the output.
func findings(output string) (found []string) {
	for _, m := range regexp.MustCompile(`(?m)^(?:\./)?(\S+\.go):\d+:\d+: (\w+):`).FindAllStringSubmatch(filepath.ToSlash(output), -1) {
		found = append(found, m[1]+" "+m[2])
	}
	return found
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func write(t *testing.T, dir, name, text string) {
	t.Helper()
	require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
}

// userModule copies source into a new module that requires this checkout of the library. It borrows
// the library's requirements, since go mod tidy would need the network.
func userModule(t *testing.T, name, source string) string {
	t.Helper()
	root, err := filepath.Abs(checkout)
	require.NoError(t, err)
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(source)))
	write(t, dir, "go.sum", read(t, filepath.Join(root, "go.sum")))
	write(t, dir, "go.mod", strings.Replace(read(t, filepath.Join(root, "go.mod")), library, name, 1)+
		fmt.Sprintf("require %s v0.0.0\nreplace %[1]s => %q\n", library, root))
	return dir
}

func TestTheExamplesAreClean(t *testing.T) {
	output, status := run(t, checkout, retryvet, "./examples/...")
	assert.Zero(t, status, output)
	assert.Empty(t, findings(output))
}

func TestEachExcuseInTheExamplesHidesAFinding(t *testing.T) {
	dir := userModule(t, library+"/examples/copy", filepath.Join(checkout, "examples"))
	directive, excuses := regexp.MustCompile(`//retryvet:ignore.*`), 0
	require.NoError(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(name, ".go") {
			text := read(t, filepath.Join(dir, name))
			excuses += len(directive.FindAllString(text, -1))
			write(t, dir, name, directive.ReplaceAllString(text, ""))
		}
		return err
	}))

	output, status := run(t, dir, retryvet, "./...")
	assert.Equal(t, 1, status, output)
	assert.Contains(t, findings(output), "chain/main.go library")
	assert.Len(t, findings(output), excuses, output)
}

func TestAnEarlierRunDoesNotChangeTheFindings(t *testing.T) {
	for name, command := range map[string][]string{"by itself": {retryvet}, "under go vet": {"go", "vet", "-vettool=" + retryvet}} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/layered")))
			for _, pkg := range []string{"./outer", "./inner", "./inner", "./outer"} {
				output, status := run(t, dir, command[0], append(command[1:], pkg)...)
				if pkg == "./inner" {
					assert.Equal(t, []string{"inner/inner.go bare"}, findings(output))
					assert.Equal(t, 1, status)
				} else {
					assert.Empty(t, output)
					assert.Zero(t, status)
				}
			}
		})
	}
}

// The analyzer's own tests cannot import the library, so its sanctioned ways are tested here.
func TestOnlyMisuseOfTheLibraryIsReported(t *testing.T) {
	output, _ := run(t, userModule(t, "shop", "testdata/shop"), retryvet, "./...")
	assert.ElementsMatch(t, []string{"misuse.go loop", "misuse.go loop", "misuse.go context"}, findings(output), output)
}

// Under go vet each package is analysed by a process of its own, so facts travel through files.
func TestGoVetFindsWhatTheAnalyzersTestsExpect(t *testing.T) {
	const dir = "analyzer/testdata"
	files, err := fs.Glob(os.DirFS(dir), "*/*.go")
	require.NoError(t, err)
	var wanted []string
	for _, file := range files {
		for i, line := range strings.Split(read(t, filepath.Join(dir, file)), "\n") {
			if strings.Contains(line, "// want ") {
				wanted = append(wanted, fmt.Sprintf("%s:%d", file, i+1))
			}
		}
	}
	output, _ := run(t, dir, retryvet, "./...")
	got := regexp.MustCompile(`(?m)^\S+\.go:\d+`).FindAllString(filepath.ToSlash(output), -1)
	require.NotEmpty(t, wanted)
	assert.ElementsMatch(t, wanted, got)
}

func TestATypeErrorIsReportedWithoutAPanic(t *testing.T) {
	dir := t.TempDir()
	write(t, dir, "go.mod", "module broken\ngo 1.26\n")
	write(t, dir, "broken.go", "package broken\nfunc F(fn func() error) { for fn(missing) != nil {} }\n")
	output, status := run(t, dir, retryvet, "./...")
	assert.Equal(t, 1, status)
	assert.Contains(t, output, "undefined: missing")
	assert.NotContains(t, output, "panic")
}

func TestHelpNamesTheChecks(t *testing.T) {
	output, status := run(t, ".", retryvet, "-h")
	assert.Zero(t, status)
	assert.Regexp(t, `(?s)Usage: retryvet.*loop.*library.*context.*bare`, output)
}
