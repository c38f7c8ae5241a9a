package fileformat

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/match"
)

// This file holds what the format has for HTTP dependencies.

// statusList writes a run of three or more statuses as a range, and reads ranges too.
var statusList = kind[[]int]{readStatuses, func(list []int) any { return statusRanges(list) }}

// readStatuses reads a list, or one item alone. The list is never nil, which in a Budget would mean the defaults.
func readStatuses(v document.Value) ([]int, bool) {
	items, ok := []document.Value{v}, true
	if v.IsList() {
		items, ok = v.Items()
	}
	list := []int{}
	for _, item := range items {
		text, read := item.Text()
		first, last, valid := parseStatuses(text)
		if read && !valid {
			item.Errorf("%s takes HTTP statuses from 400 to 599, such as 503, 502-504 or 5xx, not %q", v.Name, text)
		}
		ok = ok && valid
		for status := first; valid && status <= last; status++ {
			if at, found := slices.BinarySearch(list, status); !found {
				list = slices.Insert(list, at, status)
			}
		}
	}
	return list, ok
}

// parseStatuses reads one status, a range such as 502-504, or a class such as 5xx.
func parseStatuses(text string) (first, last int, ok bool) {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "4xx":
		return 400, 499, true
	case "5xx":
		return 500, 599, true
	}
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	first, _ = strconv.Atoi(strings.TrimSpace(from)) // A malformed number gives zero, which is out of range.
	last, _ = strconv.Atoi(strings.TrimSpace(to))
	return first, last, wire.FirstErrorStatus <= first && first <= last && last <= wire.LastStatus
}

func statusRanges(list []int) []string {
	ranges := []string{}
	for i := 0; i < len(list); i++ {
		text, end := strconv.Itoa(list[i]), i
		for end+1 < len(list) && list[end+1] == list[end]+1 {
			end++
		}
		if end-i >= 2 {
			text, i = fmt.Sprintf("%d-%d", list[i], list[end]), end
		}
		ranges = append(ranges, text)
	}
	return ranges
}

// httpPattern is Pattern for a text that has a verb and then a path.
func httpPattern(verb, path string) (string, error) {
	verb = strings.ToUpper(verb)
	if !slices.Contains(match.Verbs, verb) {
		return "", fmt.Errorf("unknown HTTP method %q; %s", verb, document.Suggest(verb, match.Verbs))
	}
	if strings.Contains(path, "://") {
		return "", fmt.Errorf("%q is a URL; write only its path, as in %s /v1/orders", path, verb)
	}
	pattern := verb + " /" + strings.TrimPrefix(path, "/")
	if err := match.CheckWildcards(pattern); err != nil {
		return "", fmt.Errorf("malformed path %q; %w", path, err)
	}
	if !match.Valid(pattern) {
		return "", fmt.Errorf("malformed path %q; write a whole path, or the start of one and then *, with no query or escape, and {name} for any one segment", path)
	}
	return pattern, nil
}

// checkProtocol catches a setting that an HTTP rule would silently ignore.
func (p *parser) checkProtocol(at place) {
	for _, f := range grpcFields {
		if match.IsHTTP(at.rule.Pattern) && at.rule.own.has(f) {
			mend := "remove it"
			if f == retryOn {
				mend = "use " + retryStatuses.name
			}
			p.report.Errorf(at.rule.own[f].line, "%s does nothing for HTTP requests; %s", f.name, mend)
		}
	}
}

// SpeaksHTTP reports whether anything in the file shows that the dependency is called over HTTP.
func (d *Dependency) SpeaksHTTP() bool {
	for at := range d.places() {
		if match.IsHTTP(at.rule.Pattern) || at.rule.own.has(retryStatuses) {
			return true
		}
	}
	return false
}
