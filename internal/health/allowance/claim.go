package allowance

import (
	"container/list"
	"time"
)

// A Claim is one retry's request for a token. If the token is refundable, the Claim stays open until the retry
// has a result. Retries that find no token wait while any such Claim is open, since its token may come back.
type Claim struct {
	bucket     *Bucket
	share      Share
	refundable bool

	// The Bucket's mu guards the rest.
	state claimState
	place *list.Element
	wake  func()
}

type claimState uint8

const (
	wanting claimState = iota
	// reserved means that a token has been taken for a Claim that has not yet asked again.
	reserved
	spent
	closed
)

// A Ruling is what a Claim is told.
type Ruling uint8

const (
	// Granted means that the retry has its token.
	Granted Ruling = iota
	// Wait means that a token may come back.
	Wait
	// Denied counts towards InOutage.
	Denied
)

// Claim returns a Claim, which the caller must Close.
func (b *Bucket) Claim(share Share, refundable bool) *Claim {
	return &Claim{bucket: b, share: share, refundable: refundable}
}

// Ask takes a token if there is one. It answers Wait only if mayWait. If wake is not nil, the Claim then has a
// place in the queue, and wake is called when it should ask again. wake must not block.
func (c *Claim) Ask(now time.Time, mayWait bool, wake func()) Ruling {
	b := c.bucket
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.refill(now); c.state == wanting && b.has(c.share) {
		c.grant()
	}
	switch {
	case c.state != wanting:
		c.state = spent
		return Granted
	case !mayWait || b.lent == 0:
		c.dequeue()
		b.refusals.Extend(now, patience)
		return Denied
	}
	if c.wake = wake; wake != nil && c.place == nil {
		c.place = b.queue(c.share).PushBack(c)
	}
	return Wait
}

// Close ends the Claim, and gives back a token that was set aside for it but never used. It does nothing for nil.
//
// If the retry succeeded, refund its token before calling Close. Closing the last Claim that holds a refundable token
// wakes all the waiting retries, and they are refused if the bucket is still empty.
func (c *Claim) Close() {
	if c == nil {
		return
	}
	b := c.bucket
	b.mu.Lock()
	defer b.mu.Unlock()
	c.dequeue()
	was := c.state
	if c.state = closed; was == reserved {
		b.add(1)
	}
	if c.refundable && (was == reserved || was == spent) {
		b.lent--
	}
	if b.lent == 0 {
		b.wakeWhile(func(Share) bool { return true }, (*Claim).dequeue)
	}
}

func (c *Claim) grant() {
	c.dequeue()
	c.bucket.takeOne()
	if c.state = reserved; c.refundable {
		c.bucket.lent++
	}
}

func (c *Claim) dequeue() {
	if c.place != nil {
		c.bucket.queue(c.share).Remove(c.place)
		c.place = nil
	}
}

func (b *Bucket) queue(share Share) *list.List {
	if share == Whole {
		return &b.lastRetries
	}
	return &b.earlyRetries
}

// wakeWhile goes through the waiting Claims, oldest first, for as long as ok holds. serve must dequeue the Claim.
func (b *Bucket) wakeWhile(ok func(Share) bool, serve func(*Claim)) {
	for _, share := range [...]Share{Whole, UpperHalf} {
		for queue := b.queue(share); queue.Len() > 0 && ok(share); {
			c := queue.Front().Value.(*Claim)
			serve(c)
			c.wake()
		}
	}
}
