package debugpage

import (
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retrybudget/retrybudget/policy"
)

func TestWhatNeedsAttention(t *testing.T) {
	const read, watch = "/bank.Ledger/Get", "/bank.Ledger/Watch"
	undeduplicated := func(method string) func(*fed) {
		return func(f *fed) {
			r := success(method, 0)
			r.Store = ""
			f.calls(1, r)
		}
	}
	setAside := func(f *fed) { f.OnReplica(t.Context(), policy.ReplicaChange{Peer: peer, SetAside: true}) }
	off := policy.WebRequest()
	off.RetriesOff = true
	for name, c := range map[string]struct {
		event func(*fed)
		want  []concern
	}{
		"a few failures":    {func(f *fed) { f.calls(4, failure(post, 0)) }, nil},
		"a lone failure":    {func(f *fed) { f.calls(1, failure(read, 0)) }, nil},
		"many failures":     {func(f *fed) { f.calls(6, failure(post, 0)) }, []concern{concernFailing}},
		"final errors":      {func(f *fed) { f.calls(50, junk(post)) }, nil},
		"an outage":         {func(f *fed) { f.OnDependency(t.Context(), policy.DependencyChange{Down: true}) }, []concern{concernDown}},
		"a low allowance":   {func(f *fed) { f.allowance = 0.4 }, []concern{concernAllowanceLow}},
		"a replica aside":   {setAside, []concern{concernReplicaSetAside}},
		"a replica back":    {func(f *fed) { setAside(f); f.OnReplica(t.Context(), policy.ReplicaChange{Peer: peer}) }, nil},
		"retries off":       {func(f *fed) { assert.NoError(t, f.retrier.Update(off)) }, []concern{concernRetriesOff}},
		"slow answers":      {func(f *fed) { f.calls(5, success(post, 1300*time.Millisecond)) }, []concern{concernSlow}},
		"a quiet watch":     {func(f *fed) { f.calls(5, success(watch, time.Minute)) }, nil},
		"a plain read":      {undeduplicated(read), nil},
		"a plain write":     {undeduplicated(post), []concern{concernNotDeduplicated}},
		"an observed retry": {func(f *fed) { f.observed(post, policy.ChangeRetry) }, nil},
		"a lost retry":      {func(f *fed) { f.observed(post, policy.ChangeRetryLost) }, []concern{concernWouldChange}},
		"another layer":     {func(f *fed) { f.OnSecondLayer(t.Context(), policy.SecondLayer{Name: "envoy"}) }, []concern{concernOtherLayer}},
	} {
		t.Run(name, func(t *testing.T) {
			longLived := rule(watch, policy.Idempotent, time.Second)
			longLived.LongLived = true
			f := add(t, New(), "ledger", policy.WebRequest(), rule(read, policy.Idempotent, time.Second), longLived)
			f.calls(100, success(post, time.Millisecond))
			c.event(f)
			assert.ElementsMatch(t, c.want, f.report().Attention)
			for _, want := range c.want {
				assert.Contains(t, get(t, f.page, "/"), ">"+wordings[want.rank()].Label+"</span>")
			}
		})
	}
}

func TestTheSummaryLinksToTheGravestTroubleFirst(t *testing.T) {
	p := New()
	add(t, p, "well")
	add(t, p, "low").allowance = 0
	add(t, p, "down").OnDependency(t.Context(), policy.DependencyChange{Down: true})
	p.Loaded(File{Dependencies: []string{"well", "low", "down"}})

	html := get(t, p, "/")
	assert.Contains(t, html, "2 of 3 dependencies need attention")
	var linked []string
	for _, link := range regexp.MustCompile(`href="#(dependency-\w+)"`).FindAllStringSubmatch(html, -1) {
		linked = append(linked, link[1])
		assert.Contains(t, html, `id="`+link[1]+`"`)
	}
	assert.Equal(t, []string{"dependency-down", "dependency-low", "dependency-well"}, linked)
}
