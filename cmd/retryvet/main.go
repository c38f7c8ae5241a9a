// Retryvet finds, in Go source, the retry layers and lost contexts that defeat retrybudget.
//
// Usage:
//
//	retryvet [go vet's flags] [packages]
//	go vet -vettool=$(which retryvet) [packages]
//
// The two forms do the same thing, and exit with a status other than 0 if there is a finding.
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
	args := os.Args[1:]
	switch {
	case len(args) == 1 && (args[0] == "help" || args[0] == "-h" || args[0] == "-help" || args[0] == "--help"):
		fmt.Println(usage + analyzer.Analyzer.Doc)
	case startedByGoVet(args):
		unitchecker.Main(analyzer.Analyzer)
	default:
		os.Exit(runGoVet(args))
	}
}

// startedByGoVet recognizes the three things that go vet asks of a tool: its version, its flags,
// and the analysis of the one package that a .cfg file describes.
func startedByGoVet(args []string) bool {
	if len(args) == 0 {
		return false
	}
	last := args[len(args)-1]
	return last == "-V=full" || last == "-flags" || strings.HasSuffix(last, ".cfg")
}

// runGoVet has go vet run this program on each package, and returns the exit status. Loading the
// packages here instead would type-check every dependency on every run, whereas go vet caches the
// results of those that have not changed.
func runGoVet(args []string) int {
	self, err := os.Executable()
	if err == nil {
		vet := exec.Command("go", append([]string{"vet", "-vettool=" + self}, args...)...)
		vet.Stdout, vet.Stderr = os.Stdout, os.Stderr
		err = vet.Run()
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "retryvet:", err)
		return 2
	}
	return 0
}
