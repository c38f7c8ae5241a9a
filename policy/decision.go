package policy

// A Decision is what follows an attempt.
type Decision string

const (
	// Stop ends the call: it succeeded, or trying again would be useless or wrong.
	Stop Decision = "stop"
	// Retry goes on with the call.
	Retry Decision = "retry"
	// Escalate ends the call because the budget ran out; the failure is now the caller's to handle.
	Escalate Decision = "escalate"
)

// An Outcome says how an attempt or a call ended, whatever was decided about retrying it.
type Outcome string

const (
	// OutcomeOK is a success.
	OutcomeOK Outcome = "ok"
	// OutcomeAnswered is an error from the dependency that is not retryable, such as NotFound.
	OutcomeAnswered Outcome = "answered"
	// OutcomeFailed is a retryable failure, or an error that no server sent, such as a proxy's reset.
	// It is the one to alert on. An attempt that is cancelled in the last tenth of its time counts, since that is how a
	// handler usually meets its caller's timeout. So does an observed one that is cancelled after the policy's timeout.
	OutcomeFailed Outcome = "failed"
	// OutcomeCanceled says that the caller stopped waiting with over a tenth of the attempt's time left, or that
	// another attempt won.
	OutcomeCanceled Outcome = "canceled"
)

// A Reason explains a [Decision]. The list is closed, so it is safe as a metric's label.
type Reason string

// Reasons to retry.
const (
	ReasonRetryable Reason = "retryable"  // the error is retryable
	ReasonTimeout   Reason = "timeout"    // the attempt ran out its timeout
	ReasonHint      Reason = "hint"       // the server said how long to wait
	ReasonNeverSent Reason = "never_sent" // the attempt did not leave the client
	ReasonNoToken   Reason = "no_token"   // the allowance had no token for this attempt
	ReasonResume    Reason = "resume"     // a server stream or a Keep goes on where it broke
	ReasonHedged    Reason = "hedged"     // another attempt is still running
)

// Reasons to stop.
const (
	ReasonOK           Reason = "ok"            // the attempt succeeded
	ReasonNotRetryable Reason = "not_retryable" // the error is not retryable
	ReasonMessageSize  Reason = "message_size"  // a message is over a size limit
	ReasonServerStop   Reason = "server_stop"   // the server said not to retry
	ReasonRetriesOff   Reason = "retries_off"   // the policy has turned the dependency's retries off
	ReasonUnsafe       Reason = "unsafe"        // a retry could repeat a write
	ReasonRetryAbove   Reason = "retry_above"   // a layer above is retrying
	ReasonRetryBelow   Reason = "retry_below"   // a call inside this one already gave up
	ReasonDropped      Reason = "dropped"       // the balancer dropped the attempt to shed load
	ReasonCanceled     Reason = "canceled"      // the caller cancelled
	ReasonCommitted    Reason = "committed"     // the stream had given the caller a response
	ReasonBufferFull   Reason = "buffer_full"   // the stream had sent more than it may keep
	ReasonUncopyable   Reason = "uncopyable"    // the stream had sent a message that cannot be kept
	ReasonObserving    Reason = "observing"     // the policy only observes, so the call failed as it would have without it
	ReasonSuperseded   Reason = "superseded"    // another attempt ended the hedged call
)

// Reasons to escalate.
const (
	ReasonAttemptsUsed   Reason = "attempts_used"   // no attempt is left
	ReasonTimeUsed       Reason = "time_used"       // the time is up, or too short for the back-off
	ReasonHintTooLong    Reason = "hint_too_long"   // the server's hint does not fit
	ReasonThrottled      Reason = "throttled"       // the call's share of the allowance is empty, or the servers are falling behind
	ReasonUnreachable    Reason = "unreachable"     // dialling has failed for longer than Total
	ReasonDependencyDown Reason = "dependency_down" // the dependency stayed down for as long as the call could pause
)
