package scenario

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

const (
	freezeAt   = 2 * time.Second
	stallEvery = answerTime * 5 / 4 // 80% of what the server can do
	// StallLimit is how long after the freeze Stall waits for a recovery.
	StallLimit = 2 * time.Minute
)

// Stall freezes a queueing server at 80% load for a while. The server then works through its queue, though
// many callers have left. Stall returns how long after the freeze the last call that failed began,
// and false if calls were still failing at StallLimit.
func Stall(t rig.TB, stack Stack, freeze time.Duration, clients int) (recovery time.Duration, recovered bool) {
	var (
		thawAt    = freezeAt + freeze
		mu        sync.Mutex
		busyUntil time.Duration
		start     = time.Now()
	)
	server := rig.Serve(t, &rig.Service{OnGet: func(ctx context.Context, _ *testsvc.GetRequest) (*testsvc.GetResponse, error) {
		mu.Lock()
		now := time.Since(start)
		if busyUntil = max(busyUntil, now); busyUntil >= freezeAt {
			busyUntil = max(busyUntil, thawAt)
		}
		busyUntil += answerTime
		wait := busyUntil - now
		mu.Unlock()
		// The work stays booked if the caller leaves; only the goroutine goes.
		clock.Sleep(ctx, wait)
		return new(testsvc.GetResponse), ctx.Err()
	}}, stack.Server()...)

	var lastFailed atomic.Int64
	// A call that fails has done so within 5 s, so 10 s without one is a recovery.
	more := func(call int) bool {
		at := time.Duration(call) * stallEvery
		return at < thawAt+StallLimit && at < max(thawAt, time.Duration(lastFailed.Load()))+10*time.Second
	}
	offer(inTurn(dial(t, server, stack, clients)), more, stallEvery, func(call int, err error) {
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			lastFailed.Store(max(lastFailed.Load(), int64(call)*int64(stallEvery)))
		}
	})
	recovery = max(time.Duration(lastFailed.Load())-thawAt, 0)
	return recovery, recovery < StallLimit-time.Second
}
