package replica

import (
	"sync"
	"sync/atomic"
	"time"
)

// This file finds a replica that has stopped answering, without waiting for its attempts to time out. A budget
// such as Within has no timeout that would leave time for a retry.
//
// A replica is silent if it has answered none of its last three attempts, while its siblings have answered six, one of
// them a later attempt than all three. Those three must also have waited far longer than the siblings' answers took,
// and for a fair part of their own time. The replica is then set aside, and its attempts that can be retried are
// ended, so that their calls move on. For a probe the same evidence is asked of that one attempt.

const (
	unansweredToBeSilent, siblingAnswersToBeSilent = 3, 6
	// The attempts must have waited for this many times as long as an answer takes on average.
	meansToBeSilent = 3
	// They must also have waited for a fifth of their time, or for longestPatience if that is less. A replica that
	// takes 200 ms where the others take 5 ms loses no call that can wait for 5 s.
	patienceDivisor, longestPatience = 5, time.Second
)

// A waitList holds a replica's attempts that are waiting for their first answer, the oldest first.
type waitList struct {
	// sent numbers the attempts, and answeredAt is what it was at the replica's last answer.
	sent, answeredAt atomic.Uint64

	mu          sync.Mutex
	first, last *waiter
	// timer calls checkSilence. It runs only while the replica has enough unanswered attempts to be silent.
	timer   *time.Timer
	running bool
}

// A waiter is an attempt's entry in a waitList. It is part of the Route, to save an allocation. The list's mu guards it.
type waiter struct {
	earlier, later *waiter
	listed, probe  bool
	route          *Route
	number         uint64
	at             time.Duration
	// successes is the Set's count when the attempt began.
	successes uint64
}

func (w *waiter) patience() time.Duration {
	return min(w.route.Timeout/patienceDivisor, longestPatience)
}

// await puts an attempt that goes to the replica on its list.
func (r *Replica) await(route *Route, p pick) {
	l, w := &r.waiting, &route.waiter
	l.mu.Lock()
	defer l.mu.Unlock()
	// An attempt whose caller panicked never ends.
	for l.first != nil && p.at-l.first.at-longestInterval > l.first.route.Timeout {
		l.remove(l.first)
	}
	*w = waiter{
		earlier: l.last, listed: true, probe: p.probe != 0, route: route, number: l.sent.Add(1), at: p.at,
		successes: r.set.successes.Load(),
	}
	if l.last != nil {
		l.last.later = w
	} else {
		l.first = w
	}
	l.last = w
	if !l.running && (w.probe || w.number-l.answeredAt.Load() >= unansweredToBeSilent) {
		r.checkSilenceIn(w.patience() / 4)
	}
}

func (r *Replica) stopAwaiting(route *Route) {
	r.waiting.mu.Lock()
	defer r.waiting.mu.Unlock()
	r.waiting.remove(&route.waiter)
}

// remove needs mu.
func (l *waitList) remove(w *waiter) {
	if !w.listed {
		return
	}
	if w.earlier != nil {
		w.earlier.later = w.later
	} else {
		l.first = w.later
	}
	if w.later != nil {
		w.later.earlier = w.earlier
	} else {
		l.last = w.earlier
	}
	*w = waiter{}
}

// checkSilenceIn needs the list's mu.
func (r *Replica) checkSilenceIn(d time.Duration) {
	l, d := &r.waiting, max(d, time.Millisecond)
	if l.running = true; l.timer == nil {
		l.timer = time.AfterFunc(d, r.checkSilence)
	} else {
		l.timer.Reset(d)
	}
}

func (r *Replica) checkSilence() {
	for _, route := range r.attemptsToMove() {
		route.move()
	}
}

// attemptsToMove sets the replica aside if it is silent, and returns the attempts that should leave it.
func (r *Replica) attemptsToMove() (moving []*Route) {
	l, now := &r.waiting, r.set.now()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.running = false
	oldest, newest := l.unanswered()
	if newest == nil {
		return nil
	}
	r.checkSilenceIn(oldest.patience() / 4)

	successes := r.set.successes.Load() - oldest.successes
	if successes < siblingAnswersToBeSilent || time.Duration(r.set.latestSuccessBegan.Load()) < newest.at {
		return nil
	}
	mean := time.Duration(r.set.meanTime.Load())
	if now-oldest.at < oldest.patience() || now-newest.at < meansToBeSilent*mean || !r.setAsideAsSilent() {
		return nil
	}
	for w := l.first; w != nil; w = w.later {
		// An attempt may only be a slow one among quick ones. Starting it afresh must leave it the time that it needs.
		needs := time.Duration(r.set.longestAnswer(w.route.Method).Load())
		if waited := now - w.at; waited < w.route.MoveWithin && needs > 0 && waited+needs < w.route.Timeout {
			moving = append(moving, w.route)
		}
	}
	return moving
}

// unanswered returns the first and the last of the oldest attempts that together could show silence. They have all
// been sent since the replica's last answer. newest is nil if there are too few. It needs mu.
func (l *waitList) unanswered() (oldest, newest *waiter) {
	answeredAt, count := l.answeredAt.Load(), uint64(0)
	for w := l.first; w != nil; w = w.later {
		if w.number <= answeredAt {
			continue
		}
		if count++; count == 1 {
			oldest = w
		}
		if count == unansweredToBeSilent || w.probe {
			return oldest, w
		}
	}
	return nil, nil
}

// setAsideAsSilent reports whether the replica is now set aside, so that attempts which leave it have somewhere to go.
func (r *Replica) setAsideAsSilent() bool {
	r.set.mu.Lock()
	defer r.set.mu.Unlock()
	if r.mayBeSetAside() {
		r.setAside(true)
	}
	return r.Aside()
}
