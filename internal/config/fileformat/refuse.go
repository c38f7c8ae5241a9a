package fileformat

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/internal/health/allowance"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/match"
	"github.com/retrybudget/retrybudget/policy"
)

// This file holds what a limits file refuses besides values over its ceilings. No preset has any of these settings,
// so each is judged on the line where it is written. Observing and retriesOff excuse nothing, since a reload must
// be able to switch them back.

// refuse reports that the rule's setting of f needs an exception, unless the dependency has it.
func (p *parser) refuse(at place, f *field, needed exception, fault, mend string) {
	granted := p.limits.allowed[at.dependency.Name]
	if !slices.Contains(granted.exceptions, needed) {
		p.report.Errorf(at.rule.own[f].line, "%s %s, which %s:%d refuses; %s, or have that file allow %s for %q",
			f.name, fault, p.limits.file, cmp.Or(granted.line, p.limits.line), mend, needed, at.dependency.Name)
	}
}

func (p *parser) refuseLargeAllowance(at place) {
	defaults := &budget{Allowance: policy.Allowance(allowance.Settings{}.WithDefaults())}
	for _, f := range allowanceFields {
		switch b := at.rule.own.budget(f); {
		case b.Allowance.Disabled:
			p.refuse(at, f, largeAllowance, "is true", "remove it")
		case b.Allowance != policy.Allowance{} && magnitude(f, b) > magnitude(f, defaults):
			p.refuse(at, f, largeAllowance, fmt.Sprintf("is %v, over the default of %v", f.value(b), f.value(defaults)), "lower it")
		}
	}
}

func (p *parser) refuseFinalCodes(at place) {
	own := at.rule.own
	if final := slices.DeleteFunc(slices.Clone(own.budget(retryOn).RetryOn), func(c codes.Code) bool { return !wire.IsFinal(c) }); len(final) > 0 {
		p.refuse(at, retryOn, finalCodes, "retries the final codes "+strings.Join(CodeNames(final), ", "), "leave them out")
	}
	if final := slices.DeleteFunc(slices.Clone(own.budget(retryStatuses).RetryStatuses), func(s int) bool { return !wire.FinalStatus(s) }); len(final) > 0 {
		p.refuse(at, retryStatuses, finalCodes, "retries the final statuses "+strings.Join(statusRanges(final), ", "), "leave them out")
	}
}

func (p *parser) refuseWholeIdempotent(at place) {
	const whole, mend = "is idempotent for the whole dependency", "name the reads in rules"
	r := at.rule
	if r.own.budget(defaultSafety).DefaultSafety == policy.Idempotent {
		p.refuse(at, defaultSafety, wholeIdempotent, whole, mend)
	}
	switch {
	case r.own.budget(safety).Safety != policy.Idempotent:
	case r.Pattern == "":
		p.refuse(at, safety, wholeIdempotent, whole, mend)
	case sweepsWrites(r.Pattern):
		p.refuse(at, safety, wholeIdempotent, fmt.Sprintf("is idempotent for %s, and so for writes that it does not name", r.Pattern), mend)
	}
}

// sweepsWrites reports whether a pattern covers writes wholesale: it has a wildcard, and after the root of the API
// it names no method or resource. So /pkg.Service/* and POST /api/v1/{id} do, but /pkg.Service/Get* and
// POST /api/v1/search/* do not. One letter is no name, or 26 rules would cover a service.
func sweepsWrites(pattern string) bool {
	verb, path := match.SplitHTTP(pattern)
	if verb != "" && match.HTTPSafety(verb, "", false, policy.Unsafe, false) == policy.Idempotent {
		return false // The verb says as much already.
	}
	path, open := strings.CutSuffix(strings.TrimSuffix(path, "{$}"), "*")
	if !open && !strings.Contains(path, "{") {
		return false
	}
	segments, named := strings.Split(strings.TrimPrefix(path, "/"), "/"), false
	for i, segment := range segments {
		switch last := i == len(segments)-1; {
		case segment == "" || segment[0] == '{':
		// The first segment of a gRPC method is its service. An unfinished one may be a service over HTTP too.
		case i == 0 && (verb == "" || last):
		case !last && apiRoot.MatchString(segment), last && open && beginsRoot(segment):
			named = false
		case len(segment) > 1:
			named = true
		}
	}
	return !named
}

// rootWords are the usual names under which a server puts all of its API.
var rootWords = []string{"api", "apis", "rest", "rpc", "twirp"}

// apiRoot matches one of rootWords, a version such as v2beta1 or 2024-06-01, or the full name of a protobuf service.
var apiRoot = regexp.MustCompile(`^((?i:` + strings.Join(rootWords, "|") + `|v\d[\w.]*)|\d+([.-]\d+)+|[\w.]+\.[A-Z]\w*)$`)

// beginsRoot reports whether a segment that is followed by "*" can be the start of an API's root.
func beginsRoot(start string) bool {
	start = strings.ToLower(start)
	return start == "v" || strings.Contains(start, ".") || apiRoot.MatchString(start) ||
		slices.ContainsFunc(rootWords, func(word string) bool { return len(start) > 1 && strings.HasPrefix(word, start) })
}
