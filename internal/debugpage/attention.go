package debugpage

import (
	"slices"

	"github.com/retrybudget/retrybudget/policy"
)

// A concern is a reason for an operator to look at a dependency or a method. The JSON shows these values.
type concern string

const (
	concernDown            concern = "down"
	concernFailing         concern = "failing"
	concernAllowanceLow    concern = "allowance_low"
	concernReplicaSetAside concern = "replica_set_aside"
	concernRetriesOff      concern = "retries_off"
	concernSlow            concern = "slow"
	concernNotDeduplicated concern = "not_deduplicated"
	concernWouldChange     concern = "would_change"
	concernOtherLayer      concern = "other_layer"
)

// The thresholds. A few failures and timeouts are ordinary, and a page that is always red shows nothing.
const (
	lowAllowance    = 0.5
	failingShare    = 0.05
	leastFailures   = 3
	timedOutShare   = 0.01
	nearTimeoutFrom = 0.8
)

// A wording is how the HTML presents a concern.
type wording struct {
	concern        concern
	Label, Meaning string
	// Urgent says that calls are being lost now.
	Urgent bool
}

// wordings lists the concerns from the gravest down.
var wordings = []wording{
	{concernDown, "down", "Attempts keep failing, so the circuit breaker is open.", true},
	{concernFailing, "failing", "At least 5% of a method's recent calls failed, and at least three.", true},
	{concernAllowanceLow, "allowance low", "Under half of the retry tokens are left, so some retries are skipped.", false},
	{concernReplicaSetAside, "replica set aside", "Failover is keeping calls away from a replica.", false},
	{concernRetriesOff, "retries off", "The policy has turned retries off.", false},
	{concernSlow, "slow", "A method's p99 is at least 80% of its timeout, or 1% of its attempts timed out.", false},
	{concernNotDeduplicated, "may write twice", "A keyed method is retried, but its server does not say that it deduplicates.", false},
	{concernWouldChange, "enforcing would hurt", "Enforcing would time out calls that succeed, or lose another layer's retries.", false},
	{concernOtherLayer, "other retry layer", "Something else retries the same calls.", false},
}

// gravestFirst returns the concerns that apply.
func gravestFirst(applies map[concern]bool) []concern {
	found := []concern{}
	for _, w := range wordings {
		if applies[w.concern] {
			found = append(found, w.concern)
		}
	}
	return found
}

// rank is 0 for the gravest concern.
func (c concern) rank() int {
	return slices.IndexFunc(wordings, func(w wording) bool { return w.concern == c })
}

// concerns includes those of the dependency's methods, which must be filled in first.
func (d *dependencyReport) concerns() []concern {
	applies := map[concern]bool{
		concernDown:         d.DownSince != nil,
		concernAllowanceLow: d.AllowanceLevel != nil && *d.AllowanceLevel < lowAllowance,
		concernRetriesOff:   d.RetriesOff,
		concernOtherLayer:   len(d.OtherLayers) > 0,
		// A replica that is set aside still gets probes. One that has had none lately has probably been removed.
		concernReplicaSetAside: slices.ContainsFunc(d.Replicas, func(r replicaReport) bool {
			return r.SetAside && !r.LastSeenAt.Before(d.RecentSince)
		}),
	}
	for _, m := range d.Methods {
		for _, c := range m.Attention {
			applies[c] = true
		}
	}
	return gravestFirst(applies)
}

func (m *methodReport) concerns() []concern {
	retried := slices.ContainsFunc(m.Budgets, func(b budgetReport) bool { return b.MaxAttempts > 1 })
	unprotected := m.Deduplication == dedupNone || m.Deduplication == dedupMixed
	return gravestFirst(map[concern]bool{
		concernFailing:         m.Recent.Failures >= leastFailures && atLeast(failingShare, m.Recent.Failures, m.Recent.Calls),
		concernSlow:            m.slow(),
		concernNotDeduplicated: m.Safety == policy.Keyed && retried && unprotected,
		concernWouldChange:     m.Counts.Observed.Timeout > 0 || m.Counts.Observed.RetryLost > 0,
	})
}

func (m *methodReport) slow() bool {
	if m.Latency == nil {
		return false
	}
	// The latencies of all call paths are pooled, so only the longest timeout can be held against them.
	var timeout millis
	for _, b := range m.Budgets {
		if b.LongLived {
			return false
		}
		timeout = max(timeout, b.AttemptTimeout)
	}
	// A run of Keep lasts as long as it likes and has no method, so only timeouts count against the nameless row.
	nearTimeout := m.Name != "" && atLeast(nearTimeoutFrom, m.Latency.P99, timeout)
	return nearTimeout || atLeast(timedOutShare, m.Latency.Timeouts, m.Latency.Attempts)
}

// atLeast reports whether part is at least that share of whole. It is false if there is no whole.
func atLeast[N uint64 | millis](share float64, part, whole N) bool {
	return whole > 0 && float64(part)/float64(whole) >= share
}
