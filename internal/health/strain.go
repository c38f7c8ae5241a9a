package health

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// slowInARow is how many attempts in a row must be slow to show a queue. One alone may be a heavy request.
	slowInARow = 4
	// An attempt is slow if it has used more than a third of the time between a usual answer and its deadline.
	slowDivisor = 3
	// Strain also shows if most attempts are slow, as when one replica has little to do and the others have queues. Each
	// slow attempt adds to a balance and each quick one takes a little more away, so the balance rises once about
	// three in five are slow. It takes sixteen slow ones to fill it.
	slowWeight, quickWeight, fullBalance = 3, 4, 48
	longestHold                          = time.Minute
	// Strain that comes back within this long, or within four of its own lengths, is taken for the same overload.
	relapseWithin = 10 * time.Second
)

// Strain notices a queue building up at the servers, from how long their answers take. Any extra load, whether a
// retry or a call diverted from a sick replica, would then push more requests past their deadlines than it rescues.
//
// For example, answers usually take 50 ms and callers wait 500 ms. Four attempts in a row that take over 200 ms show
// strain. It lasts for 500 ms after the last such attempt, and for twice as long each time that it comes back soon.
// A false alarm only withholds help, so it cannot do worse than no library.
//
// It is safe for concurrent use, and an answer that is not slow takes no lock.
type Strain struct {
	// Times count from epoch, so that they fit in an atomic.
	epoch time.Time
	// usual is near the quick end of recent answers. Two answers at once may lose an update, which hardly moves it.
	usual atomic.Int64
	// lastQuick is when the latest attempt began that was not slow, and slow counts the slow ones that began later.
	lastQuick atomic.Int64
	slow      atomic.Int32
	balance   atomic.Int32
	until     atomic.Int64

	mu   sync.Mutex
	hold time.Duration
}

// NewStrain returns a Strain that has seen no attempt.
func NewStrain() *Strain {
	s := &Strain{epoch: time.Now()}
	s.lastQuick.Store(-1)
	return s
}

// Strained reports whether extra load should be withheld.
func (s *Strain) Strained(now time.Time) bool {
	until := s.until.Load()
	return until != 0 && int64(now.Sub(s.epoch)) < until
}

// Note takes in an attempt that began at began, was allowed so long, and took so long. It reports whether the attempt
// shows strain. Errors say nothing, since a server that has a queue can still refuse a request at once.
func (s *Strain) Note(reading Reading, began time.Time, allowed, took time.Duration) (strained bool) {
	switch at := began.Sub(s.epoch); {
	case allowed <= 0:
	case reading == Succeeded && !s.isSlow(allowed, took):
		s.lastQuick.Store(max(s.lastQuick.Load(), int64(at)))
		if s.slow.Load() != 0 {
			s.slow.Store(0)
		}
		if balance := s.balance.Load(); balance != 0 {
			s.balance.Store(max(balance-quickWeight, 0))
		}
	case reading != Succeeded && reading != TimedOut && reading != Hurried:
	default:
		balance := min(s.balance.Load()+slowWeight, fullBalance)
		s.balance.Store(balance)
		// A queue is first in, first out. If a later attempt was quick, this one was not held up in the same queue.
		inARow := int64(at) > s.lastQuick.Load() && s.slow.Add(1) >= slowInARow
		if strained = inARow || balance == fullBalance; strained {
			s.extend(at+took, allowed)
		}
	}
	return strained
}

// isSlow also moves the usual time towards took. That falls quickly and rises slowly, so that it does not follow a
// growing queue, yet in the end accepts a method that is always slow.
func (s *Strain) isSlow(allowed, took time.Duration) bool {
	usual := time.Duration(s.usual.Load())
	switch {
	case usual == 0:
		usual = max(took, 1)
	case took < usual:
		usual -= (usual - took) / 16
	default:
		usual += (took - usual) / 256
	}
	s.usual.Store(int64(usual))
	return took > usual && took-usual > (allowed-usual)/slowDivisor
}

func (s *Strain) extend(now, allowed time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch over := now - time.Duration(s.until.Load()); {
	case s.hold == 0 || over > max(4*s.hold, relapseWithin):
		s.hold = min(allowed, longestHold)
	case over >= 0:
		// The queue came back soon after retries were allowed again. Each such relapse makes calls fail, so withhold
		// retries for twice as long as last time.
		s.hold = min(2*s.hold, longestHold)
	}
	s.until.Store(max(s.until.Load(), int64(now+s.hold)))
}
