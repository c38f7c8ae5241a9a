package keys

import "sync"

// A Stretch gives keys to one run of a Keep. Unlike a Do, a Keep carries on where it stopped. So only the
// writes since its last progress keep their keys in a rerun, and an equal write after that gets a new one.
// It is safe for concurrent use.
type Stretch struct {
	outer *Deriver

	mu sync.Mutex
	// Both are nil until a key is needed, since most progress comes with no write.
	loop *Loop
	run  *Deriver
}

// NewStretch returns the Stretch of a Keep's first run. outer belongs to the run around the Keep, and may be nil.
func NewStretch(outer *Deriver) *Stretch { return &Stretch{outer: outer} }

// Rerun returns the Stretch for the run after that of s.
func (s *Stretch) Rerun() *Stretch {
	s.mu.Lock()
	defer s.mu.Unlock()
	return &Stretch{outer: s.outer, loop: s.loop}
}

// Deriver returns the source of keys for a call that begins now.
func (s *Stretch) Deriver() *Deriver {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.loop == nil {
		s.loop = Within(s.outer)
	}
	if s.run == nil {
		s.run = s.loop.NewRun()
	}
	return s.run
}

// Progress forgets the keys so far.
func (s *Stretch) Progress() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.loop, s.run = nil, nil
}
