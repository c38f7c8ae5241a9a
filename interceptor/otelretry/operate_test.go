package otelretry_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/otelretry"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func TestCallsAreCountedByOutcome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMeter(t)
		client := m.client(policy.WebRequest())
		m.faults.Script(rig.Get, retrytest.Fail(codes.NotFound), retrytest.PushBack(-1))
		require.Error(t, get(t.Context(), client))
		require.Error(t, get(t.Context(), client))
		require.NoError(t, get(t.Context(), client))
		assert.Equal(t, map[string]int64{"stop answered": 1, "stop failed": 1, "stop ok": 1}, m.sums("retrybudget.calls", "decision", "outcome"))
	})
}

func TestAnObservedCallThatIsCanceledAfterItsTimeoutHasFailed(t *testing.T) {
	for after, outcome := range map[time.Duration]string{time.Second: "canceled", 2 * time.Second: "failed"} {
		synctest.Test(t, func(t *testing.T) {
			m, b := newMeter(t), policy.WebRequest()
			b.Observe = true
			m.faults.Always(rig.Get, retrytest.Hang())
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(after, cancel)
			require.Error(t, get(ctx, m.client(b)))
			assert.Equal(t, map[string]int64{outcome: 1}, m.sums("retrybudget.calls", "outcome"))
		})
	}
}

func TestOptionalCallsAreCountedApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMeter(t)
		client := m.client(policy.WebRequest())
		require.NoError(t, get(t.Context(), client))
		require.NoError(t, get(policy.Optional(t.Context()), client))
		require.NoError(t, policy.Do(t.Context(), policy.WebRequest(), func(ctx context.Context) error { return get(ctx, client) }))
		assert.Equal(t, map[string]int64{"": 2, "true": 1}, m.sums("retrybudget.calls", "optional"))
	})
}

func TestLostTimeIsThatOfFailedAndCanceledCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMeter(t)
		client := m.client(policy.WebRequest())
		m.faults.Script(rig.Get, retrytest.Hang(), retrytest.Hang(), retrytest.Hang())

		failing, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.Error(t, get(failing, client))
		abandoned, abandon := context.WithCancel(t.Context())
		time.AfterFunc(500*time.Millisecond, abandon)
		require.Error(t, get(abandoned, client))
		require.NoError(t, get(t.Context(), client), "a retry rescues this one")

		points := data[metricdata.Sum[float64]](m, "retrybudget.call.lost_time").DataPoints
		require.Len(t, points, 1)
		assert.InDelta(t, 1.5, points[0].Value, 0.001)
	})
}

func TestUnacknowledgedRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMeter(t)
		client := m.client(policy.WebRequest())
		for _, method := range []string{rig.Get, rig.Charge} {
			m.faults.Script(method, retrytest.LoseReply(), retrytest.LoseReply())
		}
		require.NoError(t, get(t.Context(), client))
		_, err := client.Charge(t.Context(), new(testsvc.ChargeRequest))
		require.NoError(t, err)
		assert.Equal(t, map[string]int64{"ledger " + rig.Charge: 2}, m.sums("retrybudget.unacknowledged_retries", "dependency", "method"))
	})
}

// observedServer returns a stock client of a server that reports to m, and the server's log.
func (m *meter) observedServer(onGet func(context.Context) error) (testsvc.TestServiceClient, *bytes.Buffer) {
	log := new(bytes.Buffer)
	s, err := interceptor.NewServer(interceptor.WithServerObserver(m.observer), interceptor.WithServerLogger(slog.New(slog.NewTextHandler(log, nil))))
	require.NoError(m.t, err)
	return rig.Serve(m.t, serving(onGet), s.ServerOptions()...).Client(m.t), log
}

func serving(onGet func(context.Context) error) *rig.Service {
	return &rig.Service{OnGet: func(ctx context.Context, _ *testsvc.GetRequest) (*testsvc.GetResponse, error) {
		return new(testsvc.GetResponse), onGet(ctx)
	}}
}

func TestServerMetrics(t *testing.T) {
	down := policy.Temporary(errors.New("down"))
	t.Run("arrivals and signals", func(t *testing.T) {
		m, next := newMeter(t), make(chan error, 1)
		client, log := m.observedServer(func(context.Context) error { return <-next })
		for _, err := range []error{nil, down, policy.Permanent(down), policy.RetryAfter(down, time.Second)} {
			next <- err
			assert.Equal(t, err != nil, get(t.Context(), client) != nil)
		}
		next <- nil
		require.NoError(t, get(rig.AsRetry(t.Context()), client))
		assert.Equal(t, map[string]int64{rig.Get + " first": 4, rig.Get + " retry": 1}, m.sums("retrybudget.server.arrivals", "method", "kind"))
		assert.Equal(t, map[string]int64{"stop": 1, "hint": 1}, m.sums("retrybudget.server.signals", "signal"))
		assert.Empty(t, log.String())
	})
	t.Run("the fleet allowance", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			m := newMeter(t)
			client, log := m.observedServer(func(context.Context) error { return down })
			for range 1000 {
				require.Error(t, get(rig.AsRetry(t.Context()), client))
				time.Sleep(5 * time.Millisecond)
			}
			assert.Less(t, data[metricdata.Gauge[float64]](m, "retrybudget.server.allowance.level").DataPoints[0].Value, 0.05)
			assert.Greater(t, m.sums("retrybudget.server.signals", "signal")["retries_failing"], int64(500))
			assert.Contains(t, log.String(), "signal=retries_failing")
			assert.Contains(t, log.String(), "omitted=")
			assert.Less(t, strings.Count(log.String(), "\n"), 110)
		})
	})
	t.Run("a stall", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			m := newMeter(t)
			client, log := m.observedServer(func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() })
			go func() { assert.Error(t, get(t.Context(), client)) }() // An idle server is never stalled.
			for range 6 {
				require.Error(t, get(rig.Within(t, time.Second), client))
			}
			require.Error(t, get(rig.AsRetry(rig.Within(t, time.Second)), client))
			assert.Equal(t, map[string]int64{"refused": 1}, m.sums("retrybudget.server.signals", "signal"))
			assert.Contains(t, log.String(), `level=WARN msg="retry signal sent" method=`+rig.Get+" signal=refused")
		})
	})
}

func TestReloadMetrics(t *testing.T) {
	m := newMeter(t)
	observe, err := otelretry.NewReloadObserver("ledger", otelretry.WithMeterProvider(m.provider))
	require.NoError(t, err)
	stale := func() int64 { return data[metricdata.Gauge[int64]](m, "retrybudget.policy.stale").DataPoints[0].Value }
	assert.Equal(t, map[string]int64{"ledger failed": 0}, m.sums("retrybudget.policy.reloads", "dependency", "outcome"))
	assert.Zero(t, stale())
	observe(errors.New("line 3 is wrong"))
	assert.EqualValues(t, 1, stale())
	observe(nil)
	assert.Zero(t, stale())
	assert.Equal(t, map[string]int64{"failed": 1, "ok": 1}, m.sums("retrybudget.policy.reloads", "outcome"))
}

func TestTheTraceIDCorrelatesACallThroughTwoServices(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		provider := sdktrace.NewTracerProvider()
		tracing := []otelgrpc.Option{otelgrpc.WithTracerProvider(provider), otelgrpc.WithPropagators(propagation.TraceContext{})}
		ids := make(chan string, 10)
		serve := func(onGet func(context.Context) error) testsvc.TestServiceClient {
			retry, err := interceptor.New(policy.WebRequest(), interceptor.WithCorrelationID(otelretry.TraceID),
				interceptor.WithObserver(policy.Observer{OnCall: func(_ context.Context, r policy.Record) { ids <- r.CorrelationID }}))
			require.NoError(t, err)
			server := rig.Serve(t, serving(onGet), grpc.StatsHandler(otelgrpc.NewServerHandler(tracing...)))
			return server.Client(t, retry.DialOptions(grpc.WithStatsHandler(otelgrpc.NewClientHandler(tracing...)))...)
		}
		bottom := serve(func(context.Context) error { return nil })
		middle := serve(func(ctx context.Context) error { return get(ctx, bottom) })
		top := serve(func(ctx context.Context) error { return get(ctx, middle) })

		ctx, span := provider.Tracer("test").Start(t.Context(), "checkout")
		defer span.End()
		require.NoError(t, get(ctx, top))
		for range 3 {
			assert.Equal(t, span.SpanContext().TraceID().String(), <-ids)
		}
		assert.Empty(t, otelretry.TraceID(t.Context()))
	})
}
