package idempotency

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/policy"
)

var (
	errBusy      = status.Error(codes.Unavailable, "busy")
	errDeclined  = status.Error(codes.FailedPrecondition, "declined")
	errBug       = status.Error(codes.Internal, "a bug")
	errCancelled = status.Error(codes.Canceled, "cancelled")
)

func TestDisposal(t *testing.T) {
	listed := []codes.Code{codes.Internal}
	for name, c := range map[string]struct {
		ending
		want disposal
		stop bool
	}{
		"a success":                                  {ending{}, keep, false},
		"a success after a write that repeats":       {ending{unrepeatable: true}, keep, false},
		"a success after the lease lapsed":           {ending{context: contextLostLease}, keep, false},
		"the reply that its transaction wrote":       {ending{transaction: wroteThisReply}, alreadyKept, false},
		"another reply than its transaction wrote":   {ending{transaction: mayHaveCommitted}, keep, false},
		"a final code":                               {ending{err: errDeclined}, keep, false},
		"an unknown effect":                          {ending{err: errBug}, keep, false},
		"a retryable code":                           {ending{err: errBusy}, release, false},
		"a conflict":                                 {ending{err: status.Error(codes.Aborted, "")}, release, false},
		"no credentials":                             {ending{err: status.Error(codes.Unauthenticated, "")}, release, false},
		"Temporary":                                  {ending{err: policy.Temporary(errDeclined)}, release, false},
		"Permanent":                                  {ending{err: policy.Permanent(errBusy)}, keep, true},
		"Permanent, with a final code":               {ending{err: policy.Permanent(errDeclined)}, keep, true},
		"retryable, after a write that repeats":      {ending{err: errBusy, unrepeatable: true}, keep, true},
		"final, after a write that repeats":          {ending{err: errDeclined, unrepeatable: true}, keep, false},
		"a cancellation of the handler's own":        {ending{err: errCancelled}, keep, false},
		"a cancellation by the context":              {ending{err: errCancelled, context: contextEnded}, release, false},
		"any error after the lease lapsed":           {ending{err: errBug, context: contextLostLease}, release, false},
		"a lapsed lease, after a write that repeats": {ending{err: errBug, context: contextLostLease, unrepeatable: true}, keep, true},
		"any error after a transaction":              {ending{err: errBug, transaction: wroteThisReply}, release, false},
		"retryable, after a write that may repeat":   {ending{err: errBusy, unrepeatable: true, onlySuspected: true}, release, true},
		"a code that was listed":                     {ending{err: errBug, rerunOn: listed}, release, false},
		"a listed code, after a write that repeats":  {ending{err: errBug, rerunOn: listed, unrepeatable: true}, keep, true},
		"a listed code that is Permanent":            {ending{err: policy.Permanent(errBug), rerunOn: listed}, keep, true},
		"a panic, though Internal is listed":         {ending{err: errPanicked, rerunOn: listed}, keep, false},
		"a panic after a transaction":                {ending{err: errPanicked, transaction: mayHaveCommitted}, keep, false},
	} {
		assert.Equal(t, c.want, c.disposal(), name)
		assert.Equal(t, c.stop, c.forbidsRetry(), name)
	}
}

func TestConclusion(t *testing.T) {
	unreachable := errors.New("the store is down")
	failedCommit := ending{err: errBug, transaction: mayHaveCommitted}
	for name, c := range map[string]struct {
		ending
		saveErr error
		outcome Outcome
		source  source
	}{
		"kept":                              {ending{}, nil, OutcomeExecuted, fromHandler},
		"released":                          {ending{err: errBusy}, nil, OutcomeReleased, fromHandler},
		"a success that could not be saved": {ending{transaction: mayHaveCommitted}, unreachable, OutcomeExecuted, fromHandler},
		"an error that could not be saved":  {ending{err: errDeclined}, unreachable, OutcomeExecuted, fromHandler},
		"a success that could not be saved in time":         {ending{}, errUnconfirmed, OutcomeLeaseLost, fromNobody},
		"a save that was sent twice":                        {ending{}, ErrFinished, OutcomeExecuted, fromHandler},
		"a success after a takeover":                        {ending{}, ErrLeaseLost, OutcomeLeaseLost, fromAnyRecord},
		"an error after a takeover":                         {ending{err: errDeclined}, ErrLeaseLost, OutcomeLeaseLost, fromAnyRecord},
		"cancelled when the lease lapsed":                   {ending{err: errCancelled, context: contextLostLease}, nil, OutcomeLeaseLost, fromNobody},
		"a success though the lease lapsed":                 {ending{context: contextLostLease}, nil, OutcomeExecuted, fromHandler},
		"a commit that failed":                              {failedCommit, nil, OutcomeReleased, fromHandler},
		"a commit that only seemed to fail":                 {failedCommit, ErrFinished, OutcomeExecuted, fromOwnRecord},
		"a commit that nobody can confirm":                  {failedCommit, unreachable, OutcomeReleased, fromNobody},
		"an unconfirmed commit, after a write that repeats": {ending{err: errBug, transaction: mayHaveCommitted, unrepeatable: true}, unreachable, OutcomeExecuted, fromHandler},
	} {
		outcome, source := c.conclude(c.saveErr)
		assert.Equal(t, c.outcome, outcome, name)
		assert.Equal(t, c.source, source, name)
	}
}
