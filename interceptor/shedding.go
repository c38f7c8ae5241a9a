package interceptor

import (
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/wire"
)

// shedByProxy reports whether an Unavailable is really a proxy's word that there is too much load.
// grpc-go hides the HTTP status of an answer that is not gRPC, except in the error's text.
func shedByProxy(got *received, err error) bool {
	for _, name := range [...]string{wire.EnvoyRateLimited, wire.EnvoyOverloaded} {
		if len(got.header[name])+len(got.trailer[name]) > 0 {
			return true
		}
	}
	_, code, _ := strings.Cut(err.Error(), "unexpected HTTP status code received from server: ")
	return strings.HasPrefix(code, "429") || strings.HasPrefix(code, "504")
}

// droppedByBalancer judges an attempt that never left the client although its connection is ready.
// grpc-go does not tell interceptors of a drop, so this rules out the other causes: a wait for a free
// stream that timed out, and a dial that failed just before the connection came back.
func droppedByBalancer(err error) bool {
	st := status.Convert(err)
	return (st.Code() == codes.Unavailable || st.Code() == codes.ResourceExhausted) && !strings.Contains(st.Message(), "connection error")
}
