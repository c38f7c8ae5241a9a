package watch

import (
	"bytes"
	"regexp"
)

// This file tells how a version ends, which is the only sign of whether its writer has finished.

// endMarker matches a line of "..." that only comments follow.
var endMarker = regexp.MustCompile(`\n\.\.\.(\s+#.*)*\s*$`)

// narrow drops the zero bytes, without which the endings in UTF-16 are those in UTF-8.
func narrow(data []byte) []byte { return bytes.ReplaceAll(data, []byte{0}, nil) }

func hasEndMarker(data []byte) bool { return endMarker.Match(narrow(data)) }

func endsWithBreak(data []byte) bool { return bytes.HasSuffix(narrow(data), []byte("\n")) }

// closed reports whether data stops outside any value. A closing brace ends JSON, or at least a whole value.
func closed(data []byte) bool {
	data = bytes.TrimRight(narrow(data), " \t")
	return bytes.HasSuffix(data, []byte("\n")) || bytes.HasSuffix(data, []byte("}")) || endMarker.Match(data)
}
