package outside

import (
	"context"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/googleapis/gax-go/v2"
	retryv1 "github.com/grpc-ecosystem/go-grpc-middleware/retry"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// withAndWithout runs a test on the virtual clock, with WithOuterRetries and without.
func withAndWithout(t *testing.T, with, without int, count func(*testing.T, ...interceptor.Option) int) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { assert.Equal(t, with, count(t, interceptor.WithOuterRetries()), "with") })
	synctest.Test(t, func(t *testing.T) { assert.Equal(t, without, count(t), "without") })
}

// slowKV answers as etcd does, but takes 1.7 s over each Put.
type slowKV struct {
	etcdserverpb.UnimplementedKVServer
	puts atomic.Int32
}

func (*slowKV) Range(context.Context, *etcdserverpb.RangeRequest) (*etcdserverpb.RangeResponse, error) {
	return new(etcdserverpb.RangeResponse), nil
}

func (kv *slowKV) Put(context.Context, *etcdserverpb.PutRequest) (*etcdserverpb.PutResponse, error) {
	kv.puts.Add(1)
	time.Sleep(1700 * time.Millisecond)
	return new(etcdserverpb.PutResponse), nil
}

func dialerOf(server *rig.Server) grpc.DialOption {
	return grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return server.DialConn(ctx) })
}

func TestEtcdRunsASlowPutOnce(t *testing.T) {
	withAndWithout(t, 1, 7, func(t *testing.T, opts ...interceptor.Option) int {
		kv := new(slowKV)
		server := rig.ServeAny(t, func(s *grpc.Server) { etcdserverpb.RegisterKVServer(s, kv) })
		client, err := clientv3.New(clientv3.Config{
			Endpoints: []string{"etcd:2379"}, Logger: zap.NewNop(),
			DialOptions: wiring.NewClient(t, budgetFor("etcd", policy.Unsafe), opts...).DialOptions(dialerOf(server)),
		})
		require.NoError(t, err)
		defer client.Close() //nolint:errcheck // it reports the end of its own context

		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		_, err = client.Put(ctx, "counter", "1")
		require.Error(t, err)
		return int(kv.puts.Load())
	})
}

func TestTheEtcdRecipe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var faults retrytest.Injector
		kv := new(slowKV)
		server := rig.ServeAny(t, func(s *grpc.Server) { etcdserverpb.RegisterKVServer(s, kv) }, faults.ServerOptions()...)
		client, err := connectToEtcd([]string{"etcd:2379"}, dialerOf(server))
		require.NoError(t, err)
		defer client.Close() //nolint:errcheck // it reports the end of its own context

		_, err = client.Put(t.Context(), "counter", "1")
		assert.ErrorContains(t, err, "DeadlineExceeded")
		assert.EqualValues(t, 1, kv.puts.Load())
		faults.Script("/etcdserverpb.KV/Range", slices.Repeat([]retrytest.Fault{unavailable}, 4)...)
		_, err = client.Get(t.Context(), "counter")
		assert.NoError(t, err)
	})
}

type traceCollector struct {
	collector.UnimplementedTraceServiceServer
}

func (traceCollector) Export(context.Context, *collector.ExportTraceServiceRequest) (*collector.ExportTraceServiceResponse, error) {
	return new(collector.ExportTraceServiceResponse), nil
}

const export = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"

// serveTraces starts a collector that fails its first nine requests.
func serveTraces(t *testing.T, faults *retrytest.Injector) *rig.Server {
	faults.Script(export, slices.Repeat([]retrytest.Fault{unavailable}, 9)...)
	return rig.ServeAny(t, func(s *grpc.Server) { collector.RegisterTraceServiceServer(s, traceCollector{}) }, faults.ServerOptions()...)
}

func TestTheOTLPRecipe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var faults retrytest.Injector
		exporter, err := exportOver(t.Context(), serveTraces(t, &faults).Dial(t, wiring.NewClient(t, policy.WebRequest()).DialOptions()...))
		require.NoError(t, err)
		assert.Error(t, exporter.ExportSpans(t.Context(), tracetest.SpanStubs{{Name: "checkout"}}.Snapshots()))
		require.NoError(t, exporter.Shutdown(t.Context()))
		assert.Len(t, faults.Arrivals(export), 3)
	})
}

func TestAnOTLPExportHasOneKey(t *testing.T) {
	withAndWithout(t, 1, 4, func(t *testing.T, opts ...interceptor.Option) int {
		var faults retrytest.Injector
		server := serveTraces(t, &faults)
		exporter, err := otlptracegrpc.New(t.Context(), otlptracegrpc.WithTimeout(time.Minute),
			otlptracegrpc.WithGRPCConn(server.Dial(t, wiring.NewClient(t, policy.WebRequest(), opts...).DialOptions()...)),
			otlptracegrpc.WithRetry(otlptracegrpc.RetryConfig{Enabled: true, InitialInterval: time.Second, MaxInterval: time.Second, MaxElapsedTime: time.Minute}))
		require.NoError(t, err)
		require.NoError(t, exporter.ExportSpans(t.Context(), tracetest.SpanStubs{{Name: "checkout"}}.Snapshots()))
		require.NoError(t, exporter.Shutdown(t.Context()))

		keys := make(map[string]bool)
		for _, a := range faults.Arrivals(export) {
			keys[a.Key] = true
		}
		return len(keys)
	})
}

// gax retries until its context ends, and this one never does.
func TestGaxEndsWhenItsRetriesAreRefused(t *testing.T) {
	withAndWithout(t, 1, 21, func(t *testing.T, opts ...interceptor.Option) int {
		var faults retrytest.Injector
		faults.Script(rig.Charge, slices.Repeat([]retrytest.Fault{retrytest.LoseReply()}, 20)...)
		client := rig.Serve(t, new(rig.Service), faults.ServerOptions()...).
			Client(t, wiring.NewClient(t, budgetFor("ledger", policy.Unsafe), opts...).DialOptions()...)
		req := new(testsvc.ChargeRequest)
		err := gax.Invoke(t.Context(), func(ctx context.Context, settings gax.CallSettings) error {
			_, err := client.Charge(ctx, req, settings.GRPC...)
			return err
		}, gax.WithRetry(func() gax.Retryer {
			return gax.OnCodes([]codes.Code{codes.Unavailable}, gax.Backoff{Initial: time.Minute, Max: time.Minute})
		}))
		assert.Equal(t, len(opts) > 0, err != nil, err)
		return len(faults.Arrivals(rig.Charge))
	})
}

func TestMiddlewareV1IsFound(t *testing.T) {
	v1 := retryv1.UnaryClientInterceptor(retryv1.WithMax(3))
	for name, c := range map[string]struct {
		option   grpc.DialOption
		arrivals int
	}{"outside ours": {grpc.WithUnaryInterceptor(v1), 3 + 1 + 1}, "inside ours": {grpc.WithChainUnaryInterceptor(v1), 3}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var (
					faults retrytest.Injector
					found  []string
				)
				faults.Always(rig.Get, unavailable)
				retry := wiring.NewClient(t, policy.WebRequest(), interceptor.WithObserver(policy.Observer{
					OnSecondLayer: func(_ context.Context, l policy.SecondLayer) { found = append(found, l.Name) },
				}))
				require.Error(t, get(t.Context(), rig.Serve(t, new(rig.Service), faults.ServerOptions()...).Client(t, retry.DialOptions(c.option)...)))
				assert.Len(t, faults.Arrivals(rig.Get), c.arrivals)
				assert.Equal(t, []string{"go-grpc-middleware"}, found)
			})
		})
	}
}
