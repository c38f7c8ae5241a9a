package dedup_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
)

func TestRetriedWrites(t *testing.T) {
	bubble(t, "a lost reply is replayed", func(t *testing.T) {
		n := setup{}.serve(t, numbered())
		n.Script(rig.Charge, retrytest.LoseReply())
		got := retrying(t, n.server, policy.Keyed).pay(t.Context(), "")
		assert.Equal(t, "1", got.id(t))
		assert.Equal(t, []string{"true"}, got.trailer[replayed])
	})
	bubble(t, "a retry overtakes a 300 ms handler", func(t *testing.T) {
		n := setup{}.serve(t, numbered(work(300*ms)))
		b := policy.WebRequest()
		b.AttemptTimeout = 150 * ms
		assert.Equal(t, "1", withBudget(t, n.server, b).pay(t.Context(), "").id(t))
		assert.Len(t, n.Arrivals(rig.Charge), 2)
		n.ran(t, 1)
	})
	bubble(t, "a handler fails with Unavailable, then works", func(t *testing.T) {
		n := setup{}.serve(t, numbered(rig.Fail(errDown), succeed))
		assert.Equal(t, "2", retrying(t, n.server, policy.Keyed).pay(t.Context(), "").id(t))
	})
	bubble(t, "identical writes from one context are two, and under the caller's key one", func(t *testing.T) {
		c := retrying(t, setup{}.serve(t, numbered()).server, policy.Keyed)
		assert.Equal(t, "12", c.pay(t.Context(), "").id(t)+c.pay(t.Context(), "").id(t))
		assert.Equal(t, "33", c.pay(t.Context(), "mine").id(t)+c.pay(t.Context(), "mine").id(t))
	})
}

// Whatever is lost or slow, no request has two effects, and a reply names the only one.
func TestAtMostOneEffect(t *testing.T) {
	for seed := range underrace.Shrink[uint64](30, 10) {
		bubble(t, fmt.Sprint(seed), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 1))
			const calls = 20
			var (
				mu      sync.Mutex
				effects = map[int64]int{}
				takes   [calls]time.Duration
				refuses [calls]int
			)
			for i := range calls {
				takes[i], refuses[i] = time.Duration(r.IntN(4000))*ms, r.IntN(2)
			}
			a, b, _ := pair(t, func(ctx context.Context, req *request) (*response, error) {
				i := req.GetAmountCents()
				mu.Lock()
				if refuses[i]--; refuses[i] >= 0 {
					mu.Unlock()
					return nil, errDown
				}
				effects[i]++
				mu.Unlock()
				return &response{AmountCents: i}, work(takes[i])(ctx)
			}, idempotency.WithLease(time.Second))
			faults := []retrytest.Fault{retrytest.Pass(), retrytest.LoseReply(), retrytest.Hang(), retrytest.Pass().After(1400 * ms)}
			for range 3 * calls {
				a.Script(rig.Charge, faults[r.IntN(len(faults))])
				b.Script(rig.Charge, faults[r.IntN(len(faults))])
			}
			clients := []caller{retrying(t, a.server, policy.Keyed), retrying(t, b.server, policy.Keyed)}
			rig.InParallel(2*calls, func(n int) {
				i := int64(n / 2)
				got := clients[n%2].send(t.Context(), fmt.Sprint(i), &request{AmountCents: i})
				for ; got.err != nil && (policy.Budget{}).Retryable(got.err); time.Sleep(time.Second) {
					got = clients[n%2].send(t.Context(), fmt.Sprint(i), &request{AmountCents: i})
				}
				assert.NoError(t, got.err)
				assert.Equal(t, i, got.GetAmountCents())
			})
			for i := range int64(calls) {
				assert.Equal(t, 1, effects[i], "effects of request %d", i)
			}
		})
	}
}

func TestGatewayThatIsRerun(t *testing.T) {
	gateways := map[string]func(*testing.T, handler) *rig.Server{
		"with a store":      func(t *testing.T, h handler) *rig.Server { return setup{}.serve(t, h).server },
		"under NewServer":   func(t *testing.T, h handler) *rig.Server { return setup{outside: signals(t)}.serve(t, h).server },
		"with only a scope": scopedGateway,
	}
	for name, gateway := range gateways {
		// pays calls the bank with a note that is new each time if it varies, and fails on its first run.
		pays := func(t *testing.T, bank *node, times int, varies bool, opts ...grpc.CallOption) answer {
			downstream := retrying(t, bank.server, policy.Confirmed)
			runs := 0
			return retrying(t, gateway(t, func(ctx context.Context, req *request) (got *response, err error) {
				if varies {
					req.Note = time.Now().String()
				}
				for range times {
					if got, err = downstream.Charge(ctx, req, opts...); err != nil {
						return nil, err
					}
				}
				if runs++; runs == 1 {
					return nil, errDown
				}
				return got, nil
			}), policy.Keyed).pay(t.Context(), "")
		}
		newBank := func(t *testing.T, opts ...idempotency.Option) *node {
			return setup{store: retrytest.NewDurableStore(), options: opts}.serve(t, numbered())
		}
		bubble(t, name+", pays once with a derived key", func(t *testing.T) {
			bank := newBank(t)
			assert.Equal(t, "1", pays(t, bank, 1, false).id(t))
			assert.Equal(t, "[executed replayed]", bank.seen())
		})
		bubble(t, name+", pays once with a named step", func(t *testing.T) {
			bank := newBank(t, withoutNote)
			assert.Equal(t, "1", pays(t, bank, 1, true, idempotency.Step("pay")).id(t))
			assert.Equal(t, "[executed replayed]", bank.seen())
		})
		bubble(t, name+", makes two identical payments once each", func(t *testing.T) {
			bank := newBank(t)
			assert.Equal(t, "2", pays(t, bank, 2, false).id(t))
			assert.Equal(t, "[executed executed replayed replayed]", bank.seen())
		})
		bubble(t, name+", is not rerun after a payment with a fresh key", func(t *testing.T) {
			bank := newBank(t)
			assert.Equal(t, []string{"-1"}, pays(t, bank, 1, false, idempotency.FreshKey()).trailer[pushback])
			bank.ran(t, 1)
		})
	}
	bubble(t, "derives the same keys with a store as without, and others for another tenant", func(t *testing.T) {
		bank := setup{}.serve(t, numbered())
		downstream := retrying(t, bank.server, policy.Keyed)
		relay := func(ctx context.Context, req *request) (*response, error) { return downstream.Charge(ctx, req) }
		assert.Equal(t, "1", setup{}.serve(t, relay).pay(t.Context(), "k").id(t))
		assert.Equal(t, "1", caller{scopedGateway(t, relay).Client(t)}.pay(t.Context(), "k").id(t))
		other := setup{scope: func(context.Context) (string, error) { return "other", nil }}
		assert.Equal(t, "2", other.serve(t, relay).pay(t.Context(), "k").id(t))
	})
}

func scopedGateway(t *testing.T, h handler) *rig.Server {
	return rig.Serve(t, &rig.Service{OnCharge: h}, grpc.ChainUnaryInterceptor(signals(t, interceptor.WithScope(idempotency.OneTenant))...))
}

func TestFailuresThatForbidARerun(t *testing.T) {
	catch := recovery.UnaryServerInterceptor(recovery.WithRecoveryHandler(func(any) error { return errDown }))
	for name, step := range map[string]func(ctx context.Context, bank caller) error{
		"a permanent error": func(context.Context, caller) error { return policy.Permanent(errDown) },
		"an unsafe write": func(ctx context.Context, bank caller) error {
			bank.pay(ctx, "")
			return errDown
		},
		"an unsafe write and the handler's own hints": func(ctx context.Context, bank caller) error {
			bank.pay(ctx, "")
			_ = grpc.SetTrailer(ctx, metadata.Pairs(pushback, "5", "retry-spent", "1"))
			return policy.RetryAfter(errDown, ms)
		},
		"an unsafe write and a panic": func(ctx context.Context, bank caller) error {
			bank.pay(ctx, "")
			panic("boom")
		},
	} {
		for _, withServer := range []bool{false, true} {
			bubble(t, fmt.Sprint(name, ", NewServer ", withServer), func(t *testing.T) {
				s := setup{outside: []grpc.UnaryServerInterceptor{catch}}
				if withServer {
					s.outside = append(s.outside, signals(t)...)
				}
				bank := retrying(t, setup{}.serve(t, numbered()).server, policy.Unsafe)
				n := s.serve(t, numbered(func(ctx context.Context) error { return step(ctx, bank) }))
				for range 2 {
					got := retrying(t, n.server, policy.Keyed).pay(t.Context(), "k")
					assert.Error(t, got.err)
					assert.Equal(t, []string{"-1"}, got.trailer[pushback])
					assert.Empty(t, got.trailer["retry-spent"])
					assert.Empty(t, got.header, "stock clients read pushback only from trailers-only answers")
				}
				assert.Equal(t, "[executed replayed]", n.seen())
			})
		}
	}
}

func TestUnderNewServer(t *testing.T) {
	chain := func(t *testing.T, fault retrytest.Fault, before time.Duration, opts ...idempotency.Option) (gateway, bank *node) {
		bank = setup{}.serve(t, numbered())
		bank.Always(rig.Charge, fault)
		downstream := retrying(t, bank.server, policy.Keyed)
		return setup{outside: signals(t), options: opts}.serve(t, func(ctx context.Context, req *request) (*response, error) {
			time.Sleep(before)
			return downstream.Charge(ctx, req)
		}), bank
	}
	unavailable := retrytest.Fail(codes.Unavailable)

	bubble(t, "spent retries are reported upward, and the key is free", func(t *testing.T) {
		gateway, bank := chain(t, unavailable, 0)
		assert.Equal(t, []string{"-1"}, retrying(t, gateway.server, policy.Keyed).pay(t.Context(), "k").trailer[pushback])
		assert.Len(t, bank.Arrivals(rig.Charge), 3)
		assert.Equal(t, "[released]", gateway.seen())
	})
	bubble(t, "a handler run for a retry makes one attempt", func(t *testing.T) {
		gateway, bank := chain(t, unavailable, 0)
		gateway.pay(metadata.AppendToOutgoingContext(t.Context(), "grpc-previous-rpc-attempts", "1"), "k")
		arrivals := bank.Arrivals(rig.Charge)
		require.Len(t, arrivals, 1)
		assert.Equal(t, []string{"1"}, arrivals[0].Metadata["retry-upstream"])
	})
	bubble(t, "a stop that comes after its caller left adds attempts, and multiplies none", func(t *testing.T) {
		gateway, bank := chain(t, retrytest.Hang(), 0)
		assert.Error(t, retrying(t, gateway.server, policy.Keyed).pay(t.Context(), "").err)
		time.Sleep(time.Minute)
		assert.Len(t, gateway.Arrivals(rig.Charge), 3)
		assert.LessOrEqual(t, len(bank.Arrivals(rig.Charge)), 3+2)
	})
	bubble(t, "a detached handler retries past its caller's deadline", func(t *testing.T) {
		gateway, bank := chain(t, retrytest.Pass(), 1490*ms)
		bank.Script(rig.Charge, unavailable)
		assert.Equal(t, "1", retrying(t, gateway.server, policy.Keyed).pay(t.Context(), "").id(t))
		gateway.ran(t, 1)
	})
	bubble(t, "the reserve holds where the caller's deadline is the later", func(t *testing.T) {
		gateway, _ := chain(t, retrytest.Hang(), 0, idempotency.WithDetach(time.Second))
		start := time.Now()
		got := gateway.pay(within(t, 2*time.Second), "k")
		assert.Equal(t, 1800*ms, time.Since(start))
		assert.Equal(t, []string{"-1"}, got.trailer[pushback])
	})
}
