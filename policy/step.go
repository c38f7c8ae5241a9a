package policy

import (
	"context"
	"net"
	"time"
)

// A Request describes a call to [Retrier.Begin]. The zero value takes the budget as it is.
type Request struct {
	// Method chooses the budget, and is logged. DefaultSafety applies only if there is one.
	Method string
	// Path, if not empty, makes the call an HTTP request for that URL path, with Method as its HTTP method.
	// Neither is logged as it is: see [Set.LookupHTTP]. HasKey says that its caller has set Idempotency-Key.
	Path   string
	HasKey bool
	// EscapedPath, if not empty, is Path as it is sent. It lets a wildcard match a segment that holds an escaped slash.
	EscapedPath string
	// MaxAttempts, Total and AttemptTimeout, if positive, lower the budget's. They never raise it,
	// and the log warns once for each method whose Request tries.
	MaxAttempts           int
	Total, AttemptTimeout time.Duration
	// Concurrent says that the caller can run attempts side by side, so that the budget may hedge.
	Concurrent bool
	// Wakes says that the driver heeds Step.Wake, and calls [Call.Release] if it stops before Done. Without it,
	// a call that waits for other calls looks again every 50 ms, and has no place in their queue.
	Wakes bool
	// After, if not nil, says that a loop outside the driver is making this call as a retry, after that failure.
	// The call then gets one attempt, on the terms of any retry, so its first step may be Wait or Done.
	// Pushback.Spent is the number of attempts so far, and Pushback.Hint is what is left of the server's.
	After *Failure
}

// An Action is what a [Step] asks for.
type Action string

const (
	// Send asks for an attempt, and then for [Call.Report] or [Call.Fail].
	Send Action = "send"
	// Wait asks for [Call.Next] after the delay, or as soon as the context ends.
	Wait Action = "wait"
	// Done says that the call is over.
	Done Action = "done"
)

// A Step is what to do next.
type Step struct {
	Action Action

	// Previous, for Send, is the number of attempts before this one, in this layer and beneath it.
	Previous int
	// Deadline, for Send, is when the attempt must end.
	Deadline time.Time

	// Peer, for Send, is for the driver to fill in before it reports the attempt: the server that it went to.
	// Records then name it, and a retry that escapes a dead server gets its token back. It may stay nil.
	Peer net.Addr

	// Delay, for Wait, is how long. It is the largest Duration if only a running attempt can end the wait.
	Delay time.Duration
	// Wake, for Wait, is nil or a context that ends when Next is due early. It derives from the call's context.
	Wake context.Context
	// ConnectWait, for Wait, is how much longer the caller may then wait for a connection that is down.
	ConnectWait time.Duration

	// Err, for Done, is the call's result.
	Err error

	attempt attempt
}

// reported returns the attempt of a Send step, with what the driver has added.
func (s Step) reported() attempt {
	s.attempt.peer = s.Peer
	return s.attempt
}
