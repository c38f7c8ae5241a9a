// Package allowance is the retry budget that calls share, on clients and servers. It is a token bucket: a retry takes a
// token, and successes and time earn them. By default it holds 50, and five successes or ten seconds earn one.
package allowance

import (
	"cmp"
	"container/list"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
)

// patience is how long the bucket must keep refusing before that counts as an outage. A gap of the same
// length with no refusal ends the outage.
const patience = time.Second

// stallCalls is how many calls in a row must time out twice for the server to count as stalled.
const stallCalls = 5

// Settings has the fields of policy.Allowance. Zero means the default.
type Settings struct {
	Tokens     float64
	PerSuccess float64
	PerSecond  float64
	Disabled   bool
}

// WithDefaults fills in the fields that are zero.
func (s Settings) WithDefaults() Settings {
	return Settings{cmp.Or(s.Tokens, 50), cmp.Or(s.PerSuccess, 0.2), cmp.Or(s.PerSecond, 0.1), s.Disabled}
}

// A Share is the part of the bucket that a retry may draw on.
type Share bool

// The lower half is kept for the retries that matter most.
const (
	UpperHalf Share = false
	Whole     Share = true
)

// A Bucket is safe for concurrent use.
type Bucket struct {
	// full lets a success, the common case, pass without the lock.
	full atomic.Bool

	mu       sync.Mutex
	settings Settings
	tokens   float64
	updated  time.Time
	refusals clock.Streak
	// stuck counts the calls that timed out twice since the last success, or since the bucket was full.
	stuck int
	// retryFailed says that a retry has failed at the bucket's server since its last success.
	retryFailed bool

	// lent counts the open Claims that hold a refundable token. The lists hold those that wait for one.
	lent                      int
	lastRetries, earlyRetries list.List
}

// New returns a full bucket.
func New(s Settings) *Bucket {
	s = s.WithDefaults()
	b := &Bucket{settings: s, tokens: s.Tokens}
	b.full.Store(true)
	return b
}

// Tune changes the settings. The bucket stays as full, in proportion, as it was.
func (b *Bucket) Tune(s Settings) {
	s = s.WithDefaults()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.tokens *= s.Tokens / b.settings.Tokens
	b.settings = s
	b.add(0)
}

// Succeeded adds what a success earns. With refund, it also gives back the token that the retry took.
func (b *Bucket) Succeeded(refund bool) {
	if b.full.Load() {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.stuck, b.retryFailed = 0, false
	earned := b.settings.PerSuccess
	if refund {
		earned++
	}
	b.add(earned)
}

// Take takes a token, or is refused at once. A refusal counts towards InOutage.
func (b *Bucket) Take(now time.Time, share Share) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.takeOrRefuse(now, share)
}

// Charge is how a server pays for a request that has failed. A retry takes a token. A first attempt is free, unless
// retries have used half of the bucket and nothing has succeeded since the last of them.
//
// That exception is for replicas that all fail. Under round robin, B gets the retries of A's requests. Once A tells
// its clients to stop, B sees no more retries, and time would refill its bucket while its own clients retry at C.
func (b *Bucket) Charge(now time.Time, retry bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.refill(now); retry || b.retryFailed && !b.has(UpperHalf) {
		b.retryFailed = true
		b.takeOrRefuse(now, Whole)
	}
}

// TakeSpare takes a token for a hedge. A refusal says nothing about the server's health.
func (b *Bucket) TakeSpare(now time.Time) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.take(now, UpperHalf)
}

// Stuck hears of a call whose retry has timed out as its first attempt did. Enough of them empty
// the bucket: a stalled server cannot tell its clients to stop, and each retry lengthens its queue.
func (b *Bucket) Stuck(now time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.refill(now)
	if b.stuck++; b.stuck >= stallCalls && !b.settings.Disabled {
		b.add(-b.tokens)
	}
}

// InOutage reports whether share is empty and the bucket has been refusing for a second.
// A yes counts as one more refusal. Calls that hear it give up without asking for a token, so the streak of
// refusals would otherwise end while the outage goes on.
func (b *Bucket) InOutage(now time.Time, share Share) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.refill(now); b.has(share) || b.refusals.Length(now, patience) < patience {
		return false
	}
	b.refusals.Extend(now, patience)
	return true
}

// Level returns how full the bucket is, from 0 to 1.
func (b *Bucket) Level(now time.Time) float64 {
	if b.full.Load() {
		return 1
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.refill(now)
	return b.tokens / b.settings.Tokens
}

func (b *Bucket) takeOrRefuse(now time.Time, share Share) bool {
	if b.take(now, share) {
		return true
	}
	b.refusals.Extend(now, patience)
	return false
}

func (b *Bucket) take(now time.Time, share Share) bool {
	if b.refill(now); !b.has(share) {
		return false
	}
	b.takeOne()
	return true
}

func (b *Bucket) takeOne() {
	if !b.settings.Disabled {
		b.tokens--
		b.full.Store(false)
	}
}

func (b *Bucket) has(share Share) bool {
	need := 1.0
	if share == UpperHalf {
		need += b.settings.Tokens / 2
	}
	return b.settings.Disabled || b.tokens >= need
}

func (b *Bucket) refill(now time.Time) {
	if elapsed := now.Sub(b.updated); elapsed > 0 {
		b.updated = now
		b.add(elapsed.Seconds() * b.settings.PerSecond)
	}
}

func (b *Bucket) add(tokens float64) {
	b.tokens = min(b.tokens+tokens, b.settings.Tokens)
	b.wakeWhile(b.has, (*Claim).grant)
	if b.full.Store(b.tokens == b.settings.Tokens); b.full.Load() {
		b.stuck = 0
	}
}
