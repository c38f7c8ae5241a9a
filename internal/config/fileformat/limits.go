package fileformat

import (
	"strings"

	"github.com/retrybudget/retrybudget/internal/config/document"
)

// Limits is a limits file with no error in it. A platform team writes one, and it holds for the policy files of
// other teams, whatever their own limits say. It never changes, and is safe for concurrent use.
type Limits struct {
	// file is the name for messages.
	file     string
	ceilings settings
}

// ParseLimits returns nil if, and only if, it has added an error to report.
func ParseLimits(data []byte, report *document.Report) *Limits {
	root, ok := document.Parse(data, report)
	if !ok {
		return nil
	}
	fields, ok := root.Fields()
	if !ok || !readVersion(root, fields) {
		return nil
	}
	l := &Limits{file: document.Printable(report.File)}
	for _, v := range fields {
		switch {
		case v.Name == "version", v.Name == "$schema", strings.HasPrefix(v.Name, "x-"):
		case v.Name == "limits":
			l.ceilings = readCeilings(v)
		default:
			v.Errorf("unknown field %q; %s", v.Name, document.Suggest(v.Name, []string{"version", "limits", "x-anything"}))
		}
	}
	if report.Failed() {
		return nil
	}
	return l
}
