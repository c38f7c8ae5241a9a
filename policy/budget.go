package policy

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
)

// A Budget bounds the calls to one dependency from one call path. The zero value is not valid:
// start from [Within] or another preset, and change what you know better.
type Budget struct {
	// Dependency names what is called, in logs and metrics. The default is the gRPC service's name, or "http".
	Dependency string
	// CallPath says who is waiting. In a [Set], [WithCallPath] chooses between budgets by it.
	CallPath CallPath
	// Method limits the budget, in a [Set], to "/pkg.Service/Method" or to the methods that match
	// a pattern ending in "*". Empty means every method. For HTTP, put the request's method or ANY before
	// its path: "POST /v1/charges/{id}/refund", "ANY /v1/reports/*".
	Method string
	// Criticality is how much a failure hurts. The zero value is Medium.
	Criticality Criticality

	// Total bounds the whole call, waits included. An earlier deadline of the caller's wins.
	// For a stream it bounds only the opening, the retries and the wait for a first response.
	Total time.Duration
	// AttemptTimeout bounds each attempt. It is less than Total, or equal if MaxAttempts is 1.
	AttemptTimeout time.Duration
	// MaxAttempts counts the first attempt too, and lies in 1..8.
	// A budget of 1 leaves retries to the layers above; to prevent those too, set RetriesOff.
	MaxAttempts int
	// RetriesOff is for an incident. Calls get one attempt and no hedge, and a failure tells the layers above
	// not to retry either. One budget of a Set that has it turns off the whole dependency's retries. It is the
	// only setting that an Update also applies to the calls and streams in flight.
	RetriesOff bool
	// Observe previews the policy without enforcing it. Calls are sent as they would be without this library, with no
	// timeout, key, header, retry or pause, and their errors come back untouched. [Observer.OnObserved] hears what
	// enforcing would have changed. A write keeps its key only if the program named it, or the work that it is part of:
	// see idempotency.Key, [WithKey] and the deduplicator.
	//
	// One budget of a Set that has it makes the whole dependency observe, and an Update
	// switches it either way for the calls that begin afterwards.
	Observe bool

	// The wait before retry n is min(MaxDelay, BaseDelay × Factor^(n-1)), give or take 30%. After
	// ResourceExhausted or HTTP 429 it may be as long as the next one, to spread out a burst.
	BaseDelay, MaxDelay time.Duration
	// Factor is at least 1. Zero means 2.
	Factor float64
	// ShrinkDelays shortens the waits of a caller whose deadline is near: each is at most about a fifth of the
	// time that the call began with. Without it, a wait that does not fit ends the call.
	ShrinkDelays bool
	// MaxPause is how long a call may wait, in all, instead of sending while the dependency is down: that is,
	// once five attempts in a row, over at least a second, have failed retryably, in calls that began after its
	// last answer. ResourceExhausted counts as an answer. One call at a time is sent as a probe.
	// A pause uses no attempt, and ends with Total or the caller's deadline. Zero never pauses.
	MaxPause time.Duration

	// RetryOn lists the retryable codes. Nil means Unavailable, ResourceExhausted and DeadlineExceeded.
	// An attempt that runs out its own timeout is retryable whatever the list says.
	RetryOn []codes.Code
	// ExhaustedNeedsHint retries ResourceExhausted only if the server says how long to wait.
	ExhaustedNeedsHint bool
	// RetryStatuses is RetryOn for HTTP, and lists statuses from 400 to 599. Nil means 408, 429 and every 5xx
	// but 501, 505, 506, 508, 510 and 511, which no retry can mend.
	RetryStatuses []int

	// Safety says when repeating a call is safe. It overrides the proto's idempotency_level, so set it
	// in a budget that has a Method. If unset, a method is Idempotent when its idempotency_level says so,
	// and otherwise has DefaultSafety. In a Set it holds on every call path.
	Safety Safety
	// DefaultSafety is for the methods that neither Safety nor the proto describes. Zero means Keyed.
	// Over HTTP, GET, HEAD, OPTIONS, PUT and DELETE describe themselves as Idempotent. For any other request
	// zero means Unsafe, or Keyed if its caller has set Idempotency-Key.
	// The budgets of a Set that give it must agree. [Do] has no method, so it does not apply there.
	DefaultSafety Safety
	// LongLived lets a stream wait for its first response without a timeout, as a quiet watch must.
	// Once it has had headers it is not opened again without Resume, since it would miss what came in between.
	// In a Set it holds on every call path.
	LongLived bool
	// IdleTimeout, if not zero, ends a stream's attempt with DeadlineExceeded once its caller has waited this long
	// in one Recv or Header. [Retrier.Keep] and interceptor.Resume then go on. Set it above the longest silence of
	// a healthy server. Keep passes it on to the streams inside whose own budget has none.
	// For HTTP it limits each Read of a response's body.
	IdleTimeout time.Duration
	// HedgeAfter, if not zero, sends a further attempt of an Idempotent unary call whenever this long
	// passes with no answer. It is less than AttemptTimeout.
	HedgeAfter time.Duration

	// ReplayBytes caps what one stream keeps for a retry. Zero means 1 MiB.
	ReplayBytes int
	// ClientReplayBytes caps what all of a client's streams keep. Zero means 64 MiB.
	// The budgets of a Set that give it must agree.
	ClientReplayBytes int
	// Allowance bounds retries across all calls. The budgets of a Set that give it must agree.
	Allowance Allowance
}

// An Allowance is a bucket of tokens that retries are paid from, so that an outage does not multiply
// the load. A retry that succeeds gets its token back, unless it followed a timeout or a proxy's
// shedding, with no hint from the server. One that escapes a dead replica gets it back too.
// Retries after ResourceExhausted or HTTP 429 have a second bucket, whose successes earn two fifths as much.
// The zero value is on, with the defaults.
type Allowance struct {
	// Tokens is the size of the bucket, at least 2. Zero means 50.
	Tokens float64
	// PerSuccess is what each success earns. Zero means 0.2.
	PerSuccess float64
	// PerSecond is what time earns. Zero means 0.1.
	PerSecond float64
	// Disabled makes every retry free, even while answers are slow enough to show a queue at the servers.
	Disabled bool
}

// Safety says when a call may be repeated. Neither Unavailable nor a timeout proves that the server
// did nothing. The zero value is unset.
type Safety string

const (
	// Idempotent calls are retried even if they may have run, and carry a key only if the caller gives one.
	Idempotent Safety = "idempotent"
	// Keyed calls carry a key and are retried even if they may have run: a write is repeated unless the server deduplicates.
	Keyed Safety = "keyed"
	// Confirmed calls carry a key. They are retried if they never left the client, or if the method's
	// answers on the connection have said that the server deduplicates durably. Confirmed is the safe choice when
	// nobody has told you whether the server does. If you know that it does, Keyed also retries the first call.
	Confirmed Safety = "confirmed"
	// Unsafe calls are retried only if they provably never left the client.
	Unsafe Safety = "unsafe"
)

// Criticality is how much a failed call hurts.
type Criticality string

const (
	// Low calls leave the lower half of the allowance to others.
	Low Criticality = "low"
	// Medium is the default.
	Medium Criticality = "medium"
	// High calls log their failures at Error, not Warn.
	High Criticality = "high"
)

// A CallPath names who waits for a call. Any name will do.
type CallPath string

// The call paths of the presets.
const (
	PathWebRequest     CallPath = "web request"
	PathMessageHandler CallPath = "message handler"
	PathScheduledJob   CallPath = "scheduled job step"
	PathCommandLine    CallPath = "command line"
)

type callPathKey struct{}

func callPathOf(ctx context.Context) CallPath {
	path, _ := ctx.Value(callPathKey{}).(CallPath)
	return path
}

// WithCallPath makes calls under ctx use the budgets for path. A policy that has none uses its default,
// and the log warns of that once.
func WithCallPath(ctx context.Context, path CallPath) context.Context {
	return context.WithValue(ctx, callPathKey{}, path)
}

// Budgets returns b alone, which makes a Budget a [Policy].
func (b Budget) Budgets() []Budget { return []Budget{b} }
