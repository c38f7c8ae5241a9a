// Package memo remembers one value for each method name, in bounded memory. A proxy takes method names
// from the network, so neither their number nor their size can be trusted.
package memo

import (
	"crypto/sha256"
	"sync"
	"sync/atomic"

	"github.com/retrybudget/retrybudget/internal/wire/descriptor"
)

// A generation lasts until this many different names have been used in it.
const generationSize = 10_000

// A Map keeps the values of the methods that the program has descriptors for. Any other name keeps its
// value until a whole generation passes without its being used, so a Map holds at most two generations.
// It is safe for concurrent use, and the zero value is empty.
type Map[V any] struct {
	entries sync.Map
	// firstUses counts each name once in every generation that uses it.
	firstUses atomic.Int64
}

type entry[V any] struct {
	value     V
	permanent bool
	// generation is the last in which the name was used, counted from 1.
	generation atomic.Int64
}

// Get returns the value for name, and calls build if it has none. A value must not hold on to a long name.
func (m *Map[V]) Get(name string, build func(string) V) V {
	key := name
	if len(name) > descriptor.MaxName {
		sum := sha256.Sum256([]byte(name))
		key = string(sum[:])
	}
	v, ok := m.entries.Load(key)
	if !ok {
		v, _ = m.entries.LoadOrStore(key, &entry[V]{value: build(name), permanent: descriptor.Method(name) != nil})
	}
	e := v.(*entry[V])
	if !e.permanent {
		m.touch(e)
	}
	return e.value
}

func (m *Map[V]) touch(e *entry[V]) {
	now := m.firstUses.Load()/generationSize + 1
	if e.generation.Load() == now || e.generation.Swap(now) == now || m.firstUses.Add(1)%generationSize != 0 {
		return
	}
	for key, v := range m.entries.Range {
		// An entry with no generation is permanent, or has only just been stored.
		if used := v.(*entry[V]).generation.Load(); used > 0 && used < now {
			m.entries.Delete(key)
		}
	}
}
