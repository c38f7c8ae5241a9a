package debugpage

import (
	"math"
	"math/bits"
	"time"
)

// windowMinutes is how many minutes count as recent. The present one is among them, so a window covers between four
// and five minutes.
const windowMinutes = 5

// A minute numbers the minutes since a dependency was registered.
type minute int64

// A window holds one value for each recent minute. The zero value is empty.
type window[V any] [windowMinutes]struct {
	minute minute
	value  V
}

// at returns the value for the present minute, which takes the place of the one that has just become too old.
func (w *window[V]) at(now minute) *V {
	slot := &w[now%windowMinutes]
	if slot.minute != now {
		var empty V
		slot.minute, slot.value = now, empty
	}
	return &slot.value
}

// each calls f with the value of every minute that is still recent.
func (w *window[V]) each(now minute, f func(*V)) {
	for i := range w {
		if w[i].minute > now-windowMinutes {
			f(&w[i].value)
		}
	}
}

// Each doubling of the latency is split into 8 buckets, so a percentile is at most 12.5% too high.
// The buckets run from 1 µs to 2^32 µs, which is 71 minutes.
const (
	splitBits = 3
	split     = 1 << splitBits
	buckets   = (32 - splitBits + 1) * split
)

// A histogram holds the durations of attempts. The zero value is empty.
type histogram struct {
	counts             [buckets]uint32
	attempts, timeouts uint64
	longest            time.Duration
	// cutOff is the duration of the shortest attempt that timed out. Nobody knows how long that attempt would have
	// taken, so every percentile from there upwards is only a lower bound.
	cutOff time.Duration
}

func (h *histogram) add(d time.Duration, timedOut bool) {
	d = max(d, 0)
	h.counts[bucketOf(d)]++
	h.attempts++
	h.longest = max(h.longest, d)
	if timedOut {
		h.addTimeouts(1, d)
	}
}

func (h *histogram) addTimeouts(n uint64, shortest time.Duration) {
	if n > 0 && (h.timeouts == 0 || shortest < h.cutOff) {
		h.cutOff = shortest
	}
	h.timeouts += n
}

func (h *histogram) merge(other *histogram) {
	for i, n := range &other.counts {
		h.counts[i] += n
	}
	h.attempts += other.attempts
	h.longest = max(h.longest, other.longest)
	h.addTimeouts(other.timeouts, other.cutOff)
}

// percentile returns a duration that at least p percent of the attempts did not exceed.
func (h *histogram) percentile(p uint64) time.Duration {
	rank, seen := (h.attempts*p+99)/100, uint64(0)
	// The last bucket is left out because it has no upper end.
	for i, n := range h.counts[:buckets-1] {
		if seen += uint64(n); seen >= rank {
			return min(bucketEnd(i), h.longest)
		}
	}
	return h.longest
}

// bucketOf reads a duration as a floating-point number, whose exponent and first bits together number its bucket.
func bucketOf(d time.Duration) int {
	micros := uint32(min(d.Microseconds(), math.MaxUint32))
	shift := max(bits.Len32(micros)-splitBits-1, 0)
	return shift*split + int(micros>>shift)
}

// bucketEnd returns the shortest duration that is too long for bucket i.
func bucketEnd(i int) time.Duration {
	shift := max(i/split-1, 0)
	return time.Duration(i-shift*split+1) << shift * time.Microsecond
}
