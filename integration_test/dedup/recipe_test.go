package dedup_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
	"github.com/retrybudget/retrybudget/policy"
)

// newPostgresRetrier is a recipe of docs/recipes.md.
func newPostgresRetrier() (*policy.Retrier, error) {
	return policy.NewRetrier(policy.WebRequest(), policy.WithClassifier(func(err error, retryable bool) bool {
		if e, ok := errors.AsType[*pgconn.PgError](err); ok {
			// These are a serialization failure, a deadlock, and a connection that an administrator ended.
			return slices.Contains([]string{"40001", "40P01", "57P01"}, e.Code)
		}
		return retryable
	}))
}

func TestAClassifierRetriesPostgresTransactions(t *testing.T) {
	t.Parallel()
	pool := testdb.Pool(t, testdb.StartPostgres(t).Schema(t))
	_, err := pool.Exec(t.Context(), `CREATE TABLE counter (id int PRIMARY KEY, n int); INSERT INTO counter VALUES (1, 0), (2, 0)`)
	require.NoError(t, err)
	retrier, err := newPostgresRetrier()
	require.NoError(t, err)

	// transact runs each statement in turn, and returns the codes that its runs failed with.
	transact := func(level pgx.TxIsoLevel, between func(), first, second string) (failures []string, err error) {
		between = sync.OnceFunc(between)
		err = retrier.Do(t.Context(), func(ctx context.Context) error {
			err := pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: level}, func(tx pgx.Tx) error {
				if _, err := tx.Exec(ctx, `SET LOCAL deadlock_timeout = 20; `+first); err != nil {
					return err
				}
				between()
				_, err := tx.Exec(ctx, second)
				return err
			})
			if e, ok := errors.AsType[*pgconn.PgError](err); ok {
				failures = append(failures, e.Code)
			}
			return err
		})
		return failures, err
	}
	const bumpOne, bumpTwo = `UPDATE counter SET n = n + 1 WHERE id = 1`, `UPDATE counter SET n = n + 1 WHERE id = 2`

	failures, err := transact(pgx.Serializable, func() { _, _ = pool.Exec(t.Context(), bumpOne) }, `SELECT * FROM counter`, bumpOne)
	assert.NoError(t, err)
	assert.Equal(t, []string{"40001"}, failures)

	var locked sync.WaitGroup
	locked.Add(2)
	both := make([][]string, 2)
	rig.InParallel(2, func(i int) {
		order := []string{bumpOne, bumpTwo}
		var err error
		both[i], err = transact(pgx.ReadCommitted, func() { locked.Done(); locked.Wait() }, order[i], order[1-i])
		assert.NoError(t, err)
	})
	assert.Equal(t, []string{"40P01"}, slices.Concat(both...))

	failures, err = transact(pgx.ReadCommitted, func() {}, bumpOne, `SELECT pg_terminate_backend(pg_backend_pid())`)
	assert.Error(t, err)
	assert.Equal(t, []string{"57P01", "57P01", "57P01"}, failures)

	failures, err = transact(pgx.ReadCommitted, func() {}, bumpOne, `INSERT INTO counter VALUES (1, 0)`)
	assert.Error(t, err)
	assert.Equal(t, []string{"23505"}, failures)
}
