package layer

import (
	"context"
	"crypto/sha256"
	"sync"
)

// Values holds what idempotency.Remember keeps in memory, for the runs of one Do or for one run of a handler. It is safe for
// concurrent use, and the zero value is empty.
type Values struct{ byID sync.Map }

// A KeepValue returns the first value that was kept for id. If there is none yet, it keeps what produce gives.
type KeepValue func(ctx context.Context, id [sha256.Size]byte, produce func() ([]byte, error)) ([]byte, error)

// KeepValue returns that of the outermost Do in the request, or nil if there is no Do. An inner Do will not serve,
// since it starts afresh when the one around it runs again.
func (r *Run) KeepValue() (keep KeepValue) {
	for ; r != nil && r.request == nil; r = r.parent {
		if l := r.terms.Loop; l != nil && l.Values != nil {
			keep = l.Values.Keep
		}
	}
	return keep
}

// Keep is a KeepValue.
func (v *Values) Keep(_ context.Context, id [sha256.Size]byte, produce func() ([]byte, error)) ([]byte, error) {
	kept, ok := v.byID.Load(id)
	if !ok {
		value, err := produce()
		if err != nil {
			return nil, err
		}
		kept, _ = v.byID.LoadOrStore(id, value)
	}
	return kept.([]byte), nil
}
