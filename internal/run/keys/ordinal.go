package keys

import (
	"crypto/sha256"
	"slices"
	"sync"
)

// MaxWrites bounds what one run remembers of its writes, since a stream's handler may never end.
const MaxWrites = 1 << 16

// Identical writes have the same digest. Their ordinals, counted from 0, give them different keys.
type digest = [sha256.Size]byte

// A write is what the numbering knows about a call.
type write struct {
	digest digest
	// destination is a hash of what is not in the digest but may set the call apart: its server and its headers.
	destination uint64
}

// A counter numbers the identical writes of one run. The zero value has counted none.
type counter struct {
	mu     sync.Mutex
	series map[digest]series
	// free holds the numbers that were given back, in ascending order.
	free map[digest][]uint64
}

// A series is the writes of one run that have the same digest.
type series struct {
	next uint64
	// destination is the first write's.
	destination uint64
}

// take returns the least number that no identical write holds, or false if the counter is full.
// first is the destination of the first of those writes.
func (c *counter) take(w write) (n, first uint64, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, known := c.series[w.digest]
	if !known {
		if len(c.series) >= MaxWrites {
			return 0, 0, false
		}
		s.destination = w.destination
	}
	if free := c.free[w.digest]; len(free) > 0 {
		n, c.free[w.digest] = free[0], free[1:]
	} else {
		n = s.next
		s.next++
	}
	if c.series == nil {
		c.series = make(map[digest]series)
	}
	c.series[w.digest] = s
	return n, s.destination, true
}

func (c *counter) giveBack(write digest, n uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.free == nil {
		c.free = make(map[digest][]uint64)
	}
	c.free[write] = append(c.free[write], n)
	slices.Sort(c.free[write])
}

// A slot names one write of a run: the nth of those with its digest.
type slot struct {
	write digest
	n     uint64
}

// A place is a write's slot in its own run, and the ordinal that goes into its key.
type place struct {
	slot    slot
	ordinal uint64
	order   Order
}

// A Loop gives every run of one Do the same keys. It is safe for concurrent use.
//
// A Do inside a run that derives keys must not reuse the keys of that run's other writes. So it borrows each ordinal
// from the run around it, and keeps it for the same slot in its own later runs. Say that a handler sends a write with
// ordinal 0, and then a Do inside it sends an identical one. The Do borrows ordinal 1, and uses 1 in every rerun. The
// handler's next identical write gets 2.
type Loop struct {
	parent Parent
	// outer is nil for a Do that has a parent key of its own, and so borrows nothing.
	outer *Deriver

	mu    sync.Mutex
	loans map[slot]loan
	// firsts holds the destination of the first write with each digest, from the first run that made one.
	firsts map[digest]uint64
}

type loan struct {
	// place is in the outer run.
	place place
	// users counts the writes under this ordinal that have been sent, or may yet be.
	users int
}

// NewLoop returns the Loop of a Do that derives its keys from parent.
func NewLoop(parent Parent) *Loop { return &Loop{parent: parent} }

// Within returns the Loop of a Do that has no key of its own. outer belongs to the run around the Do.
// If outer is nil, the keys come from a random parent key.
func Within(outer *Deriver) *Loop {
	if outer == nil {
		return NewLoop(Parent{Scope: FixedScope("retrybudget/do"), Key: New(), Random: true})
	}
	return &Loop{parent: outer.Parent, outer: outer}
}

// NewRun returns the Deriver for one more run.
func (l *Loop) NewRun() *Deriver {
	return &Deriver{Parent: l.parent, loop: l}
}

// reordered reports whether an earlier run began its equal writes with another destination than first.
func (l *Loop) reordered(write digest, first uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	earlier, known := l.firsts[write]
	if !known && len(l.firsts) < MaxWrites {
		if l.firsts == nil {
			l.firsts = make(map[digest]uint64)
		}
		l.firsts[write] = first
	}
	return known && earlier != first
}

// borrow returns the place in the outer run that slot s stands for.
func (l *Loop) borrow(s slot, w write) (place, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	held, ok := l.loans[s]
	if !ok && len(l.loans) < MaxWrites {
		held.place, ok = l.outer.take(w)
	}
	if !ok {
		return place{}, false
	}
	if l.loans == nil {
		l.loans = make(map[slot]loan)
	}
	held.users++
	l.loans[s] = held
	return held.place, true
}

// giveBack returns the ordinal to the outer run, unless another run of the Do has used it.
func (l *Loop) giveBack(s slot) {
	l.mu.Lock()
	defer l.mu.Unlock()
	held := l.loans[s]
	if held.users--; held.users > 0 {
		l.loans[s] = held
		return
	}
	delete(l.loans, s)
	l.outer.giveBack(held.place.slot)
}

// take returns the next place for a write in the Deriver's run.
func (d *Deriver) take(w write) (place, bool) {
	n, first, ok := d.counter.take(w)
	if !ok {
		return place{}, false
	}
	own := slot{w.digest, n}
	p := place{ordinal: n}
	if d.borrows() {
		p, ok = d.loop.borrow(own, w)
	}
	// The first write may have another destination than in an earlier run only because a credential in its headers was
	// renewed. So report a changed order only if this run has itself sent the write to two destinations.
	reordered := d.loop != nil && d.loop.reordered(w.digest, first)
	if p.slot = own; first != w.destination {
		p.order = Order{MattersIn: d, Changed: reordered || p.order.Changed}
	}
	return p, ok
}

func (d *Deriver) borrows() bool { return d.loop != nil && d.loop.outer != nil }

func (d *Deriver) giveBack(s slot) {
	if d.borrows() {
		d.loop.giveBack(s)
	}
	d.counter.giveBack(s.write, s.n)
}
