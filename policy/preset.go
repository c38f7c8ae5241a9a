package policy

import "time"

// Within is for a caller who knows only how long it can wait. It makes up to 3 attempts within total, or before
// the caller's own deadline if that comes first, and retries a write only if it cannot run twice.
//
// An attempt may take 99% of total, so a slow answer is awaited, and the services of a chain can all use the same
// budget. In return, a request that hangs is rescued only if package failover can move it to another replica.
// If you know how long a healthy answer takes, set AttemptTimeout or HedgeAfter as well.
//
// The first retry waits about a fiftieth of total and the second a tenth, or less if the caller's deadline is near.
// It neither pauses nor hedges. total must be positive.
func Within(total time.Duration) Budget {
	return Budget{
		CallPath: "within", Total: total, AttemptTimeout: total - max(total/100, 1), MaxAttempts: 3,
		BaseDelay: total / 50, MaxDelay: total / 5, Factor: 5, ShrinkDelays: true, DefaultSafety: Confirmed,
	}
}

// WebRequest is for a person waiting on a page: 3 attempts of 1.5 s within 5 s.
func WebRequest() Budget {
	return Budget{
		CallPath: PathWebRequest, Total: 5 * time.Second, AttemptTimeout: 1500 * time.Millisecond,
		MaxAttempts: 3, BaseDelay: 100 * time.Millisecond, MaxDelay: time.Second,
	}
}

// MessageHandler is for a queue's consumer: 3 attempts of 9 s within 30 s. It pauses for up to 20 s
// in an outage, so that workers do not spin through their queue.
func MessageHandler() Budget {
	return Budget{
		CallPath: PathMessageHandler, Total: 30 * time.Second, AttemptTimeout: 9 * time.Second,
		MaxAttempts: 3, BaseDelay: 500 * time.Millisecond, MaxDelay: 5 * time.Second, MaxPause: 20 * time.Second,
	}
}

// ScheduledJob is for one step of a batch job: 3 attempts of 90 s within 5 min. It pauses for up to 3 min
// in an outage.
func ScheduledJob() Budget {
	return Budget{
		CallPath: PathScheduledJob, Total: 5 * time.Minute, AttemptTimeout: 90 * time.Second,
		MaxAttempts: 3, BaseDelay: 2 * time.Second, MaxDelay: 30 * time.Second, MaxPause: 3 * time.Minute,
	}
}

// CommandLine is for a tool in a terminal: 4 attempts of 30 s within 140 s. The first retry is quick,
// and the waits together outlast a CDN that caches a failure for 10 s.
func CommandLine() Budget {
	return Budget{
		CallPath: PathCommandLine, Total: 140 * time.Second, AttemptTimeout: 30 * time.Second,
		MaxAttempts: 4, BaseDelay: time.Second, MaxDelay: 10 * time.Second, Factor: 3.5,
	}
}
