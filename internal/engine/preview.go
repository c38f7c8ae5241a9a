package engine

import (
	"cmp"
	"context"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/health/replica"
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
	target  Target
	start   time.Time
	addsKey bool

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

// BeginPreview returns nil and no error if the call must be enforced after all, because the policy has just changed.
// Otherwise the transport calls End, unless there is an error or its caller abandons a stream. attemptOfMiddleware is 0
// unless req.ByMiddleware.
func BeginPreview(ctx context.Context, client *Client, target Target, req Request, attemptOfMiddleware int) (*Preview, error) {
	p := &Preview{target: target, start: time.Now(), attemptOfMiddleware: attemptOfMiddleware}
	d := &p.d
	d.client, d.ctx, d.stream, d.endpoint, d.run = client, ctx, req.Stream, req.Endpoint, layer.From(ctx)
	d.retrier, d.askedKeys = cmp.Or(req.Retrier, client.Retrier), keyRequest{req.KeyChoice, strings.Join(req.HeaderKeys, "\n")}
	d.machine = d.retrier.Begin(ctx, req.Request, p.start)
	if d.budget = new(d.machine.Budget()); !d.budget.Observe {
		return nil, nil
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
	if err := p.chooseKey(req); err != nil {
		return nil, err
	}
	d.countWrite(d.hazard())
	return p, nil
}

// chooseKey gives the call a key only if the program has asked for one: by naming the write, or the work that the write is
// part of. Such a program counts on being able to run that work again, and the switch can come between two runs. The
// rerun of an enforced Do is in the same position. To drop those keys would repeat writes.
func (p *Preview) chooseKey(req Request) error {
	d := &p.d
	own, _ := keys.One(req.HeaderKeys)
	deriver := d.run.Keys()
	if req.KeyChoice.Mode != keys.Given && (deriver == nil || deriver.Parent.Random && !d.run.BeneathRetry()) {
		d.key, d.unrepeatable = own, own == ""
		return nil
	}
	if err := chooseKey(d, p.target, req); err != nil {
		return err
	}
	// No other run could send a random key again, so it is of no use.
	random := d.keyHazard == layer.RepeatsAlways && d.derived.Key == ""
	if random || req.KeyOnlyIfKeyed && d.budget.Safety == policy.Confirmed && !req.HasKey {
		d.key, d.unrepeatable = own, true
	}
	p.addsKey = d.key != own && d.key != ""
	return nil
}

// Key returns the key that the call carries, or "". add says that the transport must put it in the headers.
func (p *Preview) Key() (key string, add bool) { return p.d.key, p.addsKey }

// ReportSecondLayer is [Driver.ReportSecondLayer].
func (p *Preview) ReportSecondLayer(layer Layer, advice string) { p.d.ReportSecondLayer(layer, advice) }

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

// failure is the part of Driver.judge that holds for a call which may have no key.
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
	switch p.notes.Store = storeOf(r); {
	case r.NeverSent:
	case p.d.key != "":
		p.d.learnFromAnswer(new(replica.Route), r, time.Now())
	case p.d.confirmation != nil:
		// Nothing else is learnt, since what a server says of reruns depends on its having been sent a key.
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
	d.maybeSent = d.maybeSent || !r.NeverSent
	defer d.End()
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
