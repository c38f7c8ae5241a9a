package policy

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/retrybudget/retrybudget/internal/wire"
)

type httpError struct {
	code     int
	pushback wire.Pushback
}

// HTTPError returns nil for a status below 400, and otherwise an error that [Do] classifies by the
// status and whose Retry-After it obeys. The error has the method HTTPStatusCode() int.
// The body is neither read nor closed.
func HTTPError(resp *http.Response) error {
	if resp.StatusCode < http.StatusBadRequest {
		return nil
	}
	return &httpError{resp.StatusCode, wire.FromRetryAfter(resp.Header.Values(wire.RetryAfter), time.Now())}
}

func (e *httpError) Error() string {
	return strings.TrimSpace("HTTP " + strconv.Itoa(e.code) + " " + http.StatusText(e.code))
}

func (e *httpError) HTTPStatusCode() int { return e.code }

func (b *Budget) retryableHTTP(code int) bool {
	if b.RetryStatuses == nil {
		return wire.RetryableStatus(code)
	}
	return slices.Contains(b.RetryStatuses, code)
}

func overloadedHTTP(code int) bool {
	return code == http.StatusRequestTimeout || code == http.StatusTooManyRequests || code == http.StatusGatewayTimeout
}
