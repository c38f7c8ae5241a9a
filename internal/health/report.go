package health

// A Report stands in for the error of a policy.Failure. It carries what only our own engine knows about an attempt
// into the state machine, and carries the attempt's Reading back out. Failure is part of the public API for other
// drivers, and should not grow a field for each of these.
type Report struct {
	// Err is the attempt's real error. The state machine unwraps it at once, so no user ever sees a Report.
	Err error
	// Moved says that failover ended the attempt, so that it can be sent to a replica that answers.
	Moved bool
	// Stalled says that a stalled server turned the attempt away without running it.
	Stalled bool
	// Acknowledged says that the method's server is known to deduplicate.
	Acknowledged bool
	// Unprocessed says that the server refused the request before it had any effect. Unlike an attempt that was never
	// sent, it did add to the load, so its retry needs a token.
	Unprocessed bool

	// Reading is filled in by the state machine.
	Reading Reading
}

func (r *Report) Error() string { return r.Err.Error() }
