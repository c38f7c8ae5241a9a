// Package document reads YAML and JSON as values that know their line, and collects what is wrong with them.
package document

import (
	"encoding/json"
	"io"
	"os"

	"go.yaml.in/yaml/v3"
)

const (
	// MaxSize is the most bytes that a document may have.
	MaxSize = 1 << 20
	// maxExpanded bounds a document with each alias counted as what it stands for.
	maxExpanded = 4 << 20
)

// ReadFile reads no more of a file than [Parse] needs to refuse it.
func ReadFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close() //nolint:errcheck // it was only read
	return Read(f)
}

// Read is ReadFile for a file that is open.
func Read(r io.Reader) ([]byte, error) { return io.ReadAll(io.LimitReader(r, MaxSize+1)) }

// Parse returns the root of the one document in data, or false after it has reported why there is none.
func Parse(data []byte, report *Report) (Value, bool) {
	if len(data) > MaxSize {
		report.Errorf(0, "the file is over the limit of 1 MiB; split it")
		return Value{}, false
	}
	if plain := withoutComments(data); json.Valid(plain) {
		data = plain
	}
	switch docs, err := decode(data); {
	case err != nil:
		reportSyntax(report, data, err)
	case len(docs) == 0:
		report.Errorf(0, "the file is empty")
	case len(docs) > 1:
		report.Errorf(docs[1].Line, "a second document starts here; remove the --- and join the two")
	case !fits(docs[0], new(maxExpanded), make(map[*yaml.Node]int)):
		report.Errorf(0, "the file's aliases expand to over 4 MiB, or refer to themselves; use fewer")
	default:
		root := docs[0].Content[0]
		return Value{Name: "the file", Line: root.Line, node: root, report: report}, true
	}
	return Value{}, false
}

// fits takes the expanded size of n from room. sizes holds the anchors that have been read to their end,
// so each node is visited once, and an alias to any other is inside its own anchor.
func fits(n *yaml.Node, room *int, sizes map[*yaml.Node]int) bool {
	if n.Kind == yaml.AliasNode {
		size, complete := sizes[n.Alias]
		*room -= size
		return complete && *room >= 0
	}
	before := *room
	*room -= 1 + len(n.Value)
	for _, child := range n.Content {
		if !fits(child, room, sizes) {
			return false
		}
	}
	if n.Anchor != "" {
		sizes[n] = before - *room
	}
	return *room >= 0
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.Tag == "!!null" }
