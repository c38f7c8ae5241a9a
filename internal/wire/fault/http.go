package fault

import (
	"errors"
	"net/http"

	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/internal/wire"
)

type hasHTTPStatus interface {
	error
	HTTPStatusCode() int
}

// HTTPStatus returns the HTTP error status that err reports, or 0. SDKs also report a status of 0 when no response
// came, and 200 when its body broke off. Those say nothing about what went wrong.
func HTTPStatus(err error) int {
	if e, ok := errors.AsType[hasHTTPStatus](err); ok && e.HTTPStatusCode() >= wire.FirstErrorStatus {
		return e.HTTPStatusCode()
	}
	return 0
}

// IsRefusal reports whether err says "too many requests", in gRPC or in HTTP.
func IsRefusal(err error) bool {
	return Status(err).Code() == codes.ResourceExhausted || HTTPStatus(err) == http.StatusTooManyRequests
}

// IsFinal reports whether err is the application's last word on a request, in gRPC or in HTTP.
func IsFinal(err error) bool {
	return wire.IsFinal(Status(err).Code()) || wire.FinalStatus(HTTPStatus(err))
}
