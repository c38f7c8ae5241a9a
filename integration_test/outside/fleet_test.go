//go:build unix

package outside

import (
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
)

const (
	placeMethod  = "/shop.v1.Orders/Place"
	reportMethod = "/shop.v1.Orders/Report"
	// fleetBudget is what each policy allows a call. It is less than reportTakes.
	fleetBudget = 1500 * time.Millisecond
)

// fleetPolicy returns a service's policy file. slowRule adds the rule that the slow endpoint needs.
func fleetPolicy(service string, observe, slowRule bool) string {
	text := fmt.Sprintf("version: 1\nobserve: %t\n", observe)
	dependency, read := "", ""
	switch service {
	case "gateway":
		dependency, read = "orders", "/shop.v1.Orders/Get"
	case "orders":
		dependency, read = "payments", "GET /Get"
	case "payments":
		dependency, read = "ledger", "/shop.v1.Ledger/Get"
	default:
		return text
	}
	text += fmt.Sprintf(`budgets:
  - dependency: %s
    preset: within
    totalBudgetMs: %d
    methods:
      %s: {safety: idempotent}
`, dependency, fleetBudget.Milliseconds(), read)
	if slowRule && service == "gateway" {
		text += "      " + reportMethod + ": {totalBudgetMs: 60000}\n"
	}
	return text
}

// A fleet lists its members from the top.
type fleet []*member

// TestAFleetIsRolledOutByEditingFiles follows docs/platform.md with four processes. Each step builds on the one before.
func TestAFleetIsRolledOutByEditingFiles(t *testing.T) {
	testdb.Find(t, "promtool", "", "prometheus")
	var f fleet
	next := ""
	for _, name := range []string{"ledger", "payments", "orders", "gateway"} {
		f = slices.Insert(f, 0, launch(t, name, fleetPolicy(name, true, false), next))
		next = f[0].Service
	}
	gateway, ledger := f[0], f[3]
	step := func(name string, run func(*testing.T)) {
		if !t.Run(name, run) {
			t.FailNow()
		}
	}

	step("observing changes no result, and names what enforcing would change", func(t *testing.T) {
		f.assertObserving(t, true)
		began := time.Now()
		assert.Equal(t, "ok", gateway.ask(t.Context(), "/Get"))
		assert.Equal(t, "rpc error: code = NotFound desc = no order 7", gateway.ask(t.Context(), "/Find?id=7"))
		assert.Equal(t, "ok", f.place(t), "the old retry rescues the write")
		othersWereQuick := time.Since(began) < fleetBudget*9/10
		assert.Equal(t, "ok", gateway.ask(t.Context(), "/Report"))

		assert.Equal(t, []float64{1}, f.observed(t, reportMethod, "timeout"))
		assert.Equal(t, []float64{1}, f.observed(t, placeMethod, "retry_lost"))
		counts := f.harmed(t)
		assert.Equal(t, 1, counts[reportMethod].Timeout)
		assert.Equal(t, 1, counts[placeMethod].RetryLost)
		// On a busy machine the other calls can be late too, and are then rightly counted.
		if othersWereQuick {
			assert.Equal(t, map[string]observedCounts{reportMethod: {Timeout: 1}, placeMethod: {RetryLost: 1}}, counts)
			assert.Len(t, gateway.values(t, "retrybudget_observed_total"), 2)
		}
		assert.NotEmpty(t, gateway.debugPage(t.Context(), t).Dependencies[0].OtherLayers)
	})

	step("with a rule, the slow endpoint is no longer counted", func(t *testing.T) {
		gateway.edit(t, fleetPolicy("gateway", true, true))
		assert.Equal(t, "ok", gateway.ask(t.Context(), "/Report"))
		assert.Equal(t, []float64{1}, f.observed(t, reportMethod, "timeout"))
		assert.NotContains(t, f.harmed(t), reportMethod)
	})

	step("enforcing keeps the slow endpoint, and ends the retries of the write", func(t *testing.T) {
		f.setObserving(t, false)
		assert.Equal(t, "ok", gateway.ask(t.Context(), "/Report"))
		assert.NotEqual(t, "ok", f.place(t))
	})

	step("a hung service at the bottom gets the only page", func(t *testing.T) {
		f.outage(t, func() { require.NoError(t, ledger.cmd.Process.Signal(syscall.SIGSTOP)) }).check(t, pagedOnly("ledger"), everyHopFails)
		require.NoError(t, ledger.cmd.Process.Signal(syscall.SIGCONT))
	})

	step("a dead service at the bottom gets the only page", func(t *testing.T) {
		f.outage(t, ledger.kill).check(t, pagedOnly("ledger"), everyHopFails)
	})

	step("going back restores the old retries and lifts the timeouts", func(t *testing.T) {
		f[:3].setObserving(t, true)
		assert.Equal(t, "ok", f.place(t))
		gateway.edit(t, fleetPolicy("gateway", true, false))
		assert.Equal(t, "ok", gateway.ask(t.Context(), "/Report"))
		assert.Equal(t, []float64{2}, f.observed(t, reportMethod, "timeout"))
	})
}

// everyHopFails shows that there were other pages to hold back.
var everyHopFails = query{Expr: "count(retrybudget:suspect:ratio)", Samples: []sample{{"{}", 3}}}

// place makes a new write, which succeeds only if it is retried.
func (f fleet) place(t *testing.T) string { return f[0].ask(t.Context(), "/Place?id="+rand.Text()) }

// setObserving edits each file in turn, from the top.
func (f fleet) setObserving(t *testing.T, observe bool) {
	t.Helper()
	for _, m := range f {
		m.edit(t, fleetPolicy(m.name, observe, true))
	}
	f.assertObserving(t, observe)
}

func (f fleet) assertObserving(t *testing.T, observe bool) {
	t.Helper()
	gauge := map[bool]float64{true: 1}[observe]
	for _, m := range f {
		page := m.debugPage(t.Context(), t)
		assert.Equal(t, observe, page.Server.Observe, m.name)
		for _, dependency := range page.Dependencies {
			assert.Equal(t, observe, dependency.Observe, m.name)
		}
		// There is one series for the server, and one for each dependency.
		assert.Equal(t, slices.Repeat([]float64{gauge}, 1+len(page.Dependencies)), m.values(t, "retrybudget_policy_observing"), m.name)
	}
}

// harmed returns the methods that the debug pages say enforcing would harm. A page counts from its policy's last change.
func (f fleet) harmed(t *testing.T) map[string]observedCounts {
	t.Helper()
	all := make(map[string]observedCounts)
	for _, m := range f {
		for _, dependency := range m.debugPage(t.Context(), t).Dependencies {
			for _, method := range dependency.Methods {
				if method.Counts.Observed != (observedCounts{}) {
					all[method.Name] = method.Counts.Observed
				}
			}
		}
	}
	return all
}

// observed returns the gateway's metric of that change, which counts from the start of the process.
func (f fleet) observed(t *testing.T, method, change string) []float64 {
	t.Helper()
	return f[0].values(t, "retrybudget_observed_total", `dependency="orders"`, `method="`+method+`"`, `change="`+change+`"`)
}

// outage scrapes the fleet while it is well, breaks the bottom service, and scrapes on for longer than a page takes.
//
// Each round of requests stands for one scrape interval, however long it really took. A round ends before its scrape
// begins, so a busy machine changes the test's length and not its series.
func (f fleet) outage(t *testing.T, breakBottom func()) *scraper {
	t.Helper()
	const healthyRounds, brokenRounds, requests = 2, 13, 5
	require.Eventually(t, func() bool { return f[0].ask(t.Context(), "/Get") == "ok" }, atLongest, 20*time.Millisecond)
	s, answering := new(scraper), f
	for round := range healthyRounds + brokenRounds {
		if round == healthyRounds {
			breakBottom()
			answering = f[:len(f)-1]
		}
		var users sync.WaitGroup
		for range requests {
			users.Go(func() {
				if answer := f[0].ask(t.Context(), "/Get"); round > healthyRounds {
					assert.True(t, strings.Contains(answer, "Unavailable") || strings.Contains(answer, "DeadlineExceeded"), answer)
				}
			})
		}
		users.Wait()
		values := make(map[string]string)
		for _, m := range answering {
			maps.Copy(values, m.metrics(t))
		}
		s.add(values)
	}
	return s
}
