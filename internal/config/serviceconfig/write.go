package serviceconfig

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/retrybudget/retrybudget/internal/config/fileformat"
	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/policy"
)

const commentWidth = 100

// A writer builds YAML line by line. Text from the config reaches it only quoted, or as a valid pattern.
type writer struct{ strings.Builder }

func (w *writer) line(indent int, format string, args ...any) {
	fmt.Fprintf(&w.Builder, "%*s%s\n", indent, "", fmt.Sprintf(format, args...))
}

func (w *writer) comments(indent int, all notes) {
	for _, n := range all {
		text := "# -"
		if n.Line > 0 {
			text += fmt.Sprintf(" Line %d:", n.Line)
		}
		for word := range strings.SplitSeq(n.Message, " ") {
			if indent+len(text)+len(word) >= commentWidth {
				w.line(indent, "%s", text)
				text = "#  "
			}
			text += " " + word
		}
		w.line(indent, "%s", text)
	}
}

// The entry has one attempt and all else is a rule, so that no method inherits a retry.
func (im *importer) write(dependency string) string {
	var w writer
	w.line(0, "# Imported from a gRPC service config, to which the line numbers refer.")
	w.comments(0, im.notes)
	w.line(0, "version: 1\nbudgets:")
	w.line(2, "- dependency: %s", scalar(dependency))
	w.line(4, "callPath: %s", policy.PathWebRequest)
	w.settings(4, &rule{total: noTimeout, attempts: 1})
	if im.allowance != nil {
		w.line(4, "allowance: {%s}", strings.Join(im.allowance, ", "))
	}
	if len(im.rules) > 0 {
		w.line(4, "methods:")
	}
	hedged := make(map[string]bool)
	for _, r := range im.rules {
		for _, pattern := range r.patterns {
			hedged[pattern] = r.hedgeAfter > 0
		}
	}
	for i, r := range im.rules {
		if i > 0 {
			w.line(0, "")
		}
		w.rule(r, fmt.Sprint("config", i+1), hedged)
	}
	return w.String()
}

// rule writes the settings once, and an alias of them for each further name.
func (w *writer) rule(r *rule, anchor string, hedged map[string]bool) {
	w.comments(6, r.notes)
	if len(r.patterns) == 1 {
		w.line(6, "%s:", scalar(r.patterns[0]))
	} else {
		w.line(6, "%s: &%s", scalar(r.patterns[0]), anchor)
	}
	w.settings(8, r)
	// A safety reaches narrower rules, whose methods nobody declared idempotent.
	if r.hedgeAfter == 0 && beneathAny(r.patterns, hedged) {
		w.line(8, "safety: %s", policy.Keyed)
	}
	for _, pattern := range r.patterns[1:] {
		w.line(6, "%s: *%s", scalar(pattern), anchor)
	}
}

func beneathAny(patterns []string, wider map[string]bool) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		beneath, _ := match.MostSpecific(pattern, func(covering string) bool { return wider[covering] })
		return beneath
	})
}

func (w *writer) settings(indent int, r *rule) {
	w.line(indent, "totalBudgetMs: %d", r.total)
	w.line(indent, "timeoutMs: %d", r.timeout())
	w.line(indent, "maxAttempts: %d", r.attempts)
	if r.attempts == 1 {
		return
	}
	var accepted []string
	if !r.cutsAttempts() || r.needed() > r.total {
		accepted = append(accepted, string(fileformat.AttemptsDoNotFit))
	}
	if r.attempts > fileformat.AdvisedAttempts {
		accepted = append(accepted, string(fileformat.ManyAttempts))
	}
	if accepted != nil {
		w.line(indent, "%s: [%s]", fileformat.AcceptKey, strings.Join(accepted, ", "))
	}
	// Written even if it is empty, since leaving it out means the default codes.
	w.line(indent, "retryOn: [%s]", strings.Join(fileformat.CodeNames(r.retryOn), ", "))
	if r.hedgeAfter > 0 {
		w.line(indent, "hedgeAfterMs: %d", r.hedgeAfter)
		w.line(indent, "safety: %s", policy.Idempotent)
		return
	}
	w.line(indent, "baseDelayMs: %d", r.baseDelay)
	w.line(indent, "maxDelayMs: %d", r.maxDelay)
	w.line(indent, "factor: %v", r.factor)
}

var (
	bare    = regexp.MustCompile(`^[A-Za-z/][\w./*-]*$`)
	keyword = regexp.MustCompile(`(?i)^(null|true|false|yes|no|on|off|y|n)$`)
)

// scalar returns printable text as YAML. For such text, Go's quoting is YAML's too.
func scalar(text string) string {
	if bare.MatchString(text) && !keyword.MatchString(text) {
		return text
	}
	return strconv.Quote(text)
}
