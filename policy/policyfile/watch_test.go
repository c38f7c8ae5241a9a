package policyfile_test

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/policy/policyfile"
)

func timeoutOf(n int) string { return fmt.Sprintf("%s    timeoutMs: %d\n", entry, n) }

// A watched is a Retrier that follows a file on the bubble's clock.
type watched struct {
	t       *testing.T
	path    string
	retrier *policy.Retrier
	stop    func()

	mu      sync.Mutex
	reloads []error
}

func watch(t *testing.T, text string, opts ...policyfile.WatchOption) *watched {
	t.Helper()
	w := &watched{t: t, path: filepath.Join(t.TempDir(), "retry.yaml")}
	w.write(text)
	w.start(opts...)
	return w
}

func (w *watched) start(opts ...policyfile.WatchOption) {
	var err error
	w.retrier, err = policy.NewRetrier(policy.WebRequest())
	require.NoError(w.t, err)
	w.stop, err = policyfile.Watch(w.path, "ledger", w.retrier, append(opts, policyfile.WithObserver(func(err error) {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.reloads = append(w.reloads, err)
	}))...)
	require.NoError(w.t, err)
	w.t.Cleanup(w.stop)
}

func (w *watched) write(text string) { require.NoError(w.t, os.WriteFile(w.path, []byte(text), 0o600)) }

func (w *watched) timeout() int {
	return int(w.retrier.Budget(w.t.Context(), "/a.B/C").AttemptTimeout / ms)
}

// after returns the reloads of the next d.
func (w *watched) after(d time.Duration) []error {
	time.Sleep(d)
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	reloads := w.reloads
	w.reloads = nil
	return reloads
}

// reload returns the one reload that a change must bring, however long it is left.
func (w *watched) reload() error {
	reloads := w.after(5 * time.Second)
	require.Len(w.t, reloads, 1)
	return reloads[0]
}

func TestWatchFollowsTheFile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watch(t, timeoutOf(700))
		assert.Equal(t, 700, w.timeout(), "the file is applied before Watch returns")
		assert.Empty(t, w.after(time.Minute))

		before, err := os.Stat(w.path)
		require.NoError(t, err)
		w.write(timeoutOf(800))
		require.NoError(t, os.Chtimes(w.path, before.ModTime(), before.ModTime()))
		assert.Equal(t, []error{nil}, w.after(2*time.Second))
		assert.Equal(t, 800, w.timeout(), "the size and the time are as they were")

		w.stop()
		w.write(timeoutOf(900))
		assert.Empty(t, w.after(time.Minute))
		assert.Equal(t, 800, w.timeout())
	})
}

func TestWatchFollowsAConfigMapSwap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		// The kubelet writes a new directory, renames a link to it over ..data, and removes the old one.
		publish := func(n int) {
			name := fmt.Sprint("..", n)
			require.NoError(t, os.Mkdir(filepath.Join(dir, name), 0o700))
			require.NoError(t, os.WriteFile(filepath.Join(dir, name, "retry.yaml"), []byte(timeoutOf(n)), 0o600))
			require.NoError(t, os.Symlink(name, filepath.Join(dir, "..data_tmp")))
			require.NoError(t, os.Rename(filepath.Join(dir, "..data_tmp"), filepath.Join(dir, "..data")))
			require.NoError(t, os.RemoveAll(filepath.Join(dir, fmt.Sprint("..", n-1))))
		}
		publish(700)
		w := &watched{t: t, path: filepath.Join(dir, "retry.yaml")}
		require.NoError(t, os.Symlink("..data/retry.yaml", w.path))
		w.start()
		for n := 701; n < 704; n++ {
			publish(n)
			require.NoError(t, w.reload())
			assert.Equal(t, n, w.timeout())
		}
	})
}

func TestBadFileIsReportedOnceAndChangesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		w := watch(t, timeoutOf(700), policyfile.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
		for text, says := range map[string]string{
			entry + "    timeoutMs: 3s\n": "retry.yaml:5: timeoutMs",
			"":                            "the file is empty",
			strings.Replace(entry, "ledger", "mailer", 1): `unknown dependency "ledger"`,
			entry + "    timeou":                          "not valid YAML or JSON",
		} {
			w.write(text)
			assert.ErrorContains(t, w.reload(), says)
		}
		require.NoError(t, os.Remove(w.path))
		assert.ErrorIs(t, w.reload(), fs.ErrNotExist)
		assert.Equal(t, 700, w.timeout())

		w.write(timeoutOf(700))
		assert.NoError(t, w.reload(), "going back to the good file is a recovery, and is reported")
		w.stop()
		assert.Equal(t, 5, strings.Count(log.String(), "level=ERROR"))
		assert.Equal(t, 1, strings.Count(log.String(), "level=INFO"))
	})
}

func TestAFileThatArrivesByRenameNeedsNoEnding(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, next := watch(t, timeoutOf(700)+"...\n"), strings.TrimSpace(timeoutOf(800))
		w.write(next)
		var refusal *policyfile.Error
		require.ErrorAs(t, w.reload(), &refusal)
		assert.Contains(t, refusal.Message, `half-written; if it is whole, end it with a line of "..."`)
		assert.Empty(t, w.after(time.Hour), "time does not make up for the marker")
		assert.Equal(t, 700, w.timeout())

		require.NoError(t, os.WriteFile(w.path+".new", []byte(next), 0o600))
		require.NoError(t, os.Rename(w.path+".new", w.path))
		require.Equal(t, []error{nil}, w.after(2*time.Second))
		assert.Equal(t, 800, w.timeout())
	})
}

func TestALastLineWithNoBreakIsAppliedOnceTheFileHasSettled(t *testing.T) {
	for _, interval := range []time.Duration{10 * ms, time.Second, 2 * time.Second, time.Minute} {
		synctest.Test(t, func(t *testing.T) {
			w := watch(t, timeoutOf(700), policyfile.WithInterval(interval))
			w.write(timeoutOf(700) + "    retriesOff: true")
			assert.Empty(t, w.after(interval+3*time.Second-ms), interval)
			assert.Equal(t, []error{nil}, w.after(ms), interval)
			assert.True(t, w.retrier.Budget(t.Context(), "/a.B/C").RetriesOff, interval)
			assert.Empty(t, w.after(5*time.Minute))
		})
	}
}

func TestAWriterThatStallsInsideALineIsAwaited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watch(t, timeoutOf(700), policyfile.WithInterval(100*ms))
		w.write(strings.TrimSpace(timeoutOf(600)))
		require.NoError(t, w.reload())

		// The version in force has no last line break now, and that must not have ended the wait for later ones.
		for _, part := range []int{1, 12, 120} {
			w.write(strings.TrimSpace(timeoutOf(part)))
			assert.Empty(t, w.after(2*time.Second))
		}
		w.write(timeoutOf(1200))
		assert.Equal(t, []error{nil}, w.after(200*ms))
		assert.Equal(t, 1200, w.timeout())
	})
}

func TestABrokenFileWithNoLastLineBreakIsReportedWithoutAWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watch(t, timeoutOf(700), policyfile.WithInterval(10*ms))
		w.write(entry + "    retriesOff: ture")
		reloads := w.after(20 * ms)
		require.Len(t, reloads, 1)
		assert.ErrorContains(t, reloads[0], "retriesOff must be true or false")
	})
}

func TestTheLogSaysWhatAReloadChanged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const mailer = "  - {dependency: mailer, callPath: web request}\n"
		var log bytes.Buffer
		w := watch(t, timeoutOf(700), policyfile.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
		for _, step := range []struct{ text, logged string }{
			{timeoutOf(800) + "    retriesOff: true\n" + mailer, `changes="ledger: retriesOff false -> true; ledger: timeoutMs 700 -> 800"`},
			{timeoutOf(800) + "    retriesOff: true\n", "changes=none"},
			{timeoutOf(0), "not reloaded"},
			{timeoutOf(800), `changes="ledger: retriesOff true -> false"`},
		} {
			log.Reset()
			w.write(step.text)
			assert.Len(t, w.after(5*time.Second), 1)
			assert.Contains(t, log.String(), step.logged)
		}
	})
}

func TestTwoRenamesBetweenReadings(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watch(t, timeoutOf(700))
		// A file system may give the second file the number that the first rename has freed.
		for _, n := range []int{800, 900} {
			require.NoError(t, os.WriteFile(w.path+".new", []byte(strings.TrimSpace(timeoutOf(n))), 0o600))
			require.NoError(t, os.Rename(w.path+".new", w.path))
		}
		require.NoError(t, w.reload())
		assert.Equal(t, 900, w.timeout())
	})
}

func TestEndingsAsPeopleSaveThem(t *testing.T) {
	wide := "\xFF\xFE" + strings.Join(strings.Split(timeoutOf(800), ""), "\x00") + "\x00"
	for next, before := range map[string]string{wide: "", timeoutOf(800) + "... # the end\n\n# of the file\n": "...\n"} {
		synctest.Test(t, func(t *testing.T) {
			w := watch(t, timeoutOf(700)+before)
			w.write(next)
			assert.NoError(t, w.reload())
		})
	}
}

func TestFileIsLeftAloneWhileItIsBeingWritten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watch(t, timeoutOf(700), policyfile.WithInterval(100*ms))
		var text string
		for line := range strings.Lines(timeoutOf(800) + job) {
			text += line
			w.write(text)
			assert.Empty(t, w.after(100*ms))
			assert.Equal(t, 700, w.timeout())
		}
		assert.NoError(t, w.reload())
		assert.Equal(t, 800, w.timeout())
	})
}

func TestNoPartOfAFileWithAnEndIsApplied(t *testing.T) {
	for name, format := range map[string]string{
		"end marker": entry + "    timeoutMs: %d\n    methods:\n      /a.B/C: {safety: unsafe}\n...",
		"JSON":       `{"version": 1, "budgets": [{"dependency": "ledger", "callPath": "web request", "timeoutMs": %d}]}`,
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w, next := watch(t, fmt.Sprintf(format+"\n", 700)), fmt.Sprintf(format, 800)
				for n := range len(next) {
					w.write(next[:n])
					require.Error(t, w.reload(), next[:n])
				}
				assert.Equal(t, 700, w.timeout())
				w.write(next)
				assert.NoError(t, w.reload())
				assert.Equal(t, 800, w.timeout())
			})
		})
	}
}

type refusing struct{ err error }

func (r refusing) Update(policy.Policy) error { return r.err }

func TestWatchFailsAtOnce(t *testing.T) {
	const path = "testdata/version1.yaml"
	failure := func(_ func(), err error) error { return err }
	refused := errors.New("refused")
	assert.ErrorIs(t, failure(policyfile.Watch(path, "ledger", refusing{refused})), refused)
	assert.ErrorIs(t, failure(policyfile.Watch("absent.yaml", "ledger", refusing{})), fs.ErrNotExist)
	assert.ErrorContains(t, failure(policyfile.Watch(path, "search", refusing{})), "unknown dependency")
	assert.ErrorContains(t, failure(policyfile.Watch(path, "ledger", nil)), "Updater is nil")
	assert.ErrorContains(t, failure(policyfile.Watch(path, "ledger", refusing{}, nil)), "WatchOption is nil")
	assert.ErrorContains(t, failure(policyfile.Watch(path, "ledger", refusing{}, policyfile.WithInterval(0))), "WithInterval")
	assert.ErrorContains(t, failure(policyfile.Watch(path, "ledger", refusing{}, policyfile.WithObserver(nil))), "WithObserver")
}
