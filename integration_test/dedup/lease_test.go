package dedup_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
)

func TestAHolderThatWasTakenOver(t *testing.T) {
	declined := status.Error(codes.FailedPrecondition, "declined")
	// stale returns a handler that ignores its context for 20 s, and then says that the payment was declined.
	stale := func(err error) handler {
		return func(context.Context, *request) (*response, error) {
			time.Sleep(20 * time.Second)
			return &response{ChargeId: "declined"}, err
		}
	}
	takeOver := func(t *testing.T, first, heir handler) (_ <-chan answer, second *node, l *link) {
		l = &link{Store: idempotency.NewMemoryStore()}
		l.cutRenewals.Store(true)
		got := setup{store: l}.serve(t, first).payLater(t.Context(), "k")
		time.Sleep(11 * time.Second)
		second = setup{store: l.Store}.serve(t, heir)
		second.payLater(t.Context(), "k")
		synctest.Wait()
		return got, second, l
	}
	bubble(t, "gives its heir's answer in place of its own reply", func(t *testing.T) {
		first, _, _ := takeOver(t, stale(nil), numbered())
		got := <-first
		assert.Equal(t, "1", got.id(t))
		assert.Equal(t, []string{"true"}, got.trailer[replayed])
	})
	bubble(t, "gives its heir's answer in place of an error that would be kept", func(t *testing.T) {
		first, _, _ := takeOver(t, stale(policy.Permanent(declined)), numbered())
		assert.Equal(t, "1", (<-first).id(t))
	})
	bubble(t, "gives Unavailable while its heir is running", func(t *testing.T) {
		first, _, _ := takeOver(t, stale(nil), numbered(work(25*time.Second)))
		assert.Equal(t, codes.Unavailable, (<-first).code())
	})
	bubble(t, "gives Unavailable if the store fails after it has refused a renewal", func(t *testing.T) {
		first, _, l := takeOver(t, stale(nil), numbered())
		l.cutRenewals.Store(false)
		time.Sleep(2 * time.Second)
		l.cut.Store(true)
		assert.Equal(t, codes.Unavailable, (<-first).code())
		time.Sleep(2 * time.Minute)
	})
	bubble(t, "keeps its own result if its heir released the key", func(t *testing.T) {
		first, second, _ := takeOver(t, stale(nil), numbered(rig.Fail(errDown), succeed))
		assert.Equal(t, "declined", (<-first).id(t))
		assert.Equal(t, "declined", second.pay(t.Context(), "k").id(t))
	})
}

// A panickyHandler is a log that panics on every line.
type panickyHandler struct{ slog.Handler }

func (panickyHandler) Handle(context.Context, slog.Record) error { panic("bug") }

func TestAHookThatPanicsHoldsNothing(t *testing.T) {
	var log bytes.Buffer
	for name, hooks := range map[string][]idempotency.Option{
		"an observer": {logTo(&log), idempotency.WithObserver(func(context.Context, idempotency.Event) { panic("bug") })},
		"a logger":    {idempotency.WithLogger(slog.New(panickyHandler{slog.NewTextHandler(io.Discard, nil)}))},
	} {
		bubble(t, name, func(t *testing.T) {
			a, b, l := pair(t, numbered(), hooks...)
			l.cutSaves.Store(true)
			assert.Equal(t, "1", a.pay(t.Context(), "k").id(t))
			assert.Equal(t, "2", b.pay(within(t, 2*time.Minute), "k").id(t), "the lease ends once saving is given up")
		})
	}
	assert.Contains(t, log.String(), "an observer of deduplication panicked")

	bubble(t, "a store", func(t *testing.T) {
		store := &watchedStore{Store: idempotency.NewMemoryStore(), spoil: func([]byte) []byte { panic("bug") }}
		catch := recovery.UnaryServerInterceptor(recovery.WithRecoveryHandler(func(any) error { return errDown }))
		require.Error(t, setup{store: store, outside: []grpc.UnaryServerInterceptor{catch}}.serve(t, numbered()).pay(t.Context(), "k").err)
		assert.NoError(t, setup{store: store.Store}.serve(t, numbered()).pay(within(t, 11*time.Second), "k").err)
	})
}

// A silentStore has a number of pooled connections that never answer a renewal.
type silentStore struct {
	idempotency.Store
	silent atomic.Int32
}

func (s *silentStore) Renew(ctx context.Context, c idempotency.Claim) error {
	if s.silent.Add(-1) >= 0 {
		return work(time.Hour)(ctx)
	}
	return s.Store.Renew(ctx, c)
}

func TestARenewalDoesNotWaitForASilentConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &silentStore{Store: idempotency.NewMemoryStore()}
		store.silent.Store(7)
		assert.Equal(t, "1", setup{store: store}.serve(t, numbered(work(12*time.Second))).pay(t.Context(), "k").id(t))
	})
}

func TestDetachedHandlersAreBounded(t *testing.T) {
	bubble(t, "by default", func(t *testing.T) {
		const callers = 200
		n := setup{}.serve(t, numbered(succeed, work(time.Hour)))
		require.NoError(t, n.pay(t.Context(), "finished").err)
		rig.InParallel(callers, func(caller int) {
			for i := range 10 {
				assert.Error(t, n.pay(within(t, 30*ms), fmt.Sprint(caller, "-", i)).err)
			}
		})
		assert.InDelta(t, 1+1000+callers/2, n.runs.Load(), callers/2)
		assert.Equal(t, codes.ResourceExhausted, n.pay(t.Context(), "new").code())
		assert.Contains(t, n.seen(), "overloaded")
		assert.Equal(t, "1", n.pay(t.Context(), "finished").id(t), "a duplicate is still answered")

		time.Sleep(31 * time.Second)
		runs := n.runs.Load()
		assert.Equal(t, codes.DeadlineExceeded, n.pay(within(t, ms), "new").code())
		assert.Equal(t, runs+1, n.runs.Load(), "a refused key runs once the handlers have ended")
	})
	bubble(t, "below MaxConcurrentStreams, so that the connection keeps answering", func(t *testing.T) {
		n := setup{
			options: []idempotency.Option{idempotency.WithMaxDetached(10)}, server: []grpc.ServerOption{grpc.MaxConcurrentStreams(20)},
		}.serve(t, numbered(work(time.Hour)))
		rig.InParallel(10, func(caller int) {
			for i := range 10 {
				assert.Error(t, n.pay(within(t, 30*ms), fmt.Sprint(caller, "-", i)).err)
				time.Sleep(ms)
			}
		})
		_, err := n.Get(within(t, ms), nil)
		assert.NoError(t, err)
		time.Sleep(31 * time.Second)
	})
}

func TestALostLeaseNamesWhyRenewalsFailed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		l := &link{Store: idempotency.NewMemoryStore()}
		l.cutRenewals.Store(true)
		s := setup{store: l, options: []idempotency.Option{idempotency.WithLogger(slog.New(slog.NewTextHandler(&log, nil)))}}
		n := s.serve(t, func(ctx context.Context, _ *request) (*response, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		})
		assert.Equal(t, codes.Unavailable, n.pay(t.Context(), "k").code())
		assert.Contains(t, log.String(), "outcome=lease_lost")
		assert.Contains(t, log.String(), errCut.Error())
	})
}
