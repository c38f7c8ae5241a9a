package layer

import (
	"sync/atomic"

	"github.com/retrybudget/retrybudget/internal/health/pause"
)

// A Loop is what one run of a Do or a Keep shares with the calls inside it. Those calls may go to the same dependency
// as the Do itself, and so use the same circuit breaker (Gate). If the run is the breaker's probe, such a call must not
// wait for the probe's result, since it would wait for itself. And the breaker must count the call's result only once,
// and not again as the run's.
type Loop struct {
	Gate *pause.Gate
	// Ticket is set if the run follows a pause at the Gate.
	Ticket *pause.Ticket
	// Keeper is set for a run of a Keep.
	Keeper *Keeper
	// Values is set for a run of a Do, and is the same in each.
	Values *Values

	calledDependency atomic.Bool
}

// CalledDependency reports whether a call inside the run has gone to the Loop's own dependency. It is false for nil.
func (l *Loop) CalledDependency() bool { return l != nil && l.calledDependency.Load() }

// AtGate finds the Loops around a call that use the same circuit breaker as that call.
type AtGate struct {
	run  *Run
	gate *pause.Gate
}

// AtGate works for a nil Run too.
func (r *Run) AtGate(gate *pause.Gate) AtGate { return AtGate{r, gate} }

// NoteCall says that the call has begun.
func (a AtGate) NoteCall() {
	for r := a.run; r != nil; r = r.parent {
		if l := r.terms.Loop; l != nil && l.Gate == a.gate {
			l.calledDependency.Store(true)
		}
	}
}

// Ticket returns that of a run which the gate has let go and is waiting to hear from, or nil.
func (a AtGate) Ticket() *pause.Ticket {
	for r := a.run; r != nil; r = r.parent {
		if l := r.terms.Loop; l != nil && l.Ticket.InFlightAt(a.gate) {
			return l.Ticket
		}
	}
	return nil
}

// LetThrough reports whether the call is part of an attempt or a run that has passed the gate already.
func (a AtGate) LetThrough() bool {
	for r := a.run; r != nil; r = r.parent {
		if r.terms.InAttempt {
			return true
		}
	}
	return a.Ticket() != nil
}
