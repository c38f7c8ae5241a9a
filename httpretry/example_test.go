package httpretry_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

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

func newVendorTransport() (*httpretry.Transport, error) {
	check := func(resp *http.Response) httpretry.Verdict {
		switch resp.StatusCode {
		case http.StatusForbidden: // This API uses 403 both for a rate limit and for a lack of permission.
			if start, _ := io.ReadAll(resp.Body); bytes.Contains(start, []byte("rate limit")) {
				return httpretry.RetryAfter(time.Second)
			}
		case http.StatusTooManyRequests: // Its docs promise that such a request has had no effect.
			return httpretry.Unprocessed(0)
		}
		return httpretry.Verdict{}
	}
	return httpretry.NewTransport(policy.Within(10*time.Second), http.DefaultTransport,
		httpretry.WithResponseCheck(check), httpretry.WithoutRetryHeaders())
}

func ExampleWithResponseCheck() {
	answers := make(chan http.HandlerFunc, 5)
	for _, a := range []struct {
		status int
		text   string
	}{{403, "rate limit exceeded"}, {200, "the report"}, {429, "slow down"}, {201, "sent"}, {403, "not yours"}} {
		answers <- func(w http.ResponseWriter, _ *http.Request) { http.Error(w, a.text, a.status) }
	}
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { (<-answers)(w, r) }))
	defer api.Close()
	transport, err := newVendorTransport()
	if err != nil {
		panic(err)
	}

	for _, method := range []string{http.MethodGet, http.MethodPost, http.MethodDelete} {
		req, err := http.NewRequest(method, api.URL, nil)
		if err != nil {
			panic(err)
		}
		resp, err := transport.RoundTrip(req)
		if err != nil {
			panic(err)
		}
		body, _ := io.ReadAll(resp.Body)
		fmt.Print(method, " ", resp.StatusCode, " ", string(body))
		_ = resp.Body.Close()
	}
	// Output:
	// GET 200 the report
	// POST 201 sent
	// DELETE 403 not yours
}
