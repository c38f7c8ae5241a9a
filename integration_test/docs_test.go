package integration_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("..", path))
	require.NoError(t, err)
	return string(text)
}

func matches(pattern, text string) (found []string) {
	for _, m := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, m[1])
	}
	return found
}

func TestTheDocsCodeIsCompiled(t *testing.T) {
	words := func(code string) string {
		return strings.Join(strings.Fields(code), " ")
	}
	for page, source := range map[string]string{
		"README.md":       read(t, "interceptor/example_test.go"),
		"docs/sdks.md":    read(t, "outside/recipe_test.go") + read(t, "interceptor/example_token_test.go"),
		"docs/watches.md": read(t, "examples/resume/main.go") + read(t, "examples/keep/main.go") + read(t, "examples/keep/recipes.go"),
	} {
		blocks := matches("(?s)```go\n(.*?)```", read(t, page))
		require.NotEmpty(t, blocks)
		for _, block := range blocks {
			assert.Contains(t, words(source), words(block), page)
		}
	}
}

func TestEveryReasonIsDocumented(t *testing.T) {
	reasons := matches(`Reason = "(\w+)"`, read(t, "policy/decision.go"))
	require.NotEmpty(t, reasons)
	for _, reason := range reasons {
		assert.Contains(t, read(t, "docs/decisions.md"), "| `"+reason+"` |")
	}
}

func TestLinksLeadSomewhere(t *testing.T) {
	pages, err := filepath.Glob("../docs/*.md")
	require.NoError(t, err)
	for _, page := range append(pages, "../README.md", "../CONTRIBUTING.md") {
		page = strings.TrimPrefix(page, "../")
		for _, link := range matches(`\]\(([^):]+)\)`, read(t, page)) {
			file, anchor, _ := strings.Cut(link, "#")
			target := page
			if file != "" {
				target = filepath.Join(filepath.Dir(page), file)
			}
			_, err := os.Stat(filepath.Join("..", target))
			if assert.NoError(t, err, page) && anchor != "" {
				slugs := strings.NewReplacer(" ", "-", "'", "", ",", "").Replace(strings.ToLower(read(t, target)))
				assert.Contains(t, matches(`(?m)^#+-(.*)`, slugs), anchor, page)
			}
		}
	}
}
