package integration_test

import (
	"context"
	"errors"
	"math"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/policy"
)

// answerOf makes one plain call to a handler under NewServer.
func answerOf(ctx context.Context, t *testing.T, handler func(context.Context) error, opts ...interceptor.ServerOption) (pushback, spent []string, err error) {
	t.Helper()
	var header, trailer metadata.MD
	err = get(ctx, rig.Serve(t, &rig.Service{OnGet: onGet(handler)}, signals(t, opts...)...).Client(t), grpc.Header(&header), grpc.Trailer(&trailer))
	if err != nil {
		assert.Nil(t, header, "stock clients retry only what is trailers-only")
	}
	return trailer["grpc-retry-pushback-ms"], trailer["retry-spent"], err
}

func TestHandlersWord(t *testing.T) {
	for name, c := range map[string]struct {
		err      error
		code     codes.Code
		pushback []string
		info     time.Duration
	}{
		"none":          {errDown, codes.Unavailable, nil, 0},
		"do not retry":  {policy.Permanent(errDown), codes.Unavailable, []string{"-1"}, 0},
		"retry after":   {policy.RetryAfter(status.Error(codes.ResourceExhausted, "busy"), 2*time.Second), codes.ResourceExhausted, []string{"2000"}, 2 * time.Second},
		"no status":     {policy.RetryAfter(errors.New("busy"), 1500*time.Microsecond), codes.Unavailable, []string{"2"}, 1500 * time.Microsecond},
		"the last word": {policy.RetryAfter(policy.RetryAfter(errDown, time.Hour), time.Second), codes.Unavailable, []string{"1000"}, time.Second},
	} {
		bubble(t, name, func(t *testing.T) {
			pushback, _, err := answerOf(t.Context(), t, fail(c.err))
			assert.Equal(t, c.code, status.Code(err))
			assert.Equal(t, c.pushback, pushback)
			assert.Equal(t, c.info, wire.FromStatus(status.Convert(err)).Hint)
		})
	}
	bubble(t, "one value goes out, and it is the stop of a call that gave up", func(t *testing.T) {
		f := start(t, web())
		f.Always(rig.Get, unavailable)
		pushback, spent, _ := answerOf(t.Context(), t, func(ctx context.Context) error { return policy.RetryAfter(get(ctx, f), time.Second) })
		assert.Equal(t, []string{"-1"}, pushback)
		assert.Nil(t, spent)
	})
	bubble(t, "a trailer that the handler set stands", func(t *testing.T) {
		pushback, _, _ := answerOf(t.Context(), t, func(ctx context.Context) error {
			assert.NoError(t, grpc.SetTrailer(ctx, metadata.Pairs("grpc-retry-pushback-ms", "5")))
			return policy.RetryAfter(errDown, time.Second)
		})
		assert.Equal(t, []string{"5"}, pushback)
	})
	bubble(t, "the handler can still choose a compressor", func(t *testing.T) {
		_, _, err := answerOf(t.Context(), t, func(ctx context.Context) error { return grpc.SetSendCompressor(ctx, gzip.Name) })
		assert.NoError(t, err)
	})
	bubble(t, "a panic after an Unsafe write is not retried, though recovery says Unavailable", func(t *testing.T) {
		bank := start(t, web(safety(policy.Unsafe)))
		recovered := grpc.UnaryInterceptor(recovery.UnaryServerInterceptor(recovery.WithRecoveryHandler(func(any) error { return errDown })))
		f := setup{server: append(signals(t), recovered)}.start(t, web())
		f.service.OnGet = onGet(func(ctx context.Context) error { panic(charge(ctx, bank) == nil) })
		gaveUp(t, get(t.Context(), f), policy.Stop, policy.ReasonServerStop)
	})
}

func TestReserve(t *testing.T) {
	for name, c := range map[string]struct {
		deadline time.Duration
		opts     []interceptor.ServerOption
		answered time.Duration
	}{
		"a tenth":         {1400 * ms, nil, 1260 * ms},
		"at least 100 ms": {500 * ms, nil, 400 * ms},
		"a setting":       {time.Second, []interceptor.ServerOption{interceptor.WithReserve(0.5, 0)}, 500 * ms},
	} {
		bubble(t, name, func(t *testing.T) {
			f := start(t, web())
			f.Script(rig.Get, unavailable, retrytest.Hang())
			began := time.Now()
			ctx, cancel := context.WithTimeout(t.Context(), c.deadline)
			defer cancel()
			pushback, spent, _ := answerOf(ctx, t, func(ctx context.Context) error { return get(ctx, f) }, c.opts...)
			assert.Equal(t, c.answered, time.Since(began))
			assert.Equal(t, []string{"-1"}, pushback)
			assert.Equal(t, []string{"2"}, spent)
			assert.Equal(t, c.deadline, f.Arrivals(rig.Get)[0].Deadline.Sub(began), "a first attempt keeps the whole deadline")
		})
	}
}

func TestInboundMarks(t *testing.T) {
	for _, name := range []string{"grpc-previous-rpc-attempts", "retry-upstream", "x-retry-attempt"} {
		for _, c := range []struct {
			values   []string
			attempts int
		}{
			{[]string{"1"}, 1}, {[]string{"1", "2"}, 1}, {[]string{"x", "1"}, 1},
			{[]string{"0"}, 3}, {[]string{""}, 3}, {[]string{"-1"}, 3}, {[]string{"yes"}, 3}, {[]string{"99999999999999999999999"}, 3},
		} {
			bubble(t, name+"="+c.values[0], func(t *testing.T) {
				f := start(t, web())
				f.Always(rig.Get, unavailable)
				ctx := metadata.NewOutgoingContext(t.Context(), metadata.MD{name: c.values, "idempotency-key": {"two", "keys"}})
				_, _, err := answerOf(ctx, t, func(ctx context.Context) error {
					_ = get(ctx, f)
					return nil
				}, interceptor.WithScope(idempotency.OneTenant))
				assert.NoError(t, err)
				assert.Len(t, f.Arrivals(rig.Get), c.attempts)
			})
		}
	}
}

func TestFleetAllowance(t *testing.T) {
	// told sends 10 s of retries that fail with err, and returns the pushback of the next failure.
	told := func(t *testing.T, err error, opts ...interceptor.ServerOption) wire.Pushback {
		client := rig.Serve(t, &rig.Service{OnGet: onGet(fail(err)), OnCharge: onCharge(fail(err))}, signals(t, opts...)...).Client(t)
		for range 1000 {
			require.Error(t, get(metadata.AppendToOutgoingContext(t.Context(), "grpc-previous-rpc-attempts", "1"), client))
			time.Sleep(10 * ms)
		}
		var trailer, other metadata.MD
		require.Error(t, get(t.Context(), client, grpc.Trailer(&trailer)))
		require.Error(t, charge(t.Context(), client, grpc.Trailer(&other)))
		p := wire.FromMetadata(other, time.Now())
		assert.False(t, p.Stop || p.RetriesFailing, "each method has its own")
		return wire.FromMetadata(trailer, time.Now())
	}
	bubble(t, "failed retries empty it", func(t *testing.T) { assert.Equal(t, wire.Pushback{RetriesFailing: true}, told(t, errDown)) })
	bubble(t, "on request it then says stop", func(t *testing.T) {
		assert.Equal(t, wire.Pushback{Stop: true}, told(t, errDown, interceptor.WithFleetStop()))
	})
	bubble(t, "a hint is kept", func(t *testing.T) {
		assert.Equal(t, wire.After(time.Second), told(t, policy.RetryAfter(errDown, time.Second)))
	})
	bubble(t, "other errors pay nothing", func(t *testing.T) { assert.Zero(t, told(t, status.Error(codes.NotFound, ""))) })
	bubble(t, "it can be turned off", func(t *testing.T) {
		assert.Zero(t, told(t, errDown, interceptor.WithFleetAllowance(policy.Allowance{Disabled: true})))
	})
}

// Under round robin, the retries that reach a replica are those of the replica before it. Once that one has told its
// clients to stop, this one sees only first attempts, and must still tell its own clients.
func TestAFailingReplicaKeepsSayingSoWhenRetriesNoLongerReachIt(t *testing.T) {
	for name, c := range map[string]struct {
		retries      int
		thenASuccess bool
		toldOf200    int
	}{
		"retries had emptied its allowance":      {retries: 200, toldOf200: 200},
		"retries had used over half of it":       {retries: 30, toldOf200: 200},
		"only a few retries had failed":          {retries: 10},
		"a request has succeeded since they did": {retries: 30, thenASuccess: true},
	} {
		bubble(t, name, func(t *testing.T) {
			var faults retrytest.Injector
			faults.Always(rig.Get, unavailable)
			client := rig.Serve(t, new(rig.Service), append(signals(t), faults.ServerOptions()...)...).Client(t)
			send := func(ctx context.Context, calls int, gap time.Duration) (told int) {
				for range calls {
					var trailer metadata.MD
					require.Error(t, get(ctx, client, grpc.Trailer(&trailer)))
					if wire.FromMetadata(trailer, time.Now()).RetriesFailing {
						told++
					}
					time.Sleep(gap)
				}
				return told
			}
			send(metadata.AppendToOutgoingContext(t.Context(), "grpc-previous-rpc-attempts", "1"), c.retries, 10*ms)
			if c.thenASuccess {
				faults.Script(rig.Get, retrytest.Pass())
				require.NoError(t, get(t.Context(), client))
			}
			send(t.Context(), 50, 100*ms)
			assert.Equal(t, c.toldOf200, send(t.Context(), 200, 100*ms), "over 20 s, in which time alone earns two tokens")
		})
	}
}

func TestBadServerOptions(t *testing.T) {
	for want, option := range map[string]interceptor.ServerOption{
		"not 1 and 0s":            interceptor.WithReserve(1, 0),
		"not NaN and 0s":          interceptor.WithReserve(math.NaN(), 0),
		"not 0.1 and -1s":         interceptor.WithReserve(0.1, -time.Second),
		"Allowance.Tokens":        interceptor.WithFleetAllowance(policy.Allowance{Tokens: -1}),
		"WithScope needs a Scope": interceptor.WithScope(nil),
		"ServerOption is nil":     nil,
	} {
		_, err := interceptor.NewServer(option)
		assert.ErrorContains(t, err, want)
	}
}
