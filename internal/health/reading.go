// Package health holds what calls learn about a dependency from their attempts.
//
// [Read] turns the facts about one attempt into a [Reading]. The retry allowance, the outage gate, failover and the
// log all act on that one value, so they cannot disagree about what an attempt meant.
package health

// A Reading is what one attempt shows about the server that it was meant for.
type Reading uint8

// These show nothing about the server.
const (
	// Abandoned means that the caller stopped waiting, or that another attempt of the call ended it.
	Abandoned Reading = iota
	// Closed means that the program closed the connection.
	Closed
	// Dropped means that the client's own balancer refused the attempt.
	Dropped
	// Unexplained is any other error that no server sent, such as a request that cannot be encoded.
	Unexplained
	// Hurried is a timeout under a deadline far shorter than the budget's, which a healthy server can miss too.
	// It means something only beside other attempts, as when one replica has all of them.
	Hurried
)

// These show that the server is there.
const (
	// Succeeded is a success.
	Succeeded Reading = iota + Hurried + 1
	// Answered is the application's last word on a request, such as NotFound.
	Answered
	// Erred is any other error from the server that is not retryable, such as Internal.
	Erred
	// Refused is ResourceExhausted or HTTP 429. That is usually about one caller's quota or one burst, and says
	// little of how the next call will fare.
	Refused
)

// These show that the server is in trouble.
const (
	// Failed is any other retryable error.
	Failed Reading = iota + Refused + 1
	// TimedOut means that no answer came in time.
	TimedOut
	// Overtaken means that the attempt was given up for one at another replica, since others answered sooner.
	Overtaken
	// Unreachable means that no connection could be made, so the attempt never left the client.
	Unreachable
)

// ServerIsThere reports whether the attempt got an answer that a server in trouble would not give.
func (r Reading) ServerIsThere() bool { return r >= Succeeded && r <= Refused }

// ServerInTrouble reports whether the attempt failed in a way that the next one may too.
func (r Reading) ServerInTrouble() bool { return r >= Failed }

// Facts are what is known about an attempt that failed.
type Facts struct {
	// CallerLeft says that the caller cancelled, or that its deadline only ended a stream which was healthy.
	CallerLeft bool
	// TimeNearlyUp says that the attempt had waited for nine tenths of its time.
	TimeNearlyUp bool
	// NeverSent says that the attempt did not leave the client, and Unanswered that no server sent its error.
	NeverSent, Unanswered bool
	// Dropped says that the balancer refused the attempt, and Moved that failover took it from a silent replica.
	Dropped, Moved bool

	// Retryable is the classifier's verdict.
	Retryable bool
	// OutOfTime says that the attempt ran until its deadline, and Hurried that this was far shorter than the budget's.
	OutOfTime, Hurried bool
	// These say what kind of code the error has: one such as NotFound, ResourceExhausted, or Canceled.
	FinalCode, RefusalCode, CanceledCode bool
}

// Read returns the Reading of an attempt that failed. The first case that fits decides.
func Read(f Facts) Reading {
	// When a handler's caller times out, its cancellation often arrives just before the handler's own deadline does.
	if f.CallerLeft && f.TimeNearlyUp {
		f.CallerLeft, f.Retryable, f.OutOfTime = false, true, true
	}
	answered := !f.NeverSent && !f.Unanswered
	switch {
	case f.CallerLeft:
		return Abandoned
	case f.Dropped:
		return Dropped
	case f.Moved:
		return Overtaken

	case !f.Retryable && answered && f.FinalCode:
		return Answered
	case !f.Retryable && answered:
		return Erred
	case !f.Retryable && f.CanceledCode:
		return Closed
	case !f.Retryable, f.NeverSent && f.OutOfTime && f.Hurried:
		return Unexplained

	case f.NeverSent:
		return Unreachable
	case f.OutOfTime && f.Hurried:
		return Hurried
	case f.OutOfTime:
		return TimedOut
	case f.RefusalCode:
		return Refused
	default:
		return Failed
	}
}
