package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"math"
)

var checkCommand = command{
	name: "check", operands: "FILE...", least: 1, most: math.MaxInt,
	about: "Report each error in the policy files as file:line: message, and warn of unwise budgets.",
	define: func(flags *flag.FlagSet) func(*input, []string) result {
		strict := flags.Bool("strict", false, "fail on warnings too")
		descriptors := descriptorsFlag(flags, "in which every rule must match")
		limits := limitsFlag(flags)
		return func(in *input, paths []string) result {
			if *limits != "" {
				in.loadLimits(*limits)
			}
			return check(in, paths, *descriptors, *strict)
		}
	},
}

// limitsFlag refuses the two command lines that would quietly drop the limits: an empty name, as from a variable that
// is not set, and a second file in place of the first.
func limitsFlag(flags *flag.FlagSet) *string {
	path := new(string)
	flags.Func("limits", "hold the policy files to the limits file `FILE`", func(given string) error {
		switch {
		case given == "":
			return errors.New("the name of the file is empty")
		case *path != "":
			return errors.New("it may be given only once")
		}
		*path = given
		return nil
	})
	return path
}

type checkResult struct {
	outcome
	files int
}

func check(in *input, paths, descriptors []string, strict bool) checkResult {
	methods := in.catalog(descriptors)
	for _, path := range paths {
		file, report := in.load(path)
		if file == nil || methods == nil {
			continue
		}
		for _, d := range file.Dependencies {
			for _, e := range d.Entries {
				for _, r := range e.Methods {
					methods.require(r.Pattern, report, r.Line)
				}
			}
		}
		if !report.Failed() {
			file.Advise(methods.sorted, report)
		}
	}
	r := checkResult{outcome: in.outcome(), files: len(paths)}
	if strict && len(r.Problems) > 0 {
		r.OK = false
	}
	return r
}

func (r checkResult) print(stdout, stderr io.Writer) {
	r.printProblems(stdout)
	counts := make(map[string]int)
	for _, p := range r.Problems {
		counts[p.Severity]++
	}
	printf(stderr, "%s checked: %s, %s\n",
		count(r.files, "file"), count(counts[severityError], "error"), count(counts[severityWarning], "warning"))
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
