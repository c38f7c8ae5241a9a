package engine

import (
	"cmp"
	"context"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/run/first"
	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/run/layer"
	"github.com/retrybudget/retrybudget/internal/run/loops"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
	"github.com/retrybudget/retrybudget/policy"
)

// A Preview stands in for a Driver while the policy observes. The transport passes the call on unchanged, and tells the
// Preview what it sees. It is safe for concurrent use, since a stream has two sides and grpc-go has goroutines of its own.
type Preview struct {
	target Target
	start  time.Time

	mu sync.Mutex
	// d holds the state that an enforced call has too. Its loop is never run.
	d     Driver
	sent  policy.Step
	notes *first.Notes
	// attemptOfMiddleware is the number that go-grpc-middleware gave the call, if it is that library's retry.
	attemptOfMiddleware int
	// lost and ended keep those things from being reported twice.
	lost, ended bool
}

// Observing reports whether the policy that is in force observes.
func (cl *Client) Observing() bool { return inPolicy.Observing(cl.Retrier) }

// BeginPreview returns nil if the call must be enforced after all, because the policy has just changed. Otherwise the
// transport calls End, unless its caller abandons a stream. attemptOfMiddleware is 0 unless req.ByMiddleware.
func BeginPreview(ctx context.Context, client *Client, target Target, req Request, attemptOfMiddleware int) *Preview {
	p := &Preview{target: target, start: time.Now(), attemptOfMiddleware: attemptOfMiddleware}
	d := &p.d
	d.client, d.ctx, d.stream, d.endpoint, d.run = client, ctx, req.Stream, req.Endpoint, layer.From(ctx)
	d.retrier, d.askedKeys = cmp.Or(req.Retrier, client.Retrier), keyRequest{req.KeyChoice, strings.Join(req.HeaderKeys, "\n")}
	d.machine = d.retrier.Begin(ctx, req.Request, p.start)
	if d.budget = new(d.machine.Budget()); !d.budget.Observe {
		return nil
	}
	if d.method = req.Method; req.Path != "" {
		d.method = d.budget.Method
	}
	p.sent, p.notes = d.machine.Next(p.start), inPolicy.Notes(d.machine)
	if d.budget.Safety == policy.Confirmed && !d.stream {
		d.confirmation = target.Confirmation()
	}
	joinHandler(d, target, d.run, &req)
	d.reportHandler(req.Unserved)
	p.joinOuterRetry()

	// With no key derived, a rerun of the handler or Do around the call would repeat its write.
	ownKey := req.KeyChoice.Mode == keys.Given || len(req.HeaderKeys) > 0
	if d.budget.Safety != policy.Idempotent && (!ownKey || d.budget.Safety != policy.Keyed && !p.confirmed()) {
		d.countWrite(layer.RepeatsAlways)
	}
	return p
}

// Budget returns the call's budget, which must not be changed.
func (p *Preview) Budget() *policy.Budget { return p.d.budget }

func (p *Preview) confirmed() bool { return p.d.confirmation != nil && p.d.confirmation.durable.Load() }

// Retried says that another layer inside this one followed the failure r, which came at the time failed, with an attempt
// that began at next.
func (p *Preview) Retried(r Result, failed, next time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ended {
		return
	}
	p.d.maybeSent = p.d.maybeSent || !r.NeverSent
	// An interceptor that refreshes a credential and sends the call again is left alone when the policy is enforced.
	if fault.Status(r.Err).Code() != codes.Unauthenticated {
		if !p.wouldRetry(&r, failed) {
			p.countLost()
		}
		p.notes.Earlier++
	}
	p.notes.Began = next.Sub(p.start)
}

// wouldRetry judges a failure that another layer has retried, or may yet retry.
func (p *Preview) wouldRetry(r *Result, now time.Time) bool {
	f := p.failure(r, now)
	hung := f.Unanswered && !f.NeverSent && fault.Status(r.Err).Code() == codes.DeadlineExceeded
	return inPolicy.WouldRetry(p.d.machine, f, hung, now)
}

// failure is the part of Driver.judge that does not depend on a key having been sent.
func (p *Preview) failure(r *Result, now time.Time) policy.Failure {
	p.learn(r)
	f := r.Failure
	f.Pushback, f.Unanswered, f.Deduplicated = policy.ReadPushback(now, r.Header, r.Trailer), r.unanswered(), p.confirmed()
	f.Err = &health.Report{Err: r.Err, Stalled: wire.IsStallRefusal(r.Trailer)}
	return f
}

// learn works because a server that deduplicates acknowledges requests with no key too. So Confirmed methods are
// retried from the moment that the policy is enforced.
func (p *Preview) learn(r *Result) {
	if p.notes.Store = storeOf(r); p.d.confirmation != nil && !r.NeverSent {
		p.d.confirmation.learn(r)
	}
}

// Responded says that a stream has given its first response. idle is how much of its time the policy would not count.
func (p *Preview) Responded(idle time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.ended {
		p.notes.Idle = idle
		p.d.machine.Established(p.sent, time.Now())
		p.d.machine.Responded(p.sent)
	}
}

// Awaited takes how long one read of a stream or a body waited before it got something.
func (p *Preview) Awaited(silence time.Duration) {
	if limit := p.d.budget.IdleTimeout; limit == 0 || silence <= limit {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	inPolicy.Count(p.d.machine, policy.ChangeTimeout)
}

func (p *Preview) countLost() {
	if !p.lost {
		p.lost = true
		inPolicy.Count(p.d.machine, policy.ChangeRetryLost)
	}
}

// End takes the call's result, and reports whether any attempt may have reached a server. Only its first use counts.
func (p *Preview) End(r Result) (maybeSent bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ended {
		return p.d.maybeSent
	}
	d, now := &p.d, time.Now()
	p.ended, p.sent.Peer, p.notes.Idle = true, r.Peer, r.Idle
	if d.maybeSent = d.maybeSent || !r.NeverSent; !d.maybeSent {
		d.countWrite(layer.RerunSafe)
	}
	d.run.Writes().Settle(d.counted)
	if r.Err == nil {
		p.learn(&r)
		d.machine.Report(p.sent, nil, now)
	} else {
		p.awaitOuterRetry(&r, now)
		d.machine.Fail(p.sent, p.failure(&r, now), now)
	}
	// A handler that asks again after an answer such as NotFound is polling, and not retrying.
	if h := &d.handler; r.Err == nil || fault.IsFinal(r.Err) {
		h.calls.Answered(h.method, h.repeat)
	} else if h.mayLoop {
		loops.GaveUp(h.calls, h.method, d.askedKeys, p.target)
	}
	return d.maybeSent
}
