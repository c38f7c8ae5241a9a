package debugpage

import (
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retrybudget/retrybudget/policy"
)

func TestAPercentileIsAtMostAnEighthTooHigh(t *testing.T) {
	for d := 10 * time.Microsecond; d < time.Hour; d += d / 17 {
		var h histogram
		h.add(d, false)
		h.add(math.MaxInt64, false)
		assert.GreaterOrEqual(t, h.percentile(50), d)
		assert.LessOrEqual(t, h.percentile(50), d+d/8)
		assert.Equal(t, time.Duration(math.MaxInt64), h.percentile(99))
	}
}

func TestLatenciesCoverRecentMinutesAndCountsTheWholePolicy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := add(t, New(), "ledger")
		f.calls(500, success(post, time.Second))
		time.Sleep(4 * time.Minute)
		for ms := range 100 {
			f.calls(1, success(post, time.Duration(ms+1)*time.Millisecond))
		}
		assert.Equal(t, millis(time.Second), f.method(t, post).Latency.P50)

		time.Sleep(time.Minute)
		f.calls(1, success(post, time.Millisecond))
		m := f.method(t, post)
		assert.InEpsilon(t, 50*time.Millisecond, time.Duration(m.Latency.P50), 0.125)
		assert.InEpsilon(t, 99*time.Millisecond, time.Duration(m.Latency.P99), 0.125)
		assert.Equal(t, millis(100*time.Millisecond), m.Latency.Max)
		assert.Equal(t, recentCalls{Calls: 101}, m.Recent)
		assert.Equal(t, time.Now().Add(-4*time.Minute).UTC(), f.report().RecentSince)

		time.Sleep(5 * time.Minute)
		assert.Nil(t, f.method(t, post).Latency)
		assert.Equal(t, counts{Calls: 601}, f.method(t, post).Counts)
	})
}

func TestWhichAttemptsAreLatenciesAndWhichAreTimeouts(t *testing.T) {
	for name, c := range map[string]struct {
		change             func(*policy.Record)
		measured, timedOut bool
	}{
		"a server's error":     {func(*policy.Record) {}, true, false},
		"a skipped attempt":    {func(r *policy.Record) { r.Skipped = true }, false, false},
		"a cancelled hedge":    {func(r *policy.Record) { r.Hedge, r.Outcome = true, policy.OutcomeCanceled }, false, false},
		"a refused connection": {func(r *policy.Record) { r.Peer = "" }, false, false},
		"a failed Do":          {func(r *policy.Record) { r.Peer, r.Method = "", "" }, true, false},
		"a retried timeout":    {func(r *policy.Record) { r.Reason = policy.ReasonTimeout }, true, true},
		"a last timeout":       {func(r *policy.Record) { r.Duration = r.Timeout }, true, true},
		"a dial that hangs":    {func(r *policy.Record) { r.Duration, r.Peer = r.Timeout, "" }, true, true},
		"a late success":       {func(r *policy.Record) { r.Duration, r.Outcome = r.Timeout, policy.OutcomeOK }, true, false},
		"an observed deadline": {func(r *policy.Record) { r.Timeout, r.StatusCode = 0, "DeadlineExceeded" }, true, true},
		"a stream's late end": {
			func(r *policy.Record) { r.Reason, r.StatusCode = policy.ReasonCommitted, "DeadlineExceeded" }, true, false,
		},
	} {
		t.Run(name, func(t *testing.T) {
			f, r := add(t, New(), "ledger"), failure(post, time.Millisecond)
			c.change(&r)
			f.calls(1, r)
			latency := f.method(t, r.Method).Latency
			assert.Equal(t, c.measured, latency != nil)
			assert.Equal(t, c.timedOut, latency != nil && latency.Timeouts == 1)
		})
	}
}

func TestTimeoutsTurnOnlyTheFiguresAboveThemIntoLowerBounds(t *testing.T) {
	f := add(t, New(), "ledger")
	f.calls(90, success(post, 10*time.Millisecond))
	f.calls(10, failure(post, 1500*time.Millisecond))
	assert.Equal(t, new(millis(1500*time.Millisecond)), f.method(t, post).Latency.CutOff)
	html := get(t, f.page, "/")
	assert.Regexp(t, `"Median"[^>]*>10.2 ms<`, html)
	assert.Regexp(t, `"p99"[^>]*>≥ 1.5 s<`, html)
}

func TestDeduplicationFollowsRecentAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := add(t, New(), "ledger")
		after := func(r policy.Record, store string) deduplication {
			r.Store = store
			f.calls(1, r)
			return f.method(t, r.Method).Deduplication
		}
		assert.Equal(t, dedupUnknown, after(success("", 0), ""))
		assert.Equal(t, dedupUnknown, after(failure(post, 0), ""))
		assert.Equal(t, dedupNone, after(success(post, 0), ""))
		assert.Equal(t, dedupMixed, after(failure(post, 0), "volatile"))
		time.Sleep(5 * time.Minute)
		assert.Equal(t, dedupVolatile, after(failure(post, 0), ""))
		assert.Equal(t, dedupDurable, after(success(post, 0), "durable"))
	})
}
