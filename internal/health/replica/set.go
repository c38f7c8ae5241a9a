// Package replica judges the health of a connection's replicas, and steers attempts between them. This is outlier
// detection: a replica that does worse than the others, its "siblings", is ejected, or "set aside". It then gets an
// occasional real call as a probe, and is brought back when it answers.
//
// A balancer keeps a [Set] of replicas. The engine gives each attempt a [Route], which the balancer finds in
// the attempt's context: it says where the attempt should go, and is told where it went. When the attempt
// ends, the engine passes its outcome through the Route to the replica.
package replica

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/internal/wire/memo"
)

const (
	// failuresToSetAside is how many failures in a row set a replica aside.
	failuresToSetAside = 5
	// A replica that is set aside is probed at intervals that grow from the first to the longest.
	firstInterval, longestInterval = 100 * time.Millisecond, 5 * time.Second
	// meanOver is about how many successes the mean time of an answer is taken over.
	meanOver = 32
	// overdue is how long a probe that is due is saved for a call that could be retried elsewhere if it failed. After
	// that, the first attempt of a call that could not may serve as the probe too.
	overdue = 500 * time.Millisecond
	// A stream that fails after it has lasted this long was no sign of sickness: every connection ends some day.
	steadyAfter = 5 * time.Second
)

// A Set is the replicas of one connection. It is safe for concurrent use. While they are all healthy,
// neither a pick nor a success takes its lock. An attempt takes only that of its own replica's waitList.
type Set struct {
	owner Owner
	// Times in a Set count from its epoch, so that they fit in an atomic.
	epoch      time.Time
	size       atomic.Int32
	hasChanges atomic.Bool
	// strain watches the replicas that are in service.
	strain *health.Strain
	// answers counts all the replicas' answers, and lastToAnswer holds the last two replicas that gave one.
	answers      atomic.Uint64
	lastToAnswer [2]atomic.Pointer[Replica]
	// These describe the successes of attempts that had a deadline: their number, how long the recent ones took, and
	// when the latest of them began.
	successes                    atomic.Uint64
	meanTime, latestSuccessBegan atomic.Int64
	longestAnswers               memo.Map[*atomic.Int64]

	mu        sync.Mutex
	byAddress map[string]*Replica
	// ready counts the replicas that are connected, and readyAside those of them that are set aside.
	ready, readyAside int
	changes           []Change
	// failuresInService counts the failures of replicas that were not set aside at the time.
	failuresInService uint64
	// refusedInService is when such a replica last answered ResourceExhausted.
	refusedInService time.Duration
}

// A Change is a replica being set aside or brought back.
type Change struct {
	Address  string
	SetAside bool
}

// A Replica is the server at one address.
type Replica struct {
	Address string
	set     *Set

	lastSuccess atomic.Int64
	answers     atomic.Uint64
	waiting     waitList
	// failures counts the attempts that failed with no response, and breaks the streams that failed soon after
	// one. A response ends a streak of the first kind only. They and aside change only under the Set's mu.
	failures, breaks failuresInARow
	aside            atomic.Bool

	// The Set's mu guards the rest. A balancer may have several connections to one address.
	conns, readyConns int
	// nextProbe is when a replica that is set aside may get another attempt. A refusal by a sibling can bring that
	// forward to earliestProbe.
	nextProbe, earliestProbe, interval time.Duration
	// failuresSeen is what the Set's failuresInService was when interval was last set.
	failuresSeen uint64
	// broughtBack is when the replica last returned to service, and failuresInService counts its failures there.
	broughtBack       time.Duration
	failuresInService uint64
	comparison        comparison
	// probes counts the probes, so that the late end of one that has lapsed is not taken for that of the next.
	probes int
}

// An Owner is the balancer that keeps a Set.
type Owner interface{ Closed() bool }

// Owner returns the balancer that has the replica. One connection can have several, as when xDS gives each zone its own.
func (r *Replica) Owner() Owner { return r.set.owner }

// NewSet returns a Set with no replicas.
func NewSet(owner Owner) *Set {
	return &Set{owner: owner, epoch: time.Now(), strain: health.NewStrain(), byAddress: make(map[string]*Replica)}
}

func (s *Set) now() time.Duration { return time.Since(s.epoch) }

// longestAnswer holds how long the slowest of a method's recent successes took. It is zero until there has been one.
func (s *Set) longestAnswer(method string) *atomic.Int64 {
	return s.longestAnswers.Get(method, func(string) *atomic.Int64 { return new(atomic.Int64) })
}

// HasSiblings reports whether the replica is one of several, connected or not.
func (r *Replica) HasSiblings() bool { return r.set.size.Load() > 1 }

// Add returns the replica at address, for one more connection that is not yet ready.
func (s *Set) Add(address string) *Replica {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.byAddress[address]
	if r == nil {
		r = &Replica{Address: address, set: s}
		r.lastSuccess.Store(-1)
		s.byAddress[address] = r
		s.size.Add(1)
	}
	r.conns++
	return r
}

// Remove undoes Add, for a connection that is not ready. The last one takes the replica with it.
func (r *Replica) Remove() {
	s := r.set
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.conns--; r.conns == 0 {
		delete(s.byAddress, r.Address)
		s.size.Add(-1)
		s.lastToAnswer[0].CompareAndSwap(r, nil)
		s.lastToAnswer[1].CompareAndSwap(r, nil)
	}
}

// SetReady says that one of the replica's connections has become ready, or has ceased to be.
// A replica that reconnects is not thereby healthy, so one that is set aside stays so.
func (r *Replica) SetReady(ready bool) {
	s := r.set
	s.mu.Lock()
	defer s.mu.Unlock()
	r.count(-1)
	if ready {
		r.readyConns++
	} else {
		r.readyConns--
	}
	r.count(+1)

	// With fewer healthy replicas left, some that were set aside must help to carry the load.
	s.bringBackUntil(func() bool { return s.withinLimit(0) })
}

// bringBackUntil needs mu.
func (s *Set) bringBackUntil(enough func() bool) {
	for _, r := range s.byAddress {
		if enough() {
			return
		}
		if r.readyConns > 0 {
			r.setAside(false)
		}
	}
}

// count adds the replica to the Set's counts, or with -1 takes it out. It needs mu.
func (r *Replica) count(n int) {
	if r.readyConns == 0 {
		return
	}
	if r.set.ready += n; r.aside.Load() {
		r.set.readyAside += n
	}
}

// withinLimit reports whether n more would keep those set aside within two thirds. It needs mu.
func (s *Set) withinLimit(n int) bool { return 3*(s.readyAside+n) <= 2*s.ready }

// mayBeSetAside reports whether the replica is in service, and the others can do without it. It needs mu.
func (r *Replica) mayBeSetAside() bool {
	return !r.Aside() && r.readyConns > 0 && r.set.withinLimit(1) && !r.set.strain.Strained(time.Now())
}

// setAside needs mu.
func (r *Replica) setAside(aside bool) {
	if r.aside.Load() == aside {
		return
	}
	r.count(-1)
	r.aside.Store(aside)
	r.count(+1)
	if now := r.set.now(); aside {
		r.interval, r.nextProbe, r.failuresSeen = firstInterval, now+firstInterval, r.set.failuresInService
		r.earliestProbe = r.nextProbe
	} else {
		r.broughtBack = now
	}
	r.set.changes = append(r.set.changes, Change{r.Address, aside})
	r.set.hasChanges.Store(true)
}

// Aside reports whether the replica is set aside.
func (r *Replica) Aside() bool { return r.aside.Load() }

// takeChanges returns each Change once. They wait for a call to collect them, because the balancer has no
// log of its own, and a user's observer must not run on its goroutine.
func (s *Set) takeChanges() (changes []Change) {
	if !s.hasChanges.Load() {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	changes, s.changes = s.changes, nil
	s.hasChanges.Store(false)
	return changes
}
