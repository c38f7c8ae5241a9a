package layer

import "sync/atomic"

// A Hazard says whose rerun would repeat a write.
type Hazard int

const (
	// RerunSafe means that running any enclosing handler or Do again will not duplicate the write.
	RerunSafe Hazard = iota
	// RepeatsOutsideDo means that the write's key lasts only as long as one Do. That Do may run its
	// function again, but a rerun of the handler around it would duplicate the write.
	RepeatsOutsideDo
	// RepeatsAlways means that any rerun would duplicate the write.
	RepeatsAlways
)

type writeCounts struct {
	// unrepeatable counts the writes that a rerun of this Run would repeat.
	unrepeatable atomic.Int32
	// suspected is how many of those are counted only because nothing is known of their server yet.
	suspected atomic.Int32
	// recorded and keyPassedOn say what became of the key of the request that the run serves.
	recorded, keyPassedOn atomic.Bool
}

// Writes is the part of a Run, and of those around it, that knows whether it is safe to run them again.
type Writes struct{ run *Run }

// Writes works for a nil Run too, which counts nothing.
func (r *Run) Writes() Writes { return Writes{r} }

// Count adds n to the writes of each Run whose rerun would repeat them. A write is counted
// before it is sent, since the run may end while it is in flight, and taken back if it proves safe.
func (w Writes) Count(hazard Hazard, n int32) {
	for r := w.run; r != nil && hazard != RerunSafe; r = r.parent {
		// For RepeatsOutsideDo, count only in the runs outside that Do. They are the ones with no Deriver.
		if hazard == RepeatsAlways || r.deriving() == nil {
			if r.writes.unrepeatable.Add(n); n > 0 && r.request != nil {
				r.request.scheduleEarlyStop()
			}
		}
	}
}

// Settle says that a counted write is over. A Keep that then makes progress will not come back to it, and stops
// counting it.
func (w Writes) Settle(hazard Hazard) {
	for r := w.run; r != nil && hazard == RepeatsAlways; r = r.parent {
		if k := r.keeper(); k != nil {
			k.settled.Add(1)
		}
	}
}

// CountDoubt adds n to the calls in flight whose servers may be making an unrepeatable write. Say that A calls B, and B
// calls C, which makes such a write. C warns B not to retry (see earlystop.go), but gRPC shows a unary call its headers
// only when it has ended, which is too late for B to warn A. So while its call is in flight, B assumes that C has
// warned it.
func (w Writes) CountDoubt(n int32) {
	for q := w.run.Request(); q != nil; q = q.Run.parent.Request() {
		if q.early.inDoubt.Add(n); n > 0 {
			q.scheduleEarlyStop()
		}
	}
}

// Unrepeatable reports whether the run may have sent a write that its rerun would repeat.
func (w Writes) Unrepeatable() bool { return w.run != nil && w.run.writes.unrepeatable.Load() > 0 }

// NoteOnlySuspected says that a write which was counted as RepeatsAlways may well be safe.
func (w Writes) NoteOnlySuspected() {
	for r := w.run; r != nil; r = r.parent {
		r.writes.suspected.Add(1)
	}
}

// OnlySuspected reports whether every write that makes the run Unrepeatable is of that kind.
func (w Writes) OnlySuspected() bool {
	suspected := w.run.writes.suspected.Load()
	return suspected > 0 && w.run.writes.unrepeatable.Load() == suspected
}

// NoteRecorded says that a store keeps the request's result, and answers its duplicates.
func (w Writes) NoteRecorded() {
	for r := w.run; r != nil; r = r.parent {
		r.writes.recorded.Store(true)
	}
}

// Recorded reports whether NoteRecorded was called on the Run or inside it.
func (w Writes) Recorded() bool { return w.run.writes.recorded.Load() }

// NoteKeyPassedOn says that a write's key is the request's own, or is derived from it.
func (w Writes) NoteKeyPassedOn() {
	for r := w.run; r != nil; r = r.parent {
		r.writes.keyPassedOn.Store(true)
	}
}

// KeyPassedOn reports whether NoteKeyPassedOn was called on the Run or inside it.
func (w Writes) KeyPassedOn() bool { return w.run.writes.keyPassedOn.Load() }
