package debugpage

import (
	"context"
	"fmt"
	"slices"

	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/policy"
)

// maxCallPaths is how many call paths a method remembers. They come from the policy and not from the network,
// so only an unusual file has more.
const maxCallPaths = 8

// A method is what the page knows of the calls to one method. It holds no slice or map, so a copy is a snapshot.
type method struct {
	counts counts
	recent window[methodMinute]
	// store is what the latest answer that showed anything said about deduplication, or "" before there is one.
	store deduplication
	// callPaths[:callPathCount] are those that calls have used, in the order of their first use.
	callPaths     [maxCallPaths]policy.CallPath
	callPathCount int
}

type methodMinute struct {
	latency         histogram
	calls, failures uint64
	store           deduplication
}

// A deduplication says whether a method's server recognizes a repeated write.
type deduplication string

const (
	dedupUnknown  deduplication = "unknown"
	dedupNone     deduplication = "none"
	dedupVolatile deduplication = "volatile"
	dedupDurable  deduplication = "durable"
	// dedupMixed says that recent answers disagree, as they do while a deduplicator is being rolled out.
	dedupMixed deduplication = "mixed"
)

// with joins what two sets of answers have shown. Either may be "", which shows nothing.
func (d deduplication) with(other deduplication) deduplication {
	switch {
	case d == "":
		return other
	case other == "", other == d:
		return d
	default:
		return dedupMixed
	}
}

// storeShownBy returns "" for a record that shows nothing. A failure may never have reached the deduplicator, and
// a Do has no server.
func storeShownBy(r *policy.Record) deduplication {
	switch {
	case r.Store == string(dedupDurable):
		return dedupDurable
	case r.Store == string(dedupVolatile):
		return dedupVolatile
	case r.Outcome == policy.OutcomeOK && r.Method != "":
		return dedupNone
	default:
		return ""
	}
}

func (m *method) noteAttempt(r *policy.Record, now minute) {
	m.noteCallPath(r.CallPath)
	present := m.recent.at(now)
	if store := storeShownBy(r); store != "" {
		m.store, present.store = store, present.store.with(store)
	}
	// A cancelled attempt says nothing of how long an answer takes. Nor does one that failed to reach a server, and
	// refused connections would make a dead dependency look fast. A Do never has a peer, so it cannot be judged so.
	timedOut := timedOut(r)
	reachedNobody := r.Outcome == policy.OutcomeFailed && r.Peer == "" && r.Method != ""
	if timedOut || r.Outcome != policy.OutcomeCanceled && !reachedNobody {
		present.latency.add(r.Duration, timedOut)
	}
}

func (m *method) noteCall(r *policy.Record, now minute) {
	m.noteCallPath(r.CallPath)
	m.counts.addCall(r.Outcome)
	present := m.recent.at(now)
	present.calls++
	if r.Outcome == policy.OutcomeFailed {
		present.failures++
	}
}

func (m *method) noteCallPath(path policy.CallPath) {
	if slices.Contains(m.callPaths[:m.callPathCount], path) {
		return
	}
	if m.callPathCount == maxCallPaths {
		m.callPathCount = copy(m.callPaths[:], m.callPaths[1:])
	}
	m.callPaths[m.callPathCount] = path
	m.callPathCount++
}

// These are how a Record names a deadline that has passed, over gRPC and otherwise.
var (
	deadlineCode = codes.DeadlineExceeded.String()
	deadlineType = fmt.Sprintf("%T", context.DeadlineExceeded)
)

// timedOut reports whether an attempt was cut off before its answer. The Reason alone cannot tell, since for a call's
// last attempt it says why no retry followed.
func timedOut(r *policy.Record) bool {
	switch {
	case r.Outcome != policy.OutcomeFailed:
		return false
	case r.Reason == policy.ReasonCommitted, r.Reason == policy.ReasonResume:
		return false // The stream had its first response in time, whatever ended it later.
	default:
		// As in policy.OutcomeCanceled, a failure in the last tenth of the time counts, since clocks start a little apart.
		return r.Reason == policy.ReasonTimeout || r.StatusCode == deadlineCode || r.ExceptionType == deadlineType ||
			r.Timeout > 0 && r.Duration >= r.Timeout-r.Timeout/10
	}
}

func (c *counts) addCall(outcome policy.Outcome) {
	c.Calls++
	switch outcome {
	case policy.OutcomeFailed:
		c.Failures++
	case policy.OutcomeAnswered:
		c.OtherErrors++
	case policy.OutcomeOK, policy.OutcomeCanceled:
	}
}

func (c *counts) addObservation(change policy.Change) {
	switch change {
	case policy.ChangeTimeout:
		c.Observed.Timeout++
	case policy.ChangeRetry:
		c.Observed.Retry++
	case policy.ChangeRetryLost:
		c.Observed.RetryLost++
	}
}
