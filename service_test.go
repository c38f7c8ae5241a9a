package retrybudget_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget"
	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/policy/policyfile"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const twoDependencies = `version: 1
budgets:
  - {dependency: ledger, callPath: web request}
  - {dependency: billing, preset: within, totalBudgetMs: 2000}
`

// A deployment is a Service with its file, its log and its metrics, and a gRPC and an HTTP dependency that are down.
type deployment struct {
	*retrybudget.Service
	t      *testing.T
	path   string
	reader *sdkmetric.ManualReader

	faults  retrytest.Injector
	ledger  testsvc.TestServiceClient
	billing *http.Client

	mu       sync.Mutex
	log      strings.Builder
	requests int
}

func (d *deployment) Write(line []byte) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.log.Write(line)
}

func fileWith(t *testing.T, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func deploy(t *testing.T, text string, opts ...retrybudget.Option) *deployment {
	d := &deployment{t: t, path: fileWith(t, "retry.yaml", text), reader: sdkmetric.NewManualReader()}
	var err error
	d.Service, err = retrybudget.Open(d.path, append(opts,
		retrybudget.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(d.reader))), retrybudget.WithLogger(slog.New(slog.NewTextHandler(d, nil))))...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, d.Close()) })

	d.faults.Always(rig.Get, retrytest.Fail(codes.Unavailable))
	server := rig.Serve(t, new(rig.Service), d.faults.ServerOptions()...)
	conn, err := d.Dial("ledger", "passthrough:///ledger", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return server.DialConn(ctx) }))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })

	transport, err := d.Transport("billing", rig.ServeHTTP(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		d.requests++
		w.WriteHeader(http.StatusServiceUnavailable)
	})))
	require.NoError(t, err)
	d.ledger, d.billing = testsvc.NewTestServiceClient(conn), &http.Client{Transport: transport}
	return d
}

// edit saves the file, and returns what the reload logs.
func (d *deployment) edit(text string) string {
	d.log.Reset()
	require.NoError(d.t, os.WriteFile(d.path, []byte(text), 0o600))
	time.Sleep(10 * time.Second)
	synctest.Wait()
	return d.log.String()
}

// attempts sends a request through each of the Service's servers. It returns how many attempts reached each
// dependency, and whether the callers were told to stop.
func (d *deployment) attempts() string {
	t, before := d.t, len(d.faults.Arrivals(rig.Get))
	var trailer metadata.MD
	relay := rig.OnGet(func(ctx context.Context) error { return rig.CallGet(ctx, d.ledger) })
	assert.Error(t, rig.CallGet(t.Context(), rig.Serve(t, &rig.Service{OnGet: relay}, d.ServerOptions()...).Client(t), grpc.Trailer(&trailer)))

	d.requests = 0
	w := httptest.NewRecorder()
	d.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		req, _ := http.NewRequestWithContext(r.Context(), http.MethodGet, "http://billing/", nil)
		if resp, err := d.billing.Do(req); assert.NoError(t, err) {
			w.WriteHeader(resp.StatusCode)
			assert.NoError(t, resp.Body.Close())
		}
	})).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	const pushback = "grpc-retry-pushback-ms"
	return fmt.Sprint(len(d.faults.Arrivals(rig.Get))-before, trailer[pushback], d.requests, w.Header().Values(pushback))
}

// metric returns the value of each series of a counter or a gauge, by its attributes' values.
func (d *deployment) metric(name string) map[string]int64 {
	var all metricdata.ResourceMetrics
	require.NoError(d.t, d.reader.Collect(d.t.Context(), &all))
	var points []metricdata.DataPoint[int64]
	for _, m := range all.ScopeMetrics[0].Metrics {
		if sum, ok := m.Data.(metricdata.Sum[int64]); ok && m.Name == name {
			points = sum.DataPoints
		} else if gauge, ok := m.Data.(metricdata.Gauge[int64]); ok && m.Name == name {
			points = gauge.DataPoints
		}
	}
	values := make(map[string]int64)
	for _, p := range points {
		var labels []string
		for _, kv := range p.Attributes.ToSlice() {
			labels = append(labels, kv.Value.AsString())
		}
		values[strings.Join(labels, " ")] = p.Value
	}
	return values
}

func (d *deployment) page() string {
	w := httptest.NewRecorder()
	d.DebugHandler().ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/debug/retrybudget?format=json", nil))
	var page map[string]any
	require.NoError(d.t, json.Unmarshal(w.Body.Bytes(), &page))
	return fmt.Sprint(page)
}

func TestEditingTheFileObservesEnforcesAndGoesBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const observing = twoDependencies + "observe: true\n"
		d := deploy(t, observing)
		assert.Equal(t, "1 [] 1 []", d.attempts())
		assert.Equal(t, map[string]int64{"retry ledger " + rig.Get: 1, "retry billing GET /*": 1}, d.metric("retrybudget.observed"))
		assert.Equal(t, map[string]int64{"": 1, "ledger": 1, "billing": 1}, d.metric("retrybudget.policy.observing"))
		assert.Contains(t, d.page(), "observed:map[retry:1 retryLost:0 timeout:0]")

		assert.Contains(t, d.edit(twoDependencies), "ledger: observe true -> false")
		assert.Equal(t, "3 [-1] 3 [-1]", d.attempts())
		assert.Equal(t, map[string]int64{"": 0, "ledger": 0, "billing": 0}, d.metric("retrybudget.policy.observing"))

		assert.Contains(t, d.edit(strings.Replace(twoDependencies, "ledger,", "ledger, retriesOff: true,", 1)), "ledger: retriesOff false -> true")
		assert.Equal(t, "1 [-1] 3 [-1]", d.attempts())
		assert.EqualValues(t, 1, d.metric("retrybudget.policy.retries_off")["ledger"])

		d.edit(observing)
		assert.Equal(t, "1 [] 1 []", d.attempts())
		assert.EqualValues(t, 3, d.metric("retrybudget.policy.reloads")["ok"])

		require.NoError(t, d.Close())
		assert.Empty(t, d.edit(twoDependencies))
	})
}

func TestABadVersionChangesNoDependency(t *testing.T) {
	fewer := strings.Replace(twoDependencies, "ledger,", "ledger, maxAttempts: 2,", 1)
	for want, text := range map[string]string{
		"retry.yaml:5":          fewer + "nonsense: 1\n",
		`\"billing\" is in use`: strings.Replace(fewer, "billing", "bills", 1),
		"matches no method":     strings.Replace(fewer, "billing,", "billing, methods: {"+rig.Get+"t: {maxAttempts: 1}},", 1),
		"org.yaml:2":            strings.Replace(fewer, "billing,", "billing, maxAttempts: 8,", 1),
	} {
		rig.Bubble(t, want, func(t *testing.T) {
			d := deploy(t, twoDependencies, retrybudget.WithLimits(fileWith(t, "org.yaml", "version: 1\nlimits: {maxAttempts: 3}\n")))
			log := d.edit(text)
			assert.Contains(t, log, "not reloaded")
			assert.Contains(t, log, want)
			assert.Equal(t, "3 [-1] 3 [-1]", d.attempts())
			assert.EqualValues(t, 1, d.metric("retrybudget.policy.stale")[""])
			assert.Contains(t, d.page(), "refused:map")

			d.edit(fewer)
			assert.Equal(t, "2 [-1] 3 [-1]", d.attempts())
			assert.Zero(t, d.metric("retrybudget.policy.stale")[""])
		})
	}
}

func TestDependenciesComeAndGoWithTheFile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const withSearch = twoDependencies + "  - {dependency: search, callPath: web request, retriesOff: true}\n"
		d := deploy(t, withSearch)
		d.edit(twoDependencies)
		assert.Zero(t, d.metric("retrybudget.policy.retries_off")["search"])
		_, dialErr := d.Dial("search", "passthrough:///search")
		transport, transportErr := d.Transport("search", nil)
		assert.Nil(t, transport)
		for _, err := range []error{dialErr, transportErr} {
			assert.ErrorContains(t, err, "ledger")
			assert.ErrorContains(t, err, "billing")
		}

		d.edit(withSearch)
		retrier, err := d.Retrier("search")
		require.NoError(t, err)
		assert.ErrorContains(t, retrier.Do(t.Context(), rig.Fail(policy.Temporary(assert.AnError))), "retries_off")
	})
}

func TestOpenRefusesBadInput(t *testing.T) {
	good := fileWith(t, "retry.yaml", twoDependencies)
	for want, option := range map[string]retrybudget.Option{
		"an Option is nil":   nil,
		"WithLimits needs":   retrybudget.WithLimits(""),
		"missing.yaml":       retrybudget.WithLimits(filepath.Join(t.TempDir(), "missing.yaml")),
		"org.yaml:2":         retrybudget.WithLimits(fileWith(t, "org.yaml", "version: 1\nlimits: {maxAttempts: 2}\n")),
		"WithReloadInterval": retrybudget.WithReloadInterval(0),
		"WithReserve":        retrybudget.WithServerOptions(interceptor.WithReserve(2, 0)),
		"WithScope":          retrybudget.WithHandlerOptions(httpretry.WithScope(nil)),
		"Option is nil":      retrybudget.WithRetrierOptions(nil),
	} {
		_, err := retrybudget.Open(good, option)
		assert.ErrorContains(t, err, want)
	}
	_, err := retrybudget.Open(filepath.Join(t.TempDir(), "missing.yaml"))
	assert.ErrorIs(t, err, os.ErrNotExist)

	_, err = retrybudget.Open(fileWith(t, "retry.yaml", twoDependencies+"nonsense: 1\n"))
	var inFile *policyfile.Error
	require.ErrorAs(t, err, &inFile)
	assert.Equal(t, 5, inFile.Line)
}
