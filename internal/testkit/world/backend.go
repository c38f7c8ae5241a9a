package world

import (
	"context"
	"math"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/clock"
)

const (
	// refusalTime is how long a failure takes that comes before any work.
	refusalTime = time.Millisecond
	// longestHang ends a bad request whose handler does not notice that its caller has left.
	longestHang = 30 * time.Second
)

var (
	errFault     = status.Error(codes.Unavailable, "the world's fault")
	errBad       = status.Error(codes.Unavailable, "a bad request")
	errOverQuota = status.Error(codes.ResourceExhausted, "the tenant is over its quota")
	errShed      = status.Error(codes.ResourceExhausted, "the replica is full")
)

// A backend is what one replica does with a request, in any protocol.
type backend struct {
	*run
	first bool
	// workers holds a value for each busy worker, and is nil if there is no limit. inHand also counts the queue.
	workers chan struct{}
	inHand  atomic.Int32
}

func (r *run) newBackend(index int) *backend {
	b := &backend{run: r, first: index == 0}
	if r.Workers > 0 {
		b.workers = make(chan struct{}, r.Workers)
	}
	return b
}

// A visit is one attempt at a replica, with the luck that it has there.
type visit struct {
	call  int
	takes time.Duration
	// fails is a failure with no effect. losesReply is one that comes after the effect.
	fails, losesReply bool
}

// arrive counts an attempt, and settles its luck.
func (b *backend) arrive(call int) visit {
	attempt := int(b.calls[call].arrivals.Add(1))
	luck := dice(b.Seed, drawsFailure, call, attempt)
	if b.SlowStaysSlow {
		attempt = 1
	}
	takes := float64(b.Median) * math.Exp(b.Spread*dice(b.Seed, drawsLatency, call, attempt).NormFloat64())
	failing := 0.0
	switch b.faultNow() {
	case Flaky:
		failing = b.Severity
	case OneHalfFails:
		failing = 0.5
	case Blip, Outage, OneFails:
		failing = 1
	case OneIsSlow:
		takes *= b.Severity
	default:
	}
	v := visit{call: call, takes: time.Duration(takes), fails: luck.Float64() < failing}
	if v.fails && b.FailsLate && b.Work.IsWrite() && luck.IntN(2) == 0 {
		v.fails, v.losesReply = false, true
	}
	return v
}

func (b *backend) faultNow() Fault {
	now := time.Since(b.start)
	strikesAll := b.Fault == Flaky || b.Fault == Blip || b.Fault == Outage || b.Fault == Freeze
	if now < b.FaultFrom || now >= b.FaultUntil || !strikesAll && !b.first {
		return NoFault
	}
	return b.Fault
}

// handle is the replica's handler. A lost reply is left to its caller, since that happens outside a deduplicator.
func (b *backend) handle(ctx context.Context, v visit) error {
	if b.Work == DeduplicatedWrites || b.WhenFull == WorksOnAbandoned {
		ctx = context.WithoutCancel(ctx)
	}
	switch bad := b.calls[v.call].bad; {
	case bad && b.Bad == AlwaysHang:
		clock.Sleep(ctx, longestHang)
		return status.FromContextError(context.DeadlineExceeded).Err()
	case bad && b.Bad == OverQuota:
		return refuse(errOverQuota)
	case bad:
		return refuse(errBad)
	case v.fails && !b.FailsLate:
		return refuse(errFault)
	}
	if b.workers != nil {
		inHand := int(b.inHand.Add(1))
		if b.WhenFull == Sheds && inHand > 2*b.Workers {
			b.inHand.Add(-1)
			return refuse(errShed)
		}
		defer b.inHand.Add(-1)
		select {
		case b.workers <- struct{}{}:
			defer func() { <-b.workers }()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	b.sitOutHang(ctx)
	clock.Sleep(ctx, v.takes)
	b.sitOutHang(ctx)
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case v.fails:
		return errFault
	}
	b.calls[v.call].effects.Add(1)
	return nil
}

func (b *backend) sitOutHang(ctx context.Context) {
	if fault := b.faultNow(); fault == Freeze || fault == OneHangs {
		clock.Sleep(ctx, b.FaultUntil-time.Since(b.start))
	}
}

func refuse(err error) error {
	time.Sleep(refusalTime)
	return err
}
