package idempotency

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/clock"
)

// recordOverhead is the 144 bytes of a memoryRecord, and some to spare.
const recordOverhead = 160

var errFull = status.Error(codes.ResourceExhausted, "the idempotency store is full, so the request was not run")

// A MemoryLimit bounds a memory store.
type MemoryLimit struct {
	// Bytes is at least 1024. A record counts as its result and about 170 bytes more.
	Bytes int64
	// Refuse makes a full store answer new keys with ResourceExhausted. Otherwise it evicts the oldest
	// finished records, whose duplicates then run again. A store that refuses still takes the results
	// of the handlers that are running, and may exceed Bytes by those.
	Refuse bool
}

// NewMemoryStore returns a [Store] for one process, which forgets all when that ends. It holds 256 MiB,
// and then evicts the oldest finished records. It starts no goroutine, and needs no closing.
func NewMemoryStore() Store { return newMemoryStore(MemoryLimit{Bytes: 256 << 20}) }

// NewLimitedMemoryStore is [NewMemoryStore] with another limit.
func NewLimitedMemoryStore(limit MemoryLimit) (Store, error) {
	if limit.Bytes < 1024 {
		return nil, fmt.Errorf("MemoryLimit.Bytes must be at least 1024, not %d", limit.Bytes)
	}
	return newMemoryStore(limit), nil
}

func newMemoryStore(limit MemoryLimit) *memoryStore {
	return &memoryStore{limit: limit, start: time.Now(), records: newIndex()}
}

type memoryStore struct {
	limit MemoryLimit
	start time.Time

	mu      sync.Mutex
	records index
	// Each record is in one of these, in the order of its last change.
	unfinished, finished queue
	used                 int64
	evicted              int
}

type memoryRecord struct {
	id, fingerprint [sha256.Size]byte
	holder          [16]byte
	// Times count from the store's start.
	leaseEnd, expiry time.Duration
	result           []byte
	older, newer     *memoryRecord // in its queue
	chain            *memoryRecord // in its bucket of the index
}

func (s *memoryStore) Durable() bool { return false }

func (s *memoryStore) Local() bool { return true }

func (s *memoryStore) Claim(_ context.Context, c Claim) (Entry, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Since(s.start)
	s.expire(now)

	switch r := s.find(c, now); {
	case r == nil:
		if !s.makeRoom(recordOverhead, now) {
			return Entry{}, errFull
		}
	case r.fingerprint != c.Fingerprint:
		return Entry{Mismatch: true}, nil
	case r.result != nil:
		return Entry{Result: r.result}, nil
	case now < r.leaseEnd && r.holder != c.Holder:
		return Entry{}, nil
	default:
		s.remove(r)
	}
	s.add(&memoryRecord{
		id: c.ID, fingerprint: c.Fingerprint, holder: c.Holder,
		leaseEnd: clock.Add(now, c.Lease), expiry: clock.Add(now, c.Retention),
	})
	entry := Entry{Granted: true, Evicted: s.evicted}
	s.evicted = 0
	return entry, nil
}

func (s *memoryStore) Renew(_ context.Context, c Claim) error {
	return s.change(c, func(r *memoryRecord, now time.Duration) {
		r.leaseEnd = clock.Add(now, c.Lease)
		r.expiry = max(r.expiry, r.leaseEnd)
		s.add(r)
	})
}

func (s *memoryStore) Finish(_ context.Context, c Claim, result []byte) error {
	// The copy's capacity is what the allocator really spends.
	result = bytes.Clone(result)
	return s.change(c, func(r *memoryRecord, now time.Duration) {
		r.result, r.expiry = result, clock.Add(now, c.Retention)
		// The effect has happened, so the result is kept even if there is no room.
		s.makeRoom(r.size(), now)
		s.add(r)
	})
}

func (s *memoryStore) Release(_ context.Context, c Claim) error {
	return s.change(c, func(*memoryRecord, time.Duration) {})
}

// change takes out the holder's unfinished record and gives it to apply, which may put it back.
func (s *memoryStore) change(c Claim, apply func(r *memoryRecord, now time.Duration)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Since(s.start)
	r := s.find(c, now)
	switch {
	case r == nil || r.holder != c.Holder:
		return ErrLeaseLost
	case r.result != nil:
		return ErrFinished
	}
	s.remove(r)
	apply(r, now)
	return nil
}

func (s *memoryStore) find(c Claim, now time.Duration) *memoryRecord {
	r := *s.records.slot(&c.ID)
	if r != nil && now >= r.expiry {
		s.remove(r)
		return nil
	}
	return r
}

// expire drops more than a claim adds, and few enough that no call pays for a backlog.
func (s *memoryStore) expire(now time.Duration) {
	for _, q := range [...]*queue{&s.unfinished, &s.finished} {
		for n := 0; n < 4 && q.oldest != nil && now >= q.oldest.expiry; n++ {
			s.remove(q.oldest)
		}
	}
}

func (s *memoryStore) makeRoom(size int64, now time.Duration) bool {
	for s.used+s.records.size()+size > s.limit.Bytes {
		r := s.finished.oldest
		if r == nil || now < r.expiry && s.limit.Refuse {
			return false
		}
		if now < r.expiry {
			s.evicted++
		}
		s.remove(r)
	}
	return true
}

func (s *memoryStore) add(r *memoryRecord) {
	s.records.add(r)
	s.queueOf(r).push(r)
	s.used += r.size()
}

func (s *memoryStore) remove(r *memoryRecord) {
	s.records.remove(r)
	s.queueOf(r).remove(r)
	s.used -= r.size()
}

func (s *memoryStore) queueOf(r *memoryRecord) *queue {
	if r.result == nil {
		return &s.unfinished
	}
	return &s.finished
}

func (r *memoryRecord) size() int64 { return recordOverhead + int64(cap(r.result)) }

// A queue links records through their own fields, where container/list would allocate for each.
type queue struct{ oldest, newest *memoryRecord }

func (q *queue) push(r *memoryRecord) {
	r.older, r.newer = q.newest, nil
	if q.newest == nil {
		q.oldest = r
	} else {
		q.newest.newer = r
	}
	q.newest = r
}

func (q *queue) remove(r *memoryRecord) {
	if r.older == nil {
		q.oldest = r.newer
	} else {
		r.older.newer = r.newer
	}
	if r.newer == nil {
		q.newest = r.older
	} else {
		r.newer.older = r.older
	}
}
