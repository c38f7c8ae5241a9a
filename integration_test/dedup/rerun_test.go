package dedup_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
)

// failingOnce returns a function that does work, and then fails retryably on its first run.
func failingOnce(work func(context.Context) error) func(context.Context) error {
	runs := 0
	return func(ctx context.Context) error {
		err := work(ctx)
		if runs++; err == nil && runs == 1 {
			return errDown
		}
		return err
	}
}

// openBank returns a deduplicating server, and a function that makes a Keyed write to it.
func openBank(t *testing.T, h handler, opts ...grpc.CallOption) (*node, func(context.Context) error) {
	bank := setup{}.serve(t, h)
	client := retrying(t, bank.server, policy.Keyed)
	return bank, func(ctx context.Context) error {
		_, err := client.Charge(ctx, &request{Account: "a"}, opts...)
		return err
	}
}

func unscopedGateway(t *testing.T, work func(context.Context) error) caller {
	return retrying(t, rig.Serve(t, &rig.Service{OnCharge: numbered(work)}, grpc.ChainUnaryInterceptor(signals(t)...)), policy.Keyed)
}

func TestDoGivesEveryRunTheSameKeys(t *testing.T) {
	web := policy.WebRequest()
	bubble(t, "around a write that outlasts an attempt", func(t *testing.T) {
		bank, pay := openBank(t, numbered(work(2*time.Second)))
		require.NoError(t, policy.Do(t.Context(), web, pay))
		assert.Len(t, bank.Arrivals(rig.Charge), 2)
		bank.ran(t, 1)
	})
	bubble(t, "another Do gets other keys", func(t *testing.T) {
		bank, pay := openBank(t, numbered())
		for range 2 {
			require.NoError(t, policy.Do(t.Context(), web, failingOnce(pay)))
		}
		assert.Equal(t, "[executed replayed executed replayed]", bank.seen())
	})
	bubble(t, "inside a deduplicated handler, between identical writes", func(t *testing.T) {
		bank, pay := openBank(t, numbered())
		inner := failingOnce(pay)
		n := setup{}.serve(t, numbered(failingOnce(func(ctx context.Context) error {
			return errors.Join(pay(ctx), policy.Do(ctx, web, inner), pay(ctx))
		})))
		require.NoError(t, retrying(t, n.server, policy.Keyed).pay(t.Context(), "").err)
		assert.Equal(t, "[executed executed replayed executed replayed replayed replayed]", bank.seen())
	})
	bubble(t, "a write that never left gives back its key", func(t *testing.T) {
		bank, pay := openBank(t, numbered(), interceptor.NoRetry())
		once := web
		once.MaxAttempts = 1
		bank.server.Stop()
		require.NoError(t, policy.Do(t.Context(), policy.ScheduledJob(), failingOnce(func(ctx context.Context) error {
			if policy.Do(ctx, once, pay) == nil {
				return nil
			}
			bank.server.Start()
			time.Sleep(2 * time.Second) // gRPC reconnects after one.
			return pay(ctx)
		})))
		assert.Equal(t, "[executed replayed]", bank.seen())
	})
	bubble(t, "a key that the handler forwards is left alone", func(t *testing.T) {
		bank, pay := openBank(t, numbered())
		gateway := unscopedGateway(t, func(ctx context.Context) error {
			md, _ := metadata.FromIncomingContext(ctx)
			return policy.Do(metadata.NewOutgoingContext(ctx, md), web, pay)
		})
		require.NoError(t, gateway.pay(t.Context(), "order-7").err)
		assert.Equal(t, "order-7", bank.Arrivals(rig.Charge)[0].Key)
	})
}

func TestNoRerunWhereAKeyWouldChange(t *testing.T) {
	web := policy.WebRequest()
	// Each of these runs work under something that would rerun it, and can give it no lasting keys.
	for name, run := range map[string]func(*testing.T, func(context.Context) error) error{
		"a gateway without a Scope": func(t *testing.T, work func(context.Context) error) error {
			return unscopedGateway(t, failingOnce(work)).pay(t.Context(), "").err
		},
		"a gateway without a Scope, with a Do inside": func(t *testing.T, work func(context.Context) error) error {
			return unscopedGateway(t, failingOnce(func(ctx context.Context) error { return policy.Do(ctx, web, work) })).pay(t.Context(), "").err
		},
		"a Do that calls such a gateway": func(t *testing.T, work func(context.Context) error) error {
			gateway := unscopedGateway(t, work)
			return policy.Do(t.Context(), web, failingOnce(func(ctx context.Context) error { return gateway.pay(ctx, "").err }))
		},
		"such a gateway before one with a Scope": func(t *testing.T, work func(context.Context) error) error {
			scoped := retrying(t, scopedGateway(t, numbered(work)), policy.Keyed)
			return unscopedGateway(t, failingOnce(func(ctx context.Context) error { return scoped.pay(ctx, "").err })).pay(t.Context(), "").err
		},
		"such a gateway before one that forwards its key": func(t *testing.T, work func(context.Context) error) error {
			forwarder := unscopedGateway(t, func(ctx context.Context) error {
				md, _ := metadata.FromIncomingContext(ctx)
				return work(metadata.NewOutgoingContext(ctx, md))
			})
			return unscopedGateway(t, failingOnce(func(ctx context.Context) error { return forwarder.pay(ctx, "").err })).pay(t.Context(), "").err
		},
	} {
		bubble(t, name, func(t *testing.T) {
			bank, pay := openBank(t, numbered())
			assert.Error(t, run(t, pay))
			bank.ran(t, 1)
		})
	}
	bubble(t, "a write whose answer never came", func(t *testing.T) {
		bank, pay := openBank(t, numbered(work(time.Second)), interceptor.NoRetry(), interceptor.AttemptTimeout(100*ms))
		assert.Error(t, unscopedGateway(t, pay).pay(t.Context(), "").err)
		bank.ran(t, 1)
	})
	bubble(t, "a fresh key inside Do", func(t *testing.T) {
		bank, pay := openBank(t, numbered(), idempotency.FreshKey())
		assert.ErrorContains(t, policy.Do(t.Context(), web, failingOnce(pay)), "stop (unsafe)")
		bank.ran(t, 1)
	})
	bubble(t, "a server that is known to ignore keys is no bar to a rerun", func(t *testing.T) {
		var faults retrytest.Injector
		faults.Script(rig.Charge, retrytest.Pass(), retrytest.Fail(codes.Unavailable))
		plain := retrying(t, rig.Serve(t, new(rig.Service), faults.ServerOptions()...), policy.Keyed)
		gateway := unscopedGateway(t, func(ctx context.Context) error {
			_, err := plain.Charge(ctx, new(request), interceptor.NoRetry())
			return err
		})
		for range 2 {
			assert.NoError(t, gateway.pay(t.Context(), "").err)
		}
	})
}

func TestAGatewayThatHasSaidARerunRepeatsItsWrite(t *testing.T) {
	type gateway struct {
		caller
		retrytest.Injector
		// The gateway makes a write with a random key unless idle is set. late makes its next answer miss the timeout.
		idle, late atomic.Bool
	}
	// open returns a gateway that has answered once.
	open := func(t *testing.T) (*node, *gateway) {
		bank, pay := openBank(t, numbered())
		g := new(gateway)
		service := &rig.Service{OnCharge: numbered(func(ctx context.Context) (err error) {
			if !g.idle.Load() {
				err = pay(ctx)
			}
			if g.late.Swap(false) {
				time.Sleep(2 * time.Second)
			}
			return err
		})}
		g.caller = retrying(t, rig.Serve(t, service, g.ServerOptions(grpc.ChainUnaryInterceptor(signals(t)...))...), policy.Keyed)
		t.Cleanup(func() { time.Sleep(time.Minute) }) // A late handler outlives its caller.
		require.NoError(t, g.pay(t.Context(), "").err)
		return bank, g
	}
	bubble(t, "is not asked again when its answer is lost", func(t *testing.T) {
		bank, g := open(t)
		g.late.Store(true)
		assert.ErrorContains(t, g.pay(t.Context(), "").err, "stop (unsafe)")
		bank.ran(t, 2)
	})
	bubble(t, "is not asked again by a Do that passes over the call's error", func(t *testing.T) {
		bank, g := open(t)
		g.late.Store(true)
		assert.ErrorContains(t, policy.Do(t.Context(), policy.MessageHandler(), failingOnce(func(ctx context.Context) error {
			g.pay(ctx, "order-7")
			return nil
		})), "stop (unsafe)")
		bank.ran(t, 2)
	})
	bubble(t, "is asked again after an error that it gave before any write", func(t *testing.T) {
		bank, g := open(t)
		g.Script(rig.Charge, retrytest.Fail(codes.Unavailable))
		assert.NoError(t, g.pay(t.Context(), "").err)
		bank.ran(t, 2)
	})
	for successes, retried := range map[int]bool{99: false, 100: true} {
		bubble(t, "is trusted again after a hundred successes that do not say so/"+strconv.Itoa(successes), func(t *testing.T) {
			_, g := open(t)
			g.idle.Store(true)
			for range successes {
				require.NoError(t, g.pay(t.Context(), "").err)
			}
			g.late.Store(true)
			assert.Equal(t, retried, g.pay(t.Context(), "").err == nil)
		})
	}
}

func TestMoreWritesThanARunCanRemember(t *testing.T) {
	writes := underrace.Shrink(100_000, keys.MaxWrites+100)
	for name, c := range map[string]struct {
		account func(int) string
		around  func(context.Context, func(context.Context) error) error
	}{
		"distinct ones in a handler": {strconv.Itoa, func(ctx context.Context, f func(context.Context) error) error { return f(ctx) }},
		"identical ones in a Do inside it": {func(int) string { return "a" }, func(ctx context.Context, f func(context.Context) error) error {
			return policy.Do(ctx, policy.WebRequest(), f)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			if name != "distinct ones in a handler" {
				underrace.Skip(t)
			}
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				var log bytes.Buffer
				retry, err := interceptor.New(policy.WebRequest(), interceptor.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
				require.NoError(t, err)
				sent, unary := 0, retry.UnaryClientInterceptor()
				count := func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error { //nolint:unparam // It is a grpc.UnaryInvoker.
					sent++
					return nil
				}
				n := setup{}.serve(t, numbered(func(ctx context.Context) error {
					return c.around(ctx, func(ctx context.Context) error {
						for i := range writes {
							_ = unary(ctx, rig.Charge, &request{Account: c.account(i)}, new(response), nil, count) // It cannot fail.
						}
						return errDown
					})
				}))
				assert.Equal(t, []string{"-1"}, retrying(t, n.server, policy.Keyed).pay(t.Context(), "").trailer[pushback])
				assert.Equal(t, writes, sent)
				assert.Equal(t, 1, strings.Count(log.String(), "too many writes"))
			})
		})
	}
}

func TestAHandlerReturnsTheErrorOfDo(t *testing.T) {
	for name, cause := range map[string]error{
		"HTTP 503": policy.HTTPError(&http.Response{StatusCode: http.StatusServiceUnavailable}), "a reset": syscall.ECONNRESET,
	} {
		bubble(t, name, func(t *testing.T) {
			n := setup{}.serve(t, numbered(func(ctx context.Context) error { return policy.Do(ctx, policy.WebRequest(), rig.Fail(cause)) }, succeed))
			assert.Equal(t, codes.Unavailable, n.pay(t.Context(), "k").code())
			assert.Equal(t, "2", n.pay(t.Context(), "k").id(t))
		})
	}
}
