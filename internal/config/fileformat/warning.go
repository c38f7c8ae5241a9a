package fileformat

import (
	"slices"

	"github.com/retrybudget/retrybudget/internal/config/document"
)

// A Warning names a kind of advice, so that a file can accept it.
type Warning string

// The names are part of the file format. Only descriptors can show the last three.
const (
	AttemptsDoNotFit Warning = "attempts-do-not-fit"
	ManyAttempts     Warning = "many-attempts"
	idleHedge        Warning = "idle-hedge"
	similarNames     Warning = "similar-names"
	unstatedSafety   Warning = "unstated-safety"
	foreignService   Warning = "foreign-service"
	allIdempotent    Warning = "all-idempotent"
)

// AcceptKey is the field that lists the warnings which an entry or a rule accepts.
const AcceptKey = "acceptWarnings"

var warnings = []Warning{AttemptsDoNotFit, ManyAttempts, idleHedge, similarNames, unstatedSafety, foreignService, allIdempotent}

func readAccepted(v document.Value) []Warning { return readNames(v, "warning", warnings) }

// warn reports a warning at line, unless the rule or its entry accepts it.
func (at place) warn(report *document.Report, w Warning, line int, format string, args ...any) {
	if !slices.Contains(at.rule.accepted, w) && !slices.Contains(at.entry.accepted, w) {
		report.Warnf(line, string(w), format, args...)
	}
}
