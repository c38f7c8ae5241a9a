// Package serviceconfig turns a gRPC service config into a policy file.
package serviceconfig

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/internal/config/fileformat"
)

// A Result is a policy file that has no error.
type Result struct {
	Dependency string
	// Policy is its YAML, which has the notes as comments.
	Policy string
	Notes  []Note
}

// A Note tells of something that did not carry over exactly.
type Note struct {
	// Line is in the service config, or 0 for the config as a whole.
	Line    int    `json:"line"`
	Message string `json:"message"`
}

type notes []Note

func (n *notes) add(line int, format string, args ...any) {
	*n = append(*n, Note{Line: line, Message: fmt.Sprintf(format, args...)})
}

type importer struct {
	notes     notes
	rules     []*rule
	services  []string
	allowance []string
	// lines holds where each pattern was named.
	lines map[string]int
}

// Import returns nil if, and only if, it has added an error to report.
func Import(config []byte, dependency string, report *document.Report) *Result {
	root, ok := document.Parse(bytes.TrimPrefix(config, []byte(dnsPrefix)), report)
	if !ok {
		return nil
	}
	im := importer{lines: make(map[string]int)}
	im.read(root)
	if report.Failed() {
		return nil
	}
	if dependency = strings.TrimSpace(dependency); dependency == "" {
		dependency = im.defaultDependency()
	}
	if !document.IsPrintable(dependency) {
		report.Errorf(0, "the dependency needs a printable name, and %q is none; give one (the config's first service is the default)", dependency)
		return nil
	}
	im.noteDifferences()
	result := &Result{Dependency: dependency, Policy: im.write(dependency), Notes: im.notes}
	for _, r := range im.rules {
		result.Notes = append(result.Notes, r.notes...)
	}

	// The limits on a policy file's size are the way in which this can fail.
	if own := new(document.Report); fileformat.Parse([]byte(result.Policy), own) == nil {
		problems := slices.DeleteFunc(own.Problems(), func(p document.Problem) bool { return p.Warning != "" })
		report.Errorf(0, "the policy file would not load: %s", problems[0].Message)
		return nil
	}
	return result
}

func (im *importer) read(root document.Value) {
	root, ok := im.unwrap(root)
	if !ok {
		return
	}
	config := readObject(root, &im.notes, "methodConfig", "retryThrottling")
	if len(config.fields) == 0 {
		explainEmpty(root)
	}
	items, _ := get(config, "methodConfig", document.Value.Items)
	for _, item := range items {
		item.Name = "an item of methodConfig"
		im.readMethodConfig(item)
	}
	if v, ok := config.fields["retryThrottling"]; ok {
		im.readThrottling(readObject(v, &im.notes, "maxTokens", "tokenRatio"))
	}
}

func (im *importer) readMethodConfig(v document.Value) {
	r := new(rule)
	o := readObject(v, &r.notes, "name", "timeout", "retryPolicy", "hedgingPolicy")
	r.convert(o)
	names, _ := get(o, "name", document.Value.Items)
	for _, name := range names {
		if pattern, ok := im.readName(name); ok {
			r.patterns = append(r.patterns, pattern)
		}
	}
	if len(r.patterns) == 0 {
		im.notes.add(o.line, "This methodConfig applies to no method, so it is left out.")
		return
	}
	im.rules = append(im.rules, r)
}

func (im *importer) readName(v document.Value) (string, bool) {
	v.Name = "an item of name"
	name := readObject(v, &im.notes, "service", "method")
	// Verbatim, since gRPC does not trim: a name with a stray space had no retry.
	service, _ := get(name, "service", document.Value.Verbatim)
	method, _ := get(name, "method", document.Value.Verbatim)
	if service == "" && method != "" {
		v.Errorf("the method %q has no service; add one", method)
		return "", false
	}
	pattern := "*"
	if service != "" {
		pattern = "/" + service + "/" + cmp.Or(method, "*")
	}
	if _, err := fileformat.Pattern("/" + service + "/Method"); err == nil {
		im.services = append(im.services, service)
	}
	if _, err := fileformat.Pattern(pattern); err != nil || strings.Contains(method, "*") {
		im.notes.add(v.Line, "%q is left out: gRPC matches it to no method, so it gave none a retry. To use it, mend it and import again.",
			service+"/"+method)
		return "", false
	}
	if line := im.lines[pattern]; line > 0 {
		v.Errorf("%s is named here and on line %d, which gRPC refuses too; remove one", pattern, line)
		return "", false
	}
	im.lines[pattern] = v.Line
	return pattern, true
}

func (im *importer) readThrottling(o object) {
	const leastTokens, mostTokens = 2, 1000
	tokens, _ := get(o, "maxTokens", document.Value.Float)
	ratio, _ := get(o, "tokenRatio", document.Value.Float)
	if tokens <= 0 || tokens > mostTokens || ratio <= 0 {
		im.notes.add(o.line, "retryThrottling is not valid in gRPC, so the allowance has its defaults.")
		return
	}
	im.allowance = []string{fmt.Sprint("tokens: ", max(tokens, leastTokens)), fmt.Sprint("perSuccess: ", ratio)}
	im.notes.add(o.line, "retryThrottling became the allowance, of at least %d tokens. gRPC charged every failure; the allowance charges "+
		"only wasted retries, and refills with time too. Remove the block to get the defaults.", leastTokens)
}

func (im *importer) defaultDependency() string {
	if len(im.services) == 0 {
		im.notes.add(0, "The config names no service, so the dependency is called default. Give it the name of what is called.")
		return "default"
	}
	first := im.services[0]
	if slices.ContainsFunc(im.services, func(s string) bool { return s != first }) {
		im.notes.add(0, "The config names several services. They share one dependency, which is named after the first.")
	}
	return first
}

// noteDifferences adds the notes that hold for the file as a whole.
func (im *importer) noteDifferences() {
	im.notes.add(0, "A service config has no call paths: change callPath if no web request waits for these calls.")
	if im.lines["*"] == 0 {
		im.notes.add(0, "Methods with no rule had no retry and no timeout. They get one attempt of %d ms, as every call needs a limit.", noTimeout)
	}
	im.notes.add(0, "On a stream, the times bound only the wait for its first response. Give a quiet watch longLived: true.")
	if !slices.ContainsFunc(im.rules, func(r *rule) bool { return r.attempts > 1 }) {
		return
	}
	if slices.ContainsFunc(im.rules, func(r *rule) bool { return r.attempts > 1 && !r.cutsAttempts() }) {
		im.notes.add(0, "gRPC's timeout covers all attempts together, so it is totalBudgetMs. An attempt that runs out timeoutMs is retried "+
			"whatever retryOn says; timeoutMs is 1 ms short of the total, which leaves no time for that, and acceptWarnings says "+
			"that this is meant. Lower timeoutMs where a hung attempt should be retried.")
	}
	im.notes.add(0, "A retried write runs twice unless its server deduplicates, and is now retried after response headers too. "+
		"Give writes safety: confirmed or unsafe. Waits vary by 30%%, not 20%%.")
	if im.allowance == nil {
		im.notes.add(0, "Retries are now paid from the default allowance, so they stop in an outage.")
	}
}
