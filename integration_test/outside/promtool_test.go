package outside

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
)

const alertsFile = "../../monitoring/alerts.yml"

// An expectation is something that promtool checks as of the last scrape.
type expectation interface{ addTo(g *testGroup, at string) }

type testGroup struct {
	Interval string   `json:"interval"`
	Inputs   []input  `json:"input_series"`
	Queries  []query  `json:"promql_expr_test"`
	Alerts   []firing `json:"alert_rule_test"`
}

type input struct {
	Series string `json:"series"`
	Values string `json:"values"`
}

type sample struct {
	Labels string  `json:"labels"`
	Value  float64 `json:"value"`
}

type query struct {
	Expr    string   `json:"expr"`
	At      string   `json:"eval_time"`
	Samples []sample `json:"exp_samples"`
}

func (q query) addTo(g *testGroup, at string) {
	q.At = at
	g.Queries = append(g.Queries, q)
}

// holds is a query that must have at least one result.
func holds(expr string) query {
	return query{Expr: "count(" + expr + ") > bool 0", Samples: []sample{{"{}", 1}}}
}

// pagedOnly expects that these are all the pages that ever fired. Each is a failing dependency's name, or "stalled "
// and a job's.
func pagedOnly(pages ...string) query {
	q := query{Expr: `group by (alertname, job, retrybudget_dependency) (max_over_time(ALERTS{alertstate="firing", severity="page"}[1d]))`}
	for _, page := range pages {
		labels := fmt.Sprintf(`{alertname="DependencyIsFailing", retrybudget_dependency=%q}`, page)
		if job, stalled := strings.CutPrefix(page, "stalled "); stalled {
			labels = fmt.Sprintf(`{alertname="ServerIsRefusingRetries", job=%q}`, job)
		}
		q.Samples = append(q.Samples, sample{labels, 1})
	}
	return q
}

type firing struct {
	Name   string  `json:"alertname"`
	At     string  `json:"eval_time"`
	Alerts []alert `json:"exp_alerts"`
}

type alert struct {
	Labels      map[string]string `json:"exp_labels"`
	Annotations map[string]string `json:"exp_annotations"`
}

func (f firing) addTo(g *testGroup, at string) {
	f.At = at
	g.Alerts = append(g.Alerts, f)
}

// pageReads expects the whole text of the page for a dependency of which every call fails.
func pageReads(dependency, callers string) firing {
	return firing{Name: "DependencyIsFailing", Alerts: []alert{{
		Labels: map[string]string{"severity": "page", "retrybudget_dependency": dependency},
		Annotations: map[string]string{
			"summary":     "100% of the calls to " + dependency + " fail, after any retries. Its callers: " + callers + ".",
			"runbook_url": "docs/incidents.md#the-alerts",
		},
	}}}
}

// check has promtool run the alert rules over the samples, and then check the expectations.
func (s *scraper) check(t *testing.T, expected ...expectation) {
	t.Helper()
	seconds := func(scrapes int) string { return strconv.Itoa(scrapes*int(scrapeInterval/time.Second)) + "s" }
	g := testGroup{Interval: seconds(1)}
	for series, values := range s.series {
		g.Inputs = append(g.Inputs, input{series, strings.Join(values, " ")})
	}
	for _, e := range expected {
		e.addTo(&g, seconds(s.scrapes-1))
	}
	rules, err := filepath.Abs(alertsFile)
	require.NoError(t, err)
	text, err := json.Marshal(struct {
		Rules    []string    `json:"rule_files"`
		Interval string      `json:"evaluation_interval"`
		Tests    []testGroup `json:"tests"`
	}{[]string{rules}, seconds(1), []testGroup{g}})
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "test.json")
	require.NoError(t, os.WriteFile(path, text, 0o600))

	output, err := exec.CommandContext(t.Context(), testdb.Find(t, "promtool", "", "prometheus"), "test", "rules", path).CombinedOutput()
	assert.NoError(t, err, "%s", output)
	assert.NotContains(t, string(output), "WARNING", "promtool only warns if it finds no rules")
}
