package keys

import "sync"

// A Stretch gives idempotency keys to the writes that one run of a Keep has made since it last reported progress.
//
// A Do starts from the beginning in each run, but a Keep carries on from its cursor. Say that it writes A, reports
// progress, writes B and fails. The rerun writes B again, and must use the same key so that the server sees a
// duplicate. If it writes another A, that is new work and gets a new key.
//
// A Stretch is safe for concurrent use.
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

// Progress forgets the keys so far, since no rerun will go back to their writes. Later writes get new keys.
func (s *Stretch) Progress() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.loop, s.run = nil, nil
}
