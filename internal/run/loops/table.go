package loops

import (
	"hash/maphash"
	"math"
	"sync"
	"sync/atomic"
)

const tableSize = 4096

// A Table lends a Memory to requests that have nowhere to keep one, since no server of ours has seen them.
// It is safe for concurrent use. The zero value is ready, and takes no room until it is used.
type Table struct {
	slots atomic.Pointer[[tableSize]slot]
}

type slot struct {
	mu sync.Mutex
	// owner is the Done channel of the request that has the slot. It tells requests apart, says when one has
	// ended, and keeps nothing else of it alive.
	owner <-chan struct{}
	// turnedAway is the latest request that found the slot taken. crowded is set once two live requests have been
	// turned away, since the slot can then no longer remember them all.
	turnedAway <-chan struct{}
	crowded    bool
	memory     Memory
}

// For returns the Memory of the request whose context has the given Done channel. It is nil if another request
// has that place.
func (t *Table) For(done <-chan struct{}) *Memory {
	if t.slots.Load() == nil {
		t.slots.CompareAndSwap(nil, new([tableSize]slot))
	}
	s := &t.slots.Load()[maphash.Comparable(seed, done)%tableSize]
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.owner == done:
	case isLive(s.owner):
		s.crowded = s.crowded || s.turnedAway != done && isLive(s.turnedAway)
		s.turnedAway = done
		return nil
	default:
		s.owner = done
		s.memory.failed.Store(nil)
		s.memory.answered.Store(0)
		// This request may have been turned away before, and had answers that nobody noted. Assume that every method
		// has answered, so that a poller is not mistaken for a retry loop.
		if s.crowded || s.turnedAway == done {
			s.memory.answered.Store(math.MaxUint64)
		}
	}
	return &s.memory
}

func isLive(done <-chan struct{}) bool {
	select {
	case <-done:
		return false
	default:
		return done != nil
	}
}
