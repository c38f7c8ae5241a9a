package engine

import (
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/health"
	"github.com/retrybudget/retrybudget/policy"
)

var errExited = policy.Permanent(status.Error(codes.Internal, "an interceptor or a transport ended a hedged attempt with runtime.Goexit"))

// A runner is one of the attempts that a hedged call runs side by side.
type runner[A Attempt, T Transport[A]] struct {
	transport T
	attempt   A
	step      policy.Step
	result    Result
	panicked  any
}

// A discarder is an Attempt that holds something for its caller after it has ended. Discard must work on nil.
type discarder interface{ Discard() }

// Hedge is Retry for a call whose attempts may overlap. last is the attempt that ended the call. Hedge
// returns only when all attempts have, since until then they may read the caller's request.
func Hedge[A Attempt, T Transport[A]](c *Driver, t T, now time.Time) (last A, err error) {
	var (
		started  []*runner[A, T]
		running  int
		panicked any
		ended    = make(chan *runner[A, T], c.budget.MaxAttempts)
	)
	defer c.Release()
	step := c.Next(now)
	for step.Action != policy.Done && panicked == nil {
		// The attempt that failed can no longer be the last, and may hold a connection that the others need.
		if d, ok := any(last).(discarder); ok && (running > 0 || step.Action == policy.Send) {
			d.Discard()
		}
		switch {
		case step.Action == policy.Send:
			r := &runner[A, T]{transport: t, attempt: t.NewAttempt(c.Plan(step)), step: step}
			c.Steer(r.attempt.Route(), step, time.Now())
			started = append(started, r)
			running++
			go r.run(ended)
			step = c.Next(time.Now())
		case running == 0:
			err := t.Wait(step)
			step = c.AfterWait(err, time.Now())
		default:
			r := receive(ended, step.Delay)
			if r == nil {
				step = c.Next(time.Now())
				continue
			}
			running--
			if last, panicked = r.attempt, r.panicked; panicked == nil {
				step = c.Report(r.step, r.attempt.Route(), r.result, time.Now())
			}
		}
	}

	// An attempt that began before the winner and is still running has lost to a hedge, which counts against
	// its replica. One that began later, or was cut short by a failure, says nothing.
	loser := health.Abandoned
	if step.Err == nil && panicked == nil {
		loser = health.Overtaken
	}
	for _, r := range started {
		if r.attempt.Route() == last.Route() {
			loser = health.Abandoned
		}
		r.attempt.Route().End(loser)
		r.attempt.Cancel()
	}
	for ; running > 0; running-- {
		if r := <-ended; r.panicked == nil && panicked == nil {
			c.Report(r.step, r.attempt.Route(), r.result, time.Now())
		} else if panicked == nil {
			panicked = r.panicked
		}
	}
	if panicked != nil {
		panic(panicked) // This is the caller's goroutine, so the caller's recovery sees it.
	}
	return last, step.Err
}

func (r *runner[A, T]) run(ended chan<- *runner[A, T]) {
	// This result stands if Send neither returns nor panics, which is what runtime.Goexit brings about.
	r.result.Err = errExited
	defer func() {
		r.panicked = recover()
		ended <- r
	}()
	r.result = r.transport.Send(r.attempt)
}

// receive returns the next value, or nil after limit.
func receive[T any](from <-chan *T, limit time.Duration) *T {
	// Like clock.Sleep, this starts no timer that is already due.
	if limit <= 0 {
		select {
		case v := <-from:
			return v
		default:
			return nil
		}
	}
	timer := time.NewTimer(limit)
	defer timer.Stop()
	select {
	case v := <-from:
		return v
	case <-timer.C:
		return nil
	}
}
