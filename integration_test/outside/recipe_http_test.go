package outside

import (
	"net/http"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/policy"
)

// These are the recipes of docs/http.md.

func newGateway(addr string, creds grpc.DialOption, register func(*runtime.ServeMux, *grpc.ClientConn) error) (http.Handler, error) {
	budget := policy.WebRequest()
	budget.DefaultSafety = policy.Confirmed
	retry, err := interceptor.New(budget)
	if err != nil {
		return nil, err
	}
	conn, err := grpc.NewClient(addr, retry.DialOptions(creds)...)
	if err != nil {
		return nil, err
	}
	mux := runtime.NewServeMux()
	if err := register(mux, conn); err != nil { // This calls your generated RegisterXHandler.
		return nil, err
	}
	return httpretry.NewHandler(mux)
}

func newConnectHTTPClient() (*http.Client, error) {
	budget := policy.WebRequest()
	budget.RetryStatuses = []int{429, 502, 503, 504} // Connect also sends Internal and Unknown as 500.
	transport, err := httpretry.NewTransport(budget, http.DefaultTransport)
	if err != nil {
		return nil, err
	}
	return &http.Client{Transport: transport}, nil
}
