package otelretry_test

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor/failover"
	"github.com/retrybudget/retrybudget/interceptor/otelretry"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

var unavailable = retrytest.Fail(codes.Unavailable)

func TestAttemptsAndCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMeter(t)
		client := m.client(policy.WebRequest())
		m.faults.Script(rig.Get, unavailable, retrytest.Pass(), retrytest.Fail(codes.NotFound), unavailable, unavailable, unavailable)
		began := time.Now()
		require.NoError(t, get(t.Context(), client))
		require.Error(t, get(t.Context(), client))
		require.Error(t, get(t.Context(), client))

		assert.Equal(t, map[string]int64{
			"first Unavailable retry retryable":        2,
			"retry OK stop ok":                         1,
			"first NotFound stop not_retryable":        1,
			"retry Unavailable retry retryable":        1,
			"retry Unavailable escalate attempts_used": 1,
		}, m.sums("retrybudget.attempts", "kind", "status", "decision", "reason"))
		assert.Equal(t, map[string]int64{"ledger " + rig.Get + " web request": 6}, m.sums("retrybudget.attempts", "dependency", "method", "call_path"))
		assert.Equal(t, map[string]int64{"stop ok": 1, "stop not_retryable": 1, "escalate attempts_used": 1},
			m.sums("retrybudget.calls", "decision", "reason"))

		retries := data[metricdata.Histogram[int64]](m, "retrybudget.call.retries").DataPoints
		require.Len(t, retries, 1)
		assert.Equal(t, []uint64{1, 1, 1, 0, 0, 0, 0}, retries[0].BucketCounts)
		delay := data[metricdata.Histogram[float64]](m, "retrybudget.call.delay").DataPoints
		require.Len(t, delay, 1)
		assert.InDelta(t, time.Since(began).Seconds(), delay[0].Sum, 1e-6, "on this clock only the waits take time")
		level := data[metricdata.Gauge[float64]](m, "retrybudget.allowance.level").DataPoints
		require.Len(t, level, 1)
		assert.InDelta(t, 48.0/50, level[0].Value, 0.002, "two retries were wasted")
	})
}

func TestHedgesAndSkippedAttempts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, b := newMeter(t), policy.WebRequest()
		b.HedgeAfter = 10 * time.Millisecond
		m.faults.Script(rig.Get, retrytest.Hang())
		require.NoError(t, get(t.Context(), m.client(b)))
		assert.Equal(t, map[string]int64{"hedge ok": 1, "first superseded": 1}, m.sums("retrybudget.attempts", "kind", "reason"))
		assert.Equal(t, map[string]int64{"ok": 1}, m.sums("retrybudget.calls", "reason"))

		m, b = newMeter(t), policy.WebRequest()
		b.Allowance.Tokens = 2
		m.faults.Always(rig.Get, unavailable)
		client := m.client(b)
		for range 2 {
			require.Error(t, get(t.Context(), client))
		}
		kinds := m.sums("retrybudget.attempts", "kind")
		assert.Positive(t, kinds["skipped"])
		assert.Len(t, m.faults.Arrivals(rig.Get), int(kinds["first"]+kinds["retry"]))
	})
}

func TestBesideOtelgrpc(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, spans := newMeter(t), tracetest.NewSpanRecorder()
		tracing := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
		client := m.client(policy.WebRequest(), grpc.WithStatsHandler(
			otelgrpc.NewClientHandler(otelgrpc.WithTracerProvider(tracing), otelgrpc.WithMeterProvider(m.provider))))
		m.faults.Script(rig.Get, unavailable, retrytest.PushBack(time.Second))

		ctx, page := tracing.Tracer("test").Start(t.Context(), "page")
		require.NoError(t, get(ctx, client))
		page.End()

		ended := spans.Ended()
		require.Len(t, ended, 4, "one from otelgrpc for each attempt, and the caller's")
		for _, attempt := range ended[:3] {
			assert.Equal(t, page.SpanContext().SpanID(), attempt.Parent().SpanID())
		}
		var events []string
		for _, e := range ended[3].Events() {
			events = append(events, e.Name+" "+values(attribute.NewSet(e.Attributes...), "attempt", "attempts_left", "timeout_ms", "decision", "reason"))
		}
		require.Equal(t, []string{
			"retrybudget.decision 1 2 1500 retry retryable",
			"retrybudget.decision 2 1 1500 retry hint",
			"retrybudget.decision 3 0 1500 stop ok",
		}, events)
		hinted := attribute.NewSet(ended[3].Events()[1].Attributes...)
		delay, _ := hinted.Value("retrybudget.delay_ms")
		assert.InDelta(t, 1100, delay.AsInt64(), 100)
		elapsed, _ := hinted.Value("retrybudget.elapsed_ms")
		assert.InDelta(t, 100, elapsed.AsInt64(), 30)

		var theirs uint64
		for _, point := range data[metricdata.Histogram[float64]](m, "rpc.client.call.duration").DataPoints {
			theirs += point.Count
		}
		assert.EqualValues(t, 3, theirs, "otelgrpc counts attempts")
		assert.Equal(t, map[string]int64{"": 1}, m.sums("retrybudget.calls"))
	})
}

func TestSecondLayer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMeter(t)
		retry := m.retry(policy.WebRequest())
		client := rig.Serve(t, new(rig.Service)).Client(t, retry.DialOptions(retry.DialOptions()...)...)
		for range 2 {
			require.NoError(t, get(t.Context(), client))
		}
		assert.Equal(t, map[string]int64{"ledger retrybudget": 1}, m.sums("retrybudget.second_layers", "dependency", "layer"))
	})
}

func TestReplicas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMeter(t)
		cluster := rig.Cluster{rig.Serve(t, new(rig.Service), m.faults.ServerOptions()...), rig.Serve(t, new(rig.Service))}
		conn, _ := cluster.Dial(t, m.retry(policy.WebRequest()).DialOptions(failover.DialOption())...)
		spans := tracetest.NewSpanRecorder()
		ctx, span := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)).Tracer("").Start(t.Context(), "work")
		m.faults.Script(rig.Get, slices.Repeat([]retrytest.Fault{unavailable}, 5)...)
		for range 30 {
			require.NoError(t, get(ctx, testsvc.NewTestServiceClient(conn)))
			time.Sleep(50 * time.Millisecond)
		}
		span.End()

		assert.Equal(t, map[string]int64{"ledger set_aside": 1, "ledger brought_back": 1}, m.sums("retrybudget.replica.changes", "dependency", "change"))
		assert.NotContains(t, fmt.Sprint(m.collect()), "replica-", "peers are unbounded")
		assert.Regexp(t, `^replica-\d$`, values(attribute.NewSet(spans.Ended()[0].Events()[0].Attributes...), "peer"))
	})
}

func TestAnOutageIsAMetric(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, b := newMeter(t), policy.MessageHandler()
		b.Dependency = "ledger"
		client := m.client(b)
		m.faults.Always(rig.Get, retrytest.Fail(codes.Unavailable))
		for range 5 {
			require.Error(t, get(t.Context(), client))
		}
		assert.Equal(t, map[string]int64{"ledger": 1}, m.sums("retrybudget.dependency.down", "dependency"))
		m.faults.Always(rig.Get, retrytest.Pass())
		require.NoError(t, get(t.Context(), client))
		assert.Equal(t, map[string]int64{"ledger": 0}, m.sums("retrybudget.dependency.down", "dependency"))
	})
}

func TestDeduplication(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMeter(t)
		observe, err := otelretry.NewDeduplicationObserver(otelretry.WithMeterProvider(m.provider))
		require.NoError(t, err)
		once, err := idempotency.UnaryServerInterceptor(idempotency.NewMemoryStore(), idempotency.OneTenant, idempotency.WithObserver(observe))
		require.NoError(t, err)
		server := rig.Serve(t, new(rig.Service), m.faults.ServerOptions(grpc.ChainUnaryInterceptor(once))...)
		client := server.Client(t, m.retry(policy.WebRequest()).DialOptions()...)

		m.faults.Script(rig.Charge, retrytest.LoseReply())
		_, err = client.Charge(t.Context(), &testsvc.ChargeRequest{AmountCents: 1}, idempotency.Key("k"))
		require.NoError(t, err)
		_, err = client.Charge(t.Context(), &testsvc.ChargeRequest{AmountCents: 2}, idempotency.Key("k"))
		require.Error(t, err)
		observe(t.Context(), idempotency.Event{Method: rig.Charge, Outcome: idempotency.OutcomeEvicted, Evicted: 7})

		assert.Equal(t, map[string]int64{"executed": 1, "replayed": 1, "mismatch": 1, "evicted": 7}, m.sums("retrybudget.deduplication.outcomes", "outcome"))
		assert.Equal(t, map[string]int64{rig.Charge: 10}, m.sums("retrybudget.deduplication.outcomes", "method"))
	})
}

func TestAttributesAreBounded(t *testing.T) {
	m := newMeter(t)
	for _, method := range []string{"/a.B/\xff", strings.Repeat("x", 257)} {
		m.observer.OnAttempt(t.Context(), policy.Record{Method: method, StatusCode: "503"})
	}
	require.Equal(t, map[string]int64{"other 503": 2}, m.sums("retrybudget.attempts", "method", "status"))

	m = newMeter(t)
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			for i := range 1000 {
				name := fmt.Sprint("s", i)
				m.observer.OnAttempt(t.Context(), policy.Record{Dependency: name, Method: "/" + name + "/M", StatusCode: codes.Code(100 + i).String()})
			}
		})
	}
	wg.Wait()
	for _, key := range []string{"dependency", "method"} {
		sums := m.sums("retrybudget.attempts", key)
		assert.Len(t, sums, 501)
		assert.EqualValues(t, 2000, sums["other"])
	}
	assert.Equal(t, map[string]int64{"other": 4000}, m.sums("retrybudget.attempts", "status"))
}

func TestNamesAndUnitsArePinned(t *testing.T) {
	m := newMeter(t)
	m.observer.OnAttempt(t.Context(), policy.Record{})
	m.observer.OnCall(t.Context(), policy.Record{Outcome: policy.OutcomeFailed})
	m.observer.OnSecondLayer(t.Context(), policy.SecondLayer{})
	m.observer.OnReplica(t.Context(), policy.ReplicaChange{})
	m.observer.OnDependency(t.Context(), policy.DependencyChange{})
	units := make(map[string]string)
	for name, metric := range m.collect() {
		units[name] = metric.Unit
	}
	assert.Equal(t, map[string]string{
		"retrybudget.attempts": "{attempt}", "retrybudget.calls": "{call}", "retrybudget.call.retries": "{attempt}",
		"retrybudget.call.delay": "s", "retrybudget.allowance.level": "1", "retrybudget.second_layers": "{layer}",
		"retrybudget.replica.changes": "{change}", "retrybudget.dependency.down": "{client}",
		"retrybudget.attempt.duration": "s", "retrybudget.call.lost_time": "s",
	}, units)
}

func TestNilOption(t *testing.T) {
	_, err := otelretry.NewObserver(nil)
	assert.ErrorContains(t, err, "Option is nil")
	_, err = otelretry.NewDeduplicationObserver(nil)
	assert.ErrorContains(t, err, "Option is nil")
}

func BenchmarkSuccessfulCall(b *testing.B) {
	o, ctx := newMeter(b).observer, b.Context()
	r := policy.Record{Dependency: "ledger", Method: rig.Get, Attempt: 1, StatusCode: "OK", Decision: policy.Stop, Reason: policy.ReasonOK}
	b.ReportAllocs()
	for b.Loop() {
		o.OnAttempt(ctx, r)
		o.OnCall(ctx, r)
	}
}
