package policyfile

import (
	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/internal/config/fileformat"
	"github.com/retrybudget/retrybudget/internal/config/serviceconfig"
	"github.com/retrybudget/retrybudget/policy"
)

// A File is a policy file with no error in it, from [Load] or [Parse]. It never changes, and is safe
// for concurrent use. The zero value has no dependencies.
type File struct {
	name   string
	parsed fileformat.File
}

// An Error is one thing that is wrong in a file. A file's errors come joined, as by [errors.Join],
// in the order of their lines.
type Error struct {
	File string
	// Line counts from 1. It is 0 if the error is about the file as a whole.
	Line int
	// Message says what is wrong and how to mend it. Its wording may change.
	Message string
}

// Error returns "file:line: message".
func (e *Error) Error() string {
	return document.Problem{File: e.File, Line: e.Line, Message: e.Message}.String()
}

// Load reads the file at path, as [Parse] does. If it cannot, the error is that of package os.
func Load(path string) (*File, error) {
	data, err := document.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return Parse(path, data)
}

// Parse reads a policy file of up to 1 MiB, in YAML or JSON. name is only for messages.
// An [*Error] anywhere, in any dependency, fails the whole file.
func Parse(name string, data []byte) (*File, error) {
	report := &document.Report{File: name}
	parsed := fileformat.Parse(data, report)
	if parsed == nil {
		return nil, report.Err(asError)
	}
	return &File{name: name, parsed: *parsed}, nil
}

// Dependencies returns the names of the file's dependencies, in its order.
func (f *File) Dependencies() []string { return f.parsed.Names() }

// Dependency returns the policy of one dependency, for interceptor.New, httpretry.NewTransport or [policy.NewRetrier].
// A name that the file does not have is an [*Error].
func (f *File) Dependency(name string) (*policy.Set, error) {
	d, err := f.dependency(name)
	if err != nil {
		return nil, err
	}
	return d.Set, nil
}

func (f *File) dependency(name string) (*fileformat.Dependency, error) {
	d, err := f.parsed.Dependency(name)
	if err != nil {
		return nil, &Error{File: f.name, Message: err.Error()}
	}
	return d, nil
}

// ImportServiceConfig turns the JSON of a gRPC service config into the YAML of a policy file.
// What cannot carry over exactly gets a safe value and a comment, so read the result before using it.
// A method that had no retry gets none.
//
// name is only for messages. If dependency is "", it is the first service that the config names,
// or else "default".
//
// Attempts are capped at 5, as in gRPC. A hedgingPolicy becomes hedgeAfterMs and "safety: idempotent", and
// retryThrottling an allowance. Without perAttemptRecvTimeout, gRPC never retries an attempt that hangs, so timeoutMs
// is set just short of the total. With no timeout, the total is 5 minutes, or what the attempts need if that is more.
func ImportServiceConfig(name string, config []byte, dependency string) ([]byte, error) {
	report := &document.Report{File: name}
	imported := serviceconfig.Import(config, dependency, report)
	if imported == nil {
		return nil, report.Err(asError)
	}
	return []byte(imported.Policy), nil
}

func asError(p document.Problem) error { return &Error{File: p.File, Line: p.Line, Message: p.Message} }
