package document

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"regexp"
	"slices"
	"sort"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// maxSearched bounds the files in which a syntax error's line is searched for.
const maxSearched = 128 << 10

// unescapeSlash takes out an escape that JSON has and the YAML parser lacks. Method names are full of it.
var unescapeSlash = strings.NewReplacer(`\\`, `\\`, `\/`, `/`)

// stringOrComment matches strings too, so that what looks like a comment inside one is passed over.
// One that is never closed matches to the end, or the search for its end would begin again at each later one.
var stringOrComment = regexp.MustCompile(`(?s)"(?:[^"\\]|\\.?)*(?:"|$)|//[^\n]*|/\*.*?(?:\*/|$)`)

// withoutComments takes out the comments that people add to JSON, and keeps the lines where they are.
func withoutComments(data []byte) []byte {
	return stringOrComment.ReplaceAllFunc(bytes.TrimPrefix(data, []byte("\uFEFF")), func(found []byte) []byte {
		if found[0] == '"' {
			return found
		}
		return bytes.Repeat([]byte("\n"), bytes.Count(found, []byte("\n")))
	})
}

// decode returns the first two documents that are not empty.
func decode(data []byte) ([]*yaml.Node, error) {
	if json.Valid(data) {
		data = []byte(unescapeSlash.Replace(string(data)))
	}
	var docs []*yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); len(docs) < 2; {
		doc := new(yaml.Node)
		if err := decoder.Decode(doc); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		if !isNull(doc.Content[0]) {
			docs = append(docs, doc)
		}
	}
	return docs, nil
}

var syntaxError = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)`)

var syntaxMends = map[string]string{
	"did not find expected alphabetic or numeric character": `; write a lone * as "*"`,
	"did not find expected key":                             "; check the indentation",
	"did not find expected '-' indicator":                   "; check the indentation",
	"mapping values are not allowed in this context":        "; check the indentation, and the colon on the line above",
	"invalid leading UTF-8 octet":                           "; save the file as UTF-8",
	"invalid trailing UTF-8 octet":                          "; save the file as UTF-8",
}

// suspects come in with text that is pasted, and the parser's words for them mislead.
var suspects = []struct {
	text *regexp.Regexp
	mend string
}{
	{regexp.MustCompile(`(?m)^ *\t *[\w/-]`), "; indent with spaces, not tabs"},
	{regexp.MustCompile(`\x{A0}`), "; replace the no-break space with a plain one"},
	{regexp.MustCompile(`(?m)^[ \t]*//`), "; start a comment with #"},
	{regexp.MustCompile("(?m)^```"), "; remove the Markdown fence"},
	{regexp.MustCompile(`[{,] *[A-Za-z]+ /[^\s"'{]*\{`), "; inside braces, put quotes around a rule that has a wildcard"},
}

func reportSyntax(report *Report, data []byte, err error) {
	m := syntaxError.FindStringSubmatch(err.Error())
	line, found := search(data, err)
	if !found {
		line, _ = strconv.Atoi(m[1]) // some errors have no line
	}
	mend := syntaxMends[m[2]]
	for _, s := range suspects {
		if at := s.text.FindIndex(data); at != nil {
			// The parser trips on the very line, or on the next.
			if here := 1 + bytes.Count(data[:at[0]], []byte("\n")); here == line || here == line-1 {
				line, mend = here, s.mend
			}
		}
	}
	report.Errorf(line, "not valid YAML or JSON: %.200s%s", m[2], mend)
}

// search returns how many lines it takes to bring about err. The parser itself names only the start of
// the block that it could not finish, which for a slip in indentation is far above.
func search(data []byte, err error) (line int, found bool) {
	if len(data) > maxSearched {
		return 0, false
	}
	lines := slices.Collect(bytes.Lines(data))
	i := sort.Search(len(lines), func(i int) bool {
		_, got := decode(bytes.Join(lines[:i+1], nil))
		return got != nil && got.Error() == err.Error()
	})
	return i + 1, i < len(lines)
}
