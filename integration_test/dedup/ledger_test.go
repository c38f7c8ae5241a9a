package dedup_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/idempotency/pgstore"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
	"github.com/retrybudget/retrybudget/policy"
)

// The ledger has no unique account, so that nothing but deduplication keeps a payment from repeating.
const (
	createLedger = `CREATE TABLE ledger (id bigserial PRIMARY KEY, account text NOT NULL)`
	insertEntry  = `INSERT INTO ledger (account) VALUES ($1) RETURNING id::text`
)

// newLedger returns the address of a fresh schema, for pools of four connections.
func newLedger(t *testing.T, server *testdb.Postgres) string {
	t.Helper()
	address := server.Schema(t) + " pool_max_conns=4"
	pool := testdb.Pool(t, address)
	defer pool.Close()
	require.NoError(t, pgstore.Migrate(t.Context(), pool))
	_, err := pool.Exec(t.Context(), createLedger)
	require.NoError(t, err)
	return address
}

// A ledger is one server's view of the database.
type ledger struct {
	pool      *pgxpool.Pool
	store     *pgstore.Store
	isolation pgx.TxIsoLevel
	// at is told of each point that a payment passes.
	at func(point)
}

type point string

const (
	beforeEffect point = "before the effect"
	afterEffect  point = "after the effect"
	beforeCommit point = "before the commit"
	afterCommit  point = "after the commit"
)

func connect(t *testing.T, address string) *ledger { return ledgerOn(t, testdb.Pool(t, address)) }

func ledgerOn(t testing.TB, pool *pgxpool.Pool) *ledger {
	t.Helper()
	store, err := pgstore.New(pool)
	require.NoError(t, err)
	t.Cleanup(store.Close)
	return &ledger{pool: pool, store: store, at: func(point) {}}
}

// pauseAt makes each payment call pause at p.
func (l *ledger) pauseAt(p point, pause func()) {
	l.at = func(reached point) {
		if reached == p {
			pause()
		}
	}
}

// transact returns the database's errors as they are.
func (l *ledger) transact(ctx context.Context, req *request) (*response, error) {
	reply := new(response)
	l.at(beforeEffect)
	err := pgx.BeginTxFunc(ctx, l.pool, pgx.TxOptions{IsoLevel: l.isolation}, func(tx pgx.Tx) error {
		if err := tx.QueryRow(ctx, insertEntry, req.GetAccount()).Scan(&reply.ChargeId); err != nil {
			return err
		}
		l.at(afterEffect)
		defer l.at(beforeCommit)
		return pgstore.FinishTx(ctx, tx, reply)
	})
	if err != nil {
		return nil, err
	}
	l.at(afterCommit)
	return reply, nil
}

func (l *ledger) charge(ctx context.Context, req *request) (*response, error) {
	reply, err := l.transact(ctx, req)
	return reply, policy.Temporary(err)
}

// entries returns each account's charge ids.
func (l *ledger) entries(t *testing.T) map[string][]string {
	t.Helper()
	var (
		entries     = map[string][]string{}
		account, id string
	)
	rows, _ := l.pool.Query(t.Context(), `SELECT account, id::text FROM ledger`) // ForEachRow returns its error
	_, err := pgx.ForEachRow(rows, []any{&account, &id}, func() error {
		entries[account] = append(entries[account], id)
		return nil
	})
	require.NoError(t, err)
	return entries
}

// A payer pays numbered accounts, and resubmits each payment under its key, to the next server, until it is answered.
type payer struct {
	clients                     []caller
	next, answered, resubmitted atomic.Int32

	mu      sync.Mutex
	replies map[string][]string
}

func (p *payer) run(t *testing.T, workers int, more func(n int) bool) {
	p.replies = map[string][]string{}
	ctx := within(t, 5*time.Minute)
	rig.InParallel(workers, func(int) {
		for n := int(p.next.Add(1)); more(n) && !t.Failed(); n = int(p.next.Add(1)) {
			req := &request{Account: fmt.Sprint("account-", n)}
			got := p.clients[n%len(p.clients)].send(ctx, req.GetAccount(), req)
			for turn := n + 1; got.code() == codes.Unavailable; turn++ {
				p.resubmitted.Add(1)
				time.Sleep(10 * ms)
				got = p.clients[turn%len(p.clients)].send(ctx, req.GetAccount(), req)
			}
			assert.NoError(t, got.err)
			p.mu.Lock()
			p.replies[req.GetAccount()] = []string{got.GetChargeId()}
			p.mu.Unlock()
			p.answered.Add(1)
		}
	})
}
