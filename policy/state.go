package policy

import (
	"net"
	"time"

	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/health/peers"
)

// This file holds the parts of a Call's state. Every point in time here is a Duration since the start of the call.
//
// The "driver" is the code that sends the attempts for a Call, such as the gRPC interceptor. The "allowance" is the
// retry budget that all calls to the dependency share: a bucket of tokens, of which a retry takes one.

// limits are the budget's MaxAttempts, Total and AttemptTimeout, after the Request and the operator's ceiling
// (RETRYBUDGET_MAX_ATTEMPTS) have lowered them.
type limits struct {
	attempts       int
	total, timeout time.Duration
}

// A mode says how a call may use its attempts.
type mode uint8

const (
	oneAtATime mode = iota
	// hedged starts a further attempt whenever HedgeAfter passes with no answer.
	hedged
	// kept is for Keep, whose attempts have no timeout.
	kept
)

// A schedule holds the times that bound a call.
type schedule struct {
	// totalEnd is when Total runs out. It moves later by the time that a stream did not spend waiting for its server,
	// and Total starts afresh when a stream resumes after making progress.
	totalEnd time.Duration
	// callerEnd is the deadline of the caller's context.
	callerEnd time.Duration
	// retryEnd is when retries must be over. It is before callerEnd if the call is made in a handler whose server
	// reserves some time to get its own answer back to its caller.
	retryEnd time.Duration
	// hintEnd is the earliest time for a retry that the server's hints allow.
	hintEnd time.Duration
	// nextAttempt is when the next retry or hedge is due.
	nextAttempt time.Duration
}

// A tally counts a call's attempts.
type tally struct {
	// made counts the attempts that were sent, here or by a layer further down, and skipped those that
	// the allowance had no token for. Both are reset when a stream resumes after making progress.
	made, skipped int
	// started counts all the Send steps of the call, and running those that are not yet reported.
	started, running int
	// uncounted is how many of the started attempts did not count against MaxAttempts, because they could not connect
	// or a stalled server refused to run them: see relieve.
	uncounted int
	// timedOut counts the attempts that say the server may be stalled: see countTimeout.
	timedOut int
}

// used returns how many of MaxAttempts are gone.
func (t tally) used() int { return t.made + t.skipped }

// counted returns how many attempts the call has made in its whole life.
func (t tally) counted() int { return t.started - t.uncounted }

// An attempt is one of the MaxAttempts that a call has, whether it is sent or skipped.
type attempt struct {
	// id is the value of tally.started that the attempt was sent as, and zero if it was skipped.
	id int
	// number is the attempt's place among MaxAttempts, from 1.
	number     int
	start, end time.Duration
	// took is set once the attempt has been reported.
	took  time.Duration
	hedge bool
	price price
	// peer is where the attempt went, once the driver has said so.
	peer net.Addr
}

// A price is what a retry costs the allowance.
type price uint8

const (
	// free is for a first attempt, and for a retry that adds no load.
	free price = iota
	// tokenForfeited is for a retry that may add to an overload, such as one after a timeout. The token is gone even if
	// the retry succeeds, unless the timeout was at a dead server and another one answered: see refundFor.
	tokenForfeited
	// tokenRefundable comes back if the retry succeeds, since the failure was then only a blip.
	tokenRefundable
	// tokenCarriedOver is for the retry after an attempt that paid a refundable token but never left the client. That
	// token bought nothing, so this retry reuses it, and earns the refund if it succeeds.
	tokenCarriedOver
)

func (p price) needsToken() bool { return p == tokenForfeited || p == tokenRefundable }
func (p price) refundable() bool { return p == tokenRefundable || p == tokenCarriedOver }

// A failureKind is how the classification judged a failed attempt.
type failureKind uint8

const (
	notRetryable failureKind = iota
	// notRetryableAfterRetries is such an error from a layer further down that had retried already.
	notRetryableAfterRetries
	retryableError
	// timedOut is retryable because the attempt ran out of time, whatever its error says.
	timedOut
)

func (k failureKind) retryable() bool { return k == retryableError || k == timedOut }

// history is what a call remembers of its failures.
type history struct {
	// attempt is the last one that failed or was skipped.
	attempt attempt
	// err and kind describe the last failure.
	err  error
	kind failureKind
	// reading is what the last failure shows about the server.
	reading health.Reading
	// lastAnswer is the last error that was more than a timeout.
	lastAnswer error
	// forbidden is why no further attempt may be sent, if anyone has said so. It is kept because other
	// attempts of a hedged call may fail later without saying it again.
	forbidden Reason
	// nextPrice is what a retry would cost. refusal is the ResourceExhausted or HTTP 429 that it would follow, or
	// nil. Such a retry pays from a bucket of its own. An attempt that could not connect in between changes neither.
	nextPrice price
	refusal   error
	// othersWell says that one of the Retrier's three attempts before the last failure had succeeded, whichever call
	// made it. That suggests that some replica is healthy.
	othersWell bool
	// timedOutAt is the streak of the peer that the last failure timed out at, or nil.
	timedOutAt *peers.Timeouts
	// stalled says that a stalled server turned the last attempt away.
	stalled bool
	// maybeSent says that a failed attempt may have reached a server.
	maybeSent bool
	// collects says that the last attempt was a write that timed out at a server which may deduplicate, so a retry
	// would only fetch its reply. Such a retry skips the pause while the dependency is down, if it gets a token. The
	// write may well be running, and slow writes alone would otherwise look like an outage that never ends.
	collects bool

	// relief is what the last failure gave back to the call: see renew.go. reliefs counts the reliefs in a row, and a
	// steady one sets it back to 1. The higher it is, the longer the next wait.
	relief  relief
	reliefs int
	// longLived is set for a Keep, and for a stream once it has resumed.
	longLived bool
}

// lastRefusal returns the last failure's error if that was a refusal, and otherwise nil.
func (h *history) lastRefusal() error {
	if h.reading == health.Refused {
		return h.err
	}
	return nil
}
