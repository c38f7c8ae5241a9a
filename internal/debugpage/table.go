package debugpage

import (
	"strings"
	"time"
)

// staleAfter is how long a name can go unused before the page takes it to be gone.
const staleAfter = time.Hour

// A table holds one value for each of a limited number of names, which may come from the network.
// It is not safe for concurrent use.
//
// A full table always takes in a new name, and evicts the least recently used one to make room. Names that are known
// to be real are passed over, so a flood of junk only evicts other junk. They lose that protection when they are
// stale, or when they fill over three quarters of the table, so that a new real name has room to prove itself.
type table[V any] struct {
	limit int
	rows  map[string]*row[V]
	// uses counts every use, which orders the rows even when the clock has not moved.
	uses    uint64
	evicted uint64
}

type row[V any] struct {
	name     string
	value    V
	lastUse  uint64
	lastSeen time.Time
	// proven is for the table's user to set, once it knows that the name is real.
	proven bool
}

func newTable[V any](limit int) table[V] {
	return table[V]{limit: limit, rows: make(map[string]*row[V])}
}

// use returns the row for name, and adds one if there is none. Very long names that begin alike share a row.
func (t *table[V]) use(name string, now time.Time) *row[V] {
	name = clip(name)
	r := t.rows[name]
	if r == nil {
		r = t.emptyRow(now)
		r.name = strings.Clone(name)
		t.rows[r.name] = r
	}
	t.uses++
	r.lastUse, r.lastSeen = t.uses, now
	return r
}

// emptyRow reuses the row that it evicts, since a method's row is large and junk may arrive with every call.
func (t *table[V]) emptyRow(now time.Time) *row[V] {
	if len(t.rows) < t.limit {
		return new(row[V])
	}
	r := t.leastNeeded(now)
	delete(t.rows, r.name)
	t.evicted++
	*r = row[V]{}
	return r
}

func (t *table[V]) leastNeeded(now time.Time) *row[V] {
	var oldest, oldestUnprotected *row[V]
	protected, staleBefore := 0, now.Add(-staleAfter)
	for _, r := range t.rows {
		oldest = older(oldest, r)
		if r.proven && r.lastSeen.After(staleBefore) {
			protected++
		} else {
			oldestUnprotected = older(oldestUnprotected, r)
		}
	}
	if protected > t.limit*3/4 {
		return oldest
	}
	return oldestUnprotected
}

// older returns the row that was used less recently. a may be nil.
func older[V any](a, b *row[V]) *row[V] {
	if a == nil || b.lastUse < a.lastUse {
		return b
	}
	return a
}
