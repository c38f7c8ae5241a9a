package httpretry_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/policy"
)

func newBillingClient() (*http.Client, error) {
	all := policy.WebRequest()
	all.Dependency = "billing"
	charges := all
	charges.Method, charges.Safety = "POST /v1/charges", policy.Keyed // This endpoint deduplicates by Idempotency-Key.
	set, err := policy.NewSet(all, charges)
	if err != nil {
		return nil, err
	}
	transport, err := httpretry.NewTransport(set, http.DefaultTransport)
	if err != nil {
		return nil, err
	}
	return &http.Client{Transport: transport}, nil
}

func ExampleNewTransport() {
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Println(r.URL.Path, "arrives; it has a key:", r.Header.Get("Idempotency-Key") != "")
		if r.Header.Get("Grpc-Previous-Rpc-Attempts") == "" {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	defer api.Close()
	client, err := newBillingClient()
	if err != nil {
		panic(err)
	}

	for _, path := range []string{"/v1/charges", "/v1/emails"} {
		resp, err := client.Post(api.URL+path, "application/json", strings.NewReader("{}"))
		if err != nil {
			panic(err)
		}
		fmt.Println(resp.Status)
		_ = resp.Body.Close()
	}
	// Output:
	// /v1/charges arrives; it has a key: true
	// /v1/charges arrives; it has a key: true
	// 200 OK
	// /v1/emails arrives; it has a key: false
	// 503 Service Unavailable
}
