package idempotency_test

import (
	"encoding/binary"
	"fmt"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/idempotency/storetest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
)

func TestMemoryStoreContract(t *testing.T) { storetest.Run(t, idempotency.NewMemoryStore()) }

// A filler writes numbered records, each of which counts as about recordSize.
type filler struct {
	idempotency.Store
	tb      testing.TB
	written uint64
	evicted int
}

const recordSize = 170 + 96

var result = make([]byte, 96)

func newFiller(tb testing.TB, bytes int64) *filler {
	store, err := idempotency.NewLimitedMemoryStore(idempotency.MemoryLimit{Bytes: bytes})
	require.NoError(tb, err)
	return &filler{Store: store, tb: tb}
}

func numbered(n uint64) idempotency.Claim {
	c := idempotency.Claim{Lease: time.Hour, Retention: time.Hour}
	binary.BigEndian.PutUint64(c.ID[:], n)
	return c
}

func (f *filler) write(records int) {
	for range records {
		f.written++
		c := numbered(f.written)
		entry, err := f.Claim(f.tb.Context(), c)
		if err != nil || !entry.Granted || f.Finish(f.tb.Context(), c, result) != nil {
			f.tb.Fatalf("record %d was not written: %v", f.written, err)
		}
		f.evicted += entry.Evicted
	}
}

func TestMemoryStoreStaysInItsBound(t *testing.T) {
	for _, capacity := range []int{4000, 9000} {
		before := rig.LiveHeap()
		f := newFiller(t, int64(capacity*recordSize))
		f.write(10 * capacity)
		assert.LessOrEqual(t, rig.LiveHeap()-before, int64(capacity*recordSize))
		assert.InEpsilon(t, 9*capacity, f.evicted, 0.005)

		for n := uint64(f.evicted) + 2; n <= f.written; n++ {
			entry, err := f.Claim(t.Context(), numbered(n))
			require.NoError(t, err)
			require.Equal(t, result, entry.Result, "record %d is among the newest", n)
		}
	}
}

func TestMemoryStoreEvictsNoRunningCall(t *testing.T) {
	f := newFiller(t, 1024)
	for n := range uint64(7) {
		_, err := f.Claim(t.Context(), numbered(n))
		assert.Equal(t, n == 6, status.Code(err) == codes.ResourceExhausted)
	}
	for n := range uint64(6) {
		assert.NoError(t, f.Finish(t.Context(), numbered(n), result))
	}
}

func TestMemoryStoreFreesWhatExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, before := newFiller(t, 1<<30), rig.LiveHeap()
		f.write(20_000)
		full := rig.LiveHeap() - before
		time.Sleep(time.Hour)
		f.write(5_000)
		assert.Less(t, rig.LiveHeap()-before, full*2/3)
		assert.Zero(t, f.evicted)
	})
}

// BenchmarkMemoryStore writes one record to a store of the default size that has taken so many times its capacity.
func BenchmarkMemoryStore(b *testing.B) {
	const bound, capacity = 256 << 20, 256 << 20 / recordSize
	for _, times := range []int{1, 10} {
		b.Run(fmt.Sprintf("after=%dx", times), func(b *testing.B) {
			before := rig.LiveHeap()
			f := newFiller(b, bound)
			f.write(times * capacity)
			for b.Loop() {
				f.write(1)
			}
			b.ReportMetric(float64(rig.LiveHeap()-before)/(1<<20), "live-MiB")
			runtime.KeepAlive(f)
		})
	}
}
