package allowance

import (
	"hash/maphash"
	"sync"
	"time"
)

const (
	// A cause is hopeless once this many retries after it have been refused again, over at least patience, and none
	// has succeeded for rescueCountsFor.
	hopelessAfter   = 10
	rescueCountsFor = time.Minute
	// mostCauses bounds the memory, since an error's text comes from the network.
	mostCauses = 64
)

// Causes tells the refusals that a retry can get past from those that it cannot, by the text of their errors. "The
// server is full" and "tenant 7 is over its quota" have the same code, but only the first is over a moment later.
// If every text differs, no cause is ever hopeless, and the bucket alone bounds the retries.
//
// It is safe for concurrent use, and the zero value is empty.
type Causes struct {
	mu     sync.Mutex
	byText map[uint64]cause
}

type cause struct {
	refusedAgain               int
	firstRefusedAgain, rescued time.Time
}

var textSeed = maphash.MakeSeed()

func idOf(refusal error) uint64 { return maphash.String(textSeed, refusal.Error()) }

// RefusedAgain notes that the retry after a refusal was refused too.
func (cs *Causes) RefusedAgain(refusal error, now time.Time) {
	cs.update(idOf(refusal), func(c *cause) {
		if c.refusedAgain++; c.refusedAgain == 1 {
			c.firstRefusedAgain = now
		}
	})
}

// Rescued notes that the retry after a refusal succeeded.
func (cs *Causes) Rescued(refusal error, now time.Time) {
	cs.update(idOf(refusal), func(c *cause) { *c = cause{rescued: now} })
}

// Hopeless reports whether retries after this refusal have been of no use.
func (cs *Causes) Hopeless(refusal error, now time.Time) bool {
	id := idOf(refusal)
	cs.mu.Lock()
	defer cs.mu.Unlock()
	c := cs.byText[id]
	return c.refusedAgain >= hopelessAfter && now.Sub(c.firstRefusedAgain) >= patience && now.Sub(c.rescued) >= rescueCountsFor
}

func (cs *Causes) update(id uint64, change func(*cause)) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	c, known := cs.byText[id]
	if !known && (cs.byText == nil || len(cs.byText) == mostCauses) {
		cs.byText = make(map[uint64]cause)
	}
	change(&c)
	cs.byText[id] = c
}
