package integration_test

import (
	"bytes"
	"context"
	"encoding/json"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
)

// A jsonLog is read once the calls are over.
type jsonLog struct{ bytes.Buffer }

func (l *jsonLog) logger() *slog.Logger {
	return slog.New(slog.NewJSONHandler(l, &slog.HandlerOptions{Level: slog.LevelDebug}))
}

func (l *jsonLog) setup() setup {
	return setup{options: []interceptor.Option{interceptor.WithLogger(l.logger())}}
}

// lines returns those whose message starts with prefix.
func (l *jsonLog) lines(t *testing.T, prefix string) (lines []map[string]any) {
	t.Helper()
	for text := range strings.Lines(l.String()) {
		var line map[string]any
		require.NoError(t, json.Unmarshal([]byte(text), &line))
		if delete(line, "time"); strings.HasPrefix(line["msg"].(string), prefix) {
			lines = append(lines, line)
		}
	}
	return lines
}

func column(lines []map[string]any, field string) (values []any) {
	for _, line := range lines {
		values = append(values, line[field])
	}
	return values
}

func TestDecisionLog(t *testing.T) {
	bubble(t, "fields", func(t *testing.T) {
		var log jsonLog
		f := log.setup().start(t, web(func(b *policy.Budget) { b.Dependency = "payments" }))
		f.Script(rig.Charge, unavailable.After(20*ms))
		ctx := logging.InjectFields(metadata.AppendToOutgoingContext(t.Context(), "x-request-id", `r"1`), logging.Fields{"tenant", "acme"})
		require.NoError(t, charge(ctx, f, idempotency.Key("secret-key")))

		lines := log.lines(t, "retry decision")
		require.Len(t, lines, 2)
		assert.InDelta(t, 100, lines[0]["delayMs"], 30)
		delete(lines[0], "delayMs")
		assert.Equal(t, map[string]any{
			"level": "INFO", "msg": "retry decision", "correlationId": `r"1`, "dependency": "payments", "method": rig.Charge,
			"attempt": 1.0, "attemptsLeft": 2.0, "statusCode": "Unavailable", "outcome": "failed", "decision": "retry", "reason": "retryable",
			"timeoutMs": 1500.0, "elapsedMs": 20.0, "totalBudgetMs": 5000.0, "tenant": "acme", "peer": "bufconn",
		}, lines[0])
		assert.Subset(t, lines[1], map[string]any{"level": "DEBUG", "attempt": 2.0, "statusCode": "OK", "decision": "stop", "reason": "ok"})
		assert.NotContains(t, log.String(), "secret-key")
	})
	for criticality, level := range map[policy.Criticality]string{policy.Low: "WARN", "": "WARN", policy.High: "ERROR"} {
		bubble(t, "levels at criticality "+string(criticality), func(t *testing.T) {
			var log jsonLog
			f := log.setup().start(t, web(func(b *policy.Budget) { b.Criticality = criticality }))
			f.Script(rig.Get, unavailable, unavailable, unavailable, retrytest.Fail(codes.NotFound))
			require.Error(t, get(t.Context(), f))
			require.Error(t, get(t.Context(), f))
			lines := log.lines(t, "")
			assert.Equal(t, []any{"INFO", "INFO", level, "DEBUG"}, column(lines, "level"))
			ids := column(lines, "correlationId")
			assert.Equal(t, []any{ids[0], ids[0], ids[0], ids[3]}, ids)
			assert.NotEqual(t, ids[0], ids[3])
			assert.Equal(t, "retrybudget.testsvc.v1.TestService", lines[0]["dependency"])
		})
	}
	bubble(t, "correlation ids", func(t *testing.T) {
		type hookKey struct{}
		f := setup{options: []interceptor.Option{interceptor.WithCorrelationID(func(ctx context.Context) string {
			id, _ := ctx.Value(hookKey{}).(string)
			return id
		})}}.start(t, web())
		inbound := metadata.NewIncomingContext(t.Context(), metadata.Pairs("x-request-id", "request", "x-correlation-id", "correlation"))
		long := metadata.NewIncomingContext(t.Context(), metadata.Pairs("x-request-id", strings.Repeat("x", 5000)))
		for i, c := range []struct {
			ctx  context.Context
			want string
		}{{context.WithValue(inbound, hookKey{}, "hook"), "hook"}, {inbound, "correlation"}, {long, strings.Repeat("x", 128)}} {
			require.NoError(t, get(c.ctx, f))
			assert.Equal(t, c.want, f.records()[i].CorrelationID)
		}
	})
	bubble(t, "the default logger is the one of the moment", func(t *testing.T) {
		f := start(t, web())
		var log jsonLog
		defer slog.SetDefault(slog.Default())
		slog.SetDefault(log.logger())
		require.NoError(t, get(t.Context(), f))
		assert.Equal(t, []any{"ok"}, column(log.lines(t, ""), "reason"))
	})
}

func TestKeyedWarnsOnce(t *testing.T) {
	for name, c := range map[string]struct {
		trailer []string
		want    []any
	}{"never acknowledged": {nil, []any{rig.Charge}}, "acknowledged": {[]string{ack, "volatile"}, nil}} {
		bubble(t, name, func(t *testing.T) {
			var log jsonLog
			f := log.setup().start(t, web())
			f.service.OnCharge = onCharge(withTrailer(nil, c.trailer...))
			require.NoError(t, charge(t.Context(), f))
			assert.Empty(t, log.lines(t, "retrying a Keyed"))
			for range 2 {
				f.Script(rig.Charge, unavailable)
				f.Script(rig.Get, unavailable)
				require.NoError(t, charge(t.Context(), f))
				require.NoError(t, get(t.Context(), f))
			}
			assert.Equal(t, c.want, column(log.lines(t, "retrying a Keyed"), "method"))
		})
	}
}

// middlewareLog keeps the fields of each line that go-grpc-middleware's Logger is given.
type middlewareLog struct {
	mu    sync.Mutex
	lines []map[string]any
}

func (l *middlewareLog) Log(_ context.Context, level logging.Level, _ string, fields ...any) {
	line := map[string]any{"level": level}
	for i := logging.Fields(fields).Iterator(); i.Next(); {
		k, v := i.At()
		line[k] = v
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, line)
}

func TestInAChainOfMiddleware(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var outer, inner, decisions middlewareLog
		onFinish := logging.WithLogOnEvents(logging.FinishCall)
		bearer := func(ctx context.Context, m string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return next(metadata.AppendToOutgoingContext(ctx, "authorization", "bearer letmein"), m, req, reply, cc, opts...)
		}
		f := setup{
			options: []interceptor.Option{interceptor.WithMiddlewareLogger(&decisions)},
			dial: []grpc.DialOption{
				grpc.WithUnaryInterceptor(logging.UnaryClientInterceptor(&outer, onFinish)),
				grpc.WithChainUnaryInterceptor(logging.UnaryClientInterceptor(&inner, onFinish), bearer),
			},
			server: []grpc.ServerOption{grpc.ChainUnaryInterceptor(
				auth.UnaryServerInterceptor(func(ctx context.Context) (context.Context, error) {
					_, err := auth.AuthFromMD(ctx, "bearer")
					return ctx, err
				}),
				recovery.UnaryServerInterceptor(recovery.WithRecoveryHandler(func(any) error { return errDown })),
			)},
		}.start(t, web())
		f.service.OnGet = onGet(inTurn(func(context.Context) error { panic("oops") }, fail(errDown), fail(nil)))

		require.NoError(t, get(logging.InjectLogField(t.Context(), "tenant", "acme"), f))
		assert.Equal(t, []any{"OK"}, column(outer.lines, "grpc.code"))
		assert.Equal(t, []any{"Unavailable", "Unavailable", "OK"}, column(inner.lines, "grpc.code"))
		assert.Equal(t, []any{"retry", "retry", "stop"}, column(decisions.lines, "decision"))
		assert.Equal(t, []any{logging.LevelInfo, logging.LevelInfo, logging.LevelDebug}, column(decisions.lines, "level"))
		assert.Equal(t, []any{"acme", "acme", "acme"}, column(decisions.lines, "tenant"))
		assert.Equal(t, []string{"bearer letmein"}, f.Arrivals(rig.Get)[2].Metadata["authorization"])

		err := get(t.Context(), f.server.Client(t, f.retry.DialOptions()...))
		assert.Equal(t, codes.Unauthenticated, status.Code(err))
		assert.Len(t, f.Arrivals(rig.Get), 4)
	})
}
