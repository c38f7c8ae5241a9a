package debugpage

import (
	"bytes"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/policy"
)

func TestAMethodShowsThePolicyInForceAndNotThatOfItsLastCall(t *testing.T) {
	f := add(t, New(), "ledger")
	f.calls(1, success(post, time.Millisecond))
	require.NoError(t, f.retrier.Update(setOf(t, policy.WebRequest(), rule(post, policy.Unsafe, time.Second))))
	assert.Equal(t, policy.Unsafe, f.method(t, post).Safety)
	assert.Equal(t, millis(time.Second), f.method(t, post).Budgets[0].AttemptTimeout)
}

func TestEachHTTPMethodFindsItsOwnRule(t *testing.T) {
	names := []string{"GET /*", "GET /{id}", "POST /a/*", "POST /a/{id}", "POST /a/{$}", "POST /b/{rest...}", "POST /b/{id}"}
	budgets := []policy.Budget{policy.WebRequest()}
	for i, name := range names {
		budgets = append(budgets, rule(name, "", time.Duration(i+1)*time.Millisecond))
	}
	f := add(t, New(), "billing", budgets...)
	for i, name := range names {
		f.calls(1, success(name, 0))
		assert.Equal(t, millis(budgets[i+1].AttemptTimeout), f.method(t, name).Budgets[0].AttemptTimeout, name)
	}

	require.NoError(t, f.retrier.Update(policy.ScheduledJob()))
	assert.Equal(t, millis(90*time.Second), f.method(t, "POST /a/{id}").Budgets[0].AttemptTimeout)
}

func TestACallPathThatLeftThePolicyGetsTheDefaultWithoutAWarning(t *testing.T) {
	var log bytes.Buffer
	f := add(t, New(), "billing", policy.WebRequest(), policy.ScheduledJob())
	logged, err := policy.NewRetrier(f.retrier, policy.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
	require.NoError(t, err)
	f.page.Attach(f.name, logged, nil)
	r := success("GET /*", 0)
	f.calls(1, r)
	r.CallPath = policy.PathScheduledJob
	f.calls(1, r)
	assert.Len(t, f.method(t, r.Method).Budgets, 2)

	require.NoError(t, f.retrier.Update(policy.WebRequest()))
	assert.Equal(t, []budgetReport{reportBudget(policy.WebRequest())}, f.method(t, r.Method).Budgets)
	assert.Empty(t, log.String())
}

func TestAMethodKeepsItsNewestCallPaths(t *testing.T) {
	var m method
	for i := range 20 {
		m.noteCallPath(policy.CallPath(fmt.Sprint(i)))
	}
	assert.Equal(t, []policy.CallPath{"12", "13", "14", "15", "16", "17", "18", "19"}, m.callPaths[:m.callPathCount])
}

func TestADependencyWithNoCallsShowsItsRulesUnderTheOperatorsCeiling(t *testing.T) {
	t.Setenv("RETRYBUDGET_MAX_ATTEMPTS", "2")
	f := add(t, New(), "ledger", policy.WebRequest(), rule(post, policy.Unsafe, 750*time.Millisecond))
	assert.Equal(t, 2, f.report().Rules[1].MaxAttempts)
	assert.Regexp(t, `(?s)<details open><summary>Rules in force: 2.*`+post+`.*unsafe.*750 ms`, get(t, f.page, "/"))
}
