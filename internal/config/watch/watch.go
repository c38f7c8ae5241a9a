// Package watch follows a policy file as it changes, and keeps a version that is half-written from taking effect.
package watch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/internal/config/fileformat"
)

// settleTime is how long a version that stops inside a line must stay the same. Some editors save a file that way,
// but so does a writer that has stalled, where "timeoutMs: 12" may be the start of "timeoutMs: 1200".
const settleTime = 3 * time.Second

// ErrHalfWritten refuses a version that was written in place, and lacks the end marker of the one in force.
var ErrHalfWritten = errors.New(`the file looks half-written; if it is whole, end it with a line of "..." as before, or put it in place by a rename`)

// Follow gives apply the content of the policy file at path, now and whenever it changes. If the first reading or
// the first call of apply fails, Follow returns that error and watches nothing. Otherwise call stop when done:
// it returns once the watcher has ended, and may be called again.
//
// The file is read at each interval, and a new version counts once two readings in a row agree. report then hears
// the result, once: nil, or the error from reading, from apply, or one that wraps [ErrHalfWritten]. After the first
// call, both functions run on the watcher's goroutine, so they must not call stop. apply must not change data,
// and must refuse a file that has an error.
func Follow(path string, interval time.Duration, apply func(data []byte) error, report func(error)) (stop func(), err error) {
	if interval <= 0 {
		return nil, fmt.Errorf("the interval between readings must be positive, not %v", interval)
	}
	f := &follower{reader: reader{path: path}, interval: interval, apply: apply, report: report}
	first := f.read(reading{})
	if err := f.load(first); err != nil {
		f.hold(nil)
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer f.hold(nil)
		f.follow(ctx, first)
	}()
	return func() { cancel(); <-done }, nil
}

type follower struct {
	reader
	interval time.Duration
	apply    func([]byte) error
	report   func(error)

	inForce []byte
	// expectsBreak says that some version which took effect ended with a line break. It stays set, so that one save
	// by an editor that leaves the break out does not end the caution for all later versions.
	expectsBreak bool
}

func (f *follower) follow(ctx context.Context, handled reading) {
	var due time.Time // when the version of the last reading may be loaded
	// Not a ticker: one that fell behind would give two readings with no time between them.
	for previous := handled; ; {
		wait := f.interval
		if left := time.Until(due); left > 0 {
			wait = min(wait, left)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
		now := f.read(previous)
		// What was refused as half-written counts anew if it arrives whole.
		isNew := !now.equal(handled) || now.whole && !handled.whole && !bytes.Equal(now.data, f.inForce)
		switch {
		case !now.equal(previous):
			if due = (time.Time{}); isNew && f.mustSettle(now) {
				due = time.Now().Add(settleTime)
			}
		case isNew && (now.whole || !time.Now().Before(due)):
			handled = now
			f.report(f.load(now))
		}
		previous = now
	}
}

// mustSettle reports whether r is valid, but stops inside a line, so that its writer may not have finished.
func (f *follower) mustSettle(r reading) bool {
	return f.expectsBreak && !r.whole && !closed(r.data) && !hasEndMarker(f.inForce) && valid(r.data)
}

func (f *follower) load(r reading) error {
	if r.err != nil {
		return r.err
	}
	if !r.whole && hasEndMarker(f.inForce) && !hasEndMarker(r.data) && valid(r.data) {
		return fmt.Errorf("%s: %w", document.Printable(f.path), ErrHalfWritten)
	}
	if err := f.apply(r.data); err != nil {
		return err
	}
	f.inForce, f.expectsBreak = r.data, f.expectsBreak || endsWithBreak(r.data)
	return nil
}

// valid reports whether data is a policy file with no error. Only such a version needs a guard. Any other goes
// straight to apply, whose error tells the user more.
func valid(data []byte) bool { return fileformat.Parse(data, new(document.Report)) != nil }
