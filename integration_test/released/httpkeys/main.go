// Command httpkeys prints the keys that HTTP requests and StepKey are given, inside a Do and inside an HTTP
// handler. The test in the directory above builds it against a released commit and against the working tree,
// so it may use only names that the second release exports.
package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/policy"
)

func main() {
	if err := policy.Do(context.Background(), policy.WebRequest(), write, policy.WithKey("jobs", "7")); err != nil {
		log.Fatal(err)
	}
	handler, err := httpretry.NewHandler(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if err := write(r.Context()); err != nil {
			log.Fatal(err)
		}
	}), httpretry.WithScope(idempotency.OneTenant))
	if err != nil {
		log.Fatal(err)
	}
	req := httptest.NewRequest(http.MethodPost, "/orders?id=7", nil)
	req.Header.Set("Idempotency-Key", "order-7")
	handler.ServeHTTP(httptest.NewRecorder(), req)
}

// write makes two equal requests and a different one, and takes a step's key.
func write(ctx context.Context) error {
	budget := policy.WebRequest()
	budget.DefaultSafety = policy.Keyed
	transport, err := httpretry.NewTransport(budget, keyPrinter{})
	if err != nil {
		return err
	}
	for _, body := range []string{"{}", "{}", `{"cents": 100}`} {
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://billing.test/v1/a%2Fb?c=1", strings.NewReader(body))
		if err != nil {
			return err
		}
		resp, err := transport.RoundTrip(req)
		if err != nil {
			return err
		}
		if err := resp.Body.Close(); err != nil {
			return err
		}
	}
	key, err := idempotency.StepKey(ctx, "pay")
	fmt.Println(key)
	return err
}

// A keyPrinter is a transport that sends nothing.
type keyPrinter struct{}

func (keyPrinter) RoundTrip(req *http.Request) (*http.Response, error) {
	fmt.Println(req.Header.Get("Idempotency-Key"))
	return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
}
