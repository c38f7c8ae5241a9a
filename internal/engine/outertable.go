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

// An operationID has addresses, since making a weak pointer allocates. It includes the Run so that
// handlers which share a request object, and the runs of a Do, stay apart.
type operationID struct {
	request, run uintptr
	method       string
}

type operationEntry struct {
	*operation
	// These are nil once the address in the ID may be another object's.
	request weak.Pointer[byte]
	run     weak.Pointer[layer.Run]
	ends    time.Time
}

func (e operationEntry) over(id operationID, now time.Time) bool {
	return now.After(e.ends) || e.request.Value() == nil || id.run != 0 && e.run.Value() == nil
}

// idOf is false for a request that has no address of its own.
func idOf(request reflect.Value, run *layer.Run, method string) (operationID, bool) {
	if request.Kind() != reflect.Pointer || request.IsNil() || request.Type().Elem().Size() == 0 {
		return operationID{}, false
	}
	return operationID{request.Pointer(), reflect.ValueOf(run).Pointer(), method}, true
}

func (o *Operations) find(request reflect.Value, run *layer.Run, method string, now time.Time) *operation {
	if o.size.Load() == 0 {
		return nil
	}
	id, _ := idOf(request, run, method)
	o.mu.Lock()
	defer o.mu.Unlock()
	o.sweepIfDue(now)
	if e, ok := o.entries[id]; ok && !e.over(id, now) {
		return e.operation
	}
	return nil
}

// keep stores op. Without renew it lasts only as long as the one that it replaces.
func (o *Operations) keep(request reflect.Value, run *layer.Run, method string, op *operation, renew bool, now time.Time) {
	id, ok := idOf(request, run, method)
	if !ok {
		return
	}
	e := operationEntry{op, weak.Make((*byte)(request.UnsafePointer())), weak.Make(run), now.Add(operationLife)}
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.entries == nil {
		o.entries = make(map[operationID]operationEntry)
	}
	if !renew {
		e.ends = o.entries[id].ends
	}
	o.entries[id] = e
	o.size.Store(int64(len(o.entries)))
}

func (o *Operations) forget(request reflect.Value, run *layer.Run, method string) {
	id, _ := idOf(request, run, method)
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.entries, id)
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
