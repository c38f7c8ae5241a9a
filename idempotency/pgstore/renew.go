package pgstore

import (
	"context"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retrybudget/retrybudget/idempotency"
)

const (
	maxBatch = 5000
	// A renewer uses one connection, but pgx takes up to 15 s to close one that has gone silent, and counts it
	// until then. The other places in the pool let a new one be opened meanwhile.
	ownPoolSize = 8
)

// A renewer sends one statement at a time, for all the renewals that arrived during the last one. So the
// number of leases that a Store can keep does not depend on how far away the database is.
type renewer struct {
	// open ends when the Store is closed.
	open context.Context
	pool *pgxpool.Pool

	mu      sync.Mutex
	queue   []renewal
	sending bool
}

type renewal struct {
	claim    idempotency.Claim
	deadline time.Time
	result   chan<- error
}

func (r *renewer) renew(ctx context.Context, c idempotency.Claim) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	deadline, _ := ctx.Deadline()
	result := make(chan error, 1)

	r.mu.Lock()
	r.queue = append(r.queue, renewal{c, deadline, result})
	if !r.sending {
		r.sending = true
		go r.sendAll()
	}
	r.mu.Unlock()

	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (r *renewer) sendAll() {
	for batch, deadline := r.nextBatch(); len(batch) > 0; batch, deadline = r.nextBatch() {
		ctx, cancel := context.WithDeadline(r.open, deadline)
		results, err := r.send(ctx, batch)
		cancel()
		for i, one := range batch {
			if err != nil {
				one.result <- err
			} else {
				one.result <- results[i]
			}
		}
	}
}

// nextBatch takes the renewals whose callers are still waiting, and returns the latest of their deadlines.
func (r *renewer) nextBatch() (batch []renewal, deadline time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for now := time.Now(); len(r.queue) > 0 && len(batch) < maxBatch; r.queue = r.queue[1:] {
		if one := r.queue[0]; one.deadline.After(now) {
			batch = append(batch, one)
			if one.deadline.After(deadline) {
				deadline = one.deadline
			}
		}
	}
	r.sending = len(batch) > 0
	return batch, deadline
}

// send returns what Renew must give for each member of the batch.
func (r *renewer) send(ctx context.Context, batch []renewal) ([]error, error) {
	var (
		ids, holders [][]byte
		leases       []int64
		results      []error
	)
	for _, one := range batch {
		ids, holders = append(ids, one.claim.ID[:]), append(holders, one.claim.Holder[:])
		leases, results = append(leases, one.claim.Lease.Microseconds()), append(results, idempotency.ErrLeaseLost)
	}
	return results, serialized(func() error {
		var (
			position int
			finished bool
		)
		rows, _ := r.pool.Query(ctx, renewSQL, ids, holders, leases) // ForEachRow returns the error.
		_, err := pgx.ForEachRow(rows, []any{&position, &finished}, func() error {
			if results[position-1] = nil; finished {
				results[position-1] = idempotency.ErrFinished
			}
			return nil
		})
		return err
	})
}
