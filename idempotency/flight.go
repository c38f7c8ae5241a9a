package idempotency

import (
	"crypto/sha256"
	"sync"
)

// flights gathers the copies of a call in this process, so that however many wait, only one at a time
// talks to the store. The zero value is empty.
type flights struct {
	mu     sync.Mutex
	active map[flightKey]*flight
}

// Another request under the same key has a flight of its own, and so is refused without waiting.
type flightKey struct{ id, fingerprint [sha256.Size]byte }

// A flight is the copies of one call.
type flight struct {
	key flightKey
	// leader holds a value while one copy leads. A leader that has no answer for the others wakes only
	// the next of them: waking all would cost the square of their number.
	leader chan struct{}
	// answered is closed once result or storeErr is set.
	answered chan struct{}
	result   []byte
	storeErr error
	// unsaved is set with result if the store has not taken that yet.
	unsaved *execution

	// The mu of flights guards these.
	members int
	pinned  bool
}

// join adds a member to the claim's flight. The caller must leave it.
func (fs *flights) join(c Claim) *flight {
	key := flightKey{c.ID, c.Fingerprint}
	fs.mu.Lock()
	defer fs.mu.Unlock()
	f := fs.active[key]
	if f == nil {
		if fs.active == nil {
			fs.active = make(map[flightKey]*flight)
		}
		f = &flight{key: key, leader: make(chan struct{}, 1), answered: make(chan struct{})}
		fs.active[key] = f
	}
	f.members++
	return f
}

func (fs *flights) leave(f *flight) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if f.members--; f.members == 0 && !f.pinned {
		fs.remove(f)
	}
}

// stepDown ends a leader's term. It gives the other copies the leader's answer, or lets the next lead.
// Later copies ask the store, unless the flight is pinned because its result is still being saved.
func (fs *flights) stepDown(f *flight) {
	if f.result == nil && f.storeErr == nil {
		<-f.leader
		return
	}
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if !f.pinned {
		fs.remove(f)
	}
	close(f.answered)
}

// pin keeps the flight answering later copies with its result, until unpin.
func (fs *flights) pin(f *flight) (unpin func()) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	f.pinned = true
	return func() { fs.drop(f) }
}

// drop makes later copies start a flight of their own.
func (fs *flights) drop(f *flight) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	fs.remove(f)
}

// remove needs mu.
func (fs *flights) remove(f *flight) {
	if fs.active[f.key] == f {
		delete(fs.active, f.key)
	}
}
