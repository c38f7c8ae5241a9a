package dedup_test

import (
	"bytes"
	"context"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
)

func TestAHolderWhoseLeaseHasLapsedAsksTheStoreBeforeItAnswers(t *testing.T) {
	// cutOff starts a handler that says "declined" after 20 s. Its server loses the store a second into that.
	cutOff := func(t *testing.T) (first <-chan answer, holder *node, l *link) {
		l = &link{Store: idempotency.NewMemoryStore()}
		holder = setup{store: l}.serve(t, func(context.Context, *request) (*response, error) {
			time.Sleep(20 * time.Second)
			return &response{ChargeId: "declined"}, nil
		})
		first = holder.payLater(t.Context(), "k")
		time.Sleep(time.Second)
		l.cutRenewals.Store(true)
		l.cutSaves.Store(true)
		t.Cleanup(func() { time.Sleep(2 * time.Minute) }) // The saving goes on in the background.
		return first, holder, l
	}
	takeOver := func(t *testing.T, l *link) {
		assert.Equal(t, "1", setup{store: l.Store}.serve(t, numbered()).pay(t.Context(), "k").id(t))
	}

	bubble(t, "and gives its heir's answer, though its first saves meet dead connections", func(t *testing.T) {
		first, _, l := cutOff(t)
		takeOver(t, l)
		time.AfterFunc(11*time.Second, func() { l.cutSaves.Store(false) })
		assert.Equal(t, "1", (<-first).id(t))
	})
	bubble(t, "and gives its own if nobody took over", func(t *testing.T) {
		first, holder, l := cutOff(t)
		time.AfterFunc(20*time.Second, func() { l.cutSaves.Store(false) })
		assert.Equal(t, "declined", (<-first).id(t))
		holder.ran(t, 1)
	})
	bubble(t, "and gives no answer to the caller or a duplicate while the store stays away", func(t *testing.T) {
		first, holder, l := cutOff(t)
		takeOver(t, l)
		assert.Equal(t, codes.Unavailable, (<-first).code())
		assert.Equal(t, codes.Unavailable, holder.pay(t.Context(), "k").code())
		l.cutSaves.Store(false)
		assert.Equal(t, "1", holder.pay(t.Context(), "k").id(t))
	})
	bubble(t, "and does not run again for a duplicate that comes as the store returns", func(t *testing.T) {
		first, holder, l := cutOff(t)
		assert.Equal(t, codes.Unavailable, (<-first).code())
		l.cutSaves.Store(false)
		assert.Equal(t, "declined", holder.pay(t.Context(), "k").id(t))
		holder.ran(t, 1)
	})
}

func TestConfirmedLearnsFromFailures(t *testing.T) {
	const unsure = "still unsure whether the server deduplicates"
	start := func(t *testing.T, store idempotency.Store, h handler) (*node, caller, *bytes.Buffer) {
		n, log := setup{store: store}.serve(t, h), new(bytes.Buffer)
		retry := wiring.NewClient(t, policy.Within(5*time.Second), interceptor.WithLogger(slog.New(slog.NewTextHandler(log, nil))))
		return n, caller{n.server.Client(t, retry.DialOptions()...)}, log
	}
	durable := retrytest.NewDurableStore

	bubble(t, "a failure that is acknowledged is retried", func(t *testing.T) {
		_, c, log := start(t, durable(), numbered(rig.Fail(errDown), succeed))
		assert.Equal(t, "2", c.pay(t.Context(), "").id(t))
		assert.NotContains(t, log.String(), unsure)
	})
	bubble(t, "a final error teaches the calls that follow, and a proxy's failure does not undo that", func(t *testing.T) {
		n, c, _ := start(t, durable(), numbered(rig.Fail(errDeclined), succeed))
		assert.Equal(t, codes.FailedPrecondition, c.pay(t.Context(), "").code())
		n.Script(rig.Charge, retrytest.Fail(codes.Unavailable), retrytest.Fail(codes.Unavailable))
		assert.Equal(t, "2", c.pay(t.Context(), "").id(t))
	})
	bubble(t, "a volatile store's failure is not retried, and leaves no doubt", func(t *testing.T) {
		n, c, log := start(t, nil, numbered(rig.Fail(errDown)))
		assert.Error(t, c.pay(t.Context(), "").err)
		n.ran(t, 1)
		assert.NotContains(t, log.String(), unsure)
	})
	bubble(t, "the log says once that nothing is known yet", func(t *testing.T) {
		n, c, log := start(t, durable(), numbered())
		n.Always(rig.Charge, retrytest.Fail(codes.Unavailable))
		for range 3 {
			assert.Error(t, c.pay(t.Context(), "").err)
		}
		synctest.Wait()
		assert.Len(t, n.Arrivals(rig.Charge), 3)
		assert.Equal(t, 1, strings.Count(log.String(), unsure))
		assert.Contains(t, log.String(), "Keyed")
	})
}
