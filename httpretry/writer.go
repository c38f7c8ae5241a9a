package httpretry

import (
	"bufio"
	"net"
	"net/http"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/wire"
)

// A responseWriter adds the pushback to a response, just before its headers go out.
type responseWriter struct {
	http.ResponseWriter
	answer    engine.Responder[exchange]
	concluded bool
}

// The engine judges a handler's result by its gRPC code.
var (
	errRetryable = status.Error(codes.Unavailable, "")
	errFinal     = status.Error(codes.FailedPrecondition, "")
	errLeft      = status.Error(codes.Canceled, "")
)

func resultOf(code int) error {
	switch {
	case code < wire.FirstErrorStatus:
		return nil
	case wire.RetryableStatus(code):
		return errRetryable
	case wire.FinalStatus(code):
		return errFinal
	default:
		return errLeft
	}
}

func (w *responseWriter) conclude(result error) {
	if w.concluded {
		return
	}
	w.concluded = true
	_ = w.answer.Conclude(result) // The handler's status stands.
	// The caller no longer waits to retry this request, so a body that streams gets its calls' attempts back.
	w.answer.Run.Responded()
}

// end is called when the handler is over. If that has written nothing, net/http answers 200.
func (w *responseWriter) end(returned bool) {
	defer w.answer.Run.End()
	switch {
	case w.concluded:
	case !returned:
		w.answer.Panicked()
	case w.answer.Run.Err() != nil:
		w.conclude(errLeft)
	default:
		w.conclude(nil)
	}
}

func (w *responseWriter) WriteHeader(code int) {
	// Any other 1xx is followed by the real status.
	if code >= http.StatusOK || code == http.StatusSwitchingProtocols {
		w.conclude(resultOf(code))
	}
	w.ResponseWriter.WriteHeader(code)
}

func (w *responseWriter) Write(p []byte) (int, error) {
	w.conclude(nil)
	return w.ResponseWriter.Write(p)
}

// Unwrap is for http.ResponseController. The methods that follow are for handlers that ask by type.
func (w *responseWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *responseWriter) Flush() { _ = w.FlushError() }

func (w *responseWriter) FlushError() error {
	w.conclude(nil)
	return http.NewResponseController(w.ResponseWriter).Flush()
}

func (w *responseWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffers, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err == nil {
		w.conclude(nil)
	}
	return conn, buffers, err
}
