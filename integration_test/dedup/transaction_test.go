package dedup_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/idempotency/pgstore"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
	"github.com/retrybudget/retrybudget/policy"
)

// paidOnce checks that the ledger has one entry, and that each answer names it.
func paidOnce(t *testing.T, db *ledger, answers ...answer) {
	t.Helper()
	for _, a := range answers {
		assert.Equal(t, map[string][]string{"a": {a.id(t)}}, db.entries(t))
	}
}

func TestTransactions(t *testing.T) {
	t.Parallel()
	server := testdb.StartPostgres(t)
	run := func(name string, test func(t *testing.T, address string)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, newLedger(t, server))
		})
	}

	run("the record commits with the effect, and nothing is saved after", func(t *testing.T, address string) {
		db := connect(t, address)
		l := &link{Store: db.store}
		n := setup{store: l}.serve(t, func(ctx context.Context, req *request) (*response, error) {
			assert.NoError(t, annotate(ctx))
			return db.transact(ctx, req)
		})
		first, second := n.pay(t.Context(), "k"), n.pay(t.Context(), "k")
		paidOnce(t, db, first, second)
		assertAnnotated(t, second)
		assert.Equal(t, []string{"durable"}, first.trailer[ack])
		assert.EqualValues(t, 2, l.trips.Load(), "a claim for each call")
		assert.NoError(t, n.pay(t.Context(), "").err, "a call with no key")
	})
	run("database/sql works", func(t *testing.T, address string) {
		db := connect(t, address)
		handle := stdlib.OpenDBFromPool(db.pool)
		t.Cleanup(func() { assert.NoError(t, handle.Close()) })
		n := setup{store: db.store}.serve(t, func(ctx context.Context, req *request) (*response, error) {
			reply := new(response)
			tx, err := handle.BeginTx(ctx, nil)
			if err != nil {
				return nil, err
			}
			err = errors.Join(tx.QueryRowContext(ctx, insertEntry, req.GetAccount()).Scan(&reply.ChargeId), pgstore.FinishSQLTx(ctx, tx, reply), tx.Commit())
			return nil, errors.Join(err, errDown) // so that only the record can give the reply
		})
		paidOnce(t, db, n.pay(t.Context(), "k"), n.pay(t.Context(), "k"))
	})
	for name, c := range map[string]struct {
		err  error
		seen string
	}{
		"frees the key whatever the code":    {status.Error(codes.Internal, "x"), "[released released]"},
		"keeps an error that forbids reruns": {policy.Permanent(errDown), "[executed replayed]"},
	} {
		run("a rollback "+name, func(t *testing.T, address string) {
			db := connect(t, address)
			n := setup{store: db.store}.serve(t, numbered(func(ctx context.Context) error {
				return pgx.BeginFunc(ctx, db.pool, func(tx pgx.Tx) error {
					assert.NoError(t, pgstore.FinishTx(ctx, tx, new(response)))
					return c.err
				})
			}))
			for range 2 {
				assert.EqualError(t, n.pay(t.Context(), "k").err, c.err.Error())
			}
			assert.Equal(t, c.seen, n.seen())
		})
	}
	run("another reply after a commit that failed is kept", func(t *testing.T, address string) {
		db := connect(t, address)
		_, err := db.pool.Exec(t.Context(), `ALTER TABLE ledger ADD UNIQUE (account) INITIALLY DEFERRED; INSERT INTO ledger (account) VALUES ('a')`)
		require.NoError(t, err)
		n := setup{store: db.store}.serve(t, onError(db, func(context.Context, *request) (*response, error) {
			return &response{ChargeId: "declined"}, nil
		}))
		for range 2 {
			assert.Equal(t, "declined", n.pay(t.Context(), "k").id(t))
		}
		n.ran(t, 1)
	})
	run("unrelated SERIALIZABLE transactions seldom conflict", func(t *testing.T, address string) {
		db := connect(t, address)
		db.isolation = pgx.Serializable
		db.pauseAt(beforeCommit, func() { time.Sleep(2 * ms) })
		n := setup{store: db.store}.serve(t, db.transact)
		rig.InParallel(4, func(worker int) {
			for i := range 50 {
				account := fmt.Sprint(worker, "-", i)
				n.send(t.Context(), account, &request{Account: account})
			}
		})
		assert.Greater(t, len(db.entries(t)), 190)
	})
	run("a reply of another method is refused", func(t *testing.T, address string) {
		db := connect(t, address)
		n := setup{store: db.store}.serve(t, numbered(func(ctx context.Context) error {
			return pgx.BeginFunc(ctx, db.pool, func(tx pgx.Tx) error { return pgstore.FinishTx(ctx, tx, new(request)) })
		}))
		assert.ErrorContains(t, n.pay(t.Context(), "k").err, "replies with retrybudget.testsvc.v1.ChargeResponse")
	})

	run("handlers that fill the pool past their leases finish once", func(t *testing.T, address string) {
		outlastLeases(t, address, pgx.ReadCommitted, 4)
	})
	run("REPEATABLE READ past the lease finishes once", func(t *testing.T, address string) { outlastLeases(t, address, pgx.RepeatableRead, 4) })
	run("SERIALIZABLE past the lease finishes once", func(t *testing.T, address string) { outlastLeases(t, address, pgx.Serializable, 1) })

	for _, isolation := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead} {
		run("a stalled holder cannot commit, even past an error, in "+string(isolation), func(t *testing.T, address string) {
			db := connect(t, address)
			resume := stall(t, db.store, "k", func(ctx context.Context, pause func()) (*response, error) {
				return nil, pgx.BeginTxFunc(ctx, db.pool, pgx.TxOptions{IsoLevel: isolation}, func(tx pgx.Tx) error {
					_, err := tx.Exec(ctx, insertEntry, "stale")
					pause()
					fenced := pgstore.FinishTx(ctx, tx, new(response))
					assert.Error(t, fenced)
					assert.Equal(t, isolation == pgx.ReadCommitted, errors.Is(fenced, idempotency.ErrLeaseLost))
					return err
				})
			})
			db.pauseAt(beforeEffect, func() { assert.Equal(t, codes.Unavailable, resume().code()) })
			heir := setup{store: db.store}.serve(t, db.transact)
			paidOnce(t, db, heir.pay(t.Context(), "k"), heir.pay(t.Context(), "k"))
		})
	}
	run("a holder that stalls just before its commit is waited for, on no connection", func(t *testing.T, address string) {
		stalled, db := connect(t, address), connect(t, address)
		slow, polls := &link{Store: stalled.store}, &link{Store: db.store}
		slow.cutRenewals.Store(true)
		other := setup{store: polls}.serve(t, db.transact)
		var second <-chan answer
		stalled.pauseAt(beforeCommit, func() {
			time.Sleep(150 * ms)
			second = other.payLater(t.Context(), "k")
			eventually(t, func() bool { return polls.trips.Load() > 3 })
		})
		first := setup{store: slow, options: []idempotency.Option{idempotency.WithLease(100 * ms)}}.serve(t, func(ctx context.Context, req *request) (*response, error) {
			return stalled.transact(context.WithoutCancel(ctx), req)
		}).pay(t.Context(), "k")
		paidOnce(t, db, first, <-second)
		other.ran(t, 0)
	})

	for name, h := range map[string]func(*ledger) handler{
		"returns the error":  func(db *ledger) handler { return db.transact },
		"calls it temporary": func(db *ledger) handler { return db.charge },
		"calls it permanent": func(db *ledger) handler {
			return onError(db, func(_ context.Context, _ *request) (*response, error) { return nil, policy.Permanent(errDown) })
		},
		"tries its own again": func(db *ledger) handler { return onError(db, db.transact) },
	} {
		run("a commit whose acknowledgement is lost stands, if the handler "+name, func(t *testing.T, address string) {
			db, lost := losingFirstCommit(t, address)
			n := setup{store: db.store}.serve(t, h(db))
			paidOnce(t, db, n.pay(t.Context(), "k"), n.pay(t.Context(), "k"))
			assert.True(t, lost.Load())
			assert.Equal(t, "[executed replayed]", n.seen())
		})
		run("it stands if the store cannot be asked either, and the handler "+name, func(t *testing.T, address string) {
			db, _ := losingFirstCommit(t, address)
			l := &link{Store: db.store}
			l.cutSaves.Store(true)
			n := setup{store: l}.serve(t, h(db))
			assert.Equal(t, codes.Unavailable, n.pay(t.Context(), "k").code())
			l.cutSaves.Store(false)
			eventually(t, func() bool { return l.unsaved.Load() == 0 })
			paidOnce(t, db, n.pay(t.Context(), "k"))
		})
	}
}

func onError(db *ledger, then handler) handler {
	return func(ctx context.Context, req *request) (*response, error) {
		if reply, err := db.transact(ctx, req); err == nil {
			return reply, nil
		}
		return then(ctx, req)
	}
}

// outlastLeases holds transactions open for longer than a lease, while another server waits to take them over.
func outlastLeases(t *testing.T, address string, isolation pgx.TxIsoLevel, handlers int) {
	const lease = 2 * time.Second
	busy, idle := connect(t, address), connect(t, address)
	busy.isolation = isolation
	var inside sync.WaitGroup
	inside.Add(handlers)
	busy.pauseAt(afterEffect, func() {
		inside.Done()
		inside.Wait()
		assert.EqualValues(t, handlers, busy.pool.Stat().AcquiredConns())
		time.Sleep(lease + lease/2)
	})
	a := setup{store: busy.store, options: []idempotency.Option{idempotency.WithLease(lease)}}.serve(t, busy.transact)
	b := setup{store: idle.store}.serve(t, idle.transact)

	ids := make([]string, 2*handlers)
	rig.InParallel(len(ids), func(i int) {
		n, account := a, fmt.Sprint(i/2)
		if i%2 == 1 {
			inside.Wait()
			n = b
		}
		ids[i] = n.send(t.Context(), account, &request{Account: account}).id(t)
	})
	a.ran(t, handlers)
	b.ran(t, 0)
	entries := idle.entries(t)
	for i, id := range ids {
		assert.Equal(t, []string{id}, entries[fmt.Sprint(i/2)])
	}
}

// losingFirstCommit returns a ledger whose first COMMIT reaches the database, and whose connection then breaks.
func losingFirstCommit(t *testing.T, address string) (*ledger, *atomic.Bool) {
	config, err := pgxpool.ParseConfig(address)
	require.NoError(t, err)
	lost := new(atomic.Bool)
	config.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		return lossyConn{conn, lost}, err
	}
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return ledgerOn(t, pool), lost
}

type lossyConn struct {
	net.Conn
	lost *atomic.Bool
}

func (c lossyConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if bytes.Contains(b[:n], []byte("COMMIT")) && c.lost.CompareAndSwap(false, true) {
		return 0, errors.Join(net.ErrClosed, c.Close())
	}
	return n, err
}
