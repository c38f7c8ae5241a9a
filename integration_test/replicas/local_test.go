package replicas_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// A ledger counts the effects on each account, whichever replica had them.
type ledger struct {
	mu      sync.Mutex
	effects map[string]int
}

func (l *ledger) charge(_ context.Context, req *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.effects == nil {
		l.effects = make(map[string]int)
	}
	l.effects[req.GetAccount()]++
	return new(testsvc.ChargeResponse), nil
}

func (l *ledger) of(account string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.effects[account]
}

func pay(ctx context.Context, c testsvc.TestServiceClient, account string) error {
	_, err := c.Charge(ctx, &testsvc.ChargeRequest{Account: account})
	return err
}

// oneStore returns a store that all replicas share. The wrapper hides the memory store's Local method.
func oneStore() func() idempotency.Store {
	store := struct{ idempotency.Store }{idempotency.NewMemoryStore()}
	return func() idempotency.Store { return store }
}

// bank starts replicas that deduplicate, each with the store that it is given.
func (s setup) bank(t *testing.T, store func() idempotency.Store) (*fixture, *ledger) {
	t.Helper()
	s.server = func() []grpc.ServerOption {
		once, err := idempotency.UnaryServerInterceptor(store(), idempotency.OneTenant)
		require.NoError(t, err)
		return append(wiring.Signals(t), grpc.ChainUnaryInterceptor(once))
	}
	f, l := s.start(t), new(ledger)
	for _, r := range f.replicas {
		r.service.OnCharge = l.charge
	}
	return f, l
}

func TestAKeyedWriteOnReplicasWithMemoryStores(t *testing.T) {
	local := setup{dial: withFailover}
	for name, fault := range map[string]retrytest.Fault{"a lost reply": retrytest.LoseReply(), "a timeout": retrytest.RunThenHang()} {
		for when, earlier := range map[string]int{"on the first call": 0, "later": 1} {
			bubble(t, "returns to its replica after "+name+", "+when, func(t *testing.T) {
				f, l := local.bank(t, idempotency.NewMemoryStore)
				for range earlier {
					require.NoError(t, pay(t.Context(), f, "earlier"))
				}
				f.takeRecords()
				for _, r := range f.replicas {
					r.Script(rig.Charge, fault, fault)
				}
				require.NoError(t, pay(t.Context(), f, "a"))
				assert.Equal(t, 1, l.of("a"))
				assert.Equal(t, 1, rig.Distinct(peersOf(f.takeRecords())))
				assert.Empty(t, f.logged("several peers"))
			})
		}
		bubble(t, "returns to its replica in an SDK's retry after "+name, func(t *testing.T) {
			f, l := setup{dial: withFailover, options: []interceptor.Option{interceptor.WithOuterRetries()}}.bank(t, idempotency.NewMemoryStore)
			for _, r := range f.replicas {
				r.Script(rig.Charge, fault, fault, fault, fault)
			}
			req := &testsvc.ChargeRequest{Account: "a"}
			for _, fails := range []bool{true, true, false} {
				_, err := f.Charge(t.Context(), req)
				require.Equal(t, fails, err != nil, err)
			}
			assert.Equal(t, 1, l.of("a"))
			assert.Equal(t, 1, rig.Distinct(peersOf(f.takeRecords())))
		})
		bubble(t, "moves on if the replicas share one store, after "+name, func(t *testing.T) {
			f, l := local.bank(t, oneStore())
			require.NoError(t, pay(t.Context(), f, "earlier"))
			f.replicas[0].Always(rig.Charge, fault)
			for i := range 6 {
				require.NoError(t, pay(t.Context(), f, strconv.Itoa(i)))
				assert.Equal(t, 1, l.of(strconv.Itoa(i)))
			}
		})
	}
	bubble(t, "moves on if the replica has released its key", func(t *testing.T) {
		f, l := local.bank(t, idempotency.NewMemoryStore)
		f.replicas[0].service.OnCharge = func(context.Context, *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) { return nil, errDown }
		assert.Zero(t, traffic(3*time.Second, func() error { return pay(t.Context(), f, "a") }))
		assert.Equal(t, 300, l.of("a"))
	})
	// stranded pays while each replica runs the write and hangs. After a second, strand gets the one that has it.
	stranded := func(t *testing.T, s setup, strand func(f *fixture, holder int)) error {
		f, l := s.bank(t, idempotency.NewMemoryStore)
		for _, r := range f.replicas {
			r.Script(rig.Charge, retrytest.RunThenHang())
		}
		time.AfterFunc(time.Second, func() { strand(f, slices.Index(f.arrivals(rig.Charge), 1)) })
		err := pay(t.Context(), f, "a")
		assert.Equal(t, 1, l.of("a"))
		return err
	}
	for name, strand := range map[string]func(*fixture, int){
		"dies":                func(f *fixture, holder int) { f.replicas[holder].server.Stop() },
		"leaves the resolver": func(f *fixture, holder int) { f.resolver.UpdateState(rig.Addresses(holder+1, 2)) },
	} {
		bubble(t, "is not retried if its replica "+name, func(t *testing.T) {
			err := stranded(t, local, strand)
			assert.Equal(t, policy.ReasonUnsafe, reasonOf(t, err))
			assert.Equal(t, codes.Unavailable, status.Code(err))
		})
	}
	for _, child := range []string{"round_robin", "pick_first"} {
		bubble(t, "is, once a broken connection is back, over "+child, func(t *testing.T) {
			s := setup{dial: []grpc.DialOption{over(child), grpc.WithDefaultCallOptions(grpc.WaitForReady(false))}}
			assert.NoError(t, stranded(t, s, func(f *fixture, holder int) {
				// A new listener is there before the client notices, and the store outlives the old one.
				f.replicas[holder].server.Reset()
			}))
		})
	}
	for name, c := range map[string]struct {
		setup
		store func() idempotency.Store
		want  policy.Reason
	}{
		"keeps a Do from running again":                                            {local, idempotency.NewMemoryStore, policy.ReasonUnsafe},
		"keeps a Do from running again even with one replica, since more may come": {setup{replicas: 1, dial: withFailover}, idempotency.NewMemoryStore, policy.ReasonUnsafe},
		"lets a Do run again if the replicas share one store":                      {local, oneStore(), policy.ReasonAttemptsUsed},
	} {
		bubble(t, name, func(t *testing.T) {
			f, l := c.bank(t, c.store)
			err := policy.Do(t.Context(), web(), func(ctx context.Context) error { return errors.Join(pay(ctx, f, "a"), errDown) })
			assert.Equal(t, c.want, reasonOf(t, err))
			assert.Equal(t, 1, l.of("a"))
		})
	}
	bubble(t, "returns to its replica though an inner interceptor hides every answer's trailers", func(t *testing.T) {
		dropOptions := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, _ ...grpc.CallOption) error {
			return next(ctx, method, req, reply, cc)
		}
		f, l := setup{dial: append(withFailover, grpc.WithChainUnaryInterceptor(dropOptions))}.bank(t, idempotency.NewMemoryStore)
		require.NoError(t, pay(t.Context(), f, "earlier"))
		for _, r := range f.replicas {
			r.Script(rig.Charge, retrytest.LoseReply())
		}
		assert.NoError(t, pay(t.Context(), f, "a"))
		assert.Equal(t, 1, l.of("a"))
	})
	bubble(t, "is not repeated by a gateway whose own answer is lost", func(t *testing.T) {
		f, l := local.bank(t, idempotency.NewMemoryStore)
		gateway := setup{replicas: 1, server: func() []grpc.ServerOption { return wiring.Signals(t, interceptor.WithScope(idempotency.OneTenant)) }}.start(t)
		gateway.replicas[0].service.OnCharge = func(ctx context.Context, req *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
			resp, err := f.Charge(ctx, req)
			if l.of("a") == 1 {
				time.Sleep(2 * time.Second) // An answer at the attempt's deadline could still arrive, so this one is later.
			}
			return resp, err
		}
		require.NoError(t, pay(t.Context(), gateway, "earlier"))
		err := pay(t.Context(), gateway, "a")
		time.Sleep(time.Minute)
		assert.Equal(t, 1, l.of("a"))
		assert.Equal(t, policy.ReasonUnsafe, reasonOf(t, err))
	})
}

func TestAHandlerWhoseFirstKeyedWriteGoesUnanswered(t *testing.T) {
	local := setup{dial: withFailover}
	// submitTwice has the write hang in the first submission, and returns what the second gets.
	submitTwice := func(t *testing.T, f *fixture, l *ledger) error {
		shop, _ := setup{replicas: 1}.bank(t, retrytest.NewDurableStore)
		runs := 0
		shop.replicas[0].service.OnCharge = func(ctx context.Context, req *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
			runs++
			return f.Charge(ctx, req, interceptor.Total(time.Second))
		}
		submit := func(fault retrytest.Fault) error {
			for _, r := range f.replicas {
				r.Always(rig.Charge, fault)
			}
			_, err := shop.Charge(t.Context(), &testsvc.ChargeRequest{Account: "a"}, idempotency.Key("order-7"))
			return err
		}
		assert.Equal(t, policy.ReasonServerStop, reasonOf(t, submit(retrytest.Hang())))
		assert.Equal(t, 1, runs, "no rerun is invited, since the replicas may each have their own store")
		assert.Zero(t, l.of("a"))
		return submit(retrytest.Pass())
	}
	bubble(t, "can be finished by submitting it again", func(t *testing.T) {
		f, l := local.bank(t, oneStore())
		assert.NoError(t, submitTwice(t, f, l))
		assert.Equal(t, 1, l.of("a"))
	})
	bubble(t, "cannot, if the replicas are known to have memory stores", func(t *testing.T) {
		f, l := local.bank(t, idempotency.NewMemoryStore)
		require.NoError(t, pay(t.Context(), f, "earlier"))
		assert.Error(t, submitTwice(t, f, l))
	})
}

func TestWithoutFailoverTheLogWarnsOfMemoryStores(t *testing.T) {
	for name, c := range map[string]struct {
		setup
		store    func() idempotency.Store
		warnings int
	}{
		"once":                      {setup{dial: roundRobin}, idempotency.NewMemoryStore, 1},
		"one peer draws no warning": {setup{}, idempotency.NewMemoryStore, 0},
		"a store that the replicas share draws no warning": {setup{dial: roundRobin}, oneStore(), 0},
	} {
		bubble(t, name, func(t *testing.T) {
			f, _ := c.bank(t, c.store)
			for range 10 {
				require.NoError(t, pay(t.Context(), f, "a"))
			}
			assert.Len(t, f.logged("several peers serve a Keyed method"), c.warnings)
		})
	}
}

// Whatever the replicas do, a write takes effect at most once, and once if its caller is told so.
func TestNoWriteIsRepeatedAcrossReplicas(t *testing.T) {
	faults := []retrytest.Fault{
		retrytest.Pass(), retrytest.Pass(), retrytest.Pass().After(2 * time.Second), unavailable,
		retrytest.Hang(), retrytest.LoseReply(), retrytest.RunThenHang(),
	}
	var succeeded atomic.Int32
	seeds := underrace.Shrink[uint64](40, 15)
	for seed := range seeds {
		bubble(t, strconv.FormatUint(seed, 10), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 1))
			store := []func() idempotency.Store{idempotency.NewMemoryStore, oneStore()}[r.IntN(2)]
			f, l := setup{replicas: 2 + r.IntN(3), dial: []grpc.DialOption{over(children[r.IntN(len(children))])}}.bank(t, store)
			for _, replica := range f.replicas {
				for range 40 {
					replica.Script(rig.Charge, faults[r.IntN(len(faults))])
				}
			}
			var calls sync.WaitGroup
			for i := range 40 {
				account, failsAfter := strconv.Itoa(i), r.IntN(3) == 0
				calls.Go(func() {
					err := policy.Do(t.Context(), policy.MessageHandler(), func(ctx context.Context) error {
						if err := pay(ctx, f, account); err != nil || !failsAfter {
							return err
						}
						failsAfter = false
						return errDown
					})
					time.Sleep(5 * time.Second)
					if assert.LessOrEqual(t, l.of(account), 1) && err == nil {
						succeeded.Add(1)
						assert.Equal(t, 1, l.of(account))
					}
				})
				time.Sleep(time.Duration(r.IntN(300)) * ms)
				if r.IntN(15) == 0 {
					f.replicas[r.IntN(len(f.replicas))].server.Reset()
				}
			}
			calls.Wait()
		})
	}
	t.Logf("%d of %d writes succeeded", succeeded.Load(), 40*seeds)
	assert.Greater(t, succeeded.Load(), int32(40*seeds/3))
}
