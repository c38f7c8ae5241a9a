package allowance

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var start = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// drain takes tokens until the share is empty, and returns how many there were.
func drain(b *Bucket, share Share, now time.Time) (taken int) {
	for b.Take(now, share) {
		taken++
	}
	return taken
}

func TestTheLowerHalfIsKeptForRetriesThatMayUseTheWholeBucket(t *testing.T) {
	b := New(Settings{})
	assert.Equal(t, 25, drain(b, UpperHalf, start))
	assert.False(t, b.TakeSpare(start))
	assert.Equal(t, 25, drain(b, Whole, start))
}

func TestWhatEarnsAToken(t *testing.T) {
	for name, c := range map[string]struct {
		successes int
		refund    bool
		later     time.Duration
		want      int
	}{
		"eleven successes earn two":            {11, false, 0, 2},
		"a retry that succeeds gets its own":   {1, true, 0, 1},
		"25 seconds earn two":                  {0, false, 25 * time.Second, 2},
		"nothing fills it beyond its size":     {1000, true, time.Hour, 50},
		"a clock that goes back earns nothing": {0, false, -time.Hour, 0},
	} {
		t.Run(name, func(t *testing.T) {
			b := New(Settings{})
			drain(b, Whole, start)
			for range c.successes {
				b.Succeeded(c.refund)
			}
			assert.Equal(t, c.want, drain(b, Whole, start.Add(c.later)))
		})
	}
}

func TestASecondOfRefusalsIsAnOutageUntilTheyStopForASecond(t *testing.T) {
	b := New(Settings{})
	drain(b, Whole, start)
	assert.False(t, b.Take(start.Add(600*time.Millisecond), Whole))
	assert.False(t, b.InOutage(start.Add(900*time.Millisecond), Whole))
	assert.True(t, b.InOutage(start.Add(time.Second), Whole))
	assert.False(t, b.InOutage(start.Add(2*time.Second), Whole))
}

func TestFiveStuckCallsWithNoSuccessBetweenThemEmptyTheBucket(t *testing.T) {
	b := New(Settings{})
	stuck := func(calls int) {
		for range calls {
			require.True(t, b.Take(start, Whole))
			b.Stuck(start)
		}
	}
	stuck(4)
	b.Succeeded(false)
	stuck(4)
	assert.Greater(t, b.Level(start), 0.8)
	stuck(1)
	assert.Zero(t, b.Level(start))
}

func TestTuningKeepsTheBucketAsFullAsItWas(t *testing.T) {
	b := New(Settings{})
	drain(b, UpperHalf, start)
	b.Tune(Settings{Tokens: 10})
	assert.Equal(t, 5, drain(b, Whole, start))
}

func TestARetryWaitsForATokenOnlyWhileOneMayComeBack(t *testing.T) {
	for name, succeeds := range map[string]bool{"it gets the token of a retry that succeeds": true, "it is refused when that retry fails": false} {
		t.Run(name, func(t *testing.T) {
			b := New(Settings{Tokens: 2})
			holder, waiter, woken := b.Claim(UpperHalf, true), b.Claim(UpperHalf, true), false
			wake := func() { woken = true }
			require.Equal(t, Granted, holder.Ask(start, true, nil))
			require.Equal(t, Wait, waiter.Ask(start, true, wake))

			want := Denied
			if succeeds {
				b.Succeeded(true)
				want = Granted
			}
			holder.Close()
			assert.True(t, woken)
			assert.Equal(t, want, waiter.Ask(start, true, wake))
		})
	}
}

func TestRefusalsAndFailuresPayFromSeparateBuckets(t *testing.T) {
	p := NewPair(Settings{})
	assert.Equal(t, 50, drain(p.After(true), Whole, start))
	assert.Zero(t, p.Level(start))
	assert.Equal(t, 50, drain(p.After(false), Whole, start))
	for range 51 {
		p.Succeeded(nil)
	}
	assert.Equal(t, 4, drain(p.After(true), Whole, start))
	assert.Equal(t, 10, drain(p.After(false), Whole, start))
}
