package debugpage

import (
	"cmp"
	"crypto/sha256"
	_ "embed" // The template and its style sheet are embedded.
	"encoding/base64"
	"fmt"
	"html/template"
	"slices"
	"strconv"
	"sync"
	"time"
)

// This file holds the HTML template's helpers, which put figures into words and trouble first.

var (
	//go:embed page.html
	pageTemplate string
	//go:embed page.css
	styleSheet string
)

// contentSecurityPolicy allows nothing but the page's own style sheet, which it names by its hash.
var contentSecurityPolicy = func() string {
	hash := sha256.Sum256([]byte(styleSheet))
	return "default-src 'none'; style-src 'sha256-" + base64.StdEncoding.EncodeToString(hash[:]) +
		"'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
}()

// htmlPage parses the template on first use, since most processes never show the page.
var htmlPage = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("page").Funcs(template.FuncMap{
		"styleSheet":  func() template.CSS { return template.CSS(styleSheet) },
		"maxMethods":  func() int { return maxMethods },
		"maxReplicas": func() int { return maxReplicas },
		"wording":     func(c concern) wording { return wordings[c.rank()] },
		"duration":    func(m millis) string { return formatDuration(time.Duration(m)) },
		"ago":         func(t time.Time) string { return formatAge(time.Since(t)) },
		"count":       formatCount,
		"share":       formatShare,
		"level":       func(level float64) string { return fmt.Sprintf("%d%%", int(level*100)) },
		"latency":     formatLatency,
		"troubled":    countTroubled,
		"setAside":    countSetAside,
		"has":         slices.Contains[[]concern],
		"sortDependencies": func(all []dependencyReport) []dependencyReport {
			return sortedBy(all, func(d dependencyReport) int { return gravity(d.Attention) })
		},
		"sortMethods":  sortMethods,
		"sortReplicas": sortReplicas,
	}).Parse(pageTemplate))
})

// gravity is lowest for the gravest concerns, and highest for none.
func gravity(concerns []concern) int {
	if len(concerns) == 0 {
		return len(wordings)
	}
	return concerns[0].rank()
}

// sortedBy returns a sorted copy, in which equal elements keep their order.
func sortedBy[T any](all []T, key func(T) int) []T {
	return slices.SortedStableFunc(slices.Values(all), func(a, b T) int { return cmp.Compare(key(a), key(b)) })
}

// sortMethods puts trouble first and then the busiest methods, which leaves junk at the bottom.
func sortMethods(all []methodReport) []methodReport {
	return slices.SortedStableFunc(slices.Values(all), func(a, b methodReport) int {
		return cmp.Or(cmp.Compare(gravity(a.Attention), gravity(b.Attention)), cmp.Compare(b.Counts.Calls, a.Counts.Calls))
	})
}

func sortReplicas(all []replicaReport) []replicaReport {
	return sortedBy(all, func(r replicaReport) int {
		switch {
		case r.SetAside:
			return 0
		case r.Recent.Attempts > 0:
			return 1
		default:
			return 2
		}
	})
}

func countTroubled(all []dependencyReport) (n int) {
	for _, d := range all {
		if len(d.Attention) > 0 {
			n++
		}
	}
	return n
}

func countSetAside(all []replicaReport) (n int) {
	for _, r := range all {
		if r.SetAside {
			n++
		}
	}
	return n
}

// formatLatency marks a figure that timeouts have made a lower bound.
func formatLatency(l *latencyReport, figure millis) string {
	text := formatDuration(time.Duration(figure))
	if l.CutOff != nil && figure >= *l.CutOff {
		return "≥ " + text
	}
	return text
}

// formatDuration gives three significant digits, such as "1.5 s" or "12.3 ms".
func formatDuration(d time.Duration) string {
	// Each unit ends where rounding would reach 1000 of it, which the format would show with an exponent.
	switch {
	case d < 999500*time.Microsecond:
		return fmt.Sprintf("%.3g ms", float64(d.Microseconds())/1000)
	case d < 999500*time.Millisecond:
		return fmt.Sprintf("%.3g s", d.Seconds())
	default:
		return formatAge(d)
	}
}

func formatAge(d time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case d < 2*time.Minute:
		return fmt.Sprintf("%d s", max(d, 0)/time.Second)
	case d < 2*time.Hour:
		return fmt.Sprintf("%d min", d/time.Minute)
	case d < 2*day:
		return fmt.Sprintf("%d h", d/time.Hour)
	default:
		return fmt.Sprintf("%d days", d/day)
	}
}

// formatCount groups the digits in threes.
func formatCount(n uint64) string {
	if n < 1000 {
		return strconv.FormatUint(n, 10)
	}
	return fmt.Sprintf("%s,%03d", formatCount(n/1000), n%1000)
}

// formatShare never rounds a few failures down to none.
func formatShare(part, whole uint64) string {
	switch percent := 100 * float64(part) / float64(max(whole, 1)); {
	case part == 0:
		return "0%"
	case percent < 0.1:
		return "<0.1%"
	case percent < 10:
		return fmt.Sprintf("%.1f%%", percent)
	default:
		return fmt.Sprintf("%d%%", int(percent))
	}
}
