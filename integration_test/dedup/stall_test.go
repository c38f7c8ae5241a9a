package dedup_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// refusesReads reports whether the retry of a read is refused. If not, its success ends any streak.
func (n *node) refusesReads(t *testing.T) bool {
	_, err := n.Get(asRetry(t.Context()), new(testsvc.GetRequest))
	return status.Code(err) == codes.Unavailable
}

func TestAStalledServerThatDeduplicates(t *testing.T) {
	// stalled has one finished write, "done", and one that takes a minute, "running". Five more hang for ever.
	stalled := func(t *testing.T, options ...idempotency.Option) *node {
		forever := func(context.Context) error { return work(time.Hour)(t.Context()) }
		n := setup{outside: signals(t), options: append(options, idempotency.WithDetach(time.Hour))}.serve(t,
			numbered(succeed, work(time.Minute), forever, forever, forever, forever, forever, succeed))
		n.send(t.Context(), "done", &request{RequestId: "done"}).id(t)
		for _, key := range []string{"running", "a", "b", "c", "d", "e"} {
			require.Error(t, n.pay(within(t, time.Second), key).err)
		}
		time.Sleep(5 * time.Second)
		require.True(t, n.refusesReads(t))
		return n
	}
	bubble(t, "lets a retry collect a stored reply", func(t *testing.T) {
		assert.Equal(t, "1", stalled(t).send(asRetry(t.Context()), "done", &request{RequestId: "done"}).id(t))
	})
	bubble(t, "lets a retry whose key is in the message collect a stored reply", func(t *testing.T) {
		assert.Equal(t, "1", stalled(t, idempotency.WithRequestID()).send(asRetry(t.Context()), "", &request{RequestId: "done"}).id(t))
	})
	bubble(t, "lets a retry wait for a write that is running", func(t *testing.T) {
		assert.Equal(t, "2", stalled(t).pay(asRetry(t.Context()), "running").id(t))
	})
	bubble(t, "refuses a retry that would run, and leaves its key free", func(t *testing.T) {
		n := stalled(t)
		for _, key := range []string{"new", ""} {
			refused := n.pay(asRetry(t.Context()), key)
			assert.Equal(t, codes.Unavailable, refused.code())
			assert.Equal(t, []string{"-1"}, refused.trailer[pushback])
		}
		n.ran(t, 7)
		assert.Contains(t, n.seen(), "stalled")
		assert.Equal(t, "8", n.pay(t.Context(), "new").id(t))
	})
}

func TestSlowDeduplicatedWritesAreNoStall(t *testing.T) {
	for _, takes := range []time.Duration{2 * time.Second, 4 * time.Second} {
		bubble(t, takes.String(), func(t *testing.T) {
			n := setup{outside: signals(t)}.serve(t, numbered(work(takes)))
			b := policy.WebRequest()
			b.Allowance.Disabled = true
			client := withBudget(t, n.server, b)
			time.AfterFunc(takes-100*ms, func() { assert.False(t, n.refusesReads(t)) })
			rig.InParallel(20, func(i int) { assert.NoError(t, client.pay(t.Context(), fmt.Sprint(i)).err) })
			n.ran(t, 20)
		})
	}
	bubble(t, "writes whose work ends with their callers are a stall", func(t *testing.T) {
		n := setup{outside: signals(t), options: []idempotency.Option{idempotency.WithDetach(0)}}.serve(t, numbered(work(2*time.Second)))
		go n.pay(t.Context(), "still in hand")
		rig.InParallel(5, func(i int) { assert.Error(t, n.pay(within(t, time.Second), fmt.Sprint(i)).err) })
		synctest.Wait()
		assert.True(t, n.refusesReads(t))
	})
}

func TestAPauseDoesNotKeepARetryFromItsReply(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := setup{outside: signals(t)}.serve(t, numbered(work(4*time.Second)))
		b := policy.WebRequest()
		b.MaxPause = 300 * ms
		client := withBudget(t, n.server, b)
		rig.InParallel(9, func(i int) {
			time.Sleep(time.Duration(i) * 300 * ms)
			assert.NoError(t, client.pay(t.Context(), "").err)
		})
		n.ran(t, 9)
	})
}
