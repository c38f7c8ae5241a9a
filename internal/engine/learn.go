package engine

import (
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/health/replica"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
	"github.com/retrybudget/retrybudget/policy"
)

// This file learns from a method's answers whether its server deduplicates, and whether sending it a request again
// would repeat a write.

// learnFromAnswer reads what a server says about keys and reruns.
func (c *Driver) learnFromAnswer(route *replica.Route, r *Result, now time.Time) {
	ack, rerun, succeeded := r.Trailer[wire.Ack], r.Trailer[wire.Rerun], r.Err == nil
	rerunRepeats := slices.Contains(rerun, wire.RerunNever) || len(r.Header[wire.EarlyStop]) > 0
	c.maybeSent = c.maybeSent || !r.Unprocessed || rerunRepeats
	c.unrepeatable = c.unrepeatable || rerunRepeats
	if rerunRepeats && !succeeded && c.inReserve(now) {
		c.keySupport().stoppedLate.Store(new(now))
		store(&c.client.sawRerunRepeat, true)
	}
	switch {
	case c.budget.Safety == policy.Idempotent && succeeded && (rerunRepeats || c.client.sawRerunRepeat.Load()):
		// The method's handler makes a write, whatever its Safety says.
		store(&c.client.sawRerunRepeat, true)
		c.keySupport().noteRerun(rerunRepeats)
	case c.budget.Safety == policy.Keyed:
		s := c.keySupport()
		raise(&s.local, len(r.Trailer[wire.Local]) > 0)
		raise(&s.acknowledged, len(ack) > 0)
		raise(&s.passesKeysOn, len(rerun) > 0)
		// With no peer, an inner interceptor has dropped our options or answered by itself. The lack of
		// trailers then says nothing about the server.
		if succeeded && r.Peer != nil {
			store(&s.succeeded, true)
			s.noteRerun(rerunRepeats)
		}
		if !c.stream {
			c.noteExposure(s, route.Replica(), r)
		}
	case c.budget.Safety == policy.Confirmed && !c.stream:
		c.confirmation.learn(r)
	}
}

// storeOf returns the kind of store that an answer names, or "" if it has no acknowledgement.
func storeOf(r *Result) string {
	switch ack := r.Trailer[wire.Ack]; {
	case len(ack) == 0:
		return ""
	case len(ack) == 1 && ack[0] == wire.AckDurable:
		return wire.AckDurable
	default:
		return wire.AckVolatile
	}
}

// A Confirmation is what the answers to a Confirmed method have shown about its server. The zero value knows nothing.
type Confirmation struct {
	// known is set by a success or an acknowledgement. durable says whether the last of those named a durable store.
	known, durable atomic.Bool
}

func (c *Confirmation) learn(r *Result) {
	// A failure with no acknowledgement shows nothing, since it may have come from a proxy.
	if kind := storeOf(r); kind != "" || r.Err == nil {
		store(&c.durable, kind == wire.AckDurable)
		store(&c.known, true)
	}
}

// NewConfirmation builds an entry of a memo.Map.
func NewConfirmation(string) *Confirmation { return new(Confirmation) }

// warnIfUnconfirmed explains a call that ended with err only because nothing is known of its server yet. The reason
// in the log is `unsafe` either way, so the user could not otherwise tell it from a server that does not deduplicate.
func (c *Driver) warnIfUnconfirmed(err error) {
	if c.confirmation == nil || c.confirmation.known.Load() || c.stream || c.key == "" {
		return
	}
	if e, ok := errors.AsType[*policy.Error](err); !ok || e.Reason != policy.ReasonUnsafe {
		return
	}
	if !c.client.methods.Get(c.method, newKeySupport).warnedOfNoAck.Swap(true) {
		c.warn("a Confirmed call was not retried, since the client is still unsure whether the server deduplicates",
			slog.String("advice", "no answer has acknowledged a key yet; if you know that the server deduplicates, make the method Keyed"))
	}
}

// acknowledged reports whether the server is known to keep the call's reply for a retry.
func (c *Driver) acknowledged() bool {
	return c.deduplicated() || c.keyedUnary() && c.keySupport().acknowledged.Load()
}

// collectable is acknowledged for a server that may do so, since it has not yet shown otherwise.
func (c *Driver) collectable() bool {
	return c.acknowledged() || c.keyedUnary() && !c.keySupport().succeeded.Load()
}

func (c *Driver) keyedUnary() bool { return !c.stream && c.budget.Safety == policy.Keyed }

// mayHaveMissedStop reports whether a failed attempt got no answer, where that answer may well have said that sending
// the request again repeats a write. It may have if the method's answers have lately said so. And a handler that sends
// its headers by itself leaves its server no way to send an early stop.
func (c *Driver) mayHaveMissedStop(r *Result) bool {
	if r.NeverSent || r.Unprocessed || len(r.Trailer) > 0 || c.budget.Safety != policy.Keyed {
		return false
	}
	couldNotWarn := len(r.Header) > 0 && len(r.Header[wire.EarlyStop]) == 0 && fault.Status(r.Err).Code() == codes.DeadlineExceeded
	return c.keySupport().distrustLeft.Load() > 0 || couldNotWarn && c.serverMayWriteUnrepeatably()
}

// serverMayWriteUnrepeatably is true of a Keyed unary method until its answers have shown otherwise. It is true of an
// Idempotent one only once they have said so.
func (c *Driver) serverMayWriteUnrepeatably() bool {
	if !c.keyedUnary() {
		return c.client.sawRerunRepeat.Load() && c.keySupport().distrustLeft.Load() > 0
	}
	s := c.keySupport()
	return s.distrustLeft.Load() > 0 || !s.acknowledged.Load() && !s.succeeded.Load()
}

// inReserve reports whether the request that the call is made for is so near its deadline that its caller may not
// hear the answer.
func (c *Driver) inReserve(now time.Time) bool {
	deadline, ok := c.ctx.Deadline()
	by, reserves := c.run.RetryBy(deadline)
	return ok && reserves && !now.Before(by)
}

// lateStopCountsFor is longer than the back-off of any preset.
const lateStopCountsFor = time.Minute

var errStopWasLate = policy.Permanent(status.Error(codes.Unavailable,
	"this call was not sent, since it is made for a retry and may repeat a write that its server made for an earlier attempt"))

// obeyLateStop keeps a stop signal that came too late to be passed on. Suppose that a gateway's call ends at the
// deadline, and only then shows its server's early stop. The gateway's own caller has timed out by then, and retries.
// Nothing ties that retry to the earlier request, so for a while no retry may reach the method.
func (c *Driver) obeyLateStop(now time.Time) error {
	if !c.client.sawRerunRepeat.Load() || c.run.Request() == nil || !c.run.BeneathRetry() {
		return nil
	}
	if at := c.keySupport().stoppedLate.Load(); at == nil || now.Sub(*at) >= lateStopCountsFor {
		return nil
	}
	c.run.Pushback().Add(wire.Pushback{Stop: true}, now)
	return errStopWasLate
}
