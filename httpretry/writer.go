package httpretry

import (
	"bufio"
	"bytes"
	"cmp"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/felixge/httpsnoop"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/wire"
)

// An outcome tells the engine how one request went, and so adds the pushback to its response. It does that once:
// just before the response's headers go out, or when the handler ends without having sent them.
type outcome struct {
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

func (o *outcome) conclude(result error) {
	if o.concluded {
		return
	}
	o.concluded = true
	_ = o.answer.Conclude(result) // The handler's status stands.
	// The caller no longer waits to retry this request, so a body that streams gets its calls' attempts back.
	o.answer.Run.Responded()
}

// end is called when the handler is over. If that has written nothing, net/http answers 200.
func (o *outcome) end(returned bool) {
	defer o.answer.Run.End()
	switch {
	case o.concluded:
	case !returned:
		o.answer.Panicked()
	case o.answer.Run.Err() != nil:
		o.conclude(errLeft)
	default:
		o.conclude(nil)
	}
}

// watch returns a writer with the same optional interfaces as w, such as http.Flusher and io.ReaderFrom.
// It concludes the request just before the response's headers go out, so that they carry the pushback.
func (o *outcome) watch(w http.ResponseWriter) http.ResponseWriter {
	return httpsnoop.Wrap(o.watchUnwrapped(w), httpsnoop.Hooks{
		WriteHeader: func(next httpsnoop.WriteHeaderFunc) httpsnoop.WriteHeaderFunc {
			return func(code int) {
				// Any other 1xx is followed by the real status.
				if code >= http.StatusOK || code == http.StatusSwitchingProtocols {
					o.conclude(resultOf(code))
				}
				next(code)
			}
		},
		Write: func(next httpsnoop.WriteFunc) httpsnoop.WriteFunc {
			return func(p []byte) (int, error) { o.conclude(nil); return next(p) }
		},
		WriteString: func(next httpsnoop.WriteStringFunc) httpsnoop.WriteStringFunc {
			return func(s string) (int, error) { o.conclude(nil); return next(s) }
		},
		Flush: func(next httpsnoop.FlushFunc) httpsnoop.FlushFunc {
			return func() { o.conclude(nil); next() }
		},
		FlushError: func(next httpsnoop.FlushErrorFunc) httpsnoop.FlushErrorFunc {
			return func() error { o.conclude(nil); return next() }
		},
		ReadFrom: func(next httpsnoop.ReadFromFunc) httpsnoop.ReadFromFunc {
			return func(source io.Reader) (int64, error) { return o.readFrom(next, source) }
		},
		Hijack: func(next httpsnoop.HijackFunc) httpsnoop.HijackFunc {
			return func() (net.Conn, *bufio.ReadWriter, error) {
				conn, buffers, err := next()
				// If the connection cannot be hijacked, the handler has yet to choose its status.
				if err == nil {
					o.conclude(nil)
				}
				return conn, buffers, err
			}
		},
	})
}

// sniffLength is how many bytes net/http's ReadFrom waits for before it sends the headers.
const sniffLength = 512

// readFrom concludes the request only once source has given some bytes. If source fails before that, no headers have gone
// out, and the handler can still answer with an error that needs its pushback. The rest of source is passed on
// unwrapped, since net/http must see a file to use sendfile.
func (o *outcome) readFrom(next httpsnoop.ReadFromFunc, source io.Reader) (int64, error) {
	if o.concluded {
		return next(source)
	}
	head, readErr := io.ReadAll(io.LimitReader(source, sniffLength))
	if len(head) == 0 {
		return 0, readErr
	}
	o.conclude(nil)
	n, err := next(bytes.NewReader(head))
	if err != nil || readErr != nil || len(head) < sniffLength {
		return n, cmp.Or(err, readErr)
	}
	rest, err := next(source)
	return n + rest, err
}

// watchUnwrapped is for the writer of a middleware that leaves Flush or Hijack to its Unwrap method. There
// http.ResponseController would unwrap its way past our hooks, so the writer that it finds must be watched too.
//
// Replacing Unwrap takes a type for each set of optional interfaces. Only the usual sets have one here, and any
// other writer is returned as it is.
func (o *outcome) watchUnwrapped(w http.ResponseWriter) http.ResponseWriter {
	switch w.(type) {
	case http.Pusher, io.ReaderFrom, io.StringWriter,
		interface{ FlushError() error },
		interface{ CloseNotify() <-chan bool },
		interface{ SetReadDeadline(time.Time) error },
		interface{ SetWriteDeadline(time.Time) error },
		interface{ EnableFullDuplex() error }:
		return w
	}
	wrapper, unwraps := w.(interface{ Unwrap() http.ResponseWriter })
	flusher, flushes := w.(http.Flusher)
	hijacker, hijacks := w.(http.Hijacker)
	if !unwraps || flushes && hijacks || wrapper.Unwrap() == nil {
		return w
	}
	plain := unwrapsTo{w, o.watch(wrapper.Unwrap())}
	switch {
	case flushes:
		return struct {
			unwrapsTo
			http.Flusher
		}{plain, flusher}
	case hijacks:
		return struct {
			unwrapsTo
			http.Hijacker
		}{plain, hijacker}
	default:
		return plain
	}
}

// An unwrapsTo writes to one writer, and leads http.ResponseController to another.
type unwrapsTo struct {
	http.ResponseWriter
	inner http.ResponseWriter
}

func (w unwrapsTo) Unwrap() http.ResponseWriter { return w.inner }
