package world

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
)

// A run is one library's visit to a World.
type run struct {
	World
	start time.Time
	calls []call
}

type call struct {
	at     time.Duration
	client int
	bad    bool

	succeeded         bool
	arrivals, effects atomic.Int32
}

// burstWidth spreads the calls of a burst. If two began in the same instant, the scheduler would choose their order.
const burstWidth = time.Millisecond

func (w World) newRun() *run {
	r, luck := &run{World: w, start: time.Now(), calls: make([]call, w.Calls)}, dice(w.Seed, drawsCalls, 0, 0)
	// A burst is either one client's page of calls, or a moment at which all clients wake.
	fromOneClient := luck.IntN(2) == 0
	for burst := range slices.Chunk(r.calls, w.Burst) {
		at, client := luck.Int64N(int64(w.Length)), luck.IntN(w.Clients)
		for i := range burst {
			if !fromOneClient {
				client = luck.IntN(w.Clients)
			}
			c := &burst[i]
			c.at, c.client, c.bad = time.Duration(at+luck.Int64N(int64(burstWidth))), client, luck.Float64() < w.BadShare
		}
	}
	return r
}

// A sender makes one call, through a retry library.
type sender func(ctx context.Context, call int) error

// offer makes every call on schedule, whatever became of the earlier ones. dial is called once for each client.
func (r *run) offer(dial func() sender) Result {
	clients := make([]sender, r.Clients)
	for i := range clients {
		clients[i] = dial()
	}
	order := make([]int, len(r.calls))
	for id := range order {
		order[id] = id
	}
	slices.SortFunc(order, func(a, b int) int { return cmp.Compare(r.calls[a].at, r.calls[b].at) })

	var wg sync.WaitGroup
	for _, id := range order {
		c := &r.calls[id]
		clock.Sleep(context.Background(), c.at-time.Since(r.start))
		wg.Go(func() {
			ctx, cancel := context.WithTimeout(clock.WithDice(context.Background(), dice(r.Seed, drawsClientJitter, id, 0)), r.Deadline)
			defer cancel()
			c.succeeded = clients[c.client](ctx, id) == nil
		})
	}
	wg.Wait()
	// A handler that outlives its caller may yet repeat a write.
	time.Sleep(time.Hour)
	return r.result()
}

// relay returns what a gateway does with a call.
func (r *run) relay(next sender) sender {
	return func(ctx context.Context, id int) error {
		return next(clock.WithDice(ctx, dice(r.Seed, drawsGatewayJitter, id, int(r.calls[id].arrivals.Load()))), id)
	}
}

// A Tally counts calls, and what came of them.
type Tally struct {
	// Good counts the calls that are not bad, and Succeeded those of them that succeeded.
	Calls, Good, Succeeded int
	// Arrivals counts the attempts that reached a replica.
	Arrivals int
}

// Success is the percentage of good calls that succeeded.
func (t Tally) Success() float64 { return 100 * float64(t.Succeeded) / float64(max(t.Good, 1)) }

// Load is the attempts that reached a replica, for each call.
func (t Tally) Load() float64 { return float64(t.Arrivals) / float64(max(t.Calls, 1)) }

// A Result is what a run came to.
type Result struct {
	Tally
	// Tenths has the calls by the tenth of the World's Length in which they began.
	Tenths [10]Tally
	// Repeated counts the writes that took effect more than once.
	Repeated int
}

func (r *run) result() (result Result) {
	for i := range r.calls {
		c := &r.calls[i]
		for _, t := range []*Tally{&result.Tally, &result.Tenths[min(10*c.at/r.Length, 9)]} {
			t.Calls++
			t.Arrivals += int(c.arrivals.Load())
			if !c.bad {
				t.Good++
			}
			if c.succeeded {
				t.Succeeded++
			}
		}
		if r.Work.IsWrite() && c.effects.Load() > 1 {
			result.Repeated++
		}
	}
	return result
}
