// Package pause is a circuit breaker that makes calls wait instead of failing them. It holds calls back while their
// dependency is down, and lets them go gradually when it returns.
//
// The words are those of a gate, and so the reverse of a circuit breaker's: an open [Gate] lets calls through, and a
// closed one has tripped. It closes after five failures in a row over at least a second. It then sends one waiting call
// at a time as a probe. The first answer opens it, and the waiting calls leave through a window that starts at two
// calls and grows, as in TCP's slow start, so that they do not overload the server again.
//
// It starts no goroutine and has no timer. Each waiting call sleeps by itself, and one of them, the
// timekeeper, also wakes whenever a probe is due.
package pause

import (
	"container/list"
	"context"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A dependency is down once downAfter attempts in a row have failed, over at least downOver.
	downAfter = 5
	downOver  = time.Second
	// forgetAfter is how long failures stay evidence while no call is made.
	forgetAfter = time.Minute
	// maxWindow bounds the released calls that are in flight. Without it, the last doubling of the window would release
	// half of all the waiting calls at once.
	maxWindow = 1000
	// doubleEvery is how often the window doubles by itself once the dependency is back. If only answers widened it,
	// calls that take 4 s would be let go 2, 4, 8 at a time, 4 s apart.
	doubleEvery = 200 * time.Millisecond
)

// A Gate stands before one dependency. The zero value is open, and it is safe for concurrent use.
type Gate struct {
	// busy lets an answer, the common case, pass without the lock while there is nothing to do.
	busy   atomic.Bool
	closed atomic.Bool
	// answers counts the dependency's answers.
	answers atomic.Uint64

	mu       sync.Mutex
	failures outage
	// onBack is not nil from when the dependency is reported down until it is reported back.
	onBack OnBack

	queues  [ranks]list.List
	waiting int
	// timekeeper is the waiting call that wakes when a probe is due or the window should double. alone is the ticket of
	// a call that found the Gate empty, until another call comes.
	timekeeper, alone *Ticket

	// window is how many released calls may be in flight. At zero only probes are sent.
	window int
	// lastDoubled is zero until a waiting call has told the Gate the time, after the dependency's return.
	lastProbe, lastDoubled time.Time
	flight                 flight
}

// An outage, or the start of one, is the failures since the last answer.
type outage struct {
	count       int
	first, last time.Time
	err         error
}

// A flight is the calls that the Gate has let go and whose results it awaits.
type flight struct {
	calls int
	// generation goes up when the Gate stops waiting for them, so that their results are not counted later.
	generation int
	// The Gate stops waiting for these calls once lease has passed since the last of them went. lease is the longest of
	// their timeouts. The Gate reads no clock, so since is zero until a waiting call next gives it the time in Ask.
	lease time.Duration
	since time.Time
}

// An OnBack reports a dependency's return. It is kept with the outage, so that the return is told to the same
// listeners, under the same name, whichever call notices.
type OnBack func(ctx context.Context, at time.Time)

// Closed reports whether calls that can pause should.
func (g *Gate) Closed() bool { return g.closed.Load() }

// A Mark is the number of answers that the dependency had given at some moment. A call takes one as it begins, so that
// the Gate can tell later whether any call has been answered since.
type Mark uint64

// Mark returns the present point.
func (g *Gate) Mark() Mark { return Mark(g.answers.Load()) }

// A Failure is an attempt that failed retryably.
type Failure struct {
	Err error
	// Began is when the attempt did, and CallBegan is the Mark that its call took.
	Began     time.Time
	CallBegan Mark
	// ForRetry says that the call was made for the retry of a layer above, so its work is older than its Mark.
	ForRetry bool
}

// Failed takes in an attempt that failed. t is its call's ticket, or nil.
// If this shows the dependency to be down, Failed keeps what onBack returns, and returns true.
func (g *Gate) Failed(t *Ticket, failure Failure, now time.Time, onBack func(since time.Time) OnBack) (wentDown bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	defer g.advance()
	if g.land(t) {
		g.window = max(g.window-1, 0)
	}
	g.forget(failure.Began)
	f := &g.failures
	// Count a failure only if its call began after the dependency's last answer. Otherwise two bad requests in a batch
	// of good ones could close the Gate, since their retries go on failing after all the others have been answered. A
	// call made for a retry from above is older than it looks, so it may add to a streak but not start one. A call that
	// was let go after a pause always counts.
	if t == nil && (failure.CallBegan != g.Mark() || failure.ForRetry && f.count == 0) {
		return false
	}
	if f.count == 0 {
		f.first = now
	}
	f.count, f.last, f.err = min(f.count+1, downAfter), now, failure.Err
	if g.Closed() || f.count < downAfter || now.Sub(f.first) < downOver {
		return false
	}
	g.closed.Store(true)
	g.window, g.lastProbe, g.lastDoubled, g.flight = 0, now, time.Time{}, flight{generation: g.flight.generation + 1}
	if wentDown = g.onBack == nil; wentDown {
		g.onBack = onBack(f.first)
	}
	return wentDown
}

// Answered takes in an attempt that got any other answer. t is its call's ticket, or nil.
// If the dependency had been reported down, it returns what reports the return.
func (g *Gate) Answered(t *Ticket) (onBack OnBack) {
	if g.answers.Add(1); t == nil && !g.busy.Load() {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	defer g.advance()
	// Each answer lets two waiting calls go. If the answer is to a released call, that call has just freed one place in
	// the window, so the window grows by only one.
	if g.land(t) && g.window > 0 {
		g.window--
	}
	g.window = min(g.window+2, maxWindow)
	g.closed.Store(false)
	onBack, g.onBack, g.failures = g.onBack, nil, outage{}
	return onBack
}

// forget opens the Gate if nothing has been heard of the dependency for long. A burst of calls should not
// queue behind one probe because of an outage that may be long over.
func (g *Gate) forget(now time.Time) {
	if g.waiting == 0 && g.flight.calls == 0 && now.Sub(g.failures.last) >= forgetAfter {
		g.failures.count = 0
		g.closed.Store(false)
	}
}

// widen doubles the window if that is due, and returns when it next will be. The Gate must be open.
func (g *Gate) widen(now time.Time) time.Duration {
	switch {
	case g.lastDoubled.IsZero():
		g.lastDoubled = now
	case now.Sub(g.lastDoubled) >= doubleEvery:
		g.window, g.lastDoubled = min(2*g.window, maxWindow), now
		g.advance()
	}
	return g.lastDoubled.Add(doubleEvery).Sub(now)
}

// advance releases the calls that the window has room for, and has the timekeeper look at the new state.
func (g *Gate) advance() {
	for g.waiting > 0 && g.flight.calls < g.window {
		g.admit(g.next((*list.List).Front))
	}
	if g.timekeeper == nil && g.waiting > 0 {
		g.timekeeper = g.next((*list.List).Back)
	}
	if g.timekeeper != nil {
		g.timekeeper.wake()
	}
	g.busy.Store(g.failures.count > 0 || g.onBack != nil || g.waiting > 0)
}
