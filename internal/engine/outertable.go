package engine

import (
	"maps"
	"reflect"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/retrybudget/retrybudget/internal/engine/layer"
)

// operationLife is twice the longest back-off that common SDKs use by default.
const operationLife = 2 * time.Minute

// Operations holds the operations that have failed, by their request object. It keeps no request alive, and an
// entry goes when its request does. So it grows only with the requests that the program itself holds on to.
// It is safe for concurrent use, and the zero value is empty.
type Operations struct {
	// size lets a call pass without the lock while nothing has failed.
	size atomic.Int64

	mu      sync.Mutex
	entries map[operationID]operationEntry
	// A sweep is due when the entries have doubled, or operationLife after the last one.
	sizeAfterSweep int
	swept          time.Time
}

// A place is a request object and where it is sent. It includes the Run so that handlers which share an
// object, and the runs of a Do, stay apart.
type place struct {
	request         reflect.Value
	run             *layer.Run
	method, address string
}

// An operationID is a place that keeps nothing alive. It has no weak pointers, since making one allocates.
type operationID struct {
	request, run    uintptr
	method, address string
}

type operationEntry struct {
	*operation
	// These are nil once the address in the ID may be another object's.
	request weak.Pointer[byte]
	run     weak.Pointer[layer.Run]
}

func (e operationEntry) over(id operationID, now time.Time) bool {
	return now.After(e.ends) || e.request.Value() == nil || id.run != 0 && e.run.Value() == nil
}

// id is false for a request that has no address of its own.
func (p place) id() (operationID, bool) {
	if p.request.Kind() != reflect.Pointer || p.request.IsNil() || p.request.Type().Elem().Size() == 0 {
		return operationID{}, false
	}
	return operationID{p.request.Pointer(), reflect.ValueOf(p.run).Pointer(), p.method, p.address}, true
}

func (o *Operations) find(p place, now time.Time) *operation {
	if o.size.Load() == 0 {
		return nil
	}
	id, _ := p.id()
	o.mu.Lock()
	defer o.mu.Unlock()
	o.sweepIfDue(now)
	return o.stored(id, now)
}

func (o *Operations) stored(id operationID, now time.Time) *operation {
	if e, ok := o.entries[id]; ok && !e.over(id, now) {
		return e.operation
	}
	return nil
}

// keep stores what replace makes of the operation that is at p, which may be nil.
func (o *Operations) keep(p place, now time.Time, replace func(*operation) *operation) {
	id, ok := p.id()
	if !ok {
		return
	}
	request, run := weak.Make((*byte)(p.request.UnsafePointer())), weak.Make(p.run)
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.entries == nil {
		o.entries = make(map[operationID]operationEntry)
	}
	o.entries[id] = operationEntry{replace(o.stored(id, now)), request, run}
	o.size.Store(int64(len(o.entries)))
}

// forget drops the operation at p, if that is the one which began with from.
func (o *Operations) forget(p place, from *origin) {
	id, _ := p.id()
	o.mu.Lock()
	defer o.mu.Unlock()
	if e, ok := o.entries[id]; ok && e.origin == from {
		delete(o.entries, id)
	}
	o.size.Store(int64(len(o.entries)))
}

func (o *Operations) sweepIfDue(now time.Time) {
	if len(o.entries) <= 2*o.sizeAfterSweep && now.Sub(o.swept) < operationLife {
		return
	}
	maps.DeleteFunc(o.entries, func(id operationID, e operationEntry) bool { return e.over(id, now) })
	if len(o.entries) == 0 {
		o.entries = nil // A map never gives back its room.
	}
	o.sizeAfterSweep, o.swept = len(o.entries), now
	o.size.Store(int64(len(o.entries)))
}
