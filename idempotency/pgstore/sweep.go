package pgstore

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"github.com/retrybudget/retrybudget/internal/clock"
)

const sweepBatch = 1000

// DeleteExpired deletes the records that have expired, 1,000 to a transaction, and returns how many.
// Servers may call it at the same time. It only frees space: an expired record is ignored either way.
func (s *Store) DeleteExpired(ctx context.Context) (int64, error) {
	records, err := s.deleteInBatches(ctx, sweepRecordsSQL)
	if err == nil {
		_, err = s.deleteInBatches(ctx, sweepRenewalsSQL)
	}
	return records, failure("delete expired records", err)
}

func (s *Store) deleteInBatches(ctx context.Context, sql string) (total int64, err error) {
	for deleted := int64(sweepBatch); deleted == sweepBatch && err == nil; total += deleted {
		err = serialized(func() error {
			tag, err := s.pool.Exec(ctx, sql, sweepBatch)
			deleted = tag.RowsAffected()
			return err
		})
	}
	return total, err
}

func (s *Store) sweep(ctx context.Context) {
	for clock.Sleep(ctx, s.sweepInterval); ctx.Err() == nil; clock.Sleep(ctx, s.sweepInterval) {
		// A connection that hangs must not end the sweeping for good. The next sweep takes up the rest.
		bounded, cancel := context.WithTimeout(ctx, max(s.sweepInterval, time.Minute))
		_, err := s.DeleteExpired(bounded)
		cancel()
		if err != nil && ctx.Err() == nil {
			cmp.Or(s.logger, slog.Default()).LogAttrs(ctx, slog.LevelWarn,
				"expired idempotency records could not be deleted", slog.String("error", err.Error()))
		}
	}
}
