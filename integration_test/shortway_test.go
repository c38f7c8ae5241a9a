package integration_test

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// TestTheShortWayChangesNoCall runs each random series of calls twice. An observer must hear of every success, so a
// Client that has one never takes the short way. The calls share an allowance and a gate, so a success that the short
// way failed to count would show in a later call.
func TestTheShortWayChangesNoCall(t *testing.T) {
	retried := 0
	for seed := range uint64(underrace.Shrink(300, 40)) {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			var long, short string
			synctest.Test(t, func(t *testing.T) {
				long = transcriptOfRandomCalls(t, seed, interceptor.WithObserver(policy.Observer{}))
			})
			synctest.Test(t, func(t *testing.T) { short = transcriptOfRandomCalls(t, seed) })
			assert.Equal(t, long, short)
			retried += strings.Count(short, "decision=retry")
		})
	}
	assert.Greater(t, retried, 300)
}

// transcriptOfRandomCalls returns all that the callers, the server and the log saw.
func transcriptOfRandomCalls(t *testing.T, seed uint64, opts ...interceptor.Option) string {
	var (
		r       = rand.New(rand.NewPCG(seed, 1))
		out     strings.Builder
		faults  retrytest.Injector
		service rig.Service
	)
	budget := randomBudget(r)
	client, err := interceptor.New(budget, append(opts,
		interceptor.WithLogger(slog.New(slog.NewTextHandler(&out, nil))), interceptor.WithCorrelationID(func(context.Context) string { return "id" }))...)
	require.NoError(t, err)
	server := rig.Serve(t, &service, faults.ServerOptions()...)
	to := server.Client(t, client.DialOptions()...)
	// A watch either breaks after every second message, or goes quiet after its first.
	if service.OnWatch = feed(2, 0); r.IntN(3) == 0 {
		service.OnWatch = onWatch(func(s watchServer) error {
			defer time.Sleep(ms) // An answer at the very deadline would race with the client's own timeout.
			return cmp.Or(s.Send(new(testsvc.WatchResponse)), hang(s.Context()))
		})
	}

	calls := []struct {
		method string
		send   func(context.Context, ...grpc.CallOption) error
	}{
		{rig.Get, func(ctx context.Context, opts ...grpc.CallOption) error { return get(ctx, to, opts...) }},
		{rig.Charge, func(ctx context.Context, opts ...grpc.CallOption) error { return charge(ctx, to, opts...) }},
		{rig.Watch, func(ctx context.Context, opts ...grpc.CallOption) error {
			_, err := watch(ctx, to, 3, opts...)
			return err
		}},
		{rig.Watch, func(ctx context.Context, opts ...grpc.CallOption) error {
			_, err := watch(ctx, to, 3, append(opts, resume)...)
			return err
		}},
	}
	for n := range 25 {
		call := calls[r.IntN(len(calls))]
		for range r.IntN(3) {
			faults.Script(call.method, randomFault(r))
		}
		ctx := clock.WithDice(t.Context(), rand.New(rand.NewPCG(seed, uint64(n))))
		ctx, cancel := context.WithTimeout(ctx, []time.Duration{333 * ms, 2222 * ms, time.Hour}[r.IntN(3)])
		if r.IntN(10) == 0 {
			time.AfterFunc(77*ms, cancel)
		}
		// A call in flight keeps the budget that it began with.
		if next := randomBudget(r); r.IntN(10) == 0 {
			next.Allowance = budget.Allowance
			time.AfterFunc(33*ms, func() { assert.NoError(t, client.Update(next)) })
		}
		var (
			trailer  metadata.MD
			delivery interceptor.Delivery
		)
		send := func(ctx context.Context) error {
			return call.send(ctx, grpc.Trailer(&trailer), interceptor.RecordDelivery(&delivery))
		}
		if r.IntN(4) == 0 {
			err = policy.Do(ctx, policy.MessageHandler(), send)
		} else {
			err = send(ctx)
		}
		cancel()
		synctest.Wait()
		fmt.Fprintln(&out, time.Now(), call.method, outcomeOf(err), trailer[pushbackMs], delivery.MayHaveRun())
		time.Sleep(between(r, 100*ms, 700*ms))
	}
	for _, call := range calls[:3] {
		arrivals := faults.Arrivals(call.method)
		for i, a := range arrivals {
			sameKey := i > 0 && a.Key == arrivals[i-1].Key
			fmt.Fprintln(&out, a.Time, a.Deadline, sameKey, a.Metadata["grpc-previous-rpc-attempts"], a.Metadata["retry-upstream"])
		}
	}
	return out.String()
}

// outcomeOf leaves out the text of a timeout, which depends on whether the client or the server noticed it first.
func outcomeOf(err error) string {
	text, _, _ := strings.Cut(fmt.Sprint(err), "DeadlineExceeded")
	return text
}

func randomBudget(r *rand.Rand) policy.Budget {
	b := []policy.Budget{policy.Within(5 * time.Second), policy.WebRequest(), policy.MessageHandler()}[r.IntN(3)]
	b.DefaultSafety = []policy.Safety{policy.Keyed, policy.Confirmed, policy.Unsafe}[r.IntN(3)]
	b.Allowance.Tokens = []float64{2, 50}[r.IntN(2)]
	return b
}

func randomFault(r *rand.Rand) retrytest.Fault {
	return []retrytest.Fault{
		unavailable, unavailable, unavailable.After(200 * ms), retrytest.Hang(), retrytest.LoseReply(), retrytest.Fail(codes.NotFound),
		retrytest.Fail(codes.ResourceExhausted), retrytest.PushBack(150 * ms), retrytest.PushBack(-1), slow(1100 * ms),
	}[r.IntN(10)]
}
