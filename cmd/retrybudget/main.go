// Retrybudget checks and explains retry policy files, and makes them from gRPC service configs.
// Run it with --help, or see docs/cli.md.
package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/retrybudget/retrybudget/internal/config/document"
)

const (
	exitOK       = 0
	exitProblems = 1
	exitUsage    = 2
)

const usage = `retrybudget works with retry policy files.

Usage:
  retrybudget check FILE...                       report errors and warnings
  retrybudget explain FILE [DEPENDENCY [METHOD]]  show budgets, their sources and their worst case
  retrybudget import FILE                         turn a gRPC service config into a policy file
  retrybudget version                             show this program's version

Each command takes --json and --help. A FILE of - is standard input.
The exit code is 0 for success, 1 for a problem in the input, and 2 for a wrong command line.
`

// A command is one of the tool's verbs.
type command struct {
	name, operands, about string
	least, most           int
	// define adds the command's flags, and returns what runs it once they are parsed.
	define func(*flag.FlagSet) func(in *input, operands []string) result
}

// A result is what a command found, in a form that encoding/json can write.
type result interface {
	succeeded() bool
	print(stdout, stderr io.Writer)
}

var commands = []command{checkCommand, explainCommand, importCommand, versionCommand}

func main() { os.Exit(run(os.Args[1:], os.Stdin, os.Stdout, os.Stderr)) }

func run(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	// Output is gathered first, so that one check covers a full disk or a closed pipe.
	var out, messages bytes.Buffer
	code := dispatch(args, stdin, &out, &messages)
	if _, err := out.WriteTo(stdout); err != nil {
		printf(&messages, "retrybudget: %v\n", err)
		code = exitProblems
	}
	printf(stderr, "%s", &messages)
	return code
}

func dispatch(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	if len(args) == 0 {
		printf(stderr, "%s", usage)
		return exitUsage
	}
	if slices.Contains([]string{"help", "-h", "-help", "--help"}, args[0]) {
		if len(args) > 1 {
			return dispatch([]string{args[1], "--help"}, stdin, stdout, stderr)
		}
		printf(stdout, "%s", usage)
		return exitOK
	}
	if args[0] == "--version" || args[0] == "-version" {
		return versionCommand.run(args[1:], stdin, stdout, stderr)
	}
	var names []string
	for _, c := range commands {
		if c.name == args[0] {
			return c.run(args[1:], stdin, stdout, stderr)
		}
		names = append(names, c.name)
	}
	printf(stderr, "retrybudget: unknown command %q; %s\n", args[0], document.Suggest(args[0], names))
	return exitUsage
}

func (c command) run(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	flags := flag.NewFlagSet(c.name, flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	asJSON := flags.Bool("json", false, "write the result, problems included, as JSON")
	do := c.define(flags)

	operands, err := parseFlags(flags, args)
	if errors.Is(err, flag.ErrHelp) {
		c.help(flags, stdout)
		return exitOK
	}
	if err == nil && (len(operands) < c.least || len(operands) > c.most) {
		err = fmt.Errorf("it takes %s, and got %d arguments", cmp.Or(c.operands, "no arguments"), len(operands))
	}
	if err != nil {
		printf(stderr, "retrybudget %s: %s\nSee: retrybudget %[1]s --help\n", c.name, document.Printable(err.Error()))
		return exitUsage
	}

	r := do(&input{stdin: stdin}, operands)
	if *asJSON {
		encoder := json.NewEncoder(stdout)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		if err := encoder.Encode(r); err != nil {
			printf(stderr, "retrybudget: %v\n", err)
			return exitProblems
		}
	} else {
		r.print(stdout, stderr)
	}
	if !r.succeeded() {
		return exitProblems
	}
	return exitOK
}

// parseFlags lets flags follow operands, which package flag does not.
func parseFlags(flags *flag.FlagSet, args []string) (operands []string, err error) {
	var literal []string
	if i := slices.Index(args, "--"); i >= 0 {
		args, literal = args[:i], args[i+1:]
	}
	for {
		if err := flags.Parse(args); err != nil {
			return nil, err
		}
		if flags.NArg() == 0 {
			return append(operands, literal...), nil
		}
		operands, args = append(operands, flags.Arg(0)), flags.Args()[1:]
	}
}

func (c command) help(flags *flag.FlagSet, w io.Writer) {
	printf(w, "Usage: retrybudget %s [flags] %s\n\n%s\n\nFlags:\n", c.name, c.operands, c.about)
	flags.VisitAll(func(f *flag.Flag) {
		operand, about := flag.UnquoteUsage(f)
		printf(w, "  --%-17s %s\n", f.Name+" "+operand, about)
	})
}

// printf is for buffers, which cannot fail, and for standard error, whose failure nobody can be told of.
func printf(w io.Writer, format string, args ...any) { _, _ = fmt.Fprintf(w, format, args...) }
