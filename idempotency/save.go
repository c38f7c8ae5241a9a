package idempotency

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const (
	// The reply waits for the first try, and must still reach a caller that has seconds.
	firstSaveTimeout           = time.Second
	firstResave, slowestResave = 50 * time.Millisecond, time.Second
	resaveFor                  = time.Minute
	// A store that grants claims and takes no results must not fill the memory.
	maxUnsaved, resaveOverhead = 64 << 20, 16 << 10
)

// save finishes the record with result, or for nil releases it. It returns what the first try gave.
// If that did not reach the store, it goes on trying in the background.
func (e *execution) save(result []byte) error {
	if result == nil {
		e.renewal.stop()
	}
	err := e.write(result, firstSaveTimeout)
	if result == nil && errors.Is(err, ErrLeaseLost) && e.renewal.running() {
		// Nobody can have taken the key, so the store's client lost the answer and sent the release again.
		err = nil
	}
	// If the handler's transaction may have finished the record, only the store knows the result.
	if err == nil || !e.transacted.Load() && !errors.Is(err, ErrLeaseLost) {
		e.flight.result = result
	}
	if answered(err) {
		return err
	}

	e.note(OutcomeSaveFailed, err)
	cost := int64(len(result) + resaveOverhead)
	e.resaving = true
	unpin := func() {}
	if e.flight.result != nil {
		unpin = e.flights.pin(e.flight)
	}
	go func() {
		defer unpin()
		defer e.renewal.stop()
		defer e.unsaved.Add(-cost)
		if e.unsaved.Add(cost) > maxUnsaved {
			e.note(OutcomeSaveFailed, fmt.Errorf("given up, as too many saves are waiting: %w", err))
		} else if err := e.resave(result); err != nil {
			e.note(OutcomeSaveFailed, fmt.Errorf("given up: %w", err))
		}
	}()
	return err
}

func (e *execution) resave(result []byte) error {
	end := time.Now().Add(resaveFor)
	for wait := firstResave; ; wait = min(2*wait, slowestResave) {
		time.Sleep(wait)
		switch err := e.write(result, storeTimeout); {
		case err == nil, errors.Is(err, ErrFinished), result == nil && answered(err):
			return nil
		case answered(err), time.Now().After(end):
			return err
		}
	}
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
