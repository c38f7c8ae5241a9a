package engine

import (
	"hash/maphash"
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/run/loops"
)

// This file lets a Preview judge the retries of a layer outside it. Each of those arrives as a call of its own, after
// the failure that it follows has been returned. So each failure leaves its verdict behind.

// A verdict is what became of a call that failed while the policy observed.
type verdict struct {
	id uint64
	// attempts counts the call and those that it was a retry of.
	attempts int
	// wouldRetry is the policy's answer. counted says that an earlier retry of the same call was counted as lost.
	wouldRetry, counted bool
}

// verdicts holds the latest failures. A new one may push out another, which costs at most a count.
type verdicts [4096]atomic.Pointer[verdict]

func (v *verdicts) slot(id uint64) *atomic.Pointer[verdict] { return &v[id%uint64(len(v))] }

// An outerLayer tells apart the calls that have equal requests. go-grpc-middleware numbers its attempts, and a handler's
// loop stays within one request. A loop anywhere else cannot be told from a caller who asks the same thing twice.
type outerLayer struct {
	attempt int
	handler *loops.Memory
}

var verdictSeed = maphash.MakeSeed()

func (p *Preview) verdictID(digest uint64, by outerLayer) uint64 {
	return maphash.String(verdictSeed, p.d.method) + maphash.Comparable(verdictSeed, by) + digest
}

func (p *Preview) digest() (digest uint64) {
	if !p.d.stream {
		digest, _ = p.target.Digest()
	}
	return digest
}

// joinOuterRetry counts the call as lost if it is a retry that the policy would not have made.
func (p *Preview) joinOuterRetry() {
	by := outerLayer{attempt: p.attemptOfMiddleware}
	if by.attempt == 0 {
		if !p.d.handler.repeat.Found() {
			return
		}
		by.handler = p.d.handler.calls
	}
	p.notes.IsOuterRetry, p.notes.Earlier = true, max(by.attempt, 1)
	table := p.d.client.verdicts.Load()
	if table == nil {
		return
	}
	id := p.verdictID(p.digest(), by)
	if v := table.slot(id).Load(); v != nil && v.id == id {
		if p.notes.Earlier, p.lost = v.attempts, v.counted; !v.wouldRetry {
			p.countLost()
		}
	}
}

// awaitOuterRetry leaves the verdict on failure r for each layer that might retry it.
func (p *Preview) awaitOuterRetry(r *Result, now time.Time) {
	if p.d.endpoint != nil && !p.d.handler.mayLoop {
		return // Hashing an HTTP request reads its body again, and go-grpc-middleware does not apply.
	}
	client := p.d.client
	if client.verdicts.Load() == nil {
		client.verdicts.CompareAndSwap(nil, new(verdicts))
	}
	digest, wouldRetry := p.digest(), p.wouldRetry(r, now)
	for _, by := range [...]outerLayer{{attempt: p.attemptOfMiddleware + 1}, {handler: p.d.handler.calls}} {
		if id := p.verdictID(digest, by); by != (outerLayer{}) {
			client.verdicts.Load().slot(id).Store(&verdict{id, p.notes.Earlier + 1, wouldRetry, p.lost})
		}
	}
}
