package policy_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"time"

	"github.com/retrybudget/retrybudget/policy"
)

func ExampleDo() {
	attempts := 0
	err := policy.Do(context.Background(), policy.WebRequest(), func(context.Context) error {
		if attempts++; attempts < 2 {
			return io.ErrUnexpectedEOF
		}
		return nil
	})
	fmt.Println(attempts, err)
	// Output: 2 <nil>
}

func ExampleError() {
	err := policy.Do(context.Background(), policy.WebRequest(), func(context.Context) error {
		return policy.RetryAfter(errors.New("quota used up"), time.Hour)
	})
	if e, ok := errors.AsType[*policy.Error](err); ok && e.Decision == policy.Escalate {
		fmt.Println(e.Reason, "- queue it for", e.RetryAfter.Round(time.Minute), "from now")
	}
	// Output: hint_too_long - queue it for 1h0m0s from now
}

func ExampleBudget_Validate() {
	b := policy.WebRequest()
	b.Total = time.Second
	fmt.Println(b.Validate())
	// Output: AttemptTimeout (1.5s) must be less than Total (1s)
}

func ExampleNewSet() {
	web := policy.WebRequest()
	web.DefaultSafety = policy.Unsafe
	charge := web
	charge.Method, charge.Safety = "/shop.v1.Payments/Charge", policy.Confirmed

	set, err := policy.NewSet(web, charge, policy.ScheduledJob())
	if err != nil {
		log.Fatal(err)
	}
	// A job has more time, but a charge is a charge on every call path.
	b := set.Lookup(policy.PathScheduledJob, "/shop.v1.Payments/Charge")
	fmt.Println(b.Total, b.Safety)
	// Output: 5m0s confirmed
}

// A Call reads no clock, so an event loop or a simulation can drive it.
func ExampleCall() {
	retrier, err := policy.NewRetrier(policy.ScheduledJob())
	if err != nil {
		log.Fatal(err)
	}
	now := time.Now()
	call := retrier.Begin(context.Background(), policy.Request{}, now)
	for step := call.Next(now); ; {
		switch step.Action {
		case policy.Send:
			fmt.Println("attempt", step.Previous+1, "has", step.Deadline.Sub(now))
			step = call.Report(step, io.ErrUnexpectedEOF, now)
		case policy.Wait:
			now = now.Add(step.Delay)
			step = call.Next(now)
		case policy.Done:
			fmt.Println(step.Err)
			return
		}
	}
	// Output:
	// attempt 1 has 1m30s
	// attempt 2 has 1m30s
	// attempt 3 has 1m30s
	// escalate (attempts_used) after 3 attempts: unexpected EOF
}
