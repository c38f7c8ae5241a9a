package bench

import (
	"context"
	"fmt"
	"log/slog"
	"math"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/scenario"
	"github.com/retrybudget/retrybudget/internal/testkit/world"
	"github.com/retrybudget/retrybudget/policy"
)

// This file holds observing to its two promises in the worlds: it changes nothing, and it foretells what will time out.

// strict would change the most if it were enforced: it has a short timeout, pauses and hedges.
func strict(observe bool) policy.Budget {
	b := web
	b.Observe, b.MaxPause, b.HedgeAfter = observe, 300*time.Millisecond, 100*time.Millisecond
	return b
}

func always() bool { return true }

// around returns a library that has ours, under b, between the options of two other layers.
func around(b policy.Budget, outside, inside []grpc.DialOption) library {
	return library{"ours", true, func(t *testing.T, w world.World, o policy.Observer) world.Result {
		return w.Run(t, scenario.Stack{
			Dial: func() []grpc.DialOption {
				return slices.Concat(outside, must(interceptor.New(b, interceptor.WithLogger(quiet), interceptor.WithObserver(o))).DialOptions(inside...))
			},
			Server: func() []grpc.ServerOption {
				observing := interceptor.ObserveWhile(func() bool { return b.Observe })
				return must(interceptor.NewServer(observing, interceptor.WithServerLogger(quiet))).ServerOptions()
			},
		})
	}}
}

func handWrittenLoop(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) (err error) {
	for range 3 {
		if err = invoke(ctx, method, req, reply, cc, opts...); err == nil || ctx.Err() != nil {
			break
		}
		time.Sleep(30 * time.Millisecond)
	}
	return err
}

// observingPairs returns each old stack with the same stack under observation. None has jitter, which two runs would
// draw differently.
func observingPairs() map[string][2]library {
	balanced := []grpc.DialOption{serviceConfig(roundRobin)}
	noJitter := strings.NewReplacer(`"0.1s"`, `"0.000000001s"`, `"1s"`, `"0.000000001s"`).Replace(retriedReads)
	steady := []retry.CallOption{retry.WithMax(3), retry.WithBackoff(retry.BackoffLinear(30 * time.Millisecond))}
	middleware := []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(retry.UnaryClientInterceptor(steady...)), grpc.WithChainStreamInterceptor(retry.StreamClientInterceptor(steady...)),
	}
	pair := func(outside, inside []grpc.DialOption) [2]library {
		return [2]library{stock("alone", slices.Concat(outside, inside)...), around(strict(true), outside, inside)}
	}
	overHTTP := library{"ours", true, func(t *testing.T, w world.World, _ policy.Observer) world.Result {
		return w.RunHTTP(t, scenario.HTTPStack{
			Transport: func(base http.RoundTripper) http.RoundTripper {
				return must(httpretry.NewTransport(strict(true), base, httpretry.WithLogger(quiet)))
			},
			Handler: func(next http.Handler) http.Handler {
				return must(httpretry.NewHandler(next, httpretry.ObserveWhile(always)))
			},
		})
	}}
	return map[string][2]library{
		"no retries":                  pair(nil, balanced),
		"grpc-go":                     pair(nil, []grpc.DialOption{serviceConfig(noJitter + "," + roundRobin)}),
		"go-grpc-middleware, inside":  pair(nil, slices.Concat(middleware, balanced)),
		"go-grpc-middleware, outside": pair(middleware, balanced),
		"a hand-written loop":         pair([]grpc.DialOption{grpc.WithChainUnaryInterceptor(handWrittenLoop)}, balanced),
		"net/http":                    {plainHTTP, overHTTP},
	}
}

func eachWorld(t *testing.T, visit func(*testing.T, world.World)) {
	rig.CollectLessOften()
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(quiet)
	t.Run("worlds", func(t *testing.T) {
		for n := range uint64(*worldCount) {
			t.Run(fmt.Sprint(*firstSeed+n), func(t *testing.T) {
				t.Parallel()
				visit(t, world.Draw(*firstSeed+n))
			})
		}
	})
}

func TestObservingChangesNothing(t *testing.T) {
	var runs, identical atomic.Int64
	eachWorld(t, func(t *testing.T, w world.World) {
		for name, pair := range observingPairs() {
			alone, observed := pair[0].visit(t, w, policy.Observer{}), pair[1].visit(t, w, policy.Observer{})
			if runs.Add(1); alone == observed {
				identical.Add(1)
				continue
			}
			// Where two things happen in the same instant, as when a deadline passes at two hops, the scheduler chooses
			// their order. That can change a few calls between any two runs.
			fmt.Printf("%s: %+v alone and %+v observed, in %v\n", name, alone.Tally, observed.Tally, w)
			assert.InDelta(t, alone.Success(), observed.Success(), 1, name)
			assert.InDelta(t, alone.Load(), observed.Load(), 0.02, name)
		}
	})
	assert.GreaterOrEqual(t, identical.Load(), runs.Load()*9/10)
	fmt.Printf("\nobserving: %d of %d runs gave exactly the result of the same stack without us\n", identical.Load(), runs.Load())
}

func TestObservingForetellsTimeouts(t *testing.T) {
	var worlds, allForetold, allDoomed, allCut atomic.Int64
	eachWorld(t, func(t *testing.T, w world.World) {
		if w.Workers > 0 || w.Deadline <= web.AttemptTimeout {
			return
		}
		// Through a gateway, each retry from the top would be counted as a first attempt beneath.
		w.Gateway = false
		observing, balanced := web, []grpc.DialOption{serviceConfig(roundRobin)}
		observing.Observe = true
		var foretold, doomed, cut atomic.Int64
		around(observing, nil, balanced).visit(t, w, policy.Observer{
			OnObserved: func(_ context.Context, o policy.Observation) {
				if o.Change == policy.ChangeTimeout {
					foretold.Add(1)
				}
			},
			// Enforcing also cuts off attempts that would have failed later anyway, which is no loss.
			OnAttempt: func(_ context.Context, r policy.Record) {
				if r.Outcome != policy.OutcomeOK && r.Duration > web.AttemptTimeout {
					doomed.Add(1)
				}
			},
		})
		around(web, nil, balanced).visit(t, w, policy.Observer{OnAttempt: func(_ context.Context, r policy.Record) {
			if r.Attempt == 1 && r.Outcome != policy.OutcomeOK && r.Duration >= web.AttemptTimeout {
				cut.Add(1)
			}
		}})
		// Retries shift the round robin, so a faulty replica gets other first attempts, and about as many.
		assert.InDelta(t, cut.Load(), foretold.Load()+doomed.Load(), 4*math.Sqrt(float64(cut.Load())), "%v", w)
		worlds.Add(1)
		allForetold.Add(foretold.Load())
		allDoomed.Add(doomed.Load())
		allCut.Add(cut.Load())
	})
	assert.NotZero(t, allForetold.Load(), "no world had a slow answer")
	fmt.Printf("\nobserving, in %d worlds with spare capacity: %d counted as timeout and %d more failed late; enforcing cut off %d first attempts\n",
		worlds.Load(), allForetold.Load(), allDoomed.Load(), allCut.Load())
}
