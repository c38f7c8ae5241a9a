package policy

import (
	"time"

	"github.com/retrybudget/retrybudget/internal/health/pause"
	"github.com/retrybudget/retrybudget/internal/run/first"
)

// forEngine holds what our own engine may do and other drivers may not, so that none of it has to be exported.
type forEngine struct{ shortWay }

func init() { first.Way = forEngine{} }

// WithOwnGate returns a Retrier that shares all with r but the circuit breaker.
func (forEngine) WithOwnGate(r *Retrier) *Retrier {
	own := *r
	own.gate, own.recent = new(pause.Gate), new(recent)
	return &own
}

// AllowanceLevel returns how full r's allowance is now.
func (forEngine) AllowanceLevel(r *Retrier) float64 { return r.allowance.Level(time.Now()) }

// Notes returns where the engine writes what it knows about c beyond a Failure.
func (forEngine) Notes(c *Call) *first.Notes { return &c.notes }

// Observing reports whether the policy in force has Observe.
func (forEngine) Observing(r *Retrier) bool { return r.set.Load().shared.Observe }

// WouldRetry judges a failure that another layer may retry.
func (forEngine) WouldRetry(c *Call, f Failure, hung bool, now time.Time) bool {
	return c.wouldRetry(f.normalized(), hung, now)
}

// Count reports a change that only the engine can see.
func (forEngine) Count(c *Call, change Change) { c.countChange(change) }
