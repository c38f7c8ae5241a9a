// Retryvet finds, in Go source, the retry layers and lost contexts that defeat retrybudget.
//
// Usage:
//
//	retryvet [go vet's flags] [packages]
//	go vet -vettool=$(which retryvet) [packages]
//
// The two forms do the same thing, and exit with a status other than 0 if there is a finding.
// Only the first caches its results. Go 1.26's cache would hide, from the second, the findings of a package that
// it last saw as a dependency.
// Package [github.com/retrybudget/retrybudget/cmd/retryvet/analyzer] describes the checks.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"golang.org/x/tools/go/analysis/unitchecker"

	"github.com/retrybudget/retrybudget/cmd/retryvet/analyzer"
)

const usage = `Usage: retryvet [go vet's flags] [packages]

Retryvet `

func main() {
	err := run(os.Args[1:])
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		os.Exit(exit.ExitCode()) // go vet has said why.
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "retryvet:", err)
		os.Exit(2)
	}
}

// run serves both the user and go vet. The latter asks a tool for three things: its version, its
// flags, and the analysis of the one package that a .cfg file describes.
func run(args []string) error {
	last := ""
	if len(args) > 0 {
		last = args[len(args)-1]
	}
	switch {
	case last == "-h" || last == "-help" || last == "--help":
		fmt.Println(usage + analyzer.Analyzer.Doc)
	case last == "-V=full":
		line, err := version()
		if err != nil {
			return err
		}
		fmt.Println(line)
	case last == "-flags" || strings.HasSuffix(last, ".cfg"):
		unitchecker.Main(analyzer.Analyzer)
	default:
		return runGoVet(args)
	}
	return nil
}

// runGoVet has go vet run this program on each package. Loading the packages here instead would
// type-check every dependency on every run, whereas go vet caches those that have not changed.
func runGoVet(args []string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	dir, err := os.Getwd()
	if err != nil {
		return err
	}
	vet := exec.Command("go", append([]string{"vet", "-vettool=" + self}, args...)...)
	vet.Env = append(os.Environ(), fmt.Sprintf("%s=%q %q", scopeVariable, dir, args))
	vet.Stdout, vet.Stderr = os.Stdout, os.Stderr
	return vet.Run()
}
