package idempotency

import (
	"errors"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/fault"
	"github.com/retrybudget/retrybudget/policy"
)

// An ending is all that is known when a handler has returned. Its methods decide, with no side effects,
// what becomes of the record and what the caller is told.
type ending struct {
	err         error
	transaction transaction
	context     contextState
	// unrepeatable says that the handler sent a write that a second run would repeat.
	unrepeatable bool
	// onlySuspected says that those writes are keyed, and that their servers have merely not said yet whether their
	// replicas share a store. The caller is then told not to retry, but the error is not kept for that reason. Otherwise
	// an order that met a server just after a restart could never be finished.
	onlySuspected bool
	// rerunOn holds the codes of WithRerunOn.
	rerunOn []codes.Code
}

// A transaction says how far the handler got with FinishWith.
type transaction int

const (
	noTransaction transaction = iota
	// mayHaveCommitted means that it was called. If the handler then returned another reply than it gave
	// there, the commit has probably failed, but only the store knows.
	mayHaveCommitted
	// wroteThisReply means that it wrote the very reply that the handler returned.
	wroteThisReply
)

// A contextState says whether the handler's context had ended, and why.
type contextState int

const (
	contextLive contextState = iota
	contextEnded
	contextLostLease
)

// A disposal is what to do with the claim.
type disposal int

const (
	// keep saves the result, so that duplicates get it.
	keep disposal = iota
	// alreadyKept means that the handler's own transaction has saved it.
	alreadyKept
	// release frees the key, so that a duplicate runs the handler again.
	release
)

func (e ending) disposal() disposal {
	switch {
	case e.err == nil && e.transaction == wroteThisReply:
		return alreadyKept
	case e.err == nil, e.permanent(), e.unrepeatable && !e.onlySuspected:
		return keep
	case e.context == contextLostLease:
		// The error comes of our own cancellation, and says nothing about the request.
		return release
	case e.transaction != noTransaction && !errors.Is(e.err, errPanicked):
		// A transaction that failed had no effect. If it did commit, the store refuses the release.
		return release
	case e.errorAllowsRerun():
		return release
	default:
		return keep
	}
}

// mustNotRerun reports whether the handler failed and must not run again, whatever its error's code.
func (e ending) mustNotRerun() bool { return e.err != nil && (e.permanent() || e.unrepeatable) }

func (e ending) permanent() bool {
	asked, _ := fault.Classification(e.err)
	return asked.Stop
}

// forbidsRetry reports whether the answer carries a stop.
func (e ending) forbidsRetry() bool {
	return e.mustNotRerun() && wire.WorthSending(fault.Status(e.err).Code(), wire.Pushback{Stop: e.permanent()})
}

func (e ending) errorAllowsRerun() bool {
	if _, temporary := fault.Classification(e.err); temporary {
		return true
	}
	st := fault.Status(e.err)
	// A panic may have come between an effect and its record, whatever the handler's errors promise.
	if slices.Contains(e.rerunOn, st.Code()) && !errors.Is(e.err, errPanicked) {
		return true
	}
	switch st.Code() {
	case codes.Aborted, codes.Unauthenticated, codes.PermissionDenied:
		return true
	case codes.Canceled:
		// A caller's timeout can reach a handler as a cancellation. So can a shutdown, which closes the connection of the
		// handler's own call during an attempt or a wait to retry. Neither says anything about the request.
		_, inWait := errors.AsType[*policy.Error](e.err)
		return e.context != contextLive || inWait || errors.Is(e.err, grpc.ErrClientConnClosing) //nolint:staticcheck // Only this tells it from other cancellations.
	default:
		return policy.Budget{}.Retryable(st.Err())
	}
}

// keepsDoubtfulError reports whether an error is kept only because its code, such as Internal, does not say what
// happened. Many handlers use such a code for a dependency that is down, and would rather be run again.
func (e ending) keepsDoubtfulError() bool {
	return e.err != nil && e.disposal() == keep && !e.mustNotRerun() && !errors.Is(e.err, errPanicked) && !fault.IsFinal(e.err)
}

// A source is where the caller's answer comes from.
type source int

const (
	fromHandler source = iota
	// fromOwnRecord is the record that the handler's transaction committed.
	fromOwnRecord
	// fromAnyRecord is whatever the store holds now that the lease is gone.
	fromAnyRecord
	// fromNobody means that the result is not known here, so the caller must send the request again.
	fromNobody
)

// conclude says what happened, given what the store answered when the disposal was carried out.
func (e ending) conclude(saveErr error) (Outcome, source) {
	transacted, released := e.transaction != noTransaction, e.disposal() == release
	switch {
	case errors.Is(saveErr, ErrFinished) && transacted:
		return OutcomeExecuted, fromOwnRecord
	case errors.Is(saveErr, ErrLeaseLost):
		return OutcomeLeaseLost, fromAnyRecord
	case errors.Is(saveErr, errUnconfirmed), released && e.context == contextLostLease:
		return OutcomeLeaseLost, fromNobody
	}

	outcome := OutcomeExecuted
	if released {
		outcome = OutcomeReleased
	}
	// With the store out of reach, a handler's error does not show whether its transaction has committed. A success is
	// delivered regardless: the lease is still ours, and to withhold the reply would invite a second run.
	if e.err != nil && saveErr != nil && transacted && !e.unrepeatable {
		return outcome, fromNobody
	}
	return outcome, fromHandler
}
