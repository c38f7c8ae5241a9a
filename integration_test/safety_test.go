package integration_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

const (
	keyHeader = "idempotency-key"
	previous  = "grpc-previous-rpc-attempts"
	ack       = "idempotency-ack"
)

func TestKeys(t *testing.T) {
	bubble(t, "one UUID for each call, on all its attempts", func(t *testing.T) {
		f := start(t, web())
		f.Script(rig.Charge, unavailable, unavailable)
		require.NoError(t, charge(t.Context(), f))
		require.NoError(t, charge(t.Context(), f))
		arrivals := f.Arrivals(rig.Charge)
		keys := keysOf(arrivals)
		assert.Equal(t, []string{keys[0], keys[0], keys[0], keys[3]}, keys)
		assert.NotEqual(t, keys[0], keys[3])
		assert.Equal(t, uuid.Version(4), uuid.MustParse(keys[0]).Version())
		assert.Equal(t, [][]string{nil, {"1"}, {"2"}, nil}, headerOf(arrivals, previous))
	})
	for s, want := range map[policy.Safety]bool{policy.Idempotent: false, policy.Keyed: true, policy.Confirmed: true, policy.Unsafe: false} {
		bubble(t, string(s), func(t *testing.T) {
			f := start(t, web(safety(s)))
			require.NoError(t, get(t.Context(), f))
			require.NoError(t, get(t.Context(), f, idempotency.Key("mine")))
			keys := keysOf(f.Arrivals(rig.Get))
			assert.Equal(t, want, keys[0] != "")
			assert.Equal(t, "mine", keys[1])
		})
	}
	bubble(t, "none for a method that its proto calls a read", func(t *testing.T) {
		f := start(t, web())
		require.NoError(t, get(t.Context(), f))
		assert.Equal(t, [][]string{nil}, headerOf(f.Arrivals(rig.Get), keyHeader))
	})
	bubble(t, "the caller's is kept, and its metadata unchanged", func(t *testing.T) {
		f := start(t, web())
		md := metadata.Pairs(keyHeader, "from-metadata", previous, "5", "other", "x")
		ctx := metadata.NewOutgoingContext(t.Context(), md)
		f.Script(rig.Charge, unavailable)
		require.NoError(t, charge(ctx, f))
		require.NoError(t, charge(ctx, f, idempotency.Key("from-option")))
		arrivals := f.Arrivals(rig.Charge)
		assert.Equal(t, []string{"from-metadata", "from-metadata", "from-option"}, keysOf(arrivals))
		assert.Equal(t, [][]string{nil, {"1"}, nil}, headerOf(arrivals, previous))
		assert.Equal(t, [][]string{{"x"}, {"x"}, {"x"}}, headerOf(arrivals, "other"))
		assert.Equal(t, metadata.Pairs(keyHeader, "from-metadata", previous, "5", "other", "x"), md)
	})
	bubble(t, "a handler can read it", func(t *testing.T) {
		f := start(t, web())
		key := `" {` + strings.Repeat("k", 251) + "~"
		f.service.OnCharge = onCharge(func(ctx context.Context) error {
			got, err := idempotency.KeyFromContext(ctx)
			assert.Equal(t, key, got)
			return err
		})
		require.NoError(t, charge(t.Context(), f, idempotency.Key(key)))
	})
	bubble(t, "a bad one sends nothing", func(t *testing.T) {
		f := start(t, web())
		errs := []error{charge(metadata.AppendToOutgoingContext(t.Context(), keyHeader, "a", keyHeader, "b"), f)}
		for _, key := range []string{"", strings.Repeat("k", 256), "a\nb", "é", "\x7f", "order-7 ", " order-7"} {
			errs = append(errs, charge(t.Context(), f, idempotency.Key(key)), charge(metadata.AppendToOutgoingContext(t.Context(), keyHeader, key), f))
		}
		for _, err := range errs {
			assert.Equal(t, codes.InvalidArgument, status.Code(err))
			assert.ErrorContains(t, err, keyHeader)
		}
		assert.Empty(t, f.Arrivals(rig.Charge))
	})
	bubble(t, "a nested call inherits none", func(t *testing.T) {
		audit := start(t, web())
		nested := func(ctx context.Context, m string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			assert.NoError(t, charge(ctx, audit))
			assert.NoError(t, get(ctx, audit))
			return next(ctx, m, req, reply, cc, opts...)
		}
		f := setup{dial: []grpc.DialOption{grpc.WithChainUnaryInterceptor(nested)}}.start(t, web())
		f.Script(rig.Charge, unavailable)
		require.NoError(t, charge(t.Context(), f, idempotency.Key("outer")))
		assert.Equal(t, 3, distinct(append(keysOf(audit.Arrivals(rig.Charge)), "outer")))
		assert.NotContains(t, keysOf(audit.Arrivals(rig.Charge)), "")
		assert.Equal(t, [][]string{nil, nil}, headerOf(audit.Arrivals(rig.Get), keyHeader))
		assert.Equal(t, [][]string{nil, nil}, headerOf(audit.Arrivals(rig.Charge), previous))
	})
}

func TestUnsafe(t *testing.T) {
	for name, fault := range map[string]retrytest.Fault{"Unavailable": unavailable, "a timeout": retrytest.Hang(), "a hint": retrytest.PushBack(ms)} {
		bubble(t, "not retried after "+name, func(t *testing.T) {
			f := start(t, web(safety(policy.Unsafe)))
			f.Script(rig.Charge, fault)
			gaveUp(t, charge(t.Context(), f), policy.Stop, policy.ReasonUnsafe)
			assert.Len(t, f.Arrivals(rig.Charge), 1)
		})
	}
	bubble(t, "a relayed dial error proves nothing", func(t *testing.T) {
		gone := start(t, web())
		gone.server.Stop()
		f := start(t, web(safety(policy.Unsafe)))
		f.service.OnCharge = onCharge(fail(get(t.Context(), gone.server.Client(t))))
		gaveUp(t, charge(t.Context(), f), policy.Stop, policy.ReasonUnsafe)
	})
	bubble(t, "an unset peer proves nothing", func(t *testing.T) {
		drop := func(ctx context.Context, m string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, _ ...grpc.CallOption) error {
			return next(ctx, m, req, reply, cc)
		}
		f := setup{dial: []grpc.DialOption{grpc.WithChainUnaryInterceptor(drop)}}.start(t, web(safety(policy.Unsafe)))
		f.Script(rig.Charge, unavailable)
		gaveUp(t, charge(t.Context(), f), policy.Stop, policy.ReasonUnsafe)
	})
	bubble(t, "a re-send that never left does not hide a send that did", func(t *testing.T) {
		var f *fixture
		resend := func(ctx context.Context, m string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			assert.NoError(t, next(ctx, m, req, reply, cc))
			f.server.Stop()
			time.Sleep(ms)
			return next(ctx, m, req, reply, cc, opts...)
		}
		f = setup{dial: []grpc.DialOption{grpc.WithChainUnaryInterceptor(resend)}}.start(t, web(safety(policy.Unsafe)))
		gaveUp(t, charge(t.Context(), f), policy.Stop, policy.ReasonUnsafe)
	})
	bubble(t, "two replies leave the peer unset", func(t *testing.T) {
		b := web(safety(policy.Unsafe), func(b *policy.Budget) { b.RetryOn = []codes.Code{codes.Internal} })
		conn := startJSON(t, setup{dial: newClient(t, b).DialOptions()}, func(ss grpc.ServerStream) error {
			assert.NoError(t, ss.SendMsg(note{}))
			return ss.SendMsg(note{})
		})
		gaveUp(t, conn.Invoke(t.Context(), "/notes/Add", note{}, new(note)), policy.Stop, policy.ReasonUnsafe)
	})
}

func TestConfirmed(t *testing.T) {
	bubble(t, "follows the last OK answer of its method and connection", func(t *testing.T) {
		f := start(t, web(safety(policy.Confirmed)))
		var trailer atomic.Value
		f.service.OnCharge = onCharge(func(ctx context.Context) error { return withTrailer(nil, ack, trailer.Load().(string))(ctx) })
		answerWith := func(value string) {
			trailer.Store(value)
			require.NoError(t, charge(t.Context(), f))
		}
		retried := func(c testsvc.TestServiceClient) bool {
			f.Script(rig.Charge, unavailable)
			return charge(t.Context(), c) == nil
		}

		assert.False(t, retried(f), "nothing is known yet")
		answerWith("volatile")
		assert.False(t, retried(f))
		answerWith("durable")
		assert.True(t, retried(f))

		f.Script(rig.Charge, retrytest.Fail(codes.Internal))
		require.Error(t, charge(t.Context(), f))
		assert.True(t, retried(f), "a failure with no acknowledgement changes nothing")
		assert.False(t, retried(f.server.Client(t, f.retry.DialOptions()...)), "another connection")
		f.Script(rig.Get, unavailable)
		gaveUp(t, get(t.Context(), f), policy.Stop, policy.ReasonUnsafe)

		answerWith("")
		assert.False(t, retried(f))
	})
	bubble(t, "an acknowledgement on a failure counts too, in either direction", func(t *testing.T) {
		f := start(t, web(safety(policy.Confirmed)))
		f.service.OnCharge = onCharge(inTurn(withTrailer(errDown, ack, "durable"), withTrailer(errDown, ack, "volatile")))
		assert.Equal(t, 2, gaveUp(t, charge(t.Context(), f), policy.Stop, policy.ReasonUnsafe).Attempts)
	})
}

func TestDefaultSafety(t *testing.T) {
	confirmed := web(func(b *policy.Budget) { b.DefaultSafety = policy.Confirmed })
	bubble(t, "holds a write back, and leaves a read retried", func(t *testing.T) {
		f := start(t, confirmed)
		f.Script(rig.Charge, retrytest.LoseReply())
		f.Script(rig.Get, retrytest.LoseReply())
		gaveUp(t, charge(t.Context(), f), policy.Stop, policy.ReasonUnsafe)
		assert.NoError(t, get(t.Context(), f))
		assert.Equal(t, []string{"", ""}, keysOf(f.Arrivals(rig.Get)))
	})
	bubble(t, "does not apply to Do", func(t *testing.T) {
		assert.NoError(t, policy.Do(t.Context(), confirmed, inTurn(fail(errDown), fail(nil))))
	})
	t.Run("yields to a rule, and holds on every call path", func(t *testing.T) {
		rule := web(safety(policy.Keyed), func(b *policy.Budget) { b.Method = rig.Charge })
		set, err := policy.NewSet(policy.ScheduledJob(), confirmed, rule)
		require.NoError(t, err)
		assert.Equal(t, policy.Keyed, set.Lookup(policy.PathScheduledJob, rig.Charge).Safety)
		assert.Equal(t, policy.Confirmed, set.Lookup(policy.PathScheduledJob, rig.Upload).Safety)
	})
	t.Run("is checked", func(t *testing.T) {
		job := policy.ScheduledJob()
		job.DefaultSafety = policy.Unsafe
		_, err := policy.NewSet(job, confirmed)
		assert.ErrorContains(t, err, "DefaultSafety is confirmed here and unsafe")
		job.DefaultSafety = "careful"
		assert.ErrorContains(t, job.Validate(), "DefaultSafety")
	})
}
