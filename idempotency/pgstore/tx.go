package pgstore

import (
	"context"
	"database/sql"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"

	"github.com/retrybudget/retrybudget/idempotency"
)

// FinishTx writes reply to the call's record inside tx, so that it commits with the handler's effect
// or not at all. Call it last before the commit, and return the same reply. Headers and trailers set
// later are not replayed. ctx is the handler's, and tx must see the tables of the interceptor's [Store].
// Any isolation level works. An error from before FinishTx follows the usual rules, so map one that is
// worth a rerun, such as a serialization failure, to Unavailable. Under SERIALIZABLE, unrelated records can conflict.
// If tx rolls back and the handler returns another reply, such as "declined", that one is stored.
//
// If the call no longer holds its key, or has committed a reply before, tx can only roll back. The error
// is then [idempotency.ErrLeaseLost], or a serialization failure. The handler may return it, or the
// commit's error, as it is: the interceptor asks the record what happened.
//
// For a call that holds no claim, because it has no key or no interceptor covers it, FinishTx does nothing.
func FinishTx(ctx context.Context, tx pgx.Tx, reply proto.Message) error {
	return finishIn(ctx, reply, tx.Exec)
}

// FinishSQLTx is [FinishTx] for a transaction of database/sql.
func FinishSQLTx(ctx context.Context, tx *sql.Tx, reply proto.Message) error {
	return finishIn(ctx, reply, tx.ExecContext)
}

func finishIn[R any](ctx context.Context, reply proto.Message, exec func(context.Context, string, ...any) (R, error)) error {
	return idempotency.FinishWith(ctx, reply, func(c idempotency.Claim, result []byte) error {
		_, err := exec(ctx, finishOrAbortSQL, c.ID[:], c.Holder[:], c.Retention.Microseconds(), result)
		if sqlState(err) == invalidText {
			err = idempotency.ErrLeaseLost
		}
		return failure("finish in a transaction", err)
	})
}
