package pgstore_test

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"io/fs"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/idempotency/pgstore"
	"github.com/retrybudget/retrybudget/idempotency/storetest"
	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func open(t *testing.T, pool *pgxpool.Pool, opts ...pgstore.Option) *pgstore.Store {
	t.Helper()
	store, err := pgstore.New(pool, opts...)
	require.NoError(t, err)
	t.Cleanup(store.Close)
	return store
}

func migrated(t *testing.T, address string) *pgxpool.Pool {
	t.Helper()
	pool := testdb.Pool(t, address)
	require.NoError(t, pgstore.Migrate(t.Context(), pool))
	return pool
}

func count(t *testing.T, pool *pgxpool.Pool, table string) (n int) {
	assert.NoError(t, pool.QueryRow(t.Context(), "SELECT count(*) FROM "+table).Scan(&n))
	return n
}

func exec(t *testing.T, pool *pgxpool.Pool, sql string, args ...any) {
	t.Helper()
	_, err := pool.Exec(t.Context(), sql, args...)
	require.NoError(t, err)
}

var claim = idempotency.Claim{ID: [32]byte{1}, Fingerprint: [32]byte{2}, Holder: [16]byte{3}, Lease: time.Hour, Retention: time.Hour}

func TestContract(t *testing.T) {
	server := testdb.StartPostgres(t)
	for name, settings := range map[string]string{
		"defaults":               "",
		"serializable":           " default_transaction_isolation=serializable",
		"no prepared statements": " default_query_exec_mode=exec",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			store := open(t, migrated(t, server.Schema(t)+settings), pgstore.WithSweepInterval(20*time.Millisecond))
			assert.True(t, store.Durable())
			storetest.Run(t, store)
		})
	}
}

func TestTables(t *testing.T) {
	server := testdb.StartPostgres(t)

	t.Run("none is made unasked, and the error says how to", func(t *testing.T) {
		lines := make(lineWriter, 1)
		store := open(t, testdb.Pool(t, server.Schema(t)),
			pgstore.WithSweepInterval(time.Millisecond), pgstore.WithLogger(slog.New(slog.NewTextHandler(lines, nil))))
		_, err := store.Claim(t.Context(), claim)
		assert.ErrorContains(t, err, "pgstore.Migrate")
		assert.Contains(t, <-lines, "could not be deleted")
	})
	t.Run("migrations may run at once and again", func(t *testing.T) {
		pool := testdb.Pool(t, server.Schema(t)+" pool_max_conns=8")
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() { assert.NoError(t, pgstore.Migrate(t.Context(), pool)) })
		}
		wg.Wait()
		_, err := open(t, pool).Claim(t.Context(), claim)
		require.NoError(t, err)
		require.NoError(t, pgstore.Migrate(t.Context(), pool))
		assert.Equal(t, 1, count(t, pool, "retrybudget_records"))
	})
	t.Run("the first schema is pinned, and another tool can apply it", func(t *testing.T) {
		script, err := fs.ReadFile(pgstore.Migrations(), "0001_records.sql")
		require.NoError(t, err)
		sum := sha256.Sum256([]byte(strings.ReplaceAll(string(script), "\r", "")))
		assert.Equal(t, "889f96967b1c8ef4d52a7d7c9f8c0cbb9dc913b9cc05cca724494ffcb4ba3492", hex.EncodeToString(sum[:]), "add a file instead")

		pool := testdb.Pool(t, server.Schema(t))
		exec(t, pool, string(script))
		exec(t, pool, `INSERT INTO retrybudget_records VALUES ($1, $2, 'x', now(), 'infinity', 'kept')`, claim.ID[:], claim.Fingerprint[:])
		store := open(t, pool)
		entry, err := store.Claim(t.Context(), claim)
		require.NoError(t, err)
		assert.Equal(t, idempotency.Entry{Result: []byte("kept")}, entry)

		exec(t, pool, `UPDATE retrybudget_records SET result = ''`)
		entry, err = store.Claim(t.Context(), claim)
		require.NoError(t, err)
		assert.Equal(t, idempotency.Entry{Result: []byte{}}, entry, "an emptied result is not an unfinished one")
	})

	const stale = `INSERT INTO retrybudget_records
		SELECT int4send(n), '', int4send(n), now() - interval '1h', now() - interval '1s', CASE WHEN n % 2 = 0 THEN 'r'::bytea END
		FROM generate_series(1, 2500) n`
	t.Run("expired records go, in batches, and live ones stay", func(t *testing.T) {
		pool := migrated(t, server.Schema(t))
		store := open(t, pool, pgstore.WithSweepInterval(0))
		exec(t, pool, stale)
		exec(t, pool, `INSERT INTO retrybudget_renewals VALUES (int4send(1), now() + interval '1h'), (int4send(3), now())`)
		_, err := store.Claim(t.Context(), claim)
		require.NoError(t, err)

		before := pool.Stat().AcquireCount()
		deleted, err := store.DeleteExpired(t.Context())
		require.NoError(t, err)
		assert.EqualValues(t, 2499, deleted)
		assert.EqualValues(t, 3+1, pool.Stat().AcquireCount()-before)
		assert.Equal(t, 2, count(t, pool, "retrybudget_records"))
		assert.Equal(t, 1, count(t, pool, "retrybudget_renewals"))
	})
	t.Run("the store sweeps by itself", func(t *testing.T) {
		pool := migrated(t, server.Schema(t))
		exec(t, pool, stale)
		open(t, pool, pgstore.WithSweepInterval(10*time.Millisecond))
		assert.Eventually(t, func() bool { return count(t, pool, "retrybudget_records") == 0 }, time.Minute, 10*time.Millisecond)
	})
	t.Run("a claim waits for a connection only as long as its caller", func(t *testing.T) {
		pool := migrated(t, server.Schema(t)+" pool_max_conns=1")
		conn, err := pool.Acquire(t.Context())
		require.NoError(t, err)
		defer conn.Release()
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		_, err = open(t, pool).Claim(ctx, claim)
		assert.ErrorIs(t, err, context.DeadlineExceeded)
	})
	t.Run("bad settings", func(t *testing.T) {
		pool := testdb.Pool(t, server.Schema(t))
		_, err := pgstore.New(nil)
		assert.ErrorContains(t, err, "pool")
		_, err = pgstore.New(pool, nil)
		assert.ErrorContains(t, err, "nil")
		_, err = pgstore.New(pool, pgstore.WithSweepInterval(-1))
		assert.ErrorContains(t, err, "WithSweepInterval")
		_, err = pgstore.New(pool, pgstore.WithRenewalRoute(nil))
		assert.ErrorContains(t, err, "WithRenewalRoute")
	})
	t.Run("a renewal route that was built by hand is an error", func(t *testing.T) {
		pool := testdb.Pool(t, server.Schema(t))
		parsed, ownConn, ownAddress := pool.Config(), pool.Config(), pool.Config()
		ownConn.ConnConfig = &pgx.ConnConfig{Config: parsed.ConnConfig.Config}
		ownAddress.ConnConfig.Config = pgconn.Config{Host: parsed.ConnConfig.Host}
		for _, route := range []*pgxpool.Config{{}, {ConnConfig: new(pgx.ConnConfig)}, {ConnConfig: parsed.ConnConfig}, ownConn, ownAddress} {
			_, err := pgstore.New(pool, pgstore.WithRenewalRoute(route))
			assert.ErrorContains(t, err, "pgxpool.ParseConfig")
		}
	})
	t.Run("each renewal of a batch gets its own answer", func(t *testing.T) {
		store := open(t, migrated(t, server.Schema(t)))
		want := []error{nil, idempotency.ErrFinished, idempotency.ErrLeaseLost}
		claims := []idempotency.Claim{claim, claim, claim}
		claims[1].ID[0], claims[1].Holder[0], claims[2].Holder[0] = 9, 8, 7
		for _, c := range claims {
			_, err := store.Claim(t.Context(), c)
			require.NoError(t, err)
		}
		require.NoError(t, store.Finish(t.Context(), claims[1], []byte("kept")))
		var wg sync.WaitGroup
		for i := range 300 {
			wg.Go(func() { assert.ErrorIs(t, store.Renew(t.Context(), claims[i%3]), want[i%3]) })
		}
		wg.Wait()
		store.Close()
		assert.Error(t, store.Renew(t.Context(), claim))
	})
}

func TestBehindPgbouncer(t *testing.T) {
	pooled, _ := testdb.StartPostgres(t).StartPgbouncer(t, 1)
	pool := migrated(t, pooled+" default_query_exec_mode=exec")
	t.Run("the recipe keeps the contract", func(t *testing.T) { storetest.Run(t, open(t, pool)) })
	t.Run("without it, the error names it", func(t *testing.T) {
		_, err := open(t, testdb.Pool(t, pooled)).Claim(t.Context(), claim)
		require.NoError(t, err)
		_, err = open(t, testdb.Pool(t, pooled)).Claim(t.Context(), claim)
		assert.ErrorContains(t, err, "default_query_exec_mode=exec")
	})
}

// A lineWriter drops what nobody is waiting for.
type lineWriter chan string

func (w lineWriter) Write(line []byte) (int, error) {
	select {
	case w <- string(line):
	default:
	}
	return len(line), nil
}
