package watch_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/config/watch"
)

// The tests of policyfile.Watch cover renames and half-written files. These cover the contract of the two callbacks.

func TestFollowAppliesEachVersionAndReportsTheLaterOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const first, refused, last = "version: 1\nobserve: true\n", "version: 2\n", "version: 1\nobserve: false\n"
		path, refusal := filepath.Join(t.TempDir(), "retry.yaml"), errors.New("refused")
		require.NoError(t, os.WriteFile(path, []byte(first), 0o600))
		var (
			applied  []string
			reported []error
		)
		stop, err := watch.Follow(path, time.Second, func(data []byte) error {
			if applied = append(applied, string(data)); string(data) == refused {
				return refusal
			}
			return nil
		}, func(err error) { reported = append(reported, err) })
		require.NoError(t, err)

		for _, text := range []string{refused, last} {
			require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
			time.Sleep(time.Minute)
		}
		stop()
		stop()
		assert.Equal(t, []string{first, refused, last}, applied)
		assert.Equal(t, []error{refusal, nil}, reported)
	})
}

func TestFollowWatchesNothingAfterAFailedStart(t *testing.T) {
	// The bubble would fail the test if a watcher were left running.
	synctest.Test(t, func(t *testing.T) {
		path, refusal := filepath.Join(t.TempDir(), "retry.yaml"), errors.New("refused")
		start := func(interval time.Duration) error {
			_, err := watch.Follow(path, interval, func([]byte) error { return refusal }, func(err error) { t.Errorf("reported %v", err) })
			return err
		}
		assert.ErrorIs(t, start(time.Second), fs.ErrNotExist)
		require.NoError(t, os.WriteFile(path, nil, 0o600))
		assert.ErrorIs(t, start(time.Second), refusal)
		assert.ErrorContains(t, start(0), "must be positive")
	})
}
