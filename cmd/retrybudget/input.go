package main

import (
	"errors"
	"io"
	"io/fs"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/internal/config/fileformat"
)

// An input reads the files of one run, and keeps a report for each.
type input struct {
	stdin   io.Reader
	reports []*document.Report
	// limits hold for each policy file that is loaded. They are nil if there are none.
	limits *fileformat.Limits
}

func (in *input) report(path string) *document.Report {
	r := &document.Report{File: path}
	in.reports = append(in.reports, r)
	return r
}

// read returns a report that has failed if the file cannot be read.
func (in *input) read(path string) (data []byte, report *document.Report) {
	var err error
	if path == "-" {
		path = "<stdin>"
		data, err = document.Read(in.stdin)
	} else {
		data, err = document.ReadFile(path)
	}
	report = in.report(path)
	if err != nil {
		reportUnreadable(report, err)
	}
	return data, report
}

func reportUnreadable(report *document.Report, err error) {
	if e, ok := errors.AsType[*fs.PathError](err); ok {
		err = e.Err // the report has the path
	}
	report.Errorf(0, "cannot be read: %v", err)
}

// loadLimits reads a limits file. If that has an error the run fails, but the policy files still show their own errors.
func (in *input) loadLimits(path string) {
	if data, report := in.read(path); !report.Failed() {
		in.limits = fileformat.ParseLimits(data, report)
	}
}

// load returns nil for a policy file that has an error.
func (in *input) load(path string) (*fileformat.File, *document.Report) {
	data, report := in.read(path)
	if report.Failed() {
		return nil, report
	}
	return fileformat.ParseUnder(in.limits, data, report), report
}

// An outcome is the part that every command's result has.
type outcome struct {
	OK       bool      `json:"ok"`
	Problems []problem `json:"problems"`
}

type problem struct {
	File     string `json:"file"`
	Line     int    `json:"line"`
	Severity string `json:"severity"`
	Message  string `json:"message"`
	// Name is that of a warning.
	Name string `json:"name,omitempty"`

	text string
}

const (
	severityError   = "error"
	severityWarning = "warning"
)

func (in *input) outcome() outcome {
	o := outcome{OK: true, Problems: []problem{}}
	for _, report := range in.reports {
		o.OK = o.OK && !report.Failed()
		for _, p := range report.Problems() {
			severity := severityError
			if p.Warning != "" {
				severity = severityWarning
			}
			o.Problems = append(o.Problems, problem{p.File, p.Line, severity, p.Message, p.Warning, p.String()})
		}
	}
	return o
}

func (o outcome) succeeded() bool { return o.OK }

func (o outcome) printProblems(w io.Writer) {
	for _, p := range o.Problems {
		printf(w, "%s\n", p.text)
	}
}
