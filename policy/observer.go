package policy

import (
	"context"
	"time"
)

// An Observer watches decisions. Any field may be nil. The functions run many at once, and for a stream not
// always on its caller's goroutine. They must neither block nor use the call that they observe.
type Observer struct {
	// OnAttempt gets the record of each attempt, as the log does.
	OnAttempt func(context.Context, Record)
	// OnCall gets each call's last record, with the decision that ended the call. That differs from
	// the last attempt's only if the call ended during a wait.
	OnCall func(context.Context, Record)
	// OnSecondLayer hears once from each client or server of each other retry layer that it meets.
	OnSecondLayer func(context.Context, SecondLayer)
	// OnUnacknowledged hears of each retry of a Keyed call that may have run, to a method that has never
	// acknowledged a key. Such a retry may repeat a write.
	OnUnacknowledged func(ctx context.Context, dependency, method string)
	// OnReplica hears of each replica that package failover sets aside or brings back. The context is that
	// of the call which noticed.
	OnReplica func(context.Context, ReplicaChange)
	// OnDependency hears when the dependency goes down, as [Budget.MaxPause] defines it, and when it is back.
	// It does so with or without a MaxPause. The context is that of the call which noticed.
	OnDependency func(context.Context, DependencyChange)
	// OnObserved hears of each call that would have gone differently without [Budget.Observe].
	OnObserved func(context.Context, Observation)
	// OnPolicy hears of the policy's switches when the observer is added, and after each Update. It must not call Update.
	OnPolicy func(Switches)

	// OnArrival hears from a server of each request, before its handler runs.
	OnArrival func(context.Context, Arrival)
	// OnSignal hears from a server of each answer that tells the caller whether or when to retry.
	OnSignal func(context.Context, Arrival, Signal)
}

// An Observation is one call that enforcing the policy would have changed.
type Observation struct {
	Dependency, Method string
	Change             Change
}

// A Change is what enforcing would have done to a call. The list is closed, so it is safe as a metric's label.
type Change string

// The changes. ChangeRetryLost sees grpc-go's retry, go-grpc-middleware, any interceptor inside ours, and a handler's
// loop that repeats an equal unary or HTTP request. If an HTTP base transport retries, each failure that it hides is
// taken for a 503.
const (
	ChangeTimeout   Change = "timeout"    // it succeeded, but later than the policy would have waited
	ChangeRetry     Change = "retry"      // it failed, and the policy would have retried it if the allowance had a token
	ChangeRetryLost Change = "retry_lost" // another layer retried it where the policy would not
)

// Switches are the settings of a whole dependency that are not meant to stay on.
type Switches struct {
	Dependency          string
	RetriesOff, Observe bool
}

// A DependencyChange is a dependency going down, or coming back.
type DependencyChange struct {
	Dependency string
	// Down is false for one that is back. DownFor is then the time since the first of its failures.
	Down    bool
	DownFor time.Duration
}

// A ReplicaChange is a replica being set aside for its failures, or being brought back.
type ReplicaChange struct {
	Dependency string
	// Peer is the replica's address, as the resolver gave it.
	Peer string
	// SetAside is false for a replica that is brought back.
	SetAside bool
}

// A SecondLayer is another retry mechanism on the same calls.
type SecondLayer struct {
	// Name is "grpc-go", "retrybudget", "go-grpc-middleware", "inner-interceptor", "missing-server",
	// "handler-loop" or "envoy".
	Name string
	// Dependency is what was called. A server gives the name of its own service.
	Dependency string
	// Method is the call on which it was found.
	Method string
	// Advice says what is done about it, and how to remove it.
	Advice string
}

// An Arrival is a request as a server got it.
type Arrival struct {
	Method string
	// Retry says that the request is a retry, or is made for one.
	Retry  bool
	Stream bool
	// AllowanceLevel is how full the method's fleet allowance is, from 0 to 1.
	AllowanceLevel float64
}

// A Signal is what a server told its caller about retrying. The list is closed, so it is safe as a metric's label.
type Signal string

// The signals, from the strictest. An answer that has several counts as the first.
const (
	SignalRefused        Signal = "refused"         // the server is stalled, and did not run the retry
	SignalStop           Signal = "stop"            // do not retry
	SignalRetriesFailing Signal = "retries_failing" // the fleet allowance is empty
	SignalSpent          Signal = "spent"           // some of the attempts were made beneath
	SignalHint           Signal = "hint"            // retry after a wait
)
