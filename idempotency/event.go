package idempotency

// An Outcome says what the interceptor did. The list is closed, so an Outcome is safe as a metric label.
type Outcome string

// Each call to a covered method reports exactly one of these, unless it has no key and needs none.
const (
	// OutcomeExecuted is a call whose handler ran, and whose result is kept for duplicates.
	OutcomeExecuted Outcome = "executed"
	// OutcomeReleased is a call whose handler ran and failed in a way that allows a rerun.
	OutcomeReleased Outcome = "released"
	// OutcomeLeaseLost is a call whose handler ran, and lost its claim before a result was kept.
	OutcomeLeaseLost Outcome = "lease_lost"
	// OutcomeReplayed is a duplicate that was answered from the record.
	OutcomeReplayed Outcome = "replayed"
	// OutcomeAbandoned is a call whose caller left before there was an answer or a claim.
	OutcomeAbandoned Outcome = "abandoned"
	// OutcomeMismatch is a key that was used before with another request.
	OutcomeMismatch Outcome = "mismatch"
	// OutcomeRejected is a call with a bad or missing key, or with no scope or fingerprint.
	OutcomeRejected Outcome = "rejected"
	// OutcomeUnreplayable is a duplicate whose record is corrupt, of a newer format, or has no reply.
	OutcomeUnreplayable Outcome = "unreplayable"
	// OutcomeStoreFailed is a call that could not be claimed, because the store is unreachable or full.
	OutcomeStoreFailed Outcome = "store_failed"
	// OutcomeOverloaded is a new key that was refused, because too many handlers are detached.
	OutcomeOverloaded Outcome = "overloaded"
	// OutcomeStalled is a retry that was refused, because it had no reply to collect and the server is stalled.
	OutcomeStalled Outcome = "stalled"
)

// These are reported beside a call's own Outcome.
const (
	// OutcomeSaveFailed is a failure to save a result or to release a key. It is reported once for
	// the first try, and once more if the tries that follow are given up. It is also reported when the store fails
	// [Remember].
	OutcomeSaveFailed Outcome = "save_failed"
	// OutcomeEvicted is a claim that made the store drop other records before their time.
	OutcomeEvicted Outcome = "evicted"
)

// An Event is what an observer is told. It holds no key and no payload.
type Event struct {
	// Method is the full name, as in "/pkg.Service/Method".
	Method  string
	Outcome Outcome
	// Err is the cause of the trouble, if there was any. It is never the handler's own error.
	Err error
	// Evicted is the number of records dropped, for OutcomeEvicted.
	Evicted int
}
