package idempotency

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
)

// observerPanicked only goes to the log.
const observerPanicked Outcome = "observer_panicked"

var troubles = map[Outcome]struct {
	level   slog.Level
	message string
}{
	OutcomeStoreFailed:  {slog.LevelError, "the idempotency store failed: calls with keys are refused"},
	OutcomeSaveFailed:   {slog.LevelError, "an idempotency record could not be saved or released"},
	OutcomeUnreplayable: {slog.LevelError, "an idempotency record cannot be replayed"},
	OutcomeOverloaded:   {slog.LevelError, "too many handlers have outlived their callers: new idempotency keys are refused"},
	observerPanicked:    {slog.LevelError, "an observer of deduplication panicked"},
	OutcomeLeaseLost:    {slog.LevelWarn, "a handler lost the lease on its idempotency key: it may run again"},
	OutcomeEvicted:      {slog.LevelWarn, "the idempotency store is full, and drops records early: a late duplicate runs again"},
}

func (c *keyedRequest) note(outcome Outcome, err error) {
	c.report(c.ctx, Event{Method: c.method, Outcome: outcome, Err: err})
}

func (c *keyedRequest) noteEvictions(entry Entry) {
	if entry.Evicted > 0 {
		c.report(c.ctx, Event{Method: c.method, Outcome: OutcomeEvicted, Evicted: entry.Evicted})
	}
}

// warnOfKeptError explains, once for each method, why a failure will keep coming back after its cause has gone.
func (c *keyedRequest) warnOfKeptError(code codes.Code) {
	defer func() { _ = recover() }() // There is nowhere to report a logger that panics.
	if c.warnedOfKept.Get(c.method, func(string) *atomic.Bool { return new(atomic.Bool) }).Swap(true) {
		return
	}
	cmp.Or(c.logger, slog.Default()).LogAttrs(c.ctx, slog.LevelWarn,
		"a handler's error was stored, and will be replayed to every duplicate until its record expires",
		slog.String("method", c.method), slog.String("code", code.String()), slog.String("retention", c.retention.String()),
		slog.String("advice", "if the failure can pass and a rerun is safe, return Unavailable, or list the code in idempotency.WithRerunOn"))
}

// report never panics. Its callers may hold a lease, and some run on goroutines of ours.
func (d *deduplicator) report(ctx context.Context, e Event) {
	for _, observe := range d.observers {
		d.tell(ctx, observe, e)
	}
	d.log(ctx, e)
}

func (d *deduplicator) tell(ctx context.Context, observe func(context.Context, Event), e Event) {
	defer func() {
		if p := recover(); p != nil {
			d.log(ctx, Event{Method: e.Method, Outcome: observerPanicked, Err: fmt.Errorf("%v\n%s", p, debug.Stack())})
		}
	}()
	observe(ctx, e)
}

func (d *deduplicator) log(ctx context.Context, e Event) {
	defer func() { _ = recover() }() // There is nowhere to report a logger that panics.
	trouble, ok := troubles[e.Outcome]
	if !ok {
		return
	}
	count := d.quiet.admit(e.Outcome, max(e.Evicted, 1))
	if count == 0 {
		return
	}
	attrs := []slog.Attr{slog.String("method", e.Method), slog.String("outcome", string(e.Outcome)), slog.Int("count", count)}
	if e.Err != nil {
		attrs = append(attrs, slog.String("error", e.Err.Error()))
	}
	cmp.Or(d.logger, slog.Default()).LogAttrs(ctx, trouble.level, trouble.message, attrs...)
}

// A logLimiter keeps an outage from writing a line for every call. The zero value is ready.
type logLimiter struct {
	mu      sync.Mutex
	tallies map[Outcome]tally
}

type tally struct {
	logged time.Time
	count  int
}

// admit counts n more, and returns how many a line written now stands for, or 0 if it is too soon.
func (l *logLimiter) admit(outcome Outcome, n int) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.tallies == nil {
		l.tallies = make(map[Outcome]tally)
	}
	t, now := l.tallies[outcome], time.Now()
	t.count += n
	if now.Sub(t.logged) < time.Second {
		l.tallies[outcome] = t
		return 0
	}
	l.tallies[outcome] = tally{logged: now}
	return t.count
}
