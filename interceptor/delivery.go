package interceptor

import (
	"sync"

	"google.golang.org/grpc"
)

// A Delivery tells a caller what no error can: whether the call may have run on a server, and under which
// key. Give it to a call with [RecordDelivery]. The zero value is ready, and it is safe for concurrent use.
//
// Given to several calls, such as the same write in each run of a policy.Do, it answers for them together.
// It cannot know of a call on a connection that has no [Client], so do not share it with one.
type Delivery struct {
	mu sync.Mutex
	// calls counts the calls that were given the Delivery, and neverSent those that ended without leaving the client.
	calls, neverSent int
	key              string
}

// RecordDelivery makes the call fill in d, whatever its result. The call's error is unchanged.
func RecordDelivery(d *Delivery) grpc.CallOption { return deliveryOption{delivery: d} }

type deliveryOption struct {
	grpc.EmptyCallOption
	delivery *Delivery
}

// MayHaveRun returns false only if the call has ended and provably no attempt left the client, or the
// server turned its stream away unread. So it is true while the call is under way, after any answer from a
// server or a proxy, and until a [Client] has seen a call.
func (d *Delivery) MayHaveRun() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.calls == 0 || d.neverSent < d.calls
}

// Key returns the idempotency key of the call that ended last, or "" if it had none. To finish a write on
// a server that deduplicates, send the same request again with idempotency.Key of this key. That returns its
// result if it has run, and runs it if it has not.
func (d *Delivery) Key() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.key
}

// deliveries are those that one call was given.
type deliveries []*Delivery

func (all deliveries) callBegan() {
	for _, d := range all {
		d.mu.Lock()
		d.calls++
		d.mu.Unlock()
	}
}

func (all deliveries) callEnded(key string, maybeSent bool) {
	for _, d := range all {
		d.mu.Lock()
		if d.key = key; !maybeSent {
			d.neverSent++
		}
		d.mu.Unlock()
	}
}
