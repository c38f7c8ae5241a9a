// Package loops finds a retry loop that a handler has written by hand. It shows as a call that equals one which
// has already given up in the same request.
package loops

import (
	"hash/maphash"
	"slices"
	"sync"
	"sync/atomic"
)

// remembered is how many of a request's failed calls are kept. A loop repeats one of the latest.
const remembered = 16

var seed = maphash.MakeSeed()

// A Subject identifies a call. Its hashes are costly, so they are asked for only after a call of the same method
// has given up.
type Subject interface {
	// Digest returns a hash of the request message, or false if there can be none.
	Digest() (uint64, bool)
	// Destination returns a hash of the server that the call goes to, and of its headers.
	Destination() uint64
}

// An identity has hashes alone. kind is that of the method and the options.
type identity struct{ kind, digest, destination uint64 }

func kindOf[O comparable](method string, options O) uint64 {
	return maphash.String(seed, method) + maphash.Comparable(seed, options)
}

// A Memory holds what became of one request's calls. It is safe for concurrent use, and the zero value is empty.
// A nil Memory remembers nothing.
type Memory struct {
	// answered has a bit set for each method that has had an answer. Methods may share a bit.
	answered atomic.Uint64
	// failed is nil until a call gives up, so that most requests allocate nothing.
	failed atomic.Pointer[failures]
}

type failures struct {
	mu    sync.Mutex
	calls []identity
}

func bitOf(method string) uint64 { return 1 << (maphash.String(seed, method) % 64) }

// A Repeat is a call that equals one which gave up. The zero value is none.
type Repeat struct{ id identity }

// Found reports whether r is a repeat.
func (r Repeat) Found() bool { return r.id != identity{} }

// Find looks for a call that gave up and equals this one, options included.
func Find[S Subject, O comparable](m *Memory, method string, options O, call S) Repeat {
	if m == nil || m.failed.Load() == nil {
		return Repeat{}
	}
	id := identity{kind: kindOf(method, options)}
	if !m.has(func(other identity) bool { return other.kind == id.kind }) {
		return Repeat{}
	}
	id.digest, _ = call.Digest()
	if !m.has(func(other identity) bool { return other.kind == id.kind && other.digest == id.digest }) {
		return Repeat{}
	}
	if id.destination = call.Destination(); !m.has(func(other identity) bool { return other == id }) {
		return Repeat{}
	}
	return Repeat{id}
}

func (m *Memory) has(match func(identity) bool) bool {
	f := m.failed.Load()
	if f == nil {
		return false
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.ContainsFunc(f.calls, match)
}

// GaveUp remembers a call that ended on a retryable failure.
func GaveUp[S Subject, O comparable](m *Memory, method string, options O, call S) {
	if m == nil {
		return
	}
	digest, ok := call.Digest()
	if !ok {
		return
	}
	id := identity{kindOf(method, options), digest, call.Destination()}
	m.failed.CompareAndSwap(nil, new(failures))
	m.forget(id, id)
}

// Answered notes that a call of method got its answer. If it was a repeat, the loop is over.
func (m *Memory) Answered(method string, r Repeat) {
	if m == nil {
		return
	}
	if bit := bitOf(method); m.answered.Load()&bit == 0 {
		m.answered.Or(bit)
	}
	if r.Found() {
		m.forget(r.id)
	}
}

// forget takes id out of the failed calls, and puts others in as the latest.
func (m *Memory) forget(id identity, others ...identity) {
	f := m.failed.Load()
	if f == nil {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.calls = append(slices.DeleteFunc(f.calls, func(other identity) bool { return other == id }), others...)
	f.calls = slices.Delete(f.calls, 0, max(len(f.calls)-remembered, 0))
}

// MayBePolling reports whether a call of method may have had an answer. A poller goes on after an answer, where
// a retry loop would have ended.
func (m *Memory) MayBePolling(method string) bool { return m.answered.Load()&bitOf(method) != 0 }

// AnyAnswered reports whether any call may have had an answer.
func (m *Memory) AnyAnswered() bool { return m == nil || m.answered.Load() != 0 }
