package scenario

import (
	"errors"
	"io"
	"net/http"
	"strconv"

	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
)

// An HTTPStack is a Stack for HTTP. Handler may be nil.
type HTTPStack struct {
	Transport func(base http.RoundTripper) http.RoundTripper
	Handler   func(next http.Handler) http.Handler
}

var statuses = map[codes.Code]int{
	codes.OK: http.StatusOK, codes.Unavailable: http.StatusServiceUnavailable, codes.ResourceExhausted: http.StatusTooManyRequests,
}

// RunHTTP is Run with GET requests over HTTP/1.1.
func (s Scenario) RunHTTP(t rig.TB, stack HTTPStack) Result {
	return s.run(func(arrive func(call int) codes.Code) caller {
		var handler http.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			call, _ := strconv.Atoi(r.URL.RawQuery) // Only the caller below makes requests.
			w.WriteHeader(statuses[arrive(call)])
		})
		if stack.Handler != nil {
			handler = stack.Handler(handler)
		}
		base, clients := rig.ServeHTTP(t, handler), make([]http.Client, s.Clients)
		for i := range clients {
			clients[i].Transport = stack.Transport(base)
		}
		return func(call int) error { return Get(&clients[call%len(clients)], "http://api.test/?"+strconv.Itoa(call)) }
	})
}

// Get reads a whole response, and returns an error for a status that is a failure.
func Get(c *http.Client, url string) error {
	resp, err := c.Get(url)
	if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, resp.Body)
	return errors.Join(err, resp.Body.Close(), policy.HTTPError(resp))
}
