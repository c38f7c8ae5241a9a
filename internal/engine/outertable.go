package engine

import (
	"math"
	"reflect"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/retrybudget/retrybudget/internal/run/layer"
)

// operationLife is twice the longest back-off that common SDKs use by default.
const operationLife = 2 * time.Minute

// Operations holds the operations that have failed, by their request object. It keeps no request alive, and an
// entry goes when its request does. So it grows only with the requests that the program itself holds on to.
// It is safe for concurrent use, and the zero value is empty.
type Operations struct {
	// entries maps an operationID to an *operationEntry. Every unary call looks here, and a sync.Map lets it do
	// so without a lock.
	entries sync.Map
	// size lets a call skip even that while nothing has failed. An entry is counted before it is stored, so
	// that size is never zero while there is one.
	size atomic.Int64
	// nextSweep is nil until the first sweep.
	nextSweep atomic.Pointer[sweepDue]
}

// A sweep is due once the table has passed this size, or at this time.
type sweepDue struct {
	size int64
	at   time.Time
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

// An operationEntry does not change once it is stored.
type operationEntry struct {
	*operation
	// These are nil once the address in the ID may be another object's.
	request weak.Pointer[byte]
	run     weak.Pointer[layer.Run]
}

func (e *operationEntry) over(id operationID, now time.Time) bool {
	return now.After(e.ends) || e.request.Value() == nil || id.run != 0 && e.run.Value() == nil
}

// id is false for a request that has no address of its own.
func (p place) id() (operationID, bool) {
	if p.request.Kind() != reflect.Pointer || p.request.IsNil() || p.request.Type().Elem().Size() == 0 {
		return operationID{}, false
	}
	return operationID{p.request.Pointer(), reflect.ValueOf(p.run).Pointer(), p.method, p.address}, true
}

// find returns the operation at p, or nil.
func (o *Operations) find(p place, now time.Time) *operation {
	if o.size.Load() == 0 {
		return nil
	}
	o.sweepIfDue(now)
	id, _ := p.id()
	return o.load(id).live(id, now)
}

// load returns the entry for id, even one that is over, or nil.
func (o *Operations) load(id operationID) *operationEntry {
	value, _ := o.entries.Load(id)
	e, _ := value.(*operationEntry)
	return e
}

// live returns the entry's operation, or nil if e is nil or over.
func (e *operationEntry) live(id operationID, now time.Time) *operation {
	if e == nil || e.over(id, now) {
		return nil
	}
	return e.operation
}

// keep stores what replace makes of the operation that is at p, which may be nil. If another call changes
// that operation meanwhile, replace is called again with the new one.
func (o *Operations) keep(p place, now time.Time, replace func(*operation) *operation) {
	id, ok := p.id()
	if !ok {
		return
	}
	request, run := weak.Make((*byte)(p.request.UnsafePointer())), weak.Make(p.run)
	for {
		old := o.load(id)
		if o.swap(id, old, &operationEntry{replace(old.live(id, now)), request, run}) {
			break
		}
	}
	o.sweepIfDue(now)
}

// swap stores e if old, which may be nil, is still the entry for id. It reports whether it did.
func (o *Operations) swap(id operationID, old, e *operationEntry) bool {
	if old != nil {
		return o.entries.CompareAndSwap(id, old, e)
	}
	o.size.Add(1)
	_, taken := o.entries.LoadOrStore(id, e)
	if taken {
		o.size.Add(-1)
	}
	return !taken
}

// remove drops e if it is still the entry for id. It reports whether it did.
func (o *Operations) remove(id operationID, e *operationEntry) bool {
	removed := o.entries.CompareAndDelete(id, e)
	if removed {
		o.size.Add(-1)
	}
	return removed
}

// forget drops the operation at p, if that is the one which began with from.
func (o *Operations) forget(p place, from *origin) {
	id, _ := p.id()
	for {
		if e := o.load(id); e == nil || e.origin != from || o.remove(id, e) {
			return
		}
	}
}

// sweepIfDue drops the entries that are over, once the table has doubled or operationLife has passed since the
// last sweep. The call that moves nextSweep does the work, and no other waits for it.
func (o *Operations) sweepIfDue(now time.Time) {
	due, size := o.nextSweep.Load(), o.size.Load()
	if due != nil && size <= due.size && now.Before(due.at) {
		return
	}
	at := now.Add(operationLife)
	if !o.nextSweep.CompareAndSwap(due, &sweepDue{math.MaxInt64, at}) {
		return
	}
	for key, value := range o.entries.Range {
		if id, e := key.(operationID), value.(*operationEntry); e.over(id, now) {
			o.remove(id, e)
		}
	}
	o.nextSweep.Store(&sweepDue{2 * o.size.Load(), at})
}
