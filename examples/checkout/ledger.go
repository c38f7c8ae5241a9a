package main

import (
	"context"
	"log/slog"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/retrybudget/retrybudget/idempotency/pgstore"
)

type entryKind string

const (
	charged  entryKind = "charge"
	refunded entryKind = "refund"
	shipped  entryKind = "shipment"
)

// An entry is one effect of the payment or shipping service.
type entry struct {
	id    string
	kind  entryKind
	order string
	cents int64
	label string
}

// A ledger keeps entries. The handler passes the reply that it is about to return.
type ledger interface {
	write(ctx context.Context, e entry, reply proto.Message) error
}

const (
	createLedger = `CREATE TABLE IF NOT EXISTS example_entries (
		id text PRIMARY KEY, kind text NOT NULL, order_id text NOT NULL, cents bigint NOT NULL, label text NOT NULL)`
	insertEntry = `INSERT INTO example_entries (id, kind, order_id, cents, label) VALUES ($1, $2, $3, $4, $5)`
)

// postgresLedger commits each entry together with its idempotency record, so that no crash can part them.
type postgresLedger struct{ pool *pgxpool.Pool }

func (l postgresLedger) write(ctx context.Context, e entry, reply proto.Message) error {
	err := pgx.BeginFunc(ctx, l.pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, insertEntry, e.id, e.kind, e.order, e.cents, e.label); err != nil {
			return err
		}
		return pgstore.FinishTx(ctx, tx, reply)
	})
	if err != nil {
		// Unavailable allows a rerun. That is safe even if the commit went through unheard.
		slog.ErrorContext(ctx, "the ledger failed", "error", err)
		return status.Error(codes.Unavailable, "the ledger is unavailable")
	}
	return nil
}

// memoryLedger goes with a memory store. A crash loses both, so they need no transaction.
type memoryLedger struct {
	mu      sync.Mutex
	entries []entry
}

func (l *memoryLedger) write(_ context.Context, e entry, _ proto.Message) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries = append(l.entries, e)
	return nil
}
