// Package world draws whole systems at random, and offers every retry library the same calls in each.
//
// A scenario shows that a rule works on the traffic that it was written for. The worlds show what it does to all
// other traffic. A [World] is a set of clients, replicas and faults that follows from one seed. It runs with real
// gRPC or net/http, and must do so inside a synctest bubble.
package world

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"time"
)

// A World is one system, its traffic and its fault. [Draw] chooses each part independently.
type World struct {
	Seed              uint64
	Replicas, Clients int
	// Gateway puts one more service between the clients and the replicas. It passes each call on.
	Gateway bool
	Work    Work

	// A healthy answer takes a log-normal time, whose logarithm has the standard deviation Spread.
	Median time.Duration
	Spread float64
	// SlowStaysSlow gives all the attempts of a request the same time. Otherwise a slow one is only unlucky.
	SlowStaysSlow bool
	// Deadline is how long each caller waits.
	Deadline time.Duration

	// Calls begin at random times within Length, in groups of Burst.
	Calls, Burst int
	Length       time.Duration

	// Workers is how many requests a replica works on at once, or zero for any number. Busy is the share of their
	// time that the good requests need.
	Workers  int
	Busy     float64
	WhenFull WhenFull

	Bad      Bad
	BadShare float64

	// The Fault lasts from FaultFrom until FaultUntil.
	Fault                 Fault
	FaultFrom, FaultUntil time.Duration
	// Severity is the share of requests that fail when Flaky, and how many times as long they take when OneIsSlow.
	Severity float64
	// FailsLate makes a request fail after its work, where it would otherwise fail at once. A write has then had its
	// effect in half of the cases, and only its reply is lost.
	FailsLate bool
}

// Work is what the calls do.
type Work string

// The kinds of work. A deduplicated write's handler outlives its caller, under every library.
const (
	Reads              Work = "reads"
	Streams            Work = "reads of short streams"
	Writes             Work = "plain writes"
	DeduplicatedWrites Work = "deduplicated writes"
)

// IsWrite reports whether doing the work twice would be wrong.
func (w Work) IsWrite() bool { return w == Writes || w == DeduplicatedWrites }

// WhenFull is what a replica does when it has more requests than workers.
type WhenFull string

// A replica that sheds queues one request for each worker, and answers any more with ResourceExhausted.
const (
	DropsAbandoned   WhenFull = "drops abandoned requests"
	WorksOnAbandoned WhenFull = "works on abandoned requests"
	Sheds            WhenFull = "sheds load"
)

// Bad is the requests that can never succeed. They are not scored.
type Bad string

// The kinds of bad request.
const (
	NoneBad    Bad = ""
	AlwaysFail Bad = "always fail"
	AlwaysHang Bad = "always hang"
	OverQuota  Bad = "are over a tenant's quota"
)

// A Fault is what goes wrong for a while.
type Fault string

// The faults. Those that begin with One strike the first replica alone.
const (
	NoFault      Fault = "no fault"
	Flaky        Fault = "a flaky spell"
	Blip         Fault = "a blip"
	Outage       Fault = "an outage"
	Freeze       Fault = "a freeze"
	OneFails     Fault = "one replica fails"
	OneHalfFails Fault = "one replica half fails"
	OneHangs     Fault = "one replica hangs"
	OneIsSlow    Fault = "one replica is slow"
)

// LongestDeadline is the most that any caller waits.
const LongestDeadline = 5 * time.Second

// mostCalls keeps a world quick. One whose workers need more calls than this to be busy is cut short instead.
const mostCalls = 3000

// Draw returns the world of a seed.
func Draw(seed uint64) World {
	r := dice(seed, drawsWorld, 0, 0)
	w := World{
		Seed: seed, Replicas: 1 + r.IntN(6), Clients: oneOf(r, 1, 1, 2, 4, 8, 12), Gateway: r.IntN(3) == 0,
		Work:   oneOf(r, Reads, Reads, Reads, Streams, Writes, Writes, DeduplicatedWrites, DeduplicatedWrites),
		Median: between(r, 5*time.Millisecond, LongestDeadline/4), Spread: oneOf(r, 0.2, 0.9), SlowStaysSlow: r.IntN(2) == 0,
		Calls: 600 + r.IntN(1000), Burst: oneOf(r, 1, 1, 10+r.IntN(60)), Length: between(r, 15*time.Second, 40*time.Second),
		Bad:       oneOf(r, NoneBad, NoneBad, AlwaysFail, AlwaysHang, OverQuota),
		Fault:     oneOf(r, NoFault, Flaky, Blip, Outage, Freeze, OneFails, OneHalfFails, OneHangs, OneIsSlow),
		FailsLate: r.IntN(3) == 0,
	}
	// Many callers take whatever deadline their framework gives them, so the longest is common.
	w.Deadline = oneOf(r, between(r, 4*w.Median, LongestDeadline), between(r, 4*w.Median, LongestDeadline), LongestDeadline)
	if r.IntN(10) == 0 {
		w.Calls, w.Length = mostCalls, between(r, 3*time.Minute, 6*time.Minute)
	}
	switch w.Bad {
	case AlwaysFail, AlwaysHang:
		w.BadShare = 0.01 + 0.04*r.Float64()
	case OverQuota:
		w.BadShare = 0.1 + 0.7*r.Float64()
	case NoneBad:
	}
	if r.IntN(2) == 0 {
		w.limitWorkers(0.3+0.5*r.Float64(), oneOf(r, DropsAbandoned, WorksOnAbandoned, Sheds))
	}
	w.timeFault(r)
	return w
}

// limitWorkers gives each replica a whole number of workers, and changes the rate of calls to keep them so busy.
func (w *World) limitWorkers(busy float64, whenFull WhenFull) {
	mean := w.Median.Seconds() * math.Exp(w.Spread*w.Spread/2)
	ratePerWorker := busy * float64(w.Replicas) / mean / (1 - w.BadShare)
	w.Busy, w.WhenFull = busy, whenFull
	w.Workers = max(int(math.Round(float64(w.Calls)/w.Length.Seconds()/ratePerWorker)), 2)
	rate := ratePerWorker * float64(w.Workers)
	w.Calls = min(int(rate*w.Length.Seconds()), mostCalls)
	w.Length = time.Duration(float64(w.Calls) / rate * float64(time.Second))
}

func (w *World) timeFault(r *rand.Rand) {
	lasts := between(r, w.Length/5, w.Length*7/10)
	switch w.Fault {
	case Blip:
		lasts = min(lasts, between(r, 100*time.Millisecond, 1500*time.Millisecond))
	case Freeze:
		lasts = min(lasts, between(r, time.Second, 10*time.Second))
	case Flaky:
		w.Severity = 0.05 + 0.45*r.Float64()
	case OneIsSlow:
		w.Severity = 3 + 17*r.Float64()
	default:
	}
	w.FaultFrom = between(r, w.Length/10, w.Length/4)
	w.FaultUntil = w.FaultFrom + lasts
}

func (w World) String() string {
	var b strings.Builder
	say := func(when bool, format string, args ...any) {
		if when {
			fmt.Fprintf(&b, format, args...)
		}
	}
	ms := func(d time.Duration) time.Duration { return d.Round(time.Millisecond) }
	say(true, "world %d: %d %s in %v", w.Seed, w.Calls, w.Work, ms(w.Length))
	say(w.Burst > 1, ", in bursts of %d", w.Burst)
	say(true, "; clients %d, replicas %d", w.Clients, w.Replicas)
	say(w.Gateway, ", a gateway")
	say(true, "; median %v, spread %.1f, deadline %v", ms(w.Median), w.Spread, ms(w.Deadline))
	say(w.SlowStaysSlow, ", slow stays slow")
	say(w.Workers > 0, "; each replica has %d workers, %.0f%% busy, and %s", w.Workers, 100*w.Busy, w.WhenFull)
	say(w.Bad != NoneBad, "; %.0f%% of requests %s", 100*w.BadShare, w.Bad)
	say(true, "; %s", w.Fault)
	say(w.Severity > 0, " (%.2f)", w.Severity)
	say(w.Fault != NoFault, " from %v to %v", ms(w.FaultFrom), ms(w.FaultUntil))
	say(w.FailsLate, "; failures come after the work")
	return b.String()
}

// A purpose keeps apart the random numbers that one seed gives.
type purpose uint64

const (
	drawsWorld purpose = iota
	drawsCalls
	drawsLatency
	drawsFailure
	drawsClientJitter
	drawsGatewayJitter
)

// dice returns random numbers that depend only on its arguments, so that every library meets the same luck.
func dice(seed uint64, p purpose, call, attempt int) *rand.Rand {
	// Neighbouring seeds give PCG similar first numbers, so one generator only seeds another.
	mixer := rand.NewPCG(seed*0x9e3779b97f4a7c15, uint64(p)<<56|uint64(attempt)<<40|uint64(call))
	return rand.New(rand.NewPCG(mixer.Uint64(), mixer.Uint64()))
}

func oneOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// between is uniform in the logarithm, so that 5 to 50 ms is as likely as 50 to 500 ms.
func between(r *rand.Rand, least, most time.Duration) time.Duration {
	return time.Duration(float64(least) * math.Pow(float64(most)/float64(least), r.Float64()))
}
