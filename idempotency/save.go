package idempotency

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
)

const (
	// The reply waits for the first try, and must still reach a caller that has seconds.
	firstSaveTimeout           = time.Second
	firstResave, slowestResave = 50 * time.Millisecond, time.Second
	resaveFor                  = time.Minute
	// A store that grants claims and takes no results must not fill the memory.
	maxUnsaved, resaveOverhead = 64 << 20, 16 << 10
)

// errUnconfirmed says that the store is out of reach and the lease has run out. Another server may have taken the key
// over and answered differently, so the handler's result must not be given to anyone until the store has accepted it.
var errUnconfirmed = errors.New("the lease has run out, and the store cannot be asked who holds the key")

// save finishes the record with result, or for nil releases it. If the store has not answered by the time that
// save returns, it goes on trying in the background.
func (e *execution) save(result []byte) error {
	if result == nil {
		e.renewal.stop()
	}
	err := e.write(result, firstSaveTimeout)
	if result == nil && errors.Is(err, ErrLeaseLost) && e.renewal.running() {
		// Nobody can have taken the key, so the store's client lost the answer and sent the release again.
		err = nil
	}
	if !answered(err) && result != nil && !e.renewal.running() {
		// The caller cannot be answered without the store, so it is worth waiting. After an outage, a pool often holds
		// several dead connections, and each fails one try.
		err = e.resave(e.ctx, result, storeTimeout, firstSaveTimeout)
	}
	// If the handler's transaction may have finished the record, only the store knows the result.
	if err == nil || !e.transacted.Load() && !errors.Is(err, ErrLeaseLost) {
		e.flight.result = result
	}
	if answered(err) {
		return err
	}
	e.note(OutcomeSaveFailed, err)
	e.saveInBackground(result, err)
	if !e.renewal.running() {
		return errUnconfirmed
	}
	return err
}

// saveInBackground takes over the renewal, and keeps the result ready for duplicates while it tries.
func (e *execution) saveInBackground(result []byte, failure error) {
	cost := int64(len(result) + resaveOverhead)
	e.resaving = true
	unpin := func() {}
	if e.flight.result != nil {
		e.flight.unsaved, unpin = e, e.flights.pin(e.flight)
	}
	go func() {
		defer unpin()
		defer e.renewal.stop()
		defer e.unsaved.Add(-cost)
		if e.unsaved.Add(cost) > maxUnsaved {
			e.note(OutcomeSaveFailed, fmt.Errorf("given up, as too many saves are waiting: %w", failure))
			return
		}
		err := e.resave(context.Background(), result, resaveFor, storeTimeout)
		if !answered(err) || result != nil && errors.Is(err, ErrLeaseLost) {
			e.note(OutcomeSaveFailed, fmt.Errorf("given up: %w", err))
		}
	}()
}

// resave tries until the store answers, limit has passed or ctx ends. timeout is for each try.
func (e *execution) resave(ctx context.Context, result []byte, limit, timeout time.Duration) error {
	end := time.Now().Add(limit)
	for wait := firstResave; ; wait = min(2*wait, slowestResave) {
		clock.Sleep(ctx, wait)
		if err := e.write(result, timeout); answered(err) || time.Now().After(end) || ctx.Err() != nil {
			return err
		}
	}
}

// confirm returns nil if a duplicate may be given the result that e is still trying to save. Once the lease has run
// out, that takes the store's word. The duplicate saves the result rather than claim the key, which would run the
// handler again.
func (e *execution) confirm(result []byte) error {
	if e == nil || e.renewal.running() {
		return nil
	}
	if err := e.write(result, firstSaveTimeout); !errors.Is(err, ErrFinished) {
		return err
	}
	return nil
}

func (c *keyedRequest) write(result []byte, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(c.ctx), timeout)
	defer cancel()
	if result == nil {
		return c.store.Release(ctx, c.claim)
	}
	return c.store.Finish(ctx, c.claim, result)
}

// answered reports whether the store has had its say, so that asking again would change nothing.
func answered(err error) bool {
	return err == nil || errors.Is(err, ErrFinished) || errors.Is(err, ErrLeaseLost)
}
