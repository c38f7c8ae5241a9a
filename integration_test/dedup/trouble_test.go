package dedup_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
)

// logTo is for a test that reads the log only while the server is at rest.
func logTo(log *bytes.Buffer) idempotency.Option {
	return idempotency.WithLogger(slog.New(slog.NewTextHandler(log, nil)))
}

// A hungStore holds renewals until deaf is closed, whatever their context, and if told to, claims until theirs ends.
type hungStore struct {
	idempotency.Store
	claims bool
	deaf   chan struct{}
}

func (s hungStore) Claim(ctx context.Context, c idempotency.Claim) (idempotency.Entry, error) {
	if s.claims {
		return idempotency.Entry{}, work(time.Hour)(ctx)
	}
	return s.Store.Claim(ctx, c)
}

func (s hungStore) Renew(context.Context, idempotency.Claim) error {
	<-s.deaf
	return errCut
}

// A slowSaver takes 3 s to finish a record.
type slowSaver struct{ idempotency.Store }

func (s slowSaver) Finish(ctx context.Context, c idempotency.Claim, result []byte) error {
	if err := work(3 * time.Second)(ctx); err != nil {
		return err
	}
	return s.Store.Finish(ctx, c, result)
}

func TestStoreUnreachable(t *testing.T) {
	bubble(t, "is Unavailable, and its cause is logged once a second", func(t *testing.T) {
		var log bytes.Buffer
		n, _, l := pair(t, numbered(), logTo(&log))
		l.cut.Store(true)
		for range 11 {
			got := n.send(t.Context(), "secret-key", &request{Note: "secret-note"})
			assert.Equal(t, codes.Unavailable, got.code())
			assert.NotContains(t, got.err.Error(), "db.internal")
			time.Sleep(100 * ms)
		}
		n.ran(t, 0)
		assert.Equal(t, 11, strings.Count(n.seen(), "store_failed"))
		assert.Equal(t, 2, strings.Count(log.String(), "db.internal"))
		assert.Contains(t, log.String(), "count=10")
		assert.NotContains(t, log.String(), "secret")

		assert.Equal(t, "1", n.pay(t.Context(), "").id(t), "a call with no key needs no store")
		l.cut.Store(false)
		assert.Equal(t, "2", n.pay(t.Context(), "secret-key").id(t))
	})
	bubble(t, "is not waited for without end", func(t *testing.T) {
		n := setup{store: hungStore{Store: idempotency.NewMemoryStore(), claims: true}}.serve(t, numbered())
		start := time.Now()
		rig.InParallel(20, func(int) { assert.Equal(t, codes.Unavailable, n.pay(t.Context(), "k").code()) })
		assert.Equal(t, 5*time.Second, time.Since(start))
		n.ran(t, 0)
	})
}

func TestSavingFails(t *testing.T) {
	bubble(t, "the reply is delivered, and saved once the store is back", func(t *testing.T) {
		var log bytes.Buffer
		a, b, l := pair(t, numbered(), logTo(&log))
		l.cutSaves.Store(true)
		assert.Equal(t, "1", a.pay(t.Context(), "k").id(t))
		assert.Equal(t, "1", a.pay(within(t, ms), "k").id(t), "its own server answers meanwhile")
		assert.Contains(t, log.String(), "could not be saved")

		there := b.payLater(t.Context(), "k")
		time.Sleep(40 * time.Second)
		l.cutSaves.Store(false)
		assert.Equal(t, "1", (<-there).id(t))
		assert.Equal(t, "[save_failed executed replayed]", a.seen())
	})
	bubble(t, "a slow save holds the reply back for a second", func(t *testing.T) {
		store, h := idempotency.NewMemoryStore(), numbered()
		start := time.Now()
		assert.Equal(t, "1", setup{store: slowSaver{store}}.serve(t, h).pay(t.Context(), "k").id(t))
		assert.Equal(t, time.Second, time.Since(start))
		assert.Equal(t, "1", setup{store: store}.serve(t, h).pay(t.Context(), "k").id(t))
	})
	bubble(t, "a failed release is tried again", func(t *testing.T) {
		a, b, l := pair(t, numbered(rig.Fail(errDown), succeed))
		l.cutSaves.Store(true)
		assert.EqualError(t, a.pay(t.Context(), "k").err, errDown.Error())
		l.cutSaves.Store(false)
		assert.Equal(t, "2", b.pay(within(t, time.Second), "k").id(t))
	})
	bubble(t, "the save is given up after a minute, and the key frees up", func(t *testing.T) {
		a, b, l := pair(t, numbered())
		l.cutSaves.Store(true)
		start := time.Now()
		a.pay(t.Context(), "k")
		assert.Equal(t, "2", b.pay(t.Context(), "k").id(t))
		assert.InDelta(t, 66, time.Since(start).Seconds(), 6)
		assert.Equal(t, "[save_failed executed save_failed]", a.seen())
		assert.Equal(t, "2", a.pay(t.Context(), "k").id(t))
	})
	bubble(t, "at most 64 MiB wait", func(t *testing.T) {
		n, _, l := pair(t, func(context.Context, *request) (*response, error) {
			return &response{Receipt: make([]byte, 1<<20-16<<10-100)}, nil
		})
		l.cutSaves.Store(true)
		for i := range 66 {
			require.NoError(t, n.pay(t.Context(), fmt.Sprint(i)).err)
		}
		synctest.Wait()
		assert.Equal(t, 66+2, strings.Count(n.seen(), "save_failed"))
		l.cutSaves.Store(false)
		time.Sleep(time.Second)
	})
}

func TestLeaseLost(t *testing.T) {
	untilCancelled := func(t *testing.T) func(context.Context) error {
		return func(ctx context.Context) error {
			<-ctx.Done()
			assert.ErrorIs(t, context.Cause(ctx), idempotency.ErrLeaseLost)
			return fmt.Errorf("interrupted: %v", ctx.Err()) //nolint:errorlint // as a handler that hides the cause would
		}
	}
	bubble(t, "a server that is cut off cancels its handler as the lease ends", func(t *testing.T) {
		var log bytes.Buffer
		a, b, l := pair(t, numbered(untilCancelled(t), succeed), logTo(&log))
		l.cutRenewals.Store(true)
		start := time.Now()
		assert.Equal(t, codes.Unavailable, a.pay(t.Context(), "k").code())
		assert.InDelta(t, 10, time.Since(start).Seconds(), 0.001)
		assert.Equal(t, "[lease_lost]", a.seen())
		assert.Contains(t, log.String(), "lost the lease")
		assert.Equal(t, "2", b.pay(t.Context(), "k").id(t))
	})
	bubble(t, "a server whose renewal never returns cancels its handler", func(t *testing.T) {
		store := hungStore{Store: idempotency.NewMemoryStore(), deaf: make(chan struct{})}
		defer close(store.deaf)
		start := time.Now()
		assert.Equal(t, codes.Unavailable, setup{store: store}.serve(t, numbered(untilCancelled(t))).pay(t.Context(), "k").code())
		assert.Equal(t, 10*time.Second, time.Since(start))
	})
	bubble(t, "a server that the store disowns cancels its handler", func(t *testing.T) {
		store := &watchedStore{Store: idempotency.NewMemoryStore()}
		first := setup{store: store}.serve(t, numbered(untilCancelled(t))).payLater(t.Context(), "k")
		synctest.Wait()
		require.NoError(t, store.Release(t.Context(), *store.last.Load()))
		start := time.Now()
		assert.Equal(t, codes.Unavailable, (<-first).code())
		assert.Equal(t, 10*time.Second/3, time.Since(start))
	})
	bubble(t, "a shorter outage costs nothing", func(t *testing.T) {
		a, b, l := pair(t, numbered(work(20*time.Second)))
		first := a.payLater(t.Context(), "k")
		synctest.Wait()
		second := b.payLater(t.Context(), "k")
		l.cut.Store(true)
		time.Sleep(9 * time.Second)
		l.cut.Store(false)
		assert.Equal(t, "11", (<-first).id(t)+(<-second).id(t))
	})
	bubble(t, "a success that nobody contested is still kept", func(t *testing.T) {
		a, b, l := pair(t, numbered(func(context.Context) error { time.Sleep(time.Minute); return nil }))
		l.cutRenewals.Store(true)
		assert.Equal(t, "11", a.pay(t.Context(), "k").id(t)+b.pay(t.Context(), "k").id(t))
	})
}

func TestMemoryStoreFull(t *testing.T) {
	small := func(t *testing.T, refuse bool) idempotency.Store {
		store, err := idempotency.NewLimitedMemoryStore(idempotency.MemoryLimit{Bytes: 1024, Refuse: refuse})
		require.NoError(t, err)
		return store
	}
	bubble(t, "evicts the oldest, and says so", func(t *testing.T) {
		var log bytes.Buffer
		n := setup{store: small(t, false), options: []idempotency.Option{logTo(&log)}}.serve(t, numbered())
		for _, key := range []string{"a", "b", "c", "d", "e", "b"} {
			n.pay(t.Context(), key)
		}
		assert.Equal(t, "[executed executed executed executed evicted executed replayed]", n.seen())
		assert.Contains(t, log.String(), "drops records early")
		assert.Equal(t, "6", n.pay(t.Context(), "a").id(t))
	})
	bubble(t, "can be set to refuse new keys until some expire", func(t *testing.T) {
		n := setup{store: small(t, true), options: []idempotency.Option{idempotency.WithRetention(time.Minute)}}.serve(t, numbered())
		for _, key := range []string{"a", "b", "c", "d"} {
			n.pay(t.Context(), key)
		}
		assert.Equal(t, codes.ResourceExhausted, n.pay(t.Context(), "e").code())
		assert.Equal(t, "1", n.pay(t.Context(), "a").id(t))
		time.Sleep(time.Minute)
		assert.Equal(t, "5", n.pay(t.Context(), "e").id(t))
	})
}
