package serviceconfig

import (
	"time"

	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/internal/config/fileformat"
	"github.com/retrybudget/retrybudget/internal/config/timeline"
	"github.com/retrybudget/retrybudget/policy"
)

const (
	// grpcMostAttempts is where gRPC caps maxAttempts, unless it is dialled with an option that says otherwise.
	grpcMostAttempts = 5
	// leastTotal has room for a timeout below it and a hedge below that.
	leastTotal = 3
	// leastDelay is longer, at its shortest jitter, than the 1 ms that follows an attempt's timeout.
	leastDelay = 2
)

// noTimeout stands in for a timeout that is missing. It is the longest preset's, so as to cut few calls short.
var noTimeout = policy.ScheduledJob().Total.Milliseconds()

// A rule is one methodConfig. Times are in milliseconds.
type rule struct {
	patterns []string
	notes    notes

	total               int64
	attempts            int
	retryOn             []codes.Code
	baseDelay, maxDelay int64
	factor              float64
	hedgeAfter          int64
	// perAttempt is the perAttemptRecvTimeout, or 0 if there is none.
	perAttempt int64
}

// cutsAttempts reports whether an attempt has a limit of its own, which comes before the total.
func (r *rule) cutsAttempts() bool { return r.perAttempt > 0 && r.perAttempt < r.total }

func (r *rule) timeout() int64 {
	switch {
	case r.cutsAttempts():
		return r.perAttempt
	case r.attempts == 1:
		return r.total
	default:
		return r.total - 1
	}
}

// needed returns the total that lets every attempt run for perAttempt, after the longest wait.
func (r *rule) needed() int64 {
	ms := func(n int64) time.Duration { return time.Duration(n) * time.Millisecond }
	worst := timeline.Worst(policy.Budget{
		MaxAttempts: r.attempts, AttemptTimeout: ms(r.perAttempt), BaseDelay: ms(r.baseDelay), MaxDelay: ms(r.maxDelay), Factor: r.factor,
	})
	return min(worst.Needed.Milliseconds(), fileformat.MaxMilliseconds)
}

func (r *rule) convert(o object) {
	r.attempts = 1
	r.total, _ = get(o, "timeout", readMilliseconds)
	unlimited := r.total == 0
	switch {
	case unlimited:
		r.total = noTimeout
	case r.total < leastTotal:
		r.total = leastTotal
		r.notes.add(o.line, "The timeout is raised to %d ms, the least that has room for attempts.", r.total)
	}

	retry, retries := o.fields["retryPolicy"]
	hedging, hedges := o.fields["hedgingPolicy"]
	switch {
	case retries && hedges:
		hedging.Errorf("hedgingPolicy cannot stand beside the retryPolicy on line %d; remove one", retry.Line)
	case retries:
		r.convertRetry(readObject(retry, &r.notes,
			"maxAttempts", "initialBackoff", "maxBackoff", "backoffMultiplier", "retryableStatusCodes", "perAttemptRecvTimeout"))
	case hedges:
		r.convertHedging(readObject(hedging, &r.notes, "maxAttempts", "hedgingDelay", "nonFatalStatusCodes"))
	}

	if unlimited {
		// The limit that stands in for none must not cut short the attempts that the config asks for.
		if r.perAttempt > 0 {
			r.total = max(r.total, r.needed())
		}
		r.notes.add(o.line, "The timeout is missing or 0s, and every call needs a limit: %d ms.", r.total)
	}
	if r.cutsAttempts() {
		r.notes.add(retry.Line, "perAttemptRecvTimeout became timeoutMs. grpc-go ignores it, so Go clients will now cut a slow attempt short.")
	} else if r.perAttempt > 0 {
		r.notes.add(retry.Line, "perAttemptRecvTimeout was %d ms, so the timeout ends the call first: timeoutMs is %d.", r.perAttempt, r.timeout())
	}
}

func (r *rule) convertAttempts(o object) {
	n, given := get(o, "maxAttempts", document.Value.Int)
	switch {
	case !given:
		n = policy.WebRequest().MaxAttempts
		r.notes.add(o.line, "maxAttempts is missing, which grpc-go refuses: %d.", n)
	case n > grpcMostAttempts:
		r.notes.add(o.line, "maxAttempts was %d, which gRPC caps at %d.", n, grpcMostAttempts)
	case n < 2:
		r.notes.add(o.line, "maxAttempts was %d, so there is no retry.", n)
	}
	r.attempts = min(max(n, 1), grpcMostAttempts)
}

func (r *rule) convertRetry(o object) {
	var given bool
	if r.perAttempt, given = get(o, "perAttemptRecvTimeout", readMilliseconds); given && r.perAttempt == 0 {
		r.notes.add(o.line, "perAttemptRecvTimeout is 0s, which no attempt could meet, so it is left out.")
	}
	// An attempt that runs out its own timeout is retried whatever the codes are, so such a policy needs none.
	if r.retryOn, _ = get(o, "retryableStatusCodes", readCodes); len(r.retryOn) == 0 && r.perAttempt == 0 {
		r.notes.add(o.line, "The retryPolicy has no status code to retry, so there is no retry.")
		return
	}
	r.convertAttempts(o)

	preset := policy.WebRequest()
	if r.baseDelay, _ = get(o, "initialBackoff", readMilliseconds); r.baseDelay == 0 {
		r.baseDelay = preset.BaseDelay.Milliseconds()
		r.notes.add(o.line, "initialBackoff is missing or 0s: %d ms.", r.baseDelay)
	}
	if r.maxDelay, _ = get(o, "maxBackoff", readMilliseconds); r.maxDelay == 0 {
		r.maxDelay = max(r.baseDelay, preset.MaxDelay.Milliseconds())
		r.notes.add(o.line, "maxBackoff is missing or 0s: %d ms.", r.maxDelay)
	}
	// gRPC caps the first wait too.
	if r.baseDelay = min(r.baseDelay, r.maxDelay); r.baseDelay < leastDelay && !r.cutsAttempts() {
		r.baseDelay, r.maxDelay = leastDelay, max(r.maxDelay, leastDelay)
		r.notes.add(o.line, "The back-off is raised to %d ms, so that no retry fits after a timeout.", leastDelay)
	}

	if r.factor, given = get(o, "backoffMultiplier", document.Value.Float); !given {
		r.factor = 2
		r.notes.add(o.line, "backoffMultiplier is missing: %v.", r.factor)
	} else if r.factor < 1 {
		r.notes.add(o.line, "backoffMultiplier was %v, and waits may not shrink: 1.", r.factor)
		r.factor = 1
	}
}

func (r *rule) convertHedging(o object) {
	r.retryOn, _ = get(o, "nonFatalStatusCodes", readCodes)
	delay, _ := get(o, "hedgingDelay", readMilliseconds)
	if r.convertAttempts(o); r.attempts == 1 {
		return
	}
	if r.hedgeAfter = min(max(delay, 1), r.timeout()-1); r.hedgeAfter != delay {
		r.notes.add(o.line, "hedgingDelay was %d ms, and must lie between 0 and the timeout: %d ms.", delay, r.hedgeAfter)
	}
	r.notes.add(o.line, "A hedgingPolicy declares its methods safe to run twice at once, hence safety: idempotent. "+
		"grpc-go never hedged, so check that they are. Streams are retried, not hedged.")
}
