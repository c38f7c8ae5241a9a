package integration_test

import (
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
)

// The tutorial changes its files from step to step, so a test of its own compiles its code.
const tutorial = "docs/tutorial.md"

var (
	repository = os.DirFS("..")
	fenced     = regexp.MustCompile("(?ms)^ *```(\\w*)[^\n]*\n(.*?)^ *```$")
)

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := fs.ReadFile(repository, path)
	require.NoError(t, err)
	return string(text)
}

func matches(pattern, text string) (found []string) {
	for _, m := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, m[1])
	}
	return found
}

func manualPages(t *testing.T) []string {
	t.Helper()
	pages, err := fs.Glob(repository, "docs/*.md")
	require.NoError(t, err)
	return append(pages, "README.md", "CONTRIBUTING.md")
}

type codeBlock struct{ language, text string }

func codeBlocks(t *testing.T, page string) (blocks []codeBlock) {
	t.Helper()
	for _, m := range fenced.FindAllStringSubmatch(read(t, page), -1) {
		blocks = append(blocks, codeBlock{m[1], m[2]})
	}
	return blocks
}

func withPlainSpacing(code string) string { return strings.Join(strings.Fields(code), " ") }

// exampleSources returns the Go files under examples, and those named example* or recipe* in any module.
func exampleSources(t *testing.T) (sources []string) {
	t.Helper()
	isExample := regexp.MustCompile(`^examples/.*\.go$|(^|[/_])(example|recipe)[^/]*\.go$`)
	require.NoError(t, fs.WalkDir(repository, ".", func(file string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && slices.Contains([]string{".git", "testdata", "node_modules"}, entry.Name()):
			return fs.SkipDir // The compiler does not look there.
		case isExample.MatchString(file):
			sources = append(sources, withPlainSpacing(read(t, file)))
		}
		return nil
	}))
	return sources
}

func TestTheDocsCodeIsCompiled(t *testing.T) {
	sources, checked := exampleSources(t), 0
	for _, page := range manualPages(t) {
		for _, block := range codeBlocks(t, page) {
			if block.language != "go" || page == tutorial {
				continue
			}
			checked++
			holdsIt := func(source string) bool { return strings.Contains(source, withPlainSpacing(block.text)) }
			assert.True(t, slices.ContainsFunc(sources, holdsIt), "%s: no example holds this block:\n%s", page, block.text)
		}
	}
	assert.NotZero(t, checked)
}

// The test follows the tutorial in a module of its own. It saves each Go block under the name in its first
// comment, applies each diff block, and at each text block runs the program and compares the output.
func TestTheTutorialWorksAsWritten(t *testing.T) {
	underrace.Skip(t) // The program that it runs is built without the detector anyway.
	t.Parallel()
	const module = "github.com/retrybudget/retrybudget"
	checkout, err := filepath.Abs("..")
	require.NoError(t, err)
	// Our own requirements stand in for go mod tidy, which would need the network.
	dir, files := t.TempDir(), map[string]string{
		"go.mod": strings.Replace(read(t, "go.mod"), module, "shop", 1) +
			"require " + module + " v0.0.0\nreplace " + module + " => " + strconv.Quote(checkout) + "\n",
		"go.sum": read(t, "go.sum"),
	}

	ranLast := false
	for _, block := range codeBlocks(t, tutorial) {
		switch ranLast = block.language == "text"; block.language {
		case "go":
			name := matches(`\A// (\w+\.go)`, block.text)
			require.Len(t, name, 1, "this block does not name its file:\n%s", block.text)
			files[name[0]] = block.text
		case "diff":
			applyDiff(t, files, block.text)
		case "text":
			assert.Equal(t, block.text, goRun(t, dir, files))
		}
	}
	assert.True(t, ranLast, "the last change is never run")
}

// applyDiff changes the one file that holds the diff's old lines.
func applyDiff(t *testing.T, files map[string]string, diff string) {
	t.Helper()
	before := strings.Join(matches(`(?m)^[ -](.*\n)`, diff), "")
	after := strings.Join(matches(`(?m)^[ +](.*\n)`, diff), "")
	places := 0
	for name, text := range files {
		places += strings.Count(text, before)
		files[name] = strings.ReplaceAll(text, before, after)
	}
	require.Equal(t, 1, places, "places where this diff applies:\n%s", diff)
}

func goRun(t *testing.T, dir string, files map[string]string) string {
	t.Helper()
	for name, text := range files {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), "go", "run", ".")
	cmd.Dir, cmd.Stderr = dir, &stderr
	output, err := cmd.Output()
	require.NoError(t, err, stderr.String())
	return string(output)
}

func TestTheQueueRecipeShowsItsCheckedOutput(t *testing.T) {
	output := strings.Join(matches(`(?m)^\t// (order.*\n)`, read(t, "examples/queue/main_test.go")), "")
	assert.Contains(t, codeBlocks(t, "docs/recipes.md"), codeBlock{"text", output})
}

func TestEveryReasonIsDocumented(t *testing.T) {
	reasons := matches(`Reason = "(\w+)"`, read(t, "policy/decision.go"))
	require.NotEmpty(t, reasons)
	for _, reason := range reasons {
		assert.Contains(t, read(t, "docs/decisions.md"), "| `"+reason+"` |")
	}
}

func prose(t *testing.T, page string) string { return fenced.ReplaceAllString(read(t, page), "") }

// anchors returns the names that GitHub gives to a page's headings.
func anchors(t *testing.T, page string) (names []string) {
	punctuation := regexp.MustCompile(`[^\pL\pN _-]`)
	for _, heading := range matches(`(?m)^#+ (.*)`, prose(t, page)) {
		names = append(names, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading), ""), " ", "-"))
	}
	return names
}

func TestLinksLeadSomewhere(t *testing.T) {
	for _, page := range manualPages(t) {
		for _, link := range matches(`\]\(([^):]+)\)`, prose(t, page)) {
			file, anchor, _ := strings.Cut(link, "#")
			target := page
			if file != "" {
				target = path.Join(path.Dir(page), file)
			}
			if _, err := fs.Stat(repository, target); assert.NoError(t, err, page) && anchor != "" {
				assert.Contains(t, anchors(t, target), anchor, "%s links to %s", page, link)
			}
		}
	}
}

func TestTheReadmeLinksToEveryPage(t *testing.T) {
	linked := append(matches(`\]\(([^)#]+)`, read(t, "README.md")), "README.md")
	assert.Subset(t, linked, manualPages(t))
}

// Everything outside code blocks counts, even a table's bars, as it would for wc -w.
func TestTheManualStaysShort(t *testing.T) {
	words := func(pages ...string) (n int) {
		for _, page := range pages {
			n += len(strings.Fields(prose(t, page)))
		}
		return n
	}
	assert.LessOrEqual(t, words("README.md", tutorial, "docs/writes.md"), 2500, "the pages that a service's developer needs")
	assert.LessOrEqual(t, words(manualPages(t)...), 18000, "the whole manual")
}
