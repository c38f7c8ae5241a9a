package integration_test

import (
	"context"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func hedged(b *policy.Budget) { b.HedgeAfter = 10 * ms }

func slow(d time.Duration) retrytest.Fault { return retrytest.Pass().After(d) }

func TestHedging(t *testing.T) {
	hangs := retrytest.Hang()
	for name, c := range map[string]struct {
		script   []retrytest.Fault
		arrivals []time.Duration
		took     time.Duration
		code     codes.Code
		reasons  []string
	}{
		"a quick answer needs none": {
			[]retrytest.Fault{slow(9 * ms)}, []time.Duration{0}, 9 * ms, codes.OK, []string{"stop/ok"},
		},
		"the first success wins and cancels the rest": {
			[]retrytest.Fault{hangs, hangs, slow(ms)}, []time.Duration{0, 10 * ms, 20 * ms}, 21 * ms, codes.OK,
			[]string{"stop/ok", "stop/superseded", "stop/superseded"},
		},
		"a retryable failure brings the next forward": {
			[]retrytest.Fault{hangs, unavailable.After(2 * ms)}, []time.Duration{0, 10 * ms, 12 * ms}, 12 * ms, codes.OK,
			[]string{"retry/retryable", "stop/ok", "stop/superseded"},
		},
		"an error that is not retryable ends the call": {
			[]retrytest.Fault{hangs, retrytest.Fail(codes.NotFound)}, []time.Duration{0, 10 * ms}, 10 * ms, codes.NotFound,
			[]string{"stop/not_retryable", "stop/superseded"},
		},
		"a stop ends hedging, not the running attempt": {
			[]retrytest.Fault{slow(time.Second), retrytest.PushBack(-1)}, []time.Duration{0, 10 * ms}, time.Second, codes.OK,
			[]string{"retry/hedged", "stop/ok"},
		},
		"a stop is remembered when the running attempt fails": {
			[]retrytest.Fault{unavailable.After(time.Second), retrytest.PushBack(-1)}, []time.Duration{0, 10 * ms}, time.Second, codes.Unavailable,
			[]string{"retry/hedged", "stop/server_stop"},
		},
		"MaxAttempts counts them all": {
			[]retrytest.Fault{hangs, hangs, hangs}, []time.Duration{0, 10 * ms, 20 * ms}, 1520 * ms, codes.DeadlineExceeded,
			[]string{"retry/hedged", "retry/hedged", "escalate/attempts_used"},
		},
	} {
		bubble(t, name, func(t *testing.T) {
			f := start(t, web(hedged))
			f.Script(rig.Get, c.script...)
			began := time.Now()
			assert.Equal(t, c.code, status.Code(get(t.Context(), f)))
			assert.Equal(t, c.took, time.Since(began))
			assert.Equal(t, c.reasons, f.reasons())
			var arrivals []time.Duration
			for i, a := range f.Arrivals(rig.Get) {
				arrivals = append(arrivals, a.Time.Sub(began))
				if i > 0 {
					assert.Equal(t, []string{strconv.Itoa(i)}, a.Metadata["grpc-previous-rpc-attempts"])
				}
			}
			assert.Equal(t, c.arrivals, arrivals)
			assert.Len(t, f.calls, 1)
		})
	}
	for name, first := range map[string]retrytest.Fault{"hangs": hangs, "fails meanwhile": unavailable.After(50 * ms)} {
		bubble(t, "a hint delays the next while the first attempt "+name, func(t *testing.T) {
			f := start(t, web(hedged))
			f.Script(rig.Get, first, retrytest.PushBack(500*ms))
			require.NoError(t, get(t.Context(), f))
			arrivals := f.Arrivals(rig.Get)
			require.Len(t, arrivals, 3)
			assert.InDelta(t, 560*ms, arrivals[2].Time.Sub(arrivals[1].Time), float64(60*ms))
		})
	}
	bubble(t, "cancelling ends them all", func(t *testing.T) {
		f := start(t, web(hedged))
		f.Always(rig.Get, hangs)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(15*ms, cancel)
		assert.Equal(t, codes.Canceled, status.Code(get(ctx, f)))
		assert.Equal(t, []string{"stop/canceled", "stop/superseded"}, f.reasons())
		assert.Len(t, slices.DeleteFunc(f.records(), func(r policy.Record) bool { return !r.Hedge }), 1)
	})
	bubble(t, "a panic in an attempt reaches the caller", func(t *testing.T) {
		f := setup{dial: []grpc.DialOption{grpc.WithChainUnaryInterceptor(
			func(context.Context, string, any, any, *grpc.ClientConn, grpc.UnaryInvoker, ...grpc.CallOption) error {
				panic("bug")
			},
		)}}.start(t, web(hedged))
		assert.PanicsWithValue(t, "bug", func() { _ = get(t.Context(), f) })
	})
}

func TestWhatIsNotHedged(t *testing.T) {
	bubble(t, "a write or a stream under the same budget", func(t *testing.T) {
		f := start(t, web(hedged))
		f.Always(rig.Charge, slow(time.Second))
		f.Always(rig.Watch, slow(time.Second))
		require.NoError(t, charge(t.Context(), f))
		require.NoError(t, shapes[rig.Watch](t.Context(), f))
		assert.Equal(t, []string{"stop/ok", "stop/ok"}, f.reasons())
	})
	bubble(t, "a call beneath a hedge", func(t *testing.T) {
		services := chain(t, hop{budget: web(hedged)}, hop{budget: web(hedged)})
		services[1].Always(rig.Get, slow(time.Second))
		require.NoError(t, get(t.Context(), services[0]))
		assert.Len(t, services[1].Arrivals(rig.Get), 3+2, "the first attempt's hedges, and one for each hedge above")
	})
	bubble(t, "a reply that cannot be made afresh, which is retried instead", func(t *testing.T) {
		conn := startJSON(t, setup{dial: newClient(t, web(hedged, safety(policy.Idempotent))).DialOptions()}, inTurn(
			func(s grpc.ServerStream) error { return hang(s.Context()) },
			func(s grpc.ServerStream) error { return s.SendMsg(note{A: "second"}) },
		))
		began := time.Now()
		var reply note
		require.NoError(t, conn.Invoke(t.Context(), "/notes/Get", note{}, &reply))
		assert.Equal(t, "second", reply.A)
		assert.Greater(t, time.Since(began), 1500*ms)
	})
}

// latencies offers calls at 1,000 a second, and returns how long each took, the quickest first.
func latencies(t *testing.T, f *fixture, calls int) []time.Duration {
	t.Helper()
	took := make([]time.Duration, calls)
	var wg sync.WaitGroup
	for i := range calls {
		wg.Go(func() {
			began := time.Now()
			assert.NoError(t, get(t.Context(), f))
			took[i] = time.Since(began)
		})
		time.Sleep(ms)
	}
	wg.Wait()
	slices.Sort(took)
	return took
}

func TestHedgingTargets(t *testing.T) {
	seeded(t, 1, func(t *testing.T, r *rand.Rand) {
		underrace.Skip(t)
		const calls = 10_000
		f := start(t, web(hedged))
		for range 2 * calls {
			f.Script(rig.Get, slow(map[bool]time.Duration{false: 5 * ms, true: time.Second}[r.IntN(100) == 0]))
		}
		took := latencies(t, f, calls)
		t.Logf("p99.9 %v, slowest %v, load %.4f", took[calls*999/1000], took[calls-1], float64(len(f.Arrivals(rig.Get)))/calls)
		assert.LessOrEqual(t, took[calls*999/1000], 30*ms)
		f.AssertAmplification(t, rig.Get, calls, 1.02)
	})
	bubble(t, "when the whole server is slow, hedges keep to the allowance and harm nothing", func(t *testing.T) {
		f := start(t, web(hedged))
		f.Always(rig.Get, slow(100*ms))
		calls := underrace.Shrink(5000, 500)
		took := latencies(t, f, calls)
		assert.Equal(t, 100*ms, took[len(took)-1])
		t.Logf("load %.4f", float64(len(f.Arrivals(rig.Get)))/float64(calls))
		// 0.2 for each success, and the 25 tokens that hedges may start with.
		f.AssertAmplification(t, rig.Get, calls, 1.2+25/float64(calls))
	})
	bubble(t, "a call whose hedge was refused can still retry", func(t *testing.T) {
		f := start(t, web(hedged, func(b *policy.Budget) { b.Allowance.Tokens = 2 }))
		f.Script(rig.Get, slow(15*ms), slow(15*ms), unavailable.After(100*ms))
		require.NoError(t, get(t.Context(), f))
		require.NoError(t, get(t.Context(), f))
		assert.Equal(t, []string{"retry/retryable", "retry/no_token", "stop/ok"}, f.reasons()[2:])
	})
}

func TestHedgesThatFinishTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var serial atomic.Int64
		client := rig.Serve(t, &rig.Service{OnGet: func(ctx context.Context, req *testsvc.GetRequest) (*testsvc.GetResponse, error) {
			time.Sleep(time.Until(time.Now().Truncate(15 * ms).Add(15 * ms)))
			mark := strconv.FormatInt(serial.Add(1), 10)
			_ = grpc.SetTrailer(ctx, metadata.Pairs("mark", mark)) // the loser's caller has gone
			return &testsvc.GetResponse{Value: req.GetId(), Payload: []byte(mark)}, nil
		}}).Dial(t, newClient(t, web(hedged, func(b *policy.Budget) { b.Allowance.Disabled = true })).DialOptions()...)

		time.Sleep(time.Until(time.Now().Truncate(15 * ms).Add(15 * ms)))
		calls := underrace.Shrink(100, 25)
		inParallel(100, func(caller int) {
			req, reply := new(testsvc.GetRequest), new(testsvc.GetResponse)
			for call := range calls {
				var trailer metadata.MD
				req.Id = strconv.Itoa(100*caller + call)
				assert.NoError(t, client.Invoke(t.Context(), rig.Get, req, reply, grpc.Trailer(&trailer)))
				assert.Equal(t, req.GetId(), reply.GetValue())
				assert.Equal(t, []string{string(reply.GetPayload())}, trailer["mark"], "the reply and the trailer are one attempt's")
				reply.Value = "changed by the caller"
			}
		})
		synctest.Wait()
		assert.Equal(t, int64(2*100*calls), serial.Load())
	})
}
