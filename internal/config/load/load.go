// Package load reads policy files and limits files for a running program, which wants an error and no warnings.
// What is wrong inside a file comes as joined [*policyfile.Error] values.
package load

import (
	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/internal/config/fileformat"
	"github.com/retrybudget/retrybudget/policy/policyfile"
)

// Limits reads the limits file at path. If it cannot be read, the error is that of package os.
func Limits(path string) (*fileformat.Limits, error) {
	data, err := document.ReadFile(path)
	if err != nil {
		return nil, err
	}
	report := &document.Report{File: path}
	limits := fileformat.ParseLimits(data, report)
	return limits, report.Err(asError)
}

// Policy parses a policy file, and holds it to limits unless they are nil. name is only for messages.
func Policy(name string, data []byte, limits *fileformat.Limits) (*fileformat.File, error) {
	report := &document.Report{File: name}
	file := fileformat.ParseUnder(limits, data, report)
	return file, report.Err(asError)
}

func asError(p document.Problem) error {
	return &policyfile.Error{File: p.File, Line: p.Line, Message: p.Message}
}
