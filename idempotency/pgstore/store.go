// Package pgstore keeps idempotency records in PostgreSQL, by the database's clock.
//
// A handler whose effect is in the same database can call [FinishTx] in its transaction. The effect and
// the record then commit together, so the effect happens exactly once even if servers crash.
package pgstore

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retrybudget/retrybudget/idempotency"
)

const statementTimeout = 5 * time.Second

// SQLSTATE codes.
const (
	invalidText          = "22P02"
	unknownStatement     = "26000"
	duplicateStatement   = "42P05"
	serializationFailure = "40001"
	undefinedTable       = "42P01"
)

// A Store is an [idempotency.Store] that calls itself durable. It is safe for concurrent use.
type Store struct {
	config
	pool    *pgxpool.Pool
	renewer *renewer
	// forValues is a pool of the Store's own, for idempotency.Remember.
	forValues *pgxpool.Pool
	stop      context.CancelFunc
	sweeper   sync.WaitGroup
}

// New returns a Store on pool, which must reach the primary. It sends nothing to the database, and
// creates no table: see [Migrate]. Close the Store after the gRPC server has stopped, and before the pool.
//
// Leases are renewed in batches on one further connection, so that handlers which fill the pool do not
// lose their keys. It is made like the pool's when first needed; see also [WithRenewalRoute]. The values
// of idempotency.Remember use up to eight more, so that a handler can ask for one inside its transaction.
func New(pool *pgxpool.Pool, opts ...Option) (*Store, error) {
	if pool == nil {
		return nil, errors.New("pgstore.New needs a pool")
	}
	settings, err := newConfig(opts)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	s := &Store{config: settings, pool: pool, stop: cancel}
	route := cmp.Or(s.renewalRoute, pool.Config())
	forRenewals, err := newOwnPool(ctx, route)
	if err == nil {
		s.forValues, err = newOwnPool(ctx, route) // It cannot fail where the first has not.
	}
	if err != nil {
		cancel()
		return nil, failure("pool for renewals", err)
	}
	s.renewer = &renewer{open: ctx, pool: forRenewals}
	if s.sweepInterval > 0 {
		s.sweeper.Go(func() { s.sweep(ctx) })
	}
	return s, nil
}

// Close stops the sweeping and closes the Store's own connections. It leaves the pool open.
func (s *Store) Close() {
	s.stop()
	s.sweeper.Wait()
	s.renewer.pool.Close()
	s.forValues.Close()
}

// newOwnPool returns a pool that has no connection until it is used.
func newOwnPool(ctx context.Context, route *pgxpool.Config) (*pgxpool.Pool, error) {
	route = route.Copy()
	route.MaxConns, route.MinConns, route.MinIdleConns = ownPoolSize, 0, 0
	return pgxpool.NewWithConfig(ctx, route)
}

// poolFor tells a value of Remember by its holder, which is the start of its ID. A value is claimed while its handler
// runs. If every handler held a connection of the user's pool and waited for another, none would get one.
func (s *Store) poolFor(c idempotency.Claim) *pgxpool.Pool {
	if bytes.HasPrefix(c.ID[:], c.Holder[:]) {
		return s.forValues
	}
	return s.pool
}

// Durable returns true. That holds as far as the database keeps what it has committed.
func (s *Store) Durable() bool { return true }

// Claim implements [idempotency.Store]. ctx ends the wait for a connection. A statement once sent
// has 5 s whatever ctx does, since a claim that commits unheard locks its key for a whole lease.
func (s *Store) Claim(ctx context.Context, c idempotency.Claim) (idempotency.Entry, error) {
	var entry idempotency.Entry
	err := s.poolFor(c).AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), statementTimeout)
		defer cancel()
		return serialized(func() error {
			return conn.QueryRow(ctx, claimSQL, c.ID[:], c.Holder[:], c.Fingerprint[:], c.Lease.Microseconds(), c.Retention.Microseconds()).
				Scan(&entry.Granted, &entry.Mismatch, &entry.Result)
		})
	})
	if err != nil {
		return idempotency.Entry{}, failure("claim", err)
	}
	return entry, nil
}

// Renew implements [idempotency.Store].
func (s *Store) Renew(ctx context.Context, c idempotency.Claim) error {
	return failure("renew", s.renewer.renew(ctx, c))
}

// Finish implements [idempotency.Store].
func (s *Store) Finish(ctx context.Context, c idempotency.Claim, result []byte) error {
	return failure("finish", change(ctx, s.poolFor(c), c, finishSQL, c.Retention.Microseconds(), result))
}

// Release implements [idempotency.Store]. It waits for a commit that is under way.
func (s *Store) Release(ctx context.Context, c idempotency.Claim) error {
	return failure("release", change(ctx, s.poolFor(c), c, releaseSQL))
}

// change runs a statement on the holder's unfinished record, and says why if there is none.
func change(ctx context.Context, pool *pgxpool.Pool, c idempotency.Claim, sql string, more ...any) error {
	return serialized(func() error {
		tag, err := pool.Exec(ctx, sql, append([]any{c.ID[:], c.Holder[:]}, more...)...)
		if err != nil || tag.RowsAffected() == 1 {
			return err
		}
		// A statement of its own, so that it sees a commit that the first one waited for.
		var finished bool
		if err := pool.QueryRow(ctx, finishedSQL, c.ID[:], c.Holder[:]).Scan(&finished); err != nil {
			return err
		}
		if finished {
			return idempotency.ErrFinished
		}
		return idempotency.ErrLeaseLost
	})
}

// serialized repeats a statement that lost a race, as happens where the default isolation level is
// above READ COMMITTED. The statement's context ends the loop.
func serialized(statement func() error) error {
	for {
		if err := statement(); sqlState(err) != serializationFailure {
			return err
		}
	}
}

// stateError is an error from the server, through pgx or another driver of database/sql.
type stateError interface {
	error
	SQLState() string
}

func sqlState(err error) string {
	if e, ok := errors.AsType[stateError](err); ok {
		return e.SQLState()
	}
	return ""
}

func failure(action string, err error) error {
	switch {
	case err == nil:
		return nil
	case sqlState(err) == undefinedTable:
		return fmt.Errorf("pgstore: %s: %w; apply pgstore.Migrate, or check the search_path", action, err)
	case sqlState(err) == unknownStatement, sqlState(err) == duplicateStatement:
		return fmt.Errorf("pgstore: %s: %w; behind pgbouncer, add default_query_exec_mode=exec to the connection string", action, err)
	default:
		return fmt.Errorf("pgstore: %s: %w", action, err)
	}
}
