package main

import (
	"cmp"
	"flag"
	"io"
	"runtime"
	"runtime/debug"

	"github.com/retrybudget/retrybudget/internal/config/fileformat"
)

var versionCommand = command{
	name:  "version",
	about: "Print this program's version, and the newest version of the policy file that it reads.",
	define: func(*flag.FlagSet) func(*input, []string) result {
		return func(in *input, _ []string) result {
			r := versionResult{outcome: in.outcome(), Go: runtime.Version(), PolicyFile: fileformat.Version}
			// Go derives the version from the commit, if it builds from a checkout.
			if build, ok := debug.ReadBuildInfo(); ok {
				r.Version = build.Main.Version
			}
			r.Version = cmp.Or(r.Version, "(devel)")
			return r
		}
	},
}

type versionResult struct {
	outcome
	Version    string `json:"version"`
	Go         string `json:"go"`
	PolicyFile int    `json:"policyFileVersion"`
}

func (r versionResult) print(stdout, _ io.Writer) {
	printf(stdout, "retrybudget %s, built with %s; reads policy files of version %d\n", r.Version, r.Go, r.PolicyFile)
}
