package allowance

import "time"

// refusalEarnings is the part of a success's earnings that the bucket for refusals gets. It is small because a retry
// that succeeds brings its own token back, so earnings pay only for the retries that are refused again.
const refusalEarnings = 0.4

// A Pair is a whole allowance. Retries after ResourceExhausted or HTTP 429 pay from a bucket of their own. One tenant
// over its quota fails every retry, and would otherwise leave no token for anyone else's passing failure.
type Pair struct{ Failures, Refusals *Bucket }

// NewPair returns full buckets.
func NewPair(s Settings) Pair { return Pair{New(s), New(s.forRefusals())} }

func (s Settings) forRefusals() Settings {
	s = s.WithDefaults()
	s.PerSuccess *= refusalEarnings
	return s
}

// Tune is [Bucket.Tune] for both.
func (p Pair) Tune(s Settings) {
	p.Failures.Tune(s)
	p.Refusals.Tune(s.forRefusals())
}

// After returns the bucket that pays for a retry after a refusal, or after any other failure.
func (p Pair) After(refusal bool) *Bucket {
	if refusal {
		return p.Refusals
	}
	return p.Failures
}

// Succeeded adds what a success earns. It also gives back a token to refund, unless that is nil.
func (p Pair) Succeeded(refund *Bucket) {
	p.Failures.Succeeded(refund == p.Failures)
	p.Refusals.Succeeded(refund == p.Refusals)
}

// Level returns how full the emptier bucket is, from 0 to 1.
func (p Pair) Level(now time.Time) float64 { return min(p.Failures.Level(now), p.Refusals.Level(now)) }
