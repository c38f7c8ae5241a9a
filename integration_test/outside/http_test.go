package outside

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/etcdserverpb/gw"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// The gateway in these tests is grpc-gateway's runtime with code that its generator made: that of etcd's KV service.

type putter struct {
	pb.UnimplementedKVServer
	put func(context.Context) error
}

func (p putter) Put(ctx context.Context, _ *pb.PutRequest) (*pb.PutResponse, error) {
	return new(pb.PutResponse), p.put(ctx)
}

// servePuts starts a deduplicating gRPC service, and returns its address.
func servePuts(t *testing.T, put func(context.Context) error) string {
	t.Helper()
	once, err := idempotency.UnaryServerInterceptor(idempotency.NewMemoryStore(), idempotency.OneTenant)
	require.NoError(t, err)
	return rig.ServeAnyTCP(t, func(s *grpc.Server) { pb.RegisterKVServer(s, putter{put: put}) },
		wiring.NewServer(t).ServerOptions(grpc.ChainUnaryInterceptor(once))...).Address()
}

var plaintext = grpc.WithTransportCredentials(insecure.NewCredentials())

func registerKV(t *testing.T) func(*runtime.ServeMux, *grpc.ClientConn) error {
	return func(mux *runtime.ServeMux, conn *grpc.ClientConn) error {
		t.Cleanup(func() { assert.NoError(t, conn.Close()) })
		return gw.RegisterKVHandler(t.Context(), mux, conn)
	}
}

func serveHTTP(t *testing.T, handler http.Handler) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func gatewayTo(t *testing.T, put func(context.Context) error) string {
	t.Helper()
	handler, err := newGateway(servePuts(t, put), plaintext, registerKV(t))
	require.NoError(t, err)
	return serveHTTP(t, handler)
}

func retryingClient(t *testing.T) *http.Client {
	t.Helper()
	transport, err := httpretry.NewTransport(policy.WebRequest(), nil)
	require.NoError(t, err)
	return &http.Client{Transport: transport}
}

// postPut returns the response's status and headers.
func postPut(t *testing.T, c *http.Client, gateway, key string) (int, http.Header) {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, gateway+"/v3/kv/put", strings.NewReader(`{"value":"AA=="}`))
	require.NoError(t, err)
	req.Header.Set("Idempotency-Key", key)
	resp, err := c.Do(req)
	require.NoError(t, err)
	_, err = io.Copy(io.Discard, resp.Body)
	require.NoError(t, errors.Join(err, resp.Body.Close()))
	return resp.StatusCode, resp.Header
}

func TestAChainFromHTTPToHTTPKeepsToOneLayer(t *testing.T) {
	var arrivals atomic.Int32
	api := serveHTTP(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		arrivals.Add(1)
		w.WriteHeader(http.StatusServiceUnavailable)
	}))
	toAPI := retryingClient(t)
	service := servePuts(t, func(ctx context.Context) error {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, api, nil)
		if err != nil {
			return err
		}
		resp, err := toAPI.Do(req)
		if err != nil {
			return err
		}
		return policy.Temporary(errors.Join(policy.HTTPError(resp), resp.Body.Close()))
	})
	// Keyed lets every hop retry, so that only the signals hold them back.
	conn, err := grpc.NewClient(service, wiring.NewClient(t, budgetFor("kv", policy.Keyed)).DialOptions(plaintext)...)
	require.NoError(t, err)
	mux := runtime.NewServeMux()
	require.NoError(t, registerKV(t)(mux, conn))
	handler, err := httpretry.NewHandler(mux)
	require.NoError(t, err)

	code, _ := postPut(t, retryingClient(t), serveHTTP(t, handler), "order-1")
	assert.Equal(t, http.StatusServiceUnavailable, code)
	assert.LessOrEqual(t, arrivals.Swap(0), int32(3))

	postPut(t, retryingClient(t), serveHTTP(t, mux), "order-2")
	assert.Greater(t, arrivals.Load(), int32(3), "without NewHandler the HTTP client retries too")
}

func TestAPostThatIsResubmittedThroughAGatewayRunsOnce(t *testing.T) {
	var charges atomic.Int32
	charge := func(context.Context) error { charges.Add(1); return nil } //nolint:unparam // servePuts takes a handler that can fail
	// withOptions is a gateway that departs from the recipe.
	withOptions := func(muxOption runtime.ServeMuxOption, opts ...httpretry.HandlerOption) string {
		conn, err := grpc.NewClient(servePuts(t, charge), wiring.NewClient(t, policy.WebRequest()).DialOptions(plaintext)...)
		require.NoError(t, err)
		mux := runtime.NewServeMux(muxOption)
		require.NoError(t, registerKV(t)(mux, conn))
		handler, err := httpretry.NewHandler(mux, opts...)
		require.NoError(t, err)
		return serveHTTP(t, handler)
	}
	stock := runtime.WithIncomingHeaderMatcher(runtime.DefaultHeaderMatcher)
	forwardsKeys := runtime.WithIncomingHeaderMatcher(func(name string) (string, bool) {
		if name == "Idempotency-Key" {
			return name, true
		}
		return runtime.DefaultHeaderMatcher(name)
	})
	for name, gateway := range map[string]string{
		"the recipe":                    gatewayTo(t, charge),
		"a matcher that forwards a key": withOptions(forwardsKeys),
		"a scope":                       withOptions(stock, httpretry.WithScope(idempotency.OneTenant)),
	} {
		for _, key := range []string{"order-1", "order-1", "order-2"} {
			code, _ := postPut(t, http.DefaultClient, gateway, key)
			assert.Equal(t, http.StatusOK, code, name)
		}
		assert.EqualValues(t, 2, charges.Swap(0), name)
	}
}

func TestAServersHintLeavesAGatewayAsRetryAfter(t *testing.T) {
	gateway := gatewayTo(t, func(context.Context) error {
		return policy.RetryAfter(status.Error(codes.ResourceExhausted, "busy"), 30*time.Second)
	})
	code, header := postPut(t, retryingClient(t), gateway, "order-1")
	assert.Equal(t, http.StatusTooManyRequests, code)
	assert.Contains(t, []string{"29", "30"}, header.Get("Retry-After"))
}

func TestAConnectClientIsRetried(t *testing.T) {
	var (
		arrivals atomic.Int32
		failure  atomic.Uint32
	)
	failTwice := func(context.Context, *connect.Request[testsvc.GetRequest]) (*connect.Response[testsvc.GetResponse], error) {
		if arrivals.Add(1) <= 2 {
			return nil, connect.NewError(connect.Code(failure.Load()), errors.New("not now"))
		}
		return connect.NewResponse(new(testsvc.GetResponse)), nil
	}
	mux := http.NewServeMux()
	for _, method := range []string{rig.Get, rig.Charge} {
		mux.Handle(method, connect.NewUnaryHandler(method, failTwice))
	}
	url := serveHTTP(t, mux)
	httpClient, err := newConnectHTTPClient()
	require.NoError(t, err)

	for name, c := range map[string]struct {
		method, key string
		code        connect.Code
		arrivals    int32
	}{
		"a read, by its proto": {rig.Get, "", connect.CodeUnavailable, 3},
		"Internal":             {rig.Get, "", connect.CodeInternal, 1},
		"a write":              {rig.Charge, "", connect.CodeUnavailable, 1},
		"a write with a key":   {rig.Charge, "order-1", connect.CodeUnavailable, 3},
	} {
		failure.Store(uint32(c.code))
		req := connect.NewRequest(&testsvc.GetRequest{Id: "7"})
		if c.key != "" {
			req.Header().Set("Idempotency-Key", c.key)
		}
		_, err := connect.NewClient[testsvc.GetRequest, testsvc.GetResponse](httpClient, url+c.method).CallUnary(t.Context(), req)
		if c.arrivals == 3 {
			assert.NoError(t, err, name)
		} else {
			assert.Equal(t, c.code, connect.CodeOf(err), name)
		}
		assert.Equal(t, c.arrivals, arrivals.Swap(0), name)
	}
}

func TestAConnectHandlerThatAbortsGivesTheCodeThatItGivesAlone(t *testing.T) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	ours, err := httpretry.NewTransport(policy.WebRequest(), server.Client().Transport)
	require.NoError(t, err)
	for _, httpClient := range []*http.Client{server.Client(), {Transport: ours}} {
		for _, method := range []string{rig.Get, rig.Charge} {
			client := connect.NewClient[testsvc.GetRequest, testsvc.GetResponse](httpClient, server.URL+method)
			_, err := client.CallUnary(t.Context(), connect.NewRequest(new(testsvc.GetRequest)))
			assert.Equal(t, connect.CodeInternal, connect.CodeOf(err), "%v", err)
		}
	}
}
