package dedup_test

import (
	"context"
	"fmt"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/idempotency/pgstore"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
)

// A network lies between a pool and PostgreSQL.
type network struct {
	latency atomic.Int64
	// dialled counts connections. Those numbered up to silenced lose whatever is written to them.
	dialled, silenced atomic.Int32
}

type networkConn struct {
	net.Conn
	network *network
	number  int32
}

func (c networkConn) Write(b []byte) (int, error) {
	if c.number <= c.network.silenced.Load() {
		return len(b), nil
	}
	time.Sleep(time.Duration(c.network.latency.Load()))
	return c.Conn.Write(b)
}

func (n *network) pool(t *testing.T, address string) *pgxpool.Pool {
	config, err := pgxpool.ParseConfig(address)
	require.NoError(t, err)
	config.ConnConfig.DialFunc = func(ctx context.Context, kind, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, kind, address)
		return networkConn{conn, n, n.dialled.Add(1)}, err
	}
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

// pastOneLease is how long a handler must work to outlast the default lease.
const pastOneLease = 12 * time.Second

func TestThousandsOfLeasesAreRenewedOverASlowNetwork(t *testing.T) {
	t.Parallel()
	handlers := underrace.Shrink(2500, 500)
	var far network
	far.latency.Store(int64(5 * ms))
	store := ledgerOn(t, far.pool(t, newLedger(t, testdb.StartPostgres(t))+" pool_max_conns=40")).store
	n := setup{store: store}.serve(t, numbered(work(pastOneLease)))
	var failed atomic.Int32
	rig.InParallel(handlers, func(i int) {
		time.Sleep(time.Duration(i) * ms)
		if n.pay(t.Context(), fmt.Sprint(i)).err != nil {
			failed.Add(1)
		}
	})
	assert.Zero(t, failed.Load())
	assert.NotContains(t, n.seen(), "lease_lost")
}

func TestALeaseOutlastsSilentRenewalConnections(t *testing.T) {
	t.Parallel()
	var flaky network
	address := newLedger(t, testdb.StartPostgres(t))
	renewals, err := pgstore.New(flaky.pool(t, address), pgstore.WithSweepInterval(0))
	require.NoError(t, err)
	t.Cleanup(renewals.Close)
	// Renewals from many goroutines leave the store with as many idle connections as it will ever have.
	rig.InParallel(20, func(int) {
		assert.ErrorIs(t, renewals.Renew(t.Context(), idempotency.Claim{}), idempotency.ErrLeaseLost)
	})
	flaky.silenced.Store(flaky.dialled.Load())

	assertRunsOnce(t, renewals, connect(t, address).store, func() {})
}

// assertRunsOnce sends a payment that outlasts a lease to one server, and its duplicate to another.
// The first run calls during as it begins.
func assertRunsOnce(t *testing.T, first, second idempotency.Store, during func()) {
	began := make(chan struct{})
	h := numbered(func(ctx context.Context) error {
		close(began)
		during()
		return work(pastOneLease)(ctx)
	}, succeed)
	original := setup{store: first}.serve(t, h).payLater(t.Context(), "k")
	<-began
	assert.Equal(t, "1", setup{store: second}.serve(t, h).pay(t.Context(), "k").id(t))
	assert.Equal(t, "1", (<-original).id(t))
}

func TestRenewalsPassAFullPgbouncer(t *testing.T) {
	t.Parallel()
	pooled, direct := testdb.StartPostgres(t).StartPgbouncer(t, 1)
	pool := testdb.Pool(t, pooled+" default_query_exec_mode=exec")
	require.NoError(t, pgstore.Migrate(t.Context(), pool))
	route, err := pgxpool.ParseConfig(direct)
	require.NoError(t, err)
	store, err := pgstore.New(pool, pgstore.WithRenewalRoute(route))
	require.NoError(t, err)
	t.Cleanup(store.Close)

	assertRunsOnce(t, store, connect(t, direct).store, func() {
		go func() {
			_, err := pool.Exec(t.Context(), "SELECT pg_sleep($1)", (pastOneLease - time.Second).Seconds())
			assert.NoError(t, err)
		}()
	})
}

func TestPaymentsThroughPgbouncer(t *testing.T) {
	t.Parallel()
	pooled, _ := testdb.StartPostgres(t).StartPgbouncer(t, 2)
	db := connect(t, pooled+" default_query_exec_mode=exec pool_max_conns=8")
	require.NoError(t, pgstore.Migrate(t.Context(), db.pool))
	_, err := db.pool.Exec(t.Context(), createLedger)
	require.NoError(t, err)

	p := payer{clients: []caller{setup{store: db.store}.serve(t, db.charge).caller}}
	p.run(t, 8, func(n int) bool { return n <= 100 })
	assert.Zero(t, p.resubmitted.Load())
	assert.Equal(t, p.replies, db.entries(t))
	assertReplayed(t, db.store, p.replies)
}
