package fileformat

import (
	"slices"
	"strings"

	"github.com/retrybudget/retrybudget/internal/config/document"
)

// Limits is a limits file with no error in it. A platform team writes one, and it holds for the policy files of
// other teams, whatever their own limits say. It never changes, and is safe for concurrent use.
type Limits struct {
	// file is the name for messages, and line is that of the key "limits".
	file     string
	line     int
	ceilings settings
	// allowed is by the exact name of a dependency.
	allowed map[string]grant
}

// A grant is one dependency's item under "allow".
type grant struct {
	line       int
	exceptions []exception
}

// An exception names one kind of setting that a limits file refuses unless it allows it.
type exception string

// The names are part of the file format.
const (
	largeAllowance  exception = "large-allowance"
	finalCodes      exception = "final-codes"
	wholeIdempotent exception = "all-idempotent"
)

var exceptions = []exception{largeAllowance, finalCodes, wholeIdempotent}

const allowKey = "allow"

// ParseLimits returns nil if, and only if, it has added an error to report.
func ParseLimits(data []byte, report *document.Report) *Limits {
	root, ok := document.Parse(data, report)
	if !ok {
		return nil
	}
	l := &Limits{file: document.Printable(report.File), allowed: make(map[string]grant)}
	if l.read(root); report.Failed() {
		return nil
	}
	return l
}

func (l *Limits) read(root document.Value) {
	fields, ok := root.Fields()
	if !ok || !isLimitsFile(fields) || !readVersion(root, fields) {
		return
	}
	for _, v := range fields {
		switch {
		case readElsewhere(v.Name):
		case v.Name == "limits":
			// A policy file may leave this empty. Here, a file that was cut short would silently lift every ceiling.
			if v.IsNull() {
				v.Errorf("limits is empty; give it ceilings, or write limits: {} to have none")
			}
			l.line, l.ceilings = v.Line, readCeilings(v)
		case v.Name == allowKey:
			for _, v := range optionalFields(v) {
				l.readGrant(v)
			}
		case named(limitFields, v.Name) != nil:
			v.Errorf("unknown field %q; it belongs under limits, so indent it", v.Name)
		default:
			v.Errorf("unknown field %q; %s", v.Name, document.Suggest(v.Name, []string{"version", "limits", allowKey, "x-anything"}))
		}
	}
	if l.line == 0 {
		root.Errorf("limits is missing; add ceilings such as limits: {maxAttempts: 3}, or limits: {} to have none")
	}
}

// isLimitsFile reports an error for a file of another kind. A team's own policy file has a version and may have
// limits too, so it must not pass for the platform's.
func isLimitsFile(fields []document.Value) bool {
	for _, v := range fields {
		switch v.Name {
		case "budgets", observe.name:
			v.Errorf("this is a policy file, not a limits file, since it has %s; a limits file has only version, limits and allow", v.Name)
			return false
		case "methodConfig":
			v.Errorf("this is a gRPC service config, not a limits file, which has only version, limits and allow")
			return false
		}
	}
	return true
}

func (l *Limits) readGrant(v document.Value) {
	switch {
	case v.Name == "" || strings.Contains(v.Name, "*") || !document.IsPrintable(v.Name):
		v.Errorf("allow takes the exact name of each dependency, not %q", v.Name)
	case slices.Contains(exceptions, exception(v.Name)):
		v.Errorf("%s is an exception; put the dependency first, as in ledger: [%[1]s]", v.Name)
	case v.IsNull():
		v.Errorf("the exceptions of %s are missing; list some, such as [%s], or remove the line", v.Name, finalCodes)
	default:
		l.allowed[v.Name] = grant{line: v.Line, exceptions: readNames(v, "exception", exceptions)}
	}
}
