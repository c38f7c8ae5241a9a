package document

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// These keep a file that is no policy at all from costing much time, or filling a log.
const (
	maxErrors  = 200
	maxRepeats = 10_000
)

// A Problem is an error or a warning. Line counts from 1, and is 0 for the file as a whole.
type Problem struct {
	File    string
	Line    int
	Message string
	// Warning is the name of a warning, and "" for an error.
	Warning string
}

func (p Problem) String() string {
	place := Printable(p.File)
	if p.Line > 0 {
		place += ":" + strconv.Itoa(p.Line)
	}
	if p.Warning != "" {
		return place + ": warning: " + p.Message + " [" + p.Warning + "]"
	}
	return place + ": " + p.Message
}

// A Report collects the problems of one file.
type Report struct {
	File string

	problems []Problem
	// seen drops repeats, since an anchor is read once for each alias.
	seen            map[Problem]bool
	errors, repeats int
}

// Errorf adds an error.
func (r *Report) Errorf(line int, format string, args ...any) {
	switch {
	case r.Full():
	case r.add(Problem{Line: line, Message: fmt.Sprintf(format, args...)}):
		r.errors++
	default:
		r.repeats++
	}
}

// Warnf adds a warning of the given name.
func (r *Report) Warnf(line int, name, format string, args ...any) {
	r.add(Problem{Line: line, Message: fmt.Sprintf(format, args...), Warning: name})
}

func (r *Report) add(p Problem) bool {
	p.File = r.File
	if r.seen[p] {
		return false
	}
	if r.seen == nil {
		r.seen = make(map[Problem]bool)
	}
	r.seen[p] = true
	r.problems = append(r.problems, p)
	return true
}

// Failed reports whether there is an error.
func (r *Report) Failed() bool { return r.errors > 0 }

// Full reports whether further errors are dropped.
func (r *Report) Full() bool { return r.errors >= maxErrors || r.repeats >= maxRepeats }

// Problems returns the problems in the order of their lines.
func (r *Report) Problems() []Problem {
	problems := slices.Clone(r.problems)
	slices.SortStableFunc(problems, func(a, b Problem) int { return cmp.Compare(a.Line, b.Line) })
	if r.Full() {
		problems = append(problems, Problem{File: r.File, Message: "too many errors; mend these to see the rest"})
	}
	return problems
}

// Err joins what convert makes of each error, in the order of their lines. It returns nil if there is no error.
func (r *Report) Err(convert func(Problem) error) error {
	var errs []error
	for _, p := range r.Problems() {
		if p.Warning == "" {
			errs = append(errs, convert(p))
		}
	}
	return errors.Join(errs...)
}

// Printable returns text as it is, or quoted if it could act on a terminal or a log.
func Printable(text string) string {
	if IsPrintable(text) {
		return text
	}
	return strconv.Quote(text)
}

// IsPrintable reports whether text is valid UTF-8 with no control or invisible characters.
func IsPrintable(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r == '\uFFFD' || !strconv.IsPrint(r) })
}
