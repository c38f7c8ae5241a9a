package layer

import "github.com/retrybudget/retrybudget/internal/health/pause"

// This file lets a Do or a Keep share a gate with the calls inside it.

// NoteCall says that a call has begun whose dependency has the given gate.
func (r *Run) NoteCall(gate *pause.Gate) {
	for ; r != nil; r = r.parent {
		if r.terms.Gate == gate {
			r.calledDependency.Store(true)
		}
	}
}

// CalledDependency reports whether a call inside the Run has had the Run's own gate. It is false for nil.
func (r *Run) CalledDependency() bool { return r != nil && r.calledDependency.Load() }

// TicketAt returns the ticket of a Run that gate has let go and is waiting for, or nil.
func (r *Run) TicketAt(gate *pause.Gate) *pause.Ticket {
	for ; r != nil; r = r.parent {
		if r.terms.Ticket.InFlightAt(gate) {
			return r.terms.Ticket
		}
	}
	return nil
}

// LetThrough reports whether the Run is part of an attempt that has passed gate already.
func (r *Run) LetThrough(gate *pause.Gate) bool {
	for ; r != nil; r = r.parent {
		if r.terms.InAttempt || r.terms.Ticket.InFlightAt(gate) {
			return true
		}
	}
	return false
}
