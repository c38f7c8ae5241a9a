package outside

import (
	"context"
	"net"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/testdb"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

type proxy struct {
	program, file string
	args          []string
	// changes are pairs of old and new text for the file.
	changes []string
}

var (
	nginx   = proxy{program: "nginx", file: "nginx.conf", args: []string{"-p", ".", "-c", "nginx.conf", "-e", "stderr"}}
	haproxy = proxy{program: "haproxy", file: "haproxy.cfg", args: []string{"-db", "-f", "haproxy.cfg"}}
	traefik = proxy{program: "traefik", file: "traefik.yml", args: []string{"--configFile=traefik.yml"}}

	retryingHAProxy = proxy{haproxy.program, haproxy.file, haproxy.args, []string{
		// HAProxy retries only a request that it had whole when it passed it on, so it must wait for the message.
		"retries 0", "retries 3\n  retry-on all-retryable-errors\n  option http-buffer-request", "timeout server 30s", "timeout server 200ms",
	}}
)

// to starts the proxy in front of a server, and returns a client whose calls pass through it.
func (p proxy) to(t *testing.T, back *rig.Server, retry *interceptor.Client) testsvc.TestServiceClient {
	t.Helper()
	free, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	front := free.Addr().String()
	require.NoError(t, free.Close())
	dial := func(opts ...grpc.DialOption) *grpc.ClientConn {
		conn, err := grpc.NewClient("passthrough:///"+front, append(opts, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
		require.NoError(t, err)
		return conn
	}

	settings := strings.NewReplacer(append(p.changes, "FRONT", front, "BACK", back.Address())...).Replace(readFile(t, "testdata/"+p.file))
	// Only the server itself calls a service unknown, so this answer shows that the route works.
	testdb.Launch(t, p.program, p.file, settings, func() error {
		conn := dial()
		defer conn.Close() //nolint:errcheck // it is closed only here
		err := conn.Invoke(t.Context(), "/none.None/None", new(testsvc.GetRequest), new(testsvc.GetResponse))
		if strings.Contains(status.Convert(err).Message(), "unknown service") {
			return nil
		}
		return err
	}, p.args...)
	conn := dial(retry.DialOptions()...)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	return testsvc.NewTestServiceClient(conn)
}

func TestAChainThroughProxies(t *testing.T) {
	for name, proxies := range map[string][]proxy{
		"nginx, HAProxy, nginx":   {nginx, haproxy, nginx},
		"HAProxy, nginx, HAProxy": {haproxy, nginx, haproxy},
		"traefik":                 {traefik, traefik, traefik},
	} {
		t.Run(name, func(t *testing.T) {
			if _, err := exec.LookPath("traefik"); err != nil && name == "traefik" {
				t.Skip("traefik is not on PATH; Debian has no package of it, and conda-forge has")
			}
			// The proxies are listed from the bottom.
			faults, service := make([]retrytest.Injector, len(proxies)), new(rig.Service)
			faults[0].Always(rig.Get, unavailable)
			var top testsvc.TestServiceClient
			for i, p := range proxies {
				server := rig.ServeTCP(t, service, wiring.NewServer(t).ServerOptions(faults[i].ServerOptions()...)...)
				next := p.to(t, server, wiring.NewClient(t, policy.WebRequest()))
				top, service = next, &rig.Service{OnGet: rig.OnGet(func(ctx context.Context) error { return get(ctx, next) })}
			}

			assert.Equal(t, codes.Unavailable, status.Code(get(t.Context(), top)))
			for i, want := range []int{3, 1, 1} {
				assert.Len(t, faults[i].Arrivals(rig.Get), want)
			}
			assert.Equal(t, []string{"2"}, faults[0].Arrivals(rig.Get)[2].Metadata["grpc-previous-rpc-attempts"])
		})
	}
}

// slowLedger charges for longer than retryingHAProxy waits, and counts its charges.
func slowLedger(charges *atomic.Int32) *rig.Service {
	return &rig.Service{OnCharge: func(context.Context, *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
		charges.Add(1)
		time.Sleep(500 * time.Millisecond)
		return new(testsvc.ChargeResponse), nil
	}}
}

func TestBehindAProxyThatRetries(t *testing.T) {
	t.Run("a deduplicated write runs once, and the metrics show the proxy", func(t *testing.T) {
		var (
			s       scraper
			charges atomic.Int32
		)
		once, err := idempotency.UnaryServerInterceptor(idempotency.NewMemoryStore(), idempotency.OneTenant)
		require.NoError(t, err)
		server := rig.ServeTCP(t, slowLedger(&charges), s.process(t, "ledger").server().ServerOptions(grpc.ChainUnaryInterceptor(once))...)
		client := retryingHAProxy.to(t, server, s.process(t, "shop").client(policy.WebRequest()))
		require.NoError(t, charge(t.Context(), client))
		assert.EqualValues(t, 1, charges.Load())
		s.scrape(t)
		s.check(t, holds(`sum by (retrybudget_method) (retrybudget_server_arrivals_total)
			/ sum by (retrybudget_method) (retrybudget_attempts_total{retrybudget_kind!="skipped"}) >= 2`))
	})
	t.Run("an Unsafe write is repeated", func(t *testing.T) {
		var charges atomic.Int32
		client := retryingHAProxy.to(t, rig.ServeTCP(t, slowLedger(&charges)), wiring.NewClient(t, budgetFor("ledger", policy.Unsafe)))
		require.Error(t, charge(t.Context(), client))
		assert.EqualValues(t, 4, charges.Load())
	})
}

func TestBehindAProxyADeadServerIsNotNeverSent(t *testing.T) {
	for _, p := range []proxy{nginx, haproxy} {
		t.Run(p.program, func(t *testing.T) {
			server := rig.ServeTCP(t, new(rig.Service))
			client := p.to(t, server, wiring.NewClient(t, budgetFor("ledger", policy.Unsafe)))
			server.Stop()
			var e *policy.Error
			require.ErrorAs(t, charge(t.Context(), client), &e)
			assert.Equal(t, policy.ReasonUnsafe, e.Reason)
		})
	}
}
