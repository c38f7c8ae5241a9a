package integration_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// Some clients read only the first value, but none retries once it has had headers.
func TestAStopThatFollowsTheHandlersPushbackComesAfterHeaders(t *testing.T) {
	for _, own := range [][]string{{"5"}, {"5", "5"}, {"soon"}} {
		bubble(t, strings.Join(own, ","), func(t *testing.T) {
			f := setup{server: signals(t)}.start(t, web())
			f.service.OnGet = onGet(func(ctx context.Context) error {
				assert.NoError(t, grpc.SetTrailer(ctx, metadata.MD{pushbackMs: own}))
				return policy.Permanent(errDown)
			})
			var header metadata.MD
			gaveUp(t, get(t.Context(), f, grpc.Header(&header)), policy.Stop, policy.ReasonServerStop)
			assert.NotNil(t, header)
		})
	}
}

func TestADelayGoesOutOnlyWithARetryableCode(t *testing.T) {
	internal := status.Error(codes.Internal, "a bug")
	for name, c := range map[string]struct {
		err   error
		delay bool
	}{
		"Internal": {internal, false}, "a plain error": {errors.New("a bug"), false}, "NotFound": {status.Error(codes.NotFound, ""), false},
		"Unavailable": {errDown, true}, "the handler's own RetryAfter": {policy.RetryAfter(internal, time.Second), true},
	} {
		bubble(t, name, func(t *testing.T) {
			f := start(t, web())
			f.Always(rig.Get, retrytest.PushBack(time.Minute))
			pushback, _, err := answerOf(t.Context(), t, func(ctx context.Context) error {
				assert.Error(t, get(ctx, f))
				return c.err
			})
			assert.Equal(t, c.delay, pushback != nil)
			assert.Equal(t, c.delay, wire.FromStatus(status.Convert(err)).Hinted)
		})
	}
}

func TestAFinalAnswerCarriesNoStop(t *testing.T) {
	once := func(t *testing.T) grpc.ServerOption {
		once, err := idempotency.UnaryServerInterceptor(idempotency.NewMemoryStore(), idempotency.OneTenant)
		require.NoError(t, err)
		return grpc.ChainUnaryInterceptor(once)
	}
	declined := status.Error(codes.FailedPrecondition, "declined")
	for name, c := range map[string]struct {
		err  error
		stop []string
	}{
		"FailedPrecondition": {declined, nil}, "PermissionDenied": {status.Error(codes.PermissionDenied, ""), nil},
		"a handler that asks for a stop gets one":   {policy.Permanent(declined), []string{"-1"}},
		"Internal is not final, and carries a stop": {status.Error(codes.Internal, ""), []string{"-1"}},
		"Aborted is not final, and carries a stop":  {status.Error(codes.Aborted, ""), []string{"-1"}},
	} {
		for server, deduplicates := range map[string]bool{"": false, ", deduplicated": true} {
			bubble(t, name+server, func(t *testing.T) {
				bank, options := start(t, web(safety(policy.Unsafe))), signals(t)
				if deduplicates {
					options = append(options, once(t))
				}
				f := setup{server: options}.start(t, web())
				f.service.OnCharge = onCharge(func(ctx context.Context) error {
					assert.NoError(t, charge(ctx, bank))
					return c.err
				})
				var trailer metadata.MD
				require.Error(t, charge(t.Context(), f, grpc.Trailer(&trailer)))
				assert.Equal(t, c.stop, trailer[pushbackMs])
			})
		}
	}
	bubble(t, "our own client still does not repeat the write, even if it retries that code", func(t *testing.T) {
		bank := start(t, web(safety(policy.Unsafe)))
		f := setup{server: signals(t)}.start(t, web(func(b *policy.Budget) { b.RetryOn = []codes.Code{codes.FailedPrecondition} }))
		f.service.OnGet = onGet(func(ctx context.Context) error {
			assert.NoError(t, charge(ctx, bank))
			return declined
		})
		gaveUp(t, get(t.Context(), f), policy.Stop, policy.ReasonServerStop)
	})
}

func TestACallThatGotItsAnswerLeavesNoStop(t *testing.T) {
	lookUp := func(t *testing.T) func(context.Context) error {
		f := start(t, web())
		f.Script(rig.Get, unavailable, retrytest.Fail(codes.NotFound))
		return inTurn(func(ctx context.Context) error {
			assert.Equal(t, codes.NotFound, status.Code(get(ctx, f)))
			return errDown
		}, fail(nil))
	}
	bubble(t, "inside Do", func(t *testing.T) { assert.NoError(t, policy.Do(t.Context(), web(), lookUp(t))) })
	bubble(t, "inside a handler", func(t *testing.T) {
		f := setup{server: signals(t)}.start(t, web())
		f.service.OnGet = onGet(lookUp(t))
		assert.NoError(t, get(t.Context(), f))
	})
	bubble(t, "an answer that says stop leaves one, whatever its code", func(t *testing.T) {
		services := chain(t, hop{budget: web(), rebuild: true}, hop{budget: web()}, hop{budget: web()})
		services[2].Always(rig.Get, unavailable)
		services[1].service.OnGet = onGet(func(ctx context.Context) error { return status.Error(codes.Internal, get(ctx, services[2]).Error()) })
		assert.Error(t, get(t.Context(), services[0]))
		assert.Len(t, services[2].Arrivals(rig.Get), 3)
	})
}

func TestAnOptionalCallLeavesNoStop(t *testing.T) {
	work := func(cache *fixture, call func(context.Context, testsvc.TestServiceClient, ...grpc.CallOption) error) func(context.Context) error {
		cache.Always(rig.Get, unavailable)
		cache.Always(rig.Charge, retrytest.LoseReply())
		result := inTurn(fail(errDown), fail(nil))
		return func(ctx context.Context) error {
			assert.Error(t, call(policy.Optional(ctx), cache))
			return result(ctx)
		}
	}
	bubble(t, "inside Do", func(t *testing.T) {
		cache := start(t, web())
		assert.NoError(t, policy.Do(t.Context(), web(), work(cache, get)))
		assert.Len(t, cache.Arrivals(rig.Get), 3+1, "beneath the retry it has one attempt")
	})
	bubble(t, "inside a handler", func(t *testing.T) {
		f := setup{server: signals(t)}.start(t, web())
		f.service.OnGet = onGet(work(start(t, web()), get))
		assert.NoError(t, get(t.Context(), f))
	})
	bubble(t, "its write still counts", func(t *testing.T) {
		gaveUp(t, policy.Do(t.Context(), web(), work(start(t, web(safety(policy.Unsafe))), charge)), policy.Stop, policy.ReasonUnsafe)
	})
}
