package debugpage

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
)

func flood(f *fed, prefix string, n int, record func(string) policy.Record) {
	for i := range n {
		f.calls(1, record(fmt.Sprint("/", prefix, "/", i)))
	}
}

func quickSuccess(method string) policy.Record { return success(method, time.Millisecond) }

func TestJunkEvictsOnlyJunk(t *testing.T) {
	f := add(t, New(), "ledger")
	f.calls(1, quickSuccess(post))
	flood(f, "early", 1000, junk)
	f.calls(1, quickSuccess("/bank.Ledger/New"))
	flood(f, "late", 1000, junk)

	assert.Len(t, f.report().Methods, maxMethods)
	assert.Equal(t, counts{Calls: 1}, f.method(t, post).Counts)
	assert.Equal(t, counts{Calls: 1}, f.method(t, "/bank.Ledger/New").Counts)
	assert.Equal(t, counts{Calls: 1, OtherErrors: 1}, f.method(t, "/late/999").Counts)
	assert.Equal(t, counts{Calls: 2002, OtherErrors: 2000}, f.report().Counts)
	assert.Contains(t, get(t, f.page, "/"), "keeps 200 methods for a dependency, and has evicted 1,802")
}

func TestJunkThatSucceedsLeavesRoomForAMethodThatOnlyFails(t *testing.T) {
	f := add(t, New(), "ledger")
	flood(f, "accepted", 1000, quickSuccess)
	for i := range 10 {
		f.calls(1, failure(post, 0))
		flood(f, fmt.Sprint("junk", i), 20, junk)
	}
	assert.Equal(t, counts{Calls: 10, Failures: 10}, f.method(t, post).Counts)
}

func TestAStaleNameLosesItsProtection(t *testing.T) {
	names, now := newTable[int](4), time.Now()
	names.use("gone", now).proven = true
	for i := range 4 {
		names.use(fmt.Sprint(i), now.Add(staleAfter))
	}
	assert.NotContains(t, names.rows, "gone")
}

func TestNewReplicasReplaceThoseThatHaveGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, r := add(t, New(), "ledger"), quickSuccess(post)
		for i := range 3 * maxReplicas {
			r.Peer = fmt.Sprint("old-", i)
			f.calls(1, r)
			f.OnReplica(t.Context(), policy.ReplicaChange{Peer: r.Peer, SetAside: true})
		}
		assert.Len(t, f.report().Replicas, maxReplicas)
		assert.Contains(t, get(t, f.page, "/"), "keeps 100 replicas for a dependency, and has evicted 200")

		time.Sleep(5 * time.Minute)
		assert.Empty(t, f.report().Attention)
		time.Sleep(staleAfter)
		f.calls(1, failure(post, 0))
		want := replicaReport{Peer: peer, LastSeenAt: time.Now().UTC(), Recent: recentAttempts{Attempts: 1, Failures: 1}}
		assert.Equal(t, []replicaReport{want}, f.report().Replicas)
	})
}

func TestHugeNamesAreNotKeptAlive(t *testing.T) {
	f, padding := add(t, New(), "ledger"), strings.Repeat("x", 64<<10)
	before := rig.LiveHeap()
	for i := range 1000 {
		name := fmt.Sprint("/", i, padding)
		r := quickSuccess(name)
		r.Peer = name
		f.calls(1, r)
		f.observed(name, policy.ChangeRetry)
		f.OnSecondLayer(t.Context(), policy.SecondLayer{Name: name, Method: name, Advice: name})
	}
	assert.Less(t, rig.LiveHeap()-before, int64(1500<<10))
	assert.Len(t, f.report().OtherLayers, maxLayers)
	runtime.KeepAlive(padding)
}

func TestRecordingAKnownMethodAllocatesNothing(t *testing.T) {
	f, r := add(t, New(), "ledger"), quickSuccess(post)
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		f.calls(1, r)
		f.observed(post, policy.ChangeRetry)
	}))
}

// Each operation is one call: its attempt and its end.
func BenchmarkRecording(b *testing.B) {
	b.Run("usual", func(b *testing.B) {
		f, r := add(b, New(), "ledger"), quickSuccess(post)
		b.ReportAllocs()
		for b.Loop() {
			f.calls(1, r)
		}
	})
	b.Run("parallel", func(b *testing.B) {
		f, r := add(b, New(), "ledger"), quickSuccess(post)
		b.ReportAllocs()
		b.RunParallel(func(pb *testing.PB) {
			for pb.Next() {
				f.calls(1, r)
			}
		})
	})
	b.Run("junk", func(b *testing.B) {
		f := add(b, New(), "ledger")
		b.ReportAllocs()
		flood(f, "junk", b.N, junk)
	})
}
