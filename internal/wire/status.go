package wire

import "net/http"

// FirstErrorStatus and LastStatus bound the HTTP statuses that are failures.
const (
	FirstErrorStatus = http.StatusBadRequest
	LastStatus       = 599
)

// RetryableStatus reports whether an HTTP status is retried by default. Proxies and vendors invent 5xx statuses
// for passing trouble, so all of them are, but for those whose definition rules out another result.
func RetryableStatus(status int) bool {
	switch status {
	case http.StatusRequestTimeout, http.StatusTooManyRequests:
		return true
	case http.StatusNotImplemented, http.StatusHTTPVersionNotSupported, http.StatusVariantAlsoNegotiates,
		http.StatusLoopDetected, http.StatusNotExtended, http.StatusNetworkAuthenticationRequired:
		return false
	default:
		return status/100 == 5
	}
}

// FinalStatus is IsFinal for an HTTP status. 499 is not final, since a proxy uses it to say that the caller left before
// the application answered.
func FinalStatus(status int) bool {
	return status >= FirstErrorStatus && status != 499 && !RetryableStatus(status)
}
