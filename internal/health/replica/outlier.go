package replica

import (
	"math"
	"time"
)

// This file finds a replica that fails often but not always, by comparing its share of failures with its siblings'.

const (
	// A comparison begins at a failure. It is dropped after wellAfter answers in a row, and begun again once it holds
	// mostCompared of the replica's attempts, so that old luck does not hide a change.
	wellAfter, mostCompared = 10, 64
	// leastDeviations is how many standard deviations must lie between the two shares. By chance alone, equally
	// flaky replicas are that far apart in about one comparison of two thousand.
	leastDeviations = 3.3
	// leastRatio keeps a replica in service that is only a little worse, however sure that is.
	leastRatio = 2.5
)

// A tally counts attempts by their result.
type tally struct{ answers, failures uint64 }

func (t tally) minus(u tally) tally { return tally{t.answers - u.answers, t.failures - u.failures} }
func (t tally) total() float64      { return float64(t.answers + t.failures) }
func (t tally) share() float64      { return float64(t.failures) / t.total() }

// A comparison holds what the counters of a replica and of its Set were when it began. So an answer only has to be
// counted, which needs no lock.
type comparison struct {
	own, all tally
	// answersAtLastFailure is the replica's count of answers when it last failed.
	answersAtLastFailure uint64
	// setAside says that the replica has been set aside since the comparison began.
	setAside bool
}

func (r *Replica) tallies() (own, all tally) {
	// An answer is counted for the Set first, so reading in this order keeps own within all.
	own = tally{r.answers.Load(), r.failuresInService}
	return own, tally{r.set.answers.Load(), r.set.failuresInService}
}

// countFailure counts a failure of a replica in service, and reports whether it does clearly worse than its siblings.
// For example, 5 failures in 10 attempts are enough if the siblings have had none in 20. It needs mu.
func (r *Replica) countFailure() (clearlyWorse bool) {
	c := &r.comparison
	own, all := r.tallies()
	if own.failures == 0 || own.answers-c.answersAtLastFailure >= wellAfter || own.minus(c.own).total() >= mostCompared {
		*c = comparison{own: own, all: all}
	}
	c.answersAtLastFailure = own.answers
	r.failuresInService++
	r.set.failuresInService++

	own, all = r.tallies()
	own, all = own.minus(c.own), all.minus(c.all)
	if own.failures < failuresToSetAside || all.answers <= own.answers {
		return false
	}
	siblings := all.minus(own)
	deviation := math.Sqrt(all.share() * (1 - all.share()) * (1/own.total() + 1/siblings.total()))
	return own.share() >= leastRatio*siblings.share() && own.share()-siblings.share() >= leastDeviations*deviation
}

// setAsideAsOutlier sets aside a replica that does clearly worse. One that fails half its calls passes half its
// probes, and is back here after its next failure. So its interval goes on growing. It needs mu.
func (r *Replica) setAsideAsOutlier(now time.Duration) {
	interval := r.interval
	r.setAside(true)
	if r.comparison.setAside {
		r.interval = min(2*interval, longestInterval)
		r.nextProbe = now + r.interval
	}
	r.comparison.setAside = true
}
