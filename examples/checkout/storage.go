package main

import (
	"context"
	"strconv"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/idempotency/pgstore"
)

// storage holds the idempotency records and the ledger. FinishTx needs them in one database.
type storage struct {
	store  idempotency.Store
	ledger ledger
	close  func()
}

// openStorage uses PostgreSQL, or memory if url is empty.
func openStorage(ctx context.Context, url string) (storage, error) {
	if url == "" {
		return storage{idempotency.NewMemoryStore(), new(memoryLedger), func() {}}, nil
	}
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return storage{}, err
	}
	// A server that freezes inside a transaction would otherwise keep its key locked past the lease.
	config.ConnConfig.RuntimeParams["idle_in_transaction_session_timeout"] = strconv.FormatInt(lease.Milliseconds(), 10)
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return storage{}, err
	}
	store, err := pgstore.New(pool)
	if err != nil {
		pool.Close()
		return storage{}, err
	}
	return storage{store, postgresLedger{pool}, func() { store.Close(); pool.Close() }}, nil
}

// createTables locks the records for a moment, so replicas do not call it each time that they start.
func createTables(ctx context.Context, url string) error {
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := pgstore.Migrate(ctx, pool); err != nil {
		return err
	}
	_, err = pool.Exec(ctx, createLedger)
	return err
}
