package health

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

const ms, allowed = time.Millisecond, 500 * time.Millisecond

// A trace feeds a Strain attempts that follow one another.
type trace struct {
	*Strain
	now time.Time
}

// usually50ms returns a trace whose answers have so far taken 50 ms.
func usually50ms() *trace {
	s := NewStrain()
	tr := &trace{s, s.epoch}
	tr.attempts(20, Succeeded, 50*ms)
	return tr
}

func (tr *trace) attempts(n int, reading Reading, took time.Duration) {
	for range n {
		tr.Note(reading, tr.now, allowed, took)
		tr.now = tr.now.Add(took)
	}
}

// alternate has each quick answer followed by so many slow ones.
func (tr *trace) alternate(slow int) {
	for range 20 {
		tr.attempts(1, Succeeded, 50*ms)
		tr.attempts(slow, Succeeded, 490*ms)
	}
}

// lastsFor returns how much longer the strain lasts, and waits for its end.
func (tr *trace) lastsFor() (d time.Duration) {
	for ; tr.Strained(tr.now); tr.now = tr.now.Add(ms) {
		d += ms
	}
	return d
}

func TestWhatShowsStrain(t *testing.T) {
	for name, c := range map[string]struct {
		then func(*trace)
		want bool
	}{
		"four slow answers":     {func(tr *trace) { tr.attempts(4, Succeeded, 210*ms) }, true},
		"four timeouts":         {func(tr *trace) { tr.attempts(4, TimedOut, allowed) }, true},
		"four hurried timeouts": {func(tr *trace) { tr.attempts(4, Hurried, allowed) }, true},
		"slow answers with quick errors between them": {func(tr *trace) {
			tr.attempts(2, Succeeded, 210*ms)
			tr.attempts(9, Failed, ms)
			tr.attempts(2, Succeeded, 210*ms)
		}, true},
		"three slow answers are too few":                {func(tr *trace) { tr.attempts(3, Succeeded, 490*ms) }, false},
		"answers that leave most of the time show none": {func(tr *trace) { tr.attempts(50, Succeeded, 190*ms) }, false},
		"slow errors show none":                         {func(tr *trace) { tr.attempts(50, Failed, 490*ms) }, false},
		"slow answers with a quick one between them show none": {func(tr *trace) {
			tr.attempts(3, Succeeded, 490*ms)
			tr.attempts(1, Succeeded, 50*ms)
			tr.attempts(3, Succeeded, 490*ms)
		}, false},
		"timeouts of attempts that quick ones have overtaken show none": {func(tr *trace) {
			began := tr.now.Add(-allowed)
			for range 15 {
				tr.Note(TimedOut, began, allowed, allowed)
			}
		}, false},
		"three slow answers for each quick one":         {func(tr *trace) { tr.alternate(3) }, true},
		"one slow answer for each quick one shows none": {func(tr *trace) { tr.alternate(1) }, false},
		"a method that has long been slow shows none":   {func(tr *trace) { tr.attempts(1000, Succeeded, 400*ms) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			tr := usually50ms()
			c.then(tr)
			assert.Equal(t, c.want, tr.Strained(tr.now))
		})
	}
}

func TestStrainLastsLongerEachTimeThatItComesBackSoon(t *testing.T) {
	tr := usually50ms()
	overload := func() time.Duration {
		tr.attempts(4, Succeeded, 50*ms)
		tr.attempts(4, TimedOut, allowed)
		return tr.lastsFor()
	}
	for _, want := range []int64{500, 1000, 2000, 4000, 8000, 16000, 32000, 60000, 60000} {
		assert.Equal(t, want, overload().Milliseconds())
	}
	tr.now = tr.now.Add(5 * time.Minute)
	assert.Equal(t, allowed, overload())
}
