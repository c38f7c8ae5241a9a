package integration_test

import (
	"context"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func TestUnaryInvariants(t *testing.T) {
	seeded(t, underrace.Shrink(400, 100), func(t *testing.T, r *rand.Rand) {
		b := policy.Budget{MaxAttempts: 1 + r.IntN(8), AttemptTimeout: between(r, 10*ms, 2*time.Second), BaseDelay: between(r, 0, 300*ms)}
		b.Total, b.MaxDelay = b.AttemptTimeout+between(r, ms, 8*time.Second), b.BaseDelay+between(r, 0, time.Second)
		f, began := start(t, b), time.Now()

		// notBefore[i] is how long after arrival i the server said that the next may come.
		notBefore := make([]time.Duration, b.MaxAttempts)
		for i := range notBefore {
			delay, hint := between(r, 0, b.AttemptTimeout*6/5), between(r, 0, 2*time.Second)
			faults := []retrytest.Fault{
				retrytest.PushBack(hint), retrytest.PushBack(hint), unavailable, unavailable, unavailable, retrytest.Hang(),
				retrytest.Fail(codes.ResourceExhausted), retrytest.LoseReply(), retrytest.PushBack(-1), retrytest.Fail(codes.Internal), retrytest.Pass(),
			}
			pick := r.IntN(len(faults))
			f.Script(rig.Charge, faults[pick].After(delay))
			if pick < 2 && delay < b.AttemptTimeout {
				notBefore[i] = delay + hint
			}
		}

		limit := b.Total
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		switch cut := between(r, ms, b.Total); r.IntN(4) {
		case 0:
			limit = cut
			time.AfterFunc(cut, cancel)
		case 1:
			limit = cut
			var release context.CancelFunc
			ctx, release = context.WithTimeout(ctx, cut)
			defer release()
		}

		err := charge(ctx, f)

		assert.LessOrEqual(t, time.Since(began), limit)
		arrivals, records := f.Arrivals(rig.Charge), f.records()
		require.NotEmpty(t, arrivals)
		assert.LessOrEqual(t, len(records), b.MaxAttempts)
		// An attempt that begins in the very instant of a cancel may not arrive.
		if len(records) != len(arrivals)+1 || ctx.Err() == nil {
			require.Len(t, records, len(arrivals))
		}
		require.Len(t, f.calls, 1)
		assert.Equal(t, err == nil, f.calls[0].Reason == policy.ReasonOK)
		for i, a := range arrivals {
			assert.Equal(t, i+1, records[i].Attempt)
			assert.LessOrEqual(t, began.Add(records[i].Elapsed).Sub(a.Time), b.AttemptTimeout)
			assert.NotEmpty(t, a.Key)
			assert.Equal(t, arrivals[0].Key, a.Key)
			if i > 0 {
				assert.GreaterOrEqual(t, a.Time.Sub(arrivals[i-1].Time), notBefore[i-1])
				assert.Equal(t, policy.Retry, records[i-1].Decision)
			}
		}
	})
}

type panicKey struct{}

func maybePanic(ctx context.Context) {
	if ctx.Value(panicKey{}) != nil {
		panic("a bug in an attempt")
	}
}

var panicking = []grpc.DialOption{
	grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		maybePanic(ctx)
		return invoke(ctx, method, req, reply, cc, opts...)
	}),
	grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		maybePanic(ctx)
		return open(ctx, desc, cc, method, opts...)
	}),
}

func TestPauseInvariants(t *testing.T) {
	const calls, takes = 24, 20 * ms
	seeded(t, underrace.Shrink(200, 60), func(t *testing.T, r *rand.Rand) {
		b := policy.Budget{
			MaxAttempts: 1 + r.IntN(4), AttemptTimeout: between(r, 100*ms, 2*time.Second), BaseDelay: between(r, 0, 300*ms),
			MaxPause: between(r, ms, time.Minute), HedgeAfter: time.Duration(r.IntN(2)) * 50 * ms,
		}
		b.Total, b.MaxDelay = b.AttemptTimeout+between(r, ms, time.Minute), b.BaseDelay
		retrier, err := policy.NewRetrier(b)
		require.NoError(t, err)
		f := setup{dial: panicking}.down(t, retrier)

		outage := between(r, 0, 10*time.Second)
		back := time.Now().Add(outage)
		answer := func(context.Context) error {
			if time.Sleep(takes); time.Now().Before(back) {
				return errDown
			}
			return nil
		}
		f.Always(rig.Get, retrytest.Pass())
		f.service.OnGet, f.service.OnWatch = onGet(answer), onWatch(func(s watchServer) error { return answer(s.Context()) })

		// Each call whose caller cancels or panics may waste one probe, and probes are at most a second apart.
		var (
			wg     sync.WaitGroup
			wasted time.Duration
			ends   [calls]time.Time
		)
		for i := range calls {
			begin, cut, shape, fate := between(r, 0, outage), between(r, ms, 3*time.Second), r.IntN(3), r.IntN(12)
			if fate < 4 {
				wasted += time.Second
			}
			var client testsvc.TestServiceClient = f
			conn := f.conn
			if fate == 3 && shape < 2 {
				conn = f.server.Dial(t, newClient(t, retrier).DialOptions()...)
				client = testsvc.NewTestServiceClient(conn)
			}
			wg.Go(func() {
				time.Sleep(begin)
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				began, limit := time.Now(), b.Total
				switch {
				case fate == 0:
					ctx = context.WithValue(ctx, panicKey{}, true)
				case fate == 1:
					limit = cut
					defer time.AfterFunc(cut, cancel).Stop()
				case fate == 2:
					limit, ctx = cut, within(t, cut)
				case conn != f.conn:
					limit = cut
					defer time.AfterFunc(cut, func() { _ = conn.Close() }).Stop()
				}
				defer func() {
					assert.True(t, recover() == nil || fate == 0)
					ends[i] = time.Now()
					assert.LessOrEqual(t, time.Since(began), min(limit, b.Total))
				}()
				switch shape {
				case 0:
					_ = get(ctx, client, interceptor.MaxAttempts(1+i%b.MaxAttempts))
				case 1:
					_, _ = watch(ctx, client, 0)
				default:
					_ = retrier.Do(ctx, func(ctx context.Context) error {
						maybePanic(ctx)
						return get(ctx, client)
					})
				}
			})
		}
		wg.Wait()
		for i, end := range ends {
			assert.LessOrEqual(t, end.Sub(back), wasted+time.Second+2*b.BaseDelay+10*takes, "call %d waited on", i)
		}

		// Nothing is left in the queues, so a last call is alone.
		time.Sleep(time.Until(back))
		began := time.Now()
		require.NoError(t, get(t.Context(), f))
		assert.LessOrEqual(t, time.Since(began), max(b.BaseDelay, 10*ms)+takes)
	})
}
