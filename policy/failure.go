package policy

import (
	"errors"
	"math"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/wire"
)

// A Failure is what a driver knows about an attempt that failed, for [Call.Fail]. Only Err is required.
// Each other field is a fact that the driver has seen: leave it zero when in doubt.
type Failure struct {
	// Err is the attempt's error. The call returns it if nothing is retried.
	Err error
	// Pushback is what the server said about retrying. A google.rpc.RetryInfo or an [HTTPError] in Err
	// is read without being given here.
	Pushback Pushback

	// NeverSent is proof that no part of the request left the client, or that the server read none of it.
	// Such an attempt may be retried whatever the method's Safety, and its retry takes no token.
	NeverSent bool
	// DownFor, with NeverSent, is how long every dial of the server has failed. Once that reaches the
	// budget's Total, calls stop waiting for it.
	DownFor time.Duration
	// Unanswered says that Err was made by the client or the network, so it does not show that the server is there.
	Unanswered bool
	// Dropped says that the client's own balancer refused the attempt, to shed load. It is not retried.
	Dropped bool
	// Overloaded says that the cause was too much load, although Err does not show it. The retry then
	// does not get its token back.
	Overloaded bool
	// Deduplicated says that the server is known to keep idempotency keys durably, which lets a
	// [Confirmed] method be retried.
	Deduplicated bool
	// Collectable says that the server may deduplicate the call, so that a retry would only ask for its reply.
	Collectable bool
	// Unrepeatable says that another attempt could repeat a write, whatever the method's Safety.
	Unrepeatable bool

	// Committed is why a stream can no longer be sent again from its start: [ReasonCommitted],
	// [ReasonBufferFull] or [ReasonUncopyable]. Any other value but "" counts as the first.
	Committed Reason
	// Idle is how much of a stream's attempt was not spent waiting for the server. It counts against
	// neither AttemptTimeout nor Total. A second of it shows that a stream which can Resume was healthy.
	Idle time.Duration
	// Resume, if not nil, is called when Err proves retryable. It reports whether the stream can go on
	// from where it broke, although it is Committed, and whether the attempt delivered a message.
	Resume func() (progress, ok bool)

	// beneath is the pushback from the calls that a run of Do made in this process.
	beneath wire.Pushback
	// These are for a run of Keep. ignoresBeneath says to disregard the field beneath. timedOut says that the run
	// failed because a call inside it ran out of time. busy says that the run received messages, so it was no quiet
	// watch, and its having lasted long does not show that it was healthy.
	ignoresBeneath, timedOut, busy bool
	// report is what our own engine has added. It is never nil once the Failure is normalized.
	report *health.Report
}

// Pushback is what a server says about retrying. The zero value says nothing.
type Pushback struct {
	// Stop forbids a retry.
	Stop bool
	// Spent is how many attempts a layer further down made before its time ran out. They count against
	// the call's MaxAttempts.
	Spent int
	// Hint is the shortest wait before a retry. It counts only if Hinted, since zero is a hint too.
	Hint   time.Duration
	Hinted bool
	// RetriesFailing says that the retries which reach this one server are failing. Another replica may be
	// well, so it counts as a Stop only if none of the Retrier's last three attempts succeeded.
	RetriesFailing bool
}

// ReadPushback returns the strictest pushback in an answer's headers and trailers, which must have their
// names in lower case. now is for a Retry-After that holds a date.
func ReadPushback(now time.Time, blocks ...metadata.MD) Pushback {
	var p wire.Pushback
	for _, md := range blocks {
		p = p.Merge(wire.FromMetadata(md, now))
	}
	return Pushback(p)
}

var errUnexplained = errors.New("an attempt was reported as failed, with a nil error")

// normalized returns f with the pushback that its error holds, and with impossible values put right.
func (f Failure) normalized() Failure {
	if report, ok := f.Err.(*health.Report); ok { //nolint:errorlint // a Report is never wrapped
		f.Err, f.report = report.Err, report
	} else if f.report == nil {
		f.report = new(health.Report)
	}
	if f.Err == nil {
		f.Err = errUnexplained
	}
	if f.Committed != "" && f.Committed != ReasonBufferFull && f.Committed != ReasonUncopyable {
		f.Committed = ReasonCommitted
	}
	if !f.NeverSent {
		f.DownFor = 0
	}

	p := wire.Pushback(f.Pushback)
	if !p.Hinted {
		p.Hint = 0
	}
	if st, ok := status.FromError(f.Err); ok {
		p = p.Merge(wire.FromStatus(st))
	}
	if e, ok := errors.AsType[*httpError](f.Err); ok {
		p = p.Merge(e.pushback)
	}
	p.Hint, p.Spent = max(p.Hint, 0), min(p.Spent, math.MaxInt16)
	f.Pushback = Pushback(p)

	if e, ok := errors.AsType[*Error](f.Err); ok {
		f.beneath = f.beneath.Merge(e.pushback)
		f.Unrepeatable = f.Unrepeatable || e.Reason == ReasonUnsafe
	}
	if f.ignoresBeneath {
		f.beneath = wire.Pushback{}
	}
	return f
}

// allPushback returns what the server and the calls beneath said, together.
func (f *Failure) allPushback() wire.Pushback { return wire.Pushback(f.Pushback).Merge(f.beneath) }
