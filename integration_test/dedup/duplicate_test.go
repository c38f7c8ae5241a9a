package dedup_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
)

func annotate(ctx context.Context) error {
	return errors.Join(
		grpc.SetHeader(ctx, metadata.Pairs("region", "eu", "region", "us")),
		grpc.SetTrailer(ctx, metadata.Pairs("cost-bin", "\x00\xff")))
}

func assertAnnotated(t *testing.T, a answer) {
	t.Helper()
	assert.Equal(t, []string{"eu", "us"}, a.header["region"])
	assert.Equal(t, []string{"\x00\xff"}, a.trailer["cost-bin"])
}

func TestDuplicateOfAFinishedCall(t *testing.T) {
	bubble(t, "gets the reply, the headers and the trailers", func(t *testing.T) {
		a, b, _ := pair(t, numbered(annotate))
		first, second := a.pay(t.Context(), "k"), b.pay(t.Context(), "k")
		for _, got := range []answer{first, second} {
			assert.Equal(t, "1", got.id(t))
			assertAnnotated(t, got)
			assert.Equal(t, []string{"volatile"}, got.trailer[ack])
		}
		assert.Empty(t, first.trailer[replayed])
		assert.Equal(t, []string{"true"}, second.trailer[replayed])
		assert.Equal(t, "[executed][replayed]", a.seen()+b.seen())
		assert.Equal(t, "2", a.pay(t.Context(), "another").id(t))
	})
	bubble(t, "gets the status and its details", func(t *testing.T) {
		declined, err := status.New(codes.FailedPrecondition, "declined").WithDetails(&errdetails.ErrorInfo{Reason: "NO_FUNDS"})
		require.NoError(t, err)
		n := setup{}.serve(t, numbered(func(ctx context.Context) error {
			assert.NoError(t, annotate(ctx))
			return declined.Err()
		}))
		for range 2 {
			got := n.pay(t.Context(), "k")
			assert.True(t, proto.Equal(declined.Proto(), status.Convert(got.err).Proto()), "%v", got.err)
			assertAnnotated(t, got)
		}
		n.ran(t, 1)
	})
	bubble(t, "gets an empty reply for a nil one", func(t *testing.T) {
		n := setup{}.serve(t, func(context.Context, *request) (*response, error) { return nil, nil })
		assert.Empty(t, n.pay(t.Context(), "k").id(t)+n.pay(t.Context(), "k").id(t))
		n.ran(t, 1)
	})
	bubble(t, "gets headers that were sent early", func(t *testing.T) {
		n := setup{}.serve(t, numbered(func(ctx context.Context) error {
			err := errors.Join(annotate(ctx), grpc.SendHeader(ctx, nil))
			assert.Error(t, grpc.SetHeader(ctx, metadata.Pairs("late", "x")))
			return err
		}))
		assertAnnotated(t, n.pay(t.Context(), "k"))
		assertAnnotated(t, n.pay(t.Context(), "k"))
	})
	bubble(t, "gets no metadata that is stale, or another server's", func(t *testing.T) {
		calls := 0
		stamp := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			calls++
			assert.NoError(t, grpc.SetHeader(ctx, metadata.Pairs("call", fmt.Sprint(calls))))
			assert.NoError(t, grpc.SetSendCompressor(ctx, gzip.Name))
			return next(ctx, req)
		}
		n := setup{outside: []grpc.UnaryServerInterceptor{stamp}}.serve(t, numbered(func(ctx context.Context) error {
			assert.Error(t, grpc.SetSendCompressor(ctx, gzip.Name), "the manual says so")
			return grpc.SetTrailer(ctx, metadata.Pairs(ack, "durable", replayed, "true", local, "free"))
		}))
		assert.Equal(t, metadata.Pairs(ack, "volatile", local, "held"), n.pay(t.Context(), "k").trailer)
		second := n.pay(t.Context(), "k")
		assert.Equal(t, metadata.Pairs(ack, "volatile", local, "held", replayed, "true"), second.trailer)
		assert.Equal(t, []string{"2"}, second.header["call"])
	})
	bubble(t, "runs anew after 24 hours", func(t *testing.T) {
		n := setup{}.serve(t, numbered())
		n.pay(t.Context(), "k")
		time.Sleep(24*time.Hour - ms)
		assert.Equal(t, "1", n.pay(t.Context(), "k").id(t))
		time.Sleep(ms)
		assert.Equal(t, "2", n.pay(t.Context(), "k").id(t))
	})
	bubble(t, "costs one trip to the store, and a new key two", func(t *testing.T) {
		n, _, l := pair(t, numbered())
		n.pay(t.Context(), "k")
		assert.EqualValues(t, 2, l.trips.Swap(0))
		n.pay(t.Context(), "k")
		assert.EqualValues(t, 1, l.trips.Load())
	})
}

func TestDuplicateOfARunningCall(t *testing.T) {
	bubble(t, "waits for it, through many leases", func(t *testing.T) {
		a, b, _ := pair(t, numbered(work(time.Minute)))
		start := time.Now()
		first := a.payLater(t.Context(), "k")
		synctest.Wait()
		here, there := a.payLater(t.Context(), "k"), b.payLater(t.Context(), "k")
		assert.Equal(t, "11", (<-first).id(t)+(<-here).id(t))
		assert.Equal(t, time.Minute, time.Since(start))
		assert.Equal(t, "1", (<-there).id(t))
		assert.LessOrEqual(t, time.Since(start), time.Minute+200*ms)
	})
	bubble(t, "waits only within its deadline, and leaves the waiting to the next", func(t *testing.T) {
		a, b, _ := pair(t, numbered(work(5*time.Second)))
		first := a.payLater(t.Context(), "k")
		synctest.Wait()
		hasty := []<-chan answer{a.payLater(within(t, time.Second), "k"), b.payLater(within(t, time.Second), "k")}
		synctest.Wait()
		patient := b.payLater(t.Context(), "k")
		for _, got := range hasty {
			assert.Equal(t, codes.DeadlineExceeded, (<-got).code())
		}
		synctest.Wait()
		assert.Equal(t, "[abandoned][abandoned]", a.seen()+b.seen())
		assert.Equal(t, "11", (<-first).id(t)+(<-patient).id(t))
	})
	bubble(t, "runs, alone, if it releases the key", func(t *testing.T) {
		a, b, _ := pair(t, numbered(func(context.Context) error { time.Sleep(time.Second); return errDown }, work(time.Second)))
		first := a.payLater(t.Context(), "k")
		synctest.Wait()
		rig.InParallel(10, func(i int) { assert.Equal(t, "2", []*node{a, b}[i%2].pay(t.Context(), "k").id(t)) })
		assert.Equal(t, codes.Unavailable, (<-first).code())
	})
}

func TestAnotherRequestUnderTheSameKey(t *testing.T) {
	bubble(t, "is refused at once, during the call and after it", func(t *testing.T) {
		n := setup{}.serve(t, numbered(work(time.Second)))
		first := n.payLater(t.Context(), "k")
		synctest.Wait()
		during := n.send(within(t, ms), "k", &request{AmountCents: 999})
		<-first
		for _, got := range []answer{during, n.send(t.Context(), "k", &request{AmountCents: 999})} {
			assert.Equal(t, codes.InvalidArgument, got.code())
			assert.ErrorContains(t, got.err, "another request")
		}
		assert.Equal(t, "[mismatch executed mismatch]", n.seen())
		n.ran(t, 1)
	})
}

func TestHandlerErrors(t *testing.T) {
	released := map[string]error{
		"a temporary error": policy.Temporary(status.Error(codes.Internal, "x")),
		"a hint":            policy.RetryAfter(io.EOF, time.Second),
		"a bare timeout":    fmt.Errorf("query: %w", context.DeadlineExceeded),
	}
	kept := map[string]error{
		"a plain error":       errors.New("x"),
		"a network error":     io.ErrUnexpectedEOF,
		"a permanent error":   policy.Permanent(errDown),
		"a size limit":        status.Error(codes.ResourceExhausted, "grpc: received message larger than max (5 vs. 4)"),
		"text that is no UTF": status.Error(codes.Internal, "\xff"),
	}
	for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
		switch code {
		case codes.Unavailable, codes.ResourceExhausted, codes.DeadlineExceeded, codes.Aborted, codes.Unauthenticated, codes.PermissionDenied:
			released[code.String()] = status.Error(code, "x")
		default:
			kept[code.String()] = status.Error(code, "x")
		}
	}
	for name, err := range released {
		bubble(t, name+" releases the key", func(t *testing.T) {
			n := setup{}.serve(t, numbered(rig.Fail(err), succeed))
			assert.Error(t, n.pay(t.Context(), "k").err)
			assert.Equal(t, "2", n.pay(t.Context(), "k").id(t))
			assert.Equal(t, "[released executed]", n.seen())
		})
	}
	for name, err := range kept {
		bubble(t, name+" is kept", func(t *testing.T) {
			n := setup{}.serve(t, numbered(rig.Fail(err), succeed))
			first := n.pay(t.Context(), "k")
			require.Error(t, first.err)
			assert.EqualError(t, n.pay(t.Context(), "k").err, first.err.Error())
			assert.Equal(t, "[executed replayed]", n.seen())
		})
	}
	bubble(t, "a panic is kept, and goes on", func(t *testing.T) {
		catch := recovery.UnaryServerInterceptor(recovery.WithRecoveryHandler(func(p any) error {
			return status.Errorf(codes.Unavailable, "caught %v", p)
		}))
		n := setup{outside: []grpc.UnaryServerInterceptor{catch}}.serve(t, numbered(func(context.Context) error { panic("boom") }))
		assert.ErrorContains(t, n.pay(t.Context(), "k").err, "caught boom")
		second := n.pay(t.Context(), "k")
		assert.Equal(t, codes.Internal, second.code())
		assert.ErrorContains(t, second.err, "panicked")
		n.ran(t, 1)
	})
}

func TestReplyOverTheSizeLimit(t *testing.T) {
	sized := func(_ context.Context, req *request) (*response, error) {
		return &response{Receipt: make([]byte, req.GetAmountCents())}, nil
	}
	for limit, s := range map[int64]setup{1 << 20: {}, 500: with(idempotency.WithMaxResultSize(500))} {
		bubble(t, fmt.Sprint("is delivered once at ", limit), func(t *testing.T) {
			n := s.serve(t, sized)
			for range 2 {
				assert.Len(t, n.send(t.Context(), "fits", &request{AmountCents: limit - 100}).GetReceipt(), int(limit-100))
			}
			assert.Len(t, n.send(t.Context(), "large", &request{AmountCents: limit}).GetReceipt(), int(limit))
			second := n.send(t.Context(), "large", &request{AmountCents: limit})
			assert.Equal(t, codes.FailedPrecondition, second.code())
			assert.ErrorContains(t, second.err, "size limit")
			assert.Equal(t, "[executed replayed executed unreplayable]", n.seen())
		})
	}
}
