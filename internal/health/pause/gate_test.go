package pause

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const ms = time.Millisecond

// A rig is a Gate with a clock that the test moves.
type rig struct {
	Gate
	now     time.Time
	waiting []*Ticket
}

func newRig() *rig { return &rig{now: time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)} }

func (r *rig) fail(t *Ticket, f Failure) {
	f.Err, f.Began = errors.New("down"), r.now
	r.Failed(t, f, r.now, func(time.Time) OnBack { return func(context.Context, time.Time) {} })
}

// failFiveTimes fails attempts of calls that took the mark, the given time apart.
func (r *rig) failFiveTimes(f Failure, apart time.Duration) {
	for range 5 {
		r.now = r.now.Add(apart)
		r.fail(nil, f)
	}
}

func down(t *testing.T) *rig {
	r := newRig()
	r.failFiveTimes(Failure{}, 250*ms)
	require.True(t, r.Closed())
	return r
}

func (r *rig) join(n int, rank Rank) {
	for range n {
		t := r.Join(Terms{Rank: rank, Spacing: 100 * ms, Timeout: time.Minute}, r.now)
		t.Ask(Patient, func() {}, r.now)
		r.waiting = append(r.waiting, t)
	}
}

// after moves the clock, and returns the calls that are then let go. They all ask twice, since one call's asking can
// let go another that has asked already.
func (r *rig) after(d time.Duration) (gone []*Ticket) {
	r.now = r.now.Add(d)
	for range 2 {
		var still []*Ticket
		for _, t := range r.waiting {
			if t.Ask(Patient, func() {}, r.now).Go {
				gone = append(gone, t)
			} else {
				still = append(still, t)
			}
		}
		r.waiting = still
	}
	return gone
}

func TestWhichFailuresCloseTheGate(t *testing.T) {
	for name, c := range map[string]struct {
		failure     Failure
		apart       time.Duration
		afterAnswer bool
		want        bool
	}{
		"five over a second close it":                          {Failure{}, 250 * ms, false, true},
		"five within a second do not":                          {Failure{}, 200 * ms, false, false},
		"five of calls older than the last answer do not":      {Failure{}, 250 * ms, true, false},
		"five of calls newer than the last answer close it":    {Failure{CallBegan: 1}, 250 * ms, true, true},
		"five that are all made for retries from above do not": {Failure{ForRetry: true}, 250 * ms, false, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig()
			if c.afterAnswer {
				r.Answered(nil)
			}
			r.failFiveTimes(c.failure, c.apart)
			assert.Equal(t, c.want, r.Closed())
		})
	}
}

func TestProbesGoOneAtATimeAndTheLowestRankFirst(t *testing.T) {
	r := down(t)
	r.join(1, FirstAttempt)
	r.join(3, LastChance)
	assert.Empty(t, r.after(99*ms))
	probes := r.after(ms)
	require.Len(t, probes, 1)
	assert.Equal(t, FirstAttempt, probes[0].terms.Rank)
	assert.Empty(t, r.after(time.Second), "the first has not reported")
	r.fail(probes[0], Failure{})
	assert.Len(t, r.after(0), 1)
}

func TestTheReleaseGrowsWithEachAnswerAndWithTime(t *testing.T) {
	r := down(t)
	r.join(100, FirstAttempt)
	assert.NotNil(t, r.Answered(r.after(100 * ms)[0]), "the return is reported")
	released := r.after(0)
	require.Len(t, released, 2)
	r.Answered(released[0])
	assert.Len(t, r.after(0), 2)
	for _, want := range []int{3, 6, 12} {
		assert.Empty(t, r.after(doubleEvery-ms))
		assert.Len(t, r.after(ms), want)
	}
}

func TestAnOutageIsForgottenAfterAMinuteWithNoCall(t *testing.T) {
	r := down(t)
	assert.Nil(t, r.Join(Terms{}, r.now.Add(forgetAfter)))
	assert.False(t, r.Closed())
}
