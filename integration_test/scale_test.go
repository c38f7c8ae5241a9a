package integration_test

import (
	"context"
	"fmt"
	"log/slog"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func answerOK(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error {
	return nil
}

// flood passes n method names through a client's interceptor, as a proxy's callers might. Nothing is sent.
func flood(t *testing.T, c *interceptor.Client, cc *grpc.ClientConn, prefix string, n int) {
	for i := range n {
		require.NoError(t, c.UnaryClientInterceptor()(t.Context(), fmt.Sprint("/", prefix, "/M", i), new(emptypb.Empty), new(emptypb.Empty), cc, answerOK))
	}
}

func TestAFloodOfMethodNames(t *testing.T) {
	underrace.Skip(t)
	const names = 12_000
	bubble(t, "leaves a Confirmed method its retries", func(t *testing.T) {
		f := start(t, web(safety(policy.Confirmed)))
		f.service.OnCharge = onCharge(withTrailer(nil, ack, "durable"))
		flood(t, f.retry, f.conn, "before", names)
		require.NoError(t, charge(t.Context(), f))
		flood(t, f.retry, f.conn, "after", 2*names)
		f.Script(rig.Charge, unavailable)
		assert.NoError(t, charge(t.Context(), f))
	})
	for name, method := range map[string]string{"a proxied method": "/a.B/C", "a very long name": "/a.B/" + strings.Repeat("C", 1000)} {
		bubble(t, "leaves one warning for "+name, func(t *testing.T) {
			var log jsonLog
			retry := newClient(t, web(), interceptor.WithLogger(slog.New(slog.NewJSONHandler(&log, &slog.HandlerOptions{Level: slog.LevelWarn}))))
			conn := startJSON(t, setup{dial: retry.DialOptions()}, func(grpc.ServerStream) error { return errDown })
			for round := range 6 {
				flood(t, retry, conn, fmt.Sprint("round", round), names/3)
				require.Error(t, conn.Invoke(t.Context(), method, note{}, new(note)))
			}
			assert.Len(t, log.lines(t, "retrying a Keyed"), 1)
		})
	}
	bubble(t, "leaves a server its fleet allowance", func(t *testing.T) {
		server, err := interceptor.NewServer()
		require.NoError(t, err)
		for i := range names {
			_, err := server.UnaryServerInterceptor()(t.Context(), nil, &grpc.UnaryServerInfo{FullMethod: fmt.Sprint("/a.B/M", i)},
				func(context.Context, any) (any, error) { return nil, nil })
			require.NoError(t, err)
		}
		assert.True(t, emptiesTheFleetAllowance(t, server))
	})
	t.Run("takes bounded memory", func(t *testing.T) {
		retry := newClient(t, web())
		flood(t, retry, nil, "first", 20_000)
		before := rig.LiveHeap()
		flood(t, retry, nil, "second", 40_000)
		flood(t, retry, nil, strings.Repeat("long", 16<<10), 300)
		assert.Less(t, rig.LiveHeap()-before, int64(10<<20))
		runtime.KeepAlive(retry)
	})
}

func emptiesTheFleetAllowance(t *testing.T, server *interceptor.Server) bool {
	client := rig.Serve(t, &rig.Service{OnGet: onGet(fail(errDown))}, server.ServerOptions()...).Client(t)
	var trailer metadata.MD
	for range 300 {
		require.Error(t, get(metadata.AppendToOutgoingContext(t.Context(), previous, "1"), client, grpc.Trailer(&trailer)))
		time.Sleep(10 * ms)
	}
	return len(trailer) > 1
}

// atTwoSizes runs a benchmark at a size and at ten times that. Its time should grow about tenfold.
func atTwoSizes(b *testing.B, size int, run func(b *testing.B, size int)) {
	for _, n := range []int{size, 10 * size} {
		b.Run(fmt.Sprint(n), func(b *testing.B) { run(b, n) })
	}
}

func BenchmarkLongMethodName(b *testing.B) {
	atTwoSizes(b, 512<<10/10, func(b *testing.B, bytes int) {
		rules := []policy.Budget{web()}
		for i := range 20 {
			rules = append(rules, web(func(b *policy.Budget) { b.Method = fmt.Sprint("/a.B/M", i, "*") }))
		}
		set, err := policy.NewSet(rules...)
		require.NoError(b, err)
		retry, err := interceptor.New(set)
		require.NoError(b, err)
		service := strings.Repeat("a.", bytes/2)
		for i := 0; b.Loop(); i++ {
			require.NoError(b, retry.UnaryClientInterceptor()(b.Context(), fmt.Sprint("/", service, "B/M", i), nil, nil, nil, answerOK))
		}
	})
}

func BenchmarkManyConnections(b *testing.B) {
	atTwoSizes(b, 1600, func(b *testing.B, n int) {
		conns := make([]*grpc.ClientConn, n)
		for i := range conns {
			conn, err := grpc.NewClient("passthrough:///never-dialled", grpc.WithTransportCredentials(insecure.NewCredentials()))
			require.NoError(b, err)
			b.Cleanup(func() { assert.NoError(b, conn.Close()) })
			conns[i] = conn
		}
		for b.Loop() {
			retry, err := interceptor.New(web(safety(policy.Confirmed)))
			require.NoError(b, err)
			for _, conn := range conns {
				require.NoError(b, retry.UnaryClientInterceptor()(b.Context(), rig.Charge, nil, nil, conn, answerOK))
			}
		}
	})
}

// The first run of the handler holds the key until all the duplicates have come, and every run fails.
func BenchmarkDuplicatesOfAFailingKey(b *testing.B) {
	atTwoSizes(b, 800, func(b *testing.B, n int) {
		ctx := metadata.NewIncomingContext(b.Context(), metadata.Pairs(keyHeader, "k"))
		for b.Loop() {
			var arriving sync.WaitGroup
			arriving.Add(n)
			once, err := idempotency.UnaryServerInterceptor(idempotency.NewMemoryStore(), func(context.Context) (string, error) {
				arriving.Done()
				return "tenant", nil
			})
			require.NoError(b, err)
			inParallel(n, func(int) {
				_, err := once(ctx, new(testsvc.ChargeRequest), &grpc.UnaryServerInfo{FullMethod: rig.Charge}, func(context.Context, any) (any, error) {
					arriving.Wait()
					runtime.Gosched()
					return nil, errDown
				})
				assert.ErrorIs(b, err, errDown)
			})
		}
	})
}

// The calls are paused on the real clock, and then let go. Only the time to pause and to release them counts.
func BenchmarkPausedCalls(b *testing.B) {
	atTwoSizes(b, 5000, func(b *testing.B, n int) {
		b.ReportAllocs()
		for b.Loop() {
			b.StopTimer()
			budget := policy.ScheduledJob()
			budget.MaxAttempts, budget.BaseDelay = 1, 10*ms
			retrier, err := policy.NewRetrier(budget)
			require.NoError(b, err)
			takeDown(b, func() error { return retrier.Do(b.Context(), fail(errDown)) })
			b.StartTimer()

			// The first probe succeeds only once all the other calls have begun.
			var begun sync.WaitGroup
			begun.Add(n)
			inParallel(n, func(int) {
				begun.Done()
				assert.NoError(b, retrier.Do(b.Context(), func(context.Context) error { begun.Wait(); return nil }))
			})
		}
	})
}
