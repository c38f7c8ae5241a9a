package policyfile

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"regexp"
	"runtime"
	"time"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/policy"
)

// An Updater takes a new policy: an *interceptor.Client, an *httpretry.Transport or a [*policy.Retrier].
type Updater interface {
	Update(policy.Policy) error
}

// A WatchOption configures [Watch].
type WatchOption interface{ apply(*watcher) }

type watchOption func(*watcher)

func (o watchOption) apply(w *watcher) { o(w) }

// WithInterval sets how often the file is read. It must be positive; the default is one second.
func WithInterval(d time.Duration) WatchOption {
	return watchOption(func(w *watcher) { w.interval = d })
}

// WithLogger logs each reload to logger: at Info if it took effect, and at Error if not.
// The default, and nil, is whatever slog.Default returns at the time.
func WithLogger(logger *slog.Logger) WatchOption {
	return watchOption(func(w *watcher) { w.logger = logger })
}

// WithObserver adds a function that hears of each reload: nil if it took effect, and else why not.
// It runs on the watcher's goroutine, so it must not call stop.
func WithObserver(observe func(err error)) WatchOption {
	return watchOption(func(w *watcher) { w.observers = append(w.observers, observe) })
}

// Watch gives target the dependency's policy from the file at path, now and whenever the file changes.
// If the first time fails, it returns the error and watches nothing. Otherwise call stop when done:
// it returns once the watcher has ended, and may be called again.
//
// The file is read by its path at each interval, so a rename or a Kubernetes ConfigMap's swap of
// symbolic links is seen like any write. A new version counts once two readings in a row agree.
// One that is missing or wrong is reported once, and the last good policy stays in force.
//
// The first half of a YAML file can be a valid file. So a version that is written in place is also refused
// unless it ends as the one in force does: with a line break, or with YAML's end marker, a line of "...".
// Only that marker, JSON or an atomic rename guards against a writer that stalls between two lines.
func Watch(path, dependency string, target Updater, opts ...WatchOption) (stop func(), err error) {
	w := &watcher{path: path, dependency: dependency, target: target, interval: time.Second}
	if err := w.configure(opts); err != nil {
		return nil, err
	}
	first := w.read(reading{})
	if err := w.load(first); err != nil {
		w.hold(nil)
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer w.hold(nil)
		w.follow(ctx, first)
	}()
	return func() { cancel(); <-done }, nil
}

type watcher struct {
	path, dependency string
	target           Updater
	interval         time.Duration
	logger           *slog.Logger
	observers        []func(error)

	inForce []byte
	// held is the file of the last reading.
	held *os.File
}

func (w *watcher) configure(opts []WatchOption) error {
	for _, o := range opts {
		if o == nil {
			return errors.New("a WatchOption is nil")
		}
		o.apply(w)
	}
	for _, observe := range w.observers {
		if observe == nil {
			return errors.New("WithObserver needs a function, not nil")
		}
	}
	if w.target == nil {
		return errors.New("the Updater is nil")
	}
	if w.interval <= 0 {
		return fmt.Errorf("WithInterval needs a positive duration, not %v", w.interval)
	}
	return nil
}

// A reading is compared by content, since a swapped file can keep its size and its time.
type reading struct {
	data []byte
	err  error
	// file says which file the path led to. It is nil if there was none.
	file fs.FileInfo
	// whole says that the file has had this content ever since it took the place of another, as by a rename.
	whole bool
}

func (w *watcher) read(previous reading) reading {
	f, err := os.Open(w.path)
	defer w.hold(f)
	if err != nil {
		return reading{err: err}
	}
	var r reading
	if r.file, r.err = f.Stat(); r.err == nil {
		r.data, r.err = document.Read(f)
	}
	r.whole = !os.SameFile(r.file, previous.file) || previous.whole && r.equal(previous)
	return r
}

// hold closes the file that is held, and keeps f open in its place, so that no new file can get its number and pass
// for it. Windows does not reuse those numbers so soon, and could not rename over a file that is open.
func (w *watcher) hold(f *os.File) {
	_ = w.held.Close() // It was only read, and may be nil.
	if w.held = f; runtime.GOOS == "windows" {
		_ = f.Close()
	}
}

func (r reading) equal(other reading) bool {
	return bytes.Equal(r.data, other.data) && fmt.Sprint(r.err) == fmt.Sprint(other.err)
}

func (w *watcher) follow(ctx context.Context, handled reading) {
	// Not a ticker: one that fell behind would give two readings with no time between them.
	for previous := handled; ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(w.interval):
		}
		now := w.read(previous)
		// What was refused as half-written counts anew if it arrives whole.
		isNew := !now.equal(handled) || now.whole && !handled.whole && !bytes.Equal(now.data, w.inForce)
		if now.equal(previous) && isNew {
			handled = now
			w.report(w.load(now))
		}
		previous = now
	}
}

func (w *watcher) load(r reading) error {
	if r.err != nil {
		return r.err
	}
	file, err := Parse(w.path, r.data)
	if err != nil {
		return err
	}
	if lost := lostEnding(w.inForce, r.data); lost != "" && !r.whole {
		return &Error{File: w.path, Message: "the file looks half-written; if it is whole, end it with " + lost + " as before, or put it in place by a rename"}
	}
	set, err := file.Dependency(w.dependency)
	if err != nil {
		return err
	}
	if err := w.target.Update(set); err != nil {
		return fmt.Errorf("%s: %w", document.Printable(w.path), err)
	}
	w.inForce = r.data
	return nil
}

// endMarker matches a line of "..." that only comments follow.
var endMarker = regexp.MustCompile(`\n\.\.\.(\s+#.*)*\s*$`)

// lostEnding names the ending that before has and after lacks, if any.
func lostEnding(before, after []byte) string {
	// Without their zero bytes, the endings in UTF-16 are those in UTF-8.
	before, after = bytes.ReplaceAll(before, []byte{0}, nil), bytes.ReplaceAll(after, []byte{0}, nil)
	// A closing brace ends JSON, or at least a whole value.
	closed := func(data []byte) bool {
		data = bytes.TrimRight(data, " \t")
		return bytes.HasSuffix(data, []byte("\n")) || bytes.HasSuffix(data, []byte("}"))
	}
	switch {
	case endMarker.Match(after):
		return ""
	case endMarker.Match(before):
		return `a line of "..."`
	case bytes.HasSuffix(before, []byte("\n")) && !closed(after):
		return "a line break"
	default:
		return ""
	}
}

func (w *watcher) report(err error) {
	logger := cmp.Or(w.logger, slog.Default()).With("file", w.path, "dependency", w.dependency)
	if err != nil {
		logger.Error("retry policy not reloaded; the last good one stays in force", "error", err)
	} else {
		logger.Info("retry policy reloaded")
	}
	for _, observe := range w.observers {
		observe(err)
	}
}
