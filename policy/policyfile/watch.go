package policyfile

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/retrybudget/retrybudget/internal/config/document"
	"github.com/retrybudget/retrybudget/internal/config/fileformat"
	"github.com/retrybudget/retrybudget/internal/config/watch"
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

// WithLogger logs each reload to logger: at Info if it took effect, and at Error if not. The first has
// the attribute "changes", such as "ledger: retriesOff false -> true", or "none" if the dependency is as it was.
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
// The first half of a YAML file can be a valid file. So a version that is written in place and has lost its last
// line break is applied only once it has stayed the same for three seconds. If the version in force ends with
// YAML's end marker, a line of "...", one that is written in place without it is refused.
// Only that marker, JSON or an atomic rename guards against a writer that stalls between two lines.
func Watch(path, dependency string, target Updater, opts ...WatchOption) (stop func(), err error) {
	w := &watcher{path: path, dependency: dependency, target: target, interval: time.Second}
	if err := w.configure(opts); err != nil {
		return nil, err
	}
	return watch.Follow(path, w.interval, w.load, w.report)
}

type watcher struct {
	path, dependency string
	target           Updater
	interval         time.Duration
	logger           *slog.Logger
	observers        []func(error)

	inForce *fileformat.Dependency
	// changes says how inForce differs from the version before it.
	changes []string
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

func (w *watcher) load(data []byte) error {
	file, err := Parse(w.path, data)
	if err != nil {
		return err
	}
	d, err := file.dependency(w.dependency)
	if err != nil {
		return err
	}
	if err := w.target.Update(d.Set); err != nil {
		return fmt.Errorf("%s: %w", document.Printable(w.path), err)
	}
	w.changes = fileformat.DependencyChanges(w.inForce, d)
	w.inForce = d
	return nil
}

func (w *watcher) report(err error) {
	if errors.Is(err, watch.ErrHalfWritten) {
		err = &Error{File: w.path, Message: watch.ErrHalfWritten.Error()}
	}
	logger := cmp.Or(w.logger, slog.Default()).With("file", w.path, "dependency", w.dependency)
	watch.Log(logger, w.changes, err)
	for _, observe := range w.observers {
		observe(err)
	}
}
