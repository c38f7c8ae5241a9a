package pause

import (
	"container/list"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
)

// leaseSlack is how long the Gate waits beyond an attempt's timeout, so that the call has time to report it.
const leaseSlack = 100 * time.Millisecond

// A Rank says how well a call would serve as a probe. The lowest that is waiting is chosen.
type Rank uint8

const (
	// FirstAttempt is a call that loses little if its probe fails.
	FirstAttempt Rank = iota
	// Retry is a call that has failed already, but could be retried once more.
	Retry
	// LastChance is a call that a failed probe would end.
	LastChance
	// Hurried is a call whose deadline is so near that its probe could fail on a healthy server.
	Hurried
	ranks
)

// Terms describe a call that must wait.
type Terms struct {
	Rank Rank
	// Spacing is how long after the last probe this call may be the next.
	Spacing time.Duration
	// Timeout is its attempt's. The Gate waits no longer than that for a result.
	Timeout time.Duration
	// Polls says that the call cannot be woken. It then has no place in the queue, where it would hold up others.
	Polls bool
}

// A Ticket is one call's place at a Gate. The call must end it with Leave, Failed or Answered.
type Ticket struct {
	gate  *Gate
	terms Terms

	// The Gate's mu guards the rest.
	state      state
	place      *list.Element
	wake       func()
	generation int
	wasAlone   bool
	err        error
}

type state uint8

const (
	waiting state = iota
	inFlight
	ended
)

// Join returns a call's Ticket, or nil if the Gate is open. The call's next step is Ask.
func (g *Gate) Join(terms Terms, now time.Time) *Ticket {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.forget(now); !g.Closed() {
		return nil
	}
	t := &Ticket{gate: g, terms: terms, wake: func() {}, err: g.failures.err}
	if g.alone = nil; g.waiting == 0 && g.flight.calls == 0 {
		g.alone = t
	}
	if !terms.Polls {
		// The newcomer may be due as a probe sooner than the old timekeeper would wake.
		t.place, g.timekeeper = g.queues[terms.Rank].PushBack(t), t
		g.waiting++
	}
	return t
}

// An Urge says when a waiting call may go ahead of its turn. A call raises its Urge as its time runs out.
type Urge uint8

const (
	// Patient calls wait for their turn.
	Patient Urge = iota
	// GoIfAlone also lets the call go if no other has come to the Gate since it did. So a client that makes
	// one call at a time is slowed, but never refused.
	GoIfAlone
	// GoIfAloneOrOpen also lets it go ahead of its turn if the dependency is back.
	GoIfAloneOrOpen
)

// A Turn is what a waiting call is told.
type Turn struct {
	// Go says that the call may send. Alone then says that no other call is waiting for its result.
	Go, Alone bool
	// AskIn is when to ask again, unless the call is woken first.
	AskIn time.Duration
	// Err is the dependency's last error.
	Err error
}

// Ask says whether the call may send. If not, wake will be called when it should ask again early. wake must
// not block, and is nil for a call that polls.
func (t *Ticket) Ask(urge Urge, wake func(), now time.Time) Turn {
	g := t.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.failures.err != nil {
		t.err = g.failures.err
	}
	askIn := clock.Never
	if t.state == waiting && (t.terms.Polls || g.timekeeper == t) {
		if !g.Closed() {
			askIn = g.widen(now)
		}
		// Widening may have let this call go, and all the others.
		if t.state == waiting {
			askIn = min(askIn, g.keepTime(t, now))
		}
	}
	switch {
	case t.state != waiting:
	case !g.Closed() && (t.terms.Polls || urge == GoIfAloneOrOpen):
		g.admit(t)
	case g.alone == t && urge != Patient:
		g.admit(t)
		g.lastProbe = now
	default:
		if wake != nil {
			t.wake = wake
		}
		return Turn{AskIn: askIn, Err: t.err}
	}
	g.advance()
	return Turn{Go: true, Alone: t.wasAlone, Err: t.err}
}

// keepTime lets a call go as a probe if one is due, and returns how long keeper should sleep before it asks again.
func (g *Gate) keepTime(keeper *Ticket, now time.Time) time.Duration {
	// Stop waiting for the calls in flight once their timeout has passed. One that never reports, because it ignores
	// its timeout or its driver has gone, would otherwise hold the others for ever. If the keeper's own timeout is
	// shorter, use that, so that a call with 1 s is not stuck behind a probe with 90 s.
	f := &g.flight
	end := func() time.Time { return f.since.Add(min(f.lease, keeper.terms.Timeout)).Add(leaseSlack) }
	if f.calls > 0 && !f.since.IsZero() && !now.Before(end()) {
		g.window, *f = 0, flight{generation: f.generation + 1}
	}
	if f.calls == 0 {
		// Choose the newest call of the best rank as the probe, since it has the most time left. If we chose the
		// oldest, each probe in turn could be about to run out of time, and fail even on a healthy server.
		probe := keeper
		if !keeper.terms.Polls {
			probe = g.next((*list.List).Back)
		}
		if due := g.lastProbe.Add(probe.terms.Spacing); now.Before(due) {
			return due.Sub(now)
		}
		g.admit(probe)
		g.lastProbe = now
	}
	if f.since.IsZero() {
		f.since = now
	}
	return end().Sub(now)
}

// next returns the ticket at one end of the lowest rank's queue. Some call must be waiting.
func (g *Gate) next(end func(*list.List) *list.Element) *Ticket {
	rank := 0
	for g.queues[rank].Len() == 0 {
		rank++
	}
	return end(&g.queues[rank]).Value.(*Ticket)
}

func (g *Gate) admit(t *Ticket) {
	g.dequeue(t)
	f := &g.flight
	if f.calls == 0 {
		f.lease = 0
	}
	f.calls, f.lease, f.since = f.calls+1, max(f.lease, t.terms.Timeout), time.Time{}
	t.state, t.generation, t.wasAlone = inFlight, f.generation, g.alone == t
	t.wake()
}

func (g *Gate) dequeue(t *Ticket) {
	if t.place != nil {
		g.queues[t.terms.Rank].Remove(t.place)
		t.place = nil
		g.waiting--
	}
	if g.timekeeper == t {
		g.timekeeper = nil
	}
}

// land ends t, which may be nil, and reports whether the Gate was awaiting its result.
func (g *Gate) land(t *Ticket) (awaited bool) {
	if t == nil {
		return false
	}
	g.dequeue(t)
	if awaited = t.state == inFlight && t.generation == g.flight.generation; awaited {
		g.flight.calls--
	}
	if t.state = ended; g.alone == t {
		g.alone = nil
	}
	return awaited
}

// Leave ends a Ticket whose call has nothing to report. Another call takes its place. It does nothing for nil.
func (t *Ticket) Leave() {
	if t == nil {
		return
	}
	t.gate.mu.Lock()
	defer t.gate.mu.Unlock()
	t.gate.land(t)
	t.gate.advance()
}

// Withdraw is Leave for an attempt that put no load on the server, so the next probe need not wait.
func (t *Ticket) Withdraw() {
	if t == nil {
		return
	}
	t.gate.mu.Lock()
	t.gate.lastProbe = time.Time{}
	t.gate.mu.Unlock()
	t.Leave()
}

// InFlightAt reports whether g has let t go and awaits its result. It is false for nil.
func (t *Ticket) InFlightAt(g *Gate) bool {
	if t == nil || t.gate != g {
		return false
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	return t.state == inFlight
}
