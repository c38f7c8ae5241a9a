package debugpage

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/policy"
)

const (
	post = "/bank.Ledger/Post"
	peer = "192.0.2.1:443"
)

// A fed is one dependency of a page, with the means to feed its observer by hand.
type fed struct {
	policy.Observer
	page      *Page
	name      string
	retrier   *policy.Retrier
	allowance float64
}

// add registers and attaches a dependency. With no budgets it has those of a web request.
func add(t testing.TB, p *Page, name string, budgets ...policy.Budget) *fed {
	t.Helper()
	f := &fed{Observer: p.Observer(name), page: p, name: name, allowance: 1}
	var err error
	f.retrier, err = policy.NewRetrier(setOf(t, budgets...), policy.WithObserver(f.Observer))
	require.NoError(t, err)
	p.Attach(name, f.retrier, func() float64 { return f.allowance })
	return f
}

func setOf(t testing.TB, budgets ...policy.Budget) *policy.Set {
	t.Helper()
	if len(budgets) == 0 {
		budgets = append(budgets, policy.WebRequest())
	}
	set, err := policy.NewSet(budgets...)
	require.NoError(t, err)
	return set
}

func rule(method string, safety policy.Safety, timeout time.Duration) policy.Budget {
	b := policy.WebRequest()
	b.Method, b.Safety, b.AttemptTimeout = method, safety, timeout
	return b
}

// success is an answer from a server that deduplicates, which gives no cause for attention.
func success(method string, took time.Duration) policy.Record {
	return policy.Record{
		Method: method, CallPath: policy.PathWebRequest, Peer: peer, Attempt: 1, Timeout: 1500 * time.Millisecond,
		Duration: took, Store: "durable", StatusCode: "OK", Outcome: policy.OutcomeOK, Reason: policy.ReasonOK,
	}
}

func failure(method string, took time.Duration) policy.Record {
	r := success(method, took)
	r.Store, r.StatusCode, r.Outcome, r.Reason = "", "Unavailable", policy.OutcomeFailed, policy.ReasonAttemptsUsed
	return r
}

// junk is a server's answer to a method that it does not have.
func junk(method string) policy.Record {
	r := failure(method, time.Millisecond)
	r.StatusCode, r.Outcome, r.Reason = "Unimplemented", policy.OutcomeAnswered, policy.ReasonNotRetryable
	return r
}

// calls reports n calls of one attempt each.
func (f *fed) calls(n int, r policy.Record) {
	for range n {
		f.OnAttempt(context.Background(), r)
		f.OnCall(context.Background(), r)
	}
}

func (f *fed) observed(method string, change policy.Change) {
	f.OnObserved(context.Background(), policy.Observation{Method: method, Change: change})
}

func (f *fed) report() dependencyReport {
	return f.page.register(f.name).report(f.name, true, time.Now())
}

func (f *fed) method(t *testing.T, name string) methodReport {
	t.Helper()
	for _, m := range f.report().Methods {
		if m.Name == name {
			return m
		}
	}
	require.FailNow(t, "the page lacks the method", name)
	return methodReport{}
}

func request(p *Page, verb, target string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	p.ServeHTTP(w, httptest.NewRequest(verb, target, nil))
	return w
}

func get(t testing.TB, p *Page, target string) string {
	t.Helper()
	w := request(p, http.MethodGet, target)
	require.Equal(t, http.StatusOK, w.Code, w.Body.String())
	return w.Body.String()
}
