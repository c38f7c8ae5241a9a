package integration_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// This test reads the size of the whole heap, so it must not run in parallel with others.
func TestAWatchKeepsNothingOfItsBrokenStreams(t *testing.T) {
	const warmUp, breaks, mostBytesPerBreak = 200, 1000, 500
	for way := range followers {
		bubble(t, way, func(t *testing.T) {
			var before, after atomic.Int64
			w := startWatcher(t, web(longLived), func(req *testsvc.WatchRequest, s watchServer) error {
				switch req.GetAfter() {
				case warmUp:
					before.Store(rig.LiveHeap())
				case warmUp + breaks:
					after.Store(rig.LiveHeap())
				}
				return feed(1, 2*time.Second)(req, s)
			})
			w.followAll(t, way, 1, warmUp+breaks+1)
			assert.Positive(t, after.Load())
			assert.Less(t, (after.Load()-before.Load())/breaks, int64(mostBytesPerBreak))
		})
	}
}
