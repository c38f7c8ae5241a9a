package httpretry_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/textproto"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/idempotency"
)

func is[T any](w http.ResponseWriter) bool {
	_, ok := w.(T)
	return ok
}

// interfacesOf leaves out Unwrap, which every wrapper needs for http.ResponseController.
func interfacesOf(w http.ResponseWriter) map[string]bool {
	return map[string]bool{
		"Flusher":          is[http.Flusher](w),
		"FlushError":       is[interface{ FlushError() error }](w),
		"Hijacker":         is[http.Hijacker](w),
		"CloseNotifier":    is[interface{ CloseNotify() <-chan bool }](w),
		"Pusher":           is[http.Pusher](w),
		"ReaderFrom":       is[io.ReaderFrom](w),
		"StringWriter":     is[io.StringWriter](w),
		"SetReadDeadline":  is[interface{ SetReadDeadline(time.Time) error }](w),
		"SetWriteDeadline": is[interface{ SetWriteDeadline(time.Time) error }](w),
		"EnableFullDuplex": is[interface{ EnableFullDuplex() error }](w),
	}
}

// These are the writers of other middleware. The first hides all that net/http's can do. The others offer through
// Unwrap whatever they have no method for.
type (
	opaqueWriter     struct{ http.ResponseWriter }
	unwrappingWriter struct{ http.ResponseWriter }
	flushingWriter   struct{ unwrappingWriter }
	hijackingWriter  struct{ unwrappingWriter }
)

func (w unwrappingWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w flushingWriter) Flush() { _ = http.NewResponseController(w.ResponseWriter).Flush() }

func (w hijackingWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return http.NewResponseController(w.ResponseWriter).Hijack()
}

type middleware func(http.ResponseWriter) http.ResponseWriter

func (m middleware) around(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) { next.ServeHTTP(m(w), r) }
}

var middlewares = map[string]middleware{
	"no middleware":    func(w http.ResponseWriter) http.ResponseWriter { return w },
	"an opaque one":    func(w http.ResponseWriter) http.ResponseWriter { return opaqueWriter{w} },
	"two that unwrap":  func(w http.ResponseWriter) http.ResponseWriter { return unwrappingWriter{unwrappingWriter{w}} },
	"one that flushes": func(w http.ResponseWriter) http.ResponseWriter { return flushingWriter{unwrappingWriter{w}} },
	"one that hijacks": func(w http.ResponseWriter) http.ResponseWriter { return hijackingWriter{unwrappingWriter{w}} },
}

// A received is all that a client can tell about a response, except its date.
type received struct {
	Interim         []int
	Status          int
	Header, Trailer http.Header
	Length          int64
	Body            string
}

// fetch serves one request. HTTP/1.1 goes without TLS, since only then does net/http use sendfile.
func (v protocol) fetch(t *testing.T, handler http.Handler) (got received) {
	t.Helper()
	server := httptest.NewUnstartedServer(handler)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	if server.EnableHTTP2 = v == 2; server.EnableHTTP2 {
		server.StartTLS()
	} else {
		server.Start()
	}
	defer server.Close()
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{Got1xxResponse: func(code int, _ textproto.MIMEHeader) error {
		got.Interim = append(got.Interim, code)
		return nil
	}})
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, server.URL, nil)
	require.NoError(t, err)
	resp, err := server.Client().Do(req)
	require.NoError(t, err)
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, errors.Join(err, resp.Body.Close()))
	require.Equal(t, int(v), resp.ProtoMajor)
	resp.Header.Del("Date")
	got.Status, got.Header, got.Trailer, got.Length, got.Body = resp.StatusCode, resp.Header, resp.Trailer, resp.ContentLength, string(body)
	return got
}

// page returns n bytes of HTML. It has no WriteTo, so io.Copy uses the writer's ReadFrom.
func page(n int) io.Reader {
	return io.LimitReader(strings.NewReader("<html>"+strings.Repeat("a", n)), int64(n))
}

// waysToRespond returns a handler for each way in which a response can begin.
func waysToRespond(t *testing.T) map[string]http.HandlerFunc {
	t.Helper()
	file := filepath.Join(t.TempDir(), "page")
	require.NoError(t, os.WriteFile(file, []byte(strings.Repeat("<html>", 20_000)), 0o600))
	copying := func(source func() io.Reader) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			if n, err := io.Copy(w, source()); err != nil {
				http.Error(w, fmt.Sprint(n, err), http.StatusBadGateway)
			} else {
				_, _ = fmt.Fprint(w, n)
			}
		}
	}
	ways := map[string]http.HandlerFunc{
		"nothing written": func(http.ResponseWriter, *http.Request) {},
		"WriteHeader":     down,
		"Write":           func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte("<html>")) },
		"WriteString":     func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "%PDF-") },
		"ServeFile":       func(w http.ResponseWriter, r *http.Request) { http.ServeFile(w, r, file) },
		"Flush": func(w http.ResponseWriter, _ *http.Request) {
			if f, ok := w.(http.Flusher); ok {
				f.Flush()
			}
		},
		"a controller's Flush": func(w http.ResponseWriter, _ *http.Request) {
			_, _ = fmt.Fprint(w, http.NewResponseController(w).Flush())
		},
		"early hints": func(w http.ResponseWriter, r *http.Request) {
			w.WriteHeader(http.StatusEarlyHints)
			down(w, r)
		},
		"trailers": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Trailer", "Checksum")
			ok(w, r)
			w.Header().Set("Checksum", "7")
			w.Header().Set(http.TrailerPrefix+"Undeclared", "8")
		},
		"a copy that fails at once": copying(func() io.Reader { return iotest.ErrReader(io.ErrClosedPipe) }),
		"a copy that fails later":   copying(func() io.Reader { return iotest.TimeoutReader(page(9)) }),
	}
	for _, n := range []int{0, 9, 511, 512, 513, 100_000} {
		ways[fmt.Sprint("a copy of ", n, " bytes")] = copying(func() io.Reader { return page(n) })
	}
	return ways
}

func TestNewHandlerChangesNeitherTheWriterNorTheResponse(t *testing.T) {
	handlers := waysToRespond(t)
	handlers["interfaces"] = func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, interfacesOf(w)) }
	handlers["a controller's settings"] = func(w http.ResponseWriter, _ *http.Request) {
		c, later := http.NewResponseController(w), time.Now().Add(time.Hour)
		_, _ = fmt.Fprint(w, c.SetReadDeadline(later), c.SetWriteDeadline(later), c.EnableFullDuplex())
	}
	handlers["Hijack"] = func(w http.ResponseWriter, _ *http.Request) {
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			http.Error(w, err.Error(), http.StatusNotImplemented)
			return
		}
		_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nraw")
		_ = conn.Close()
	}
	for outside, m := range middlewares {
		for name, handler := range handlers {
			eachProtocol(t, name+" behind "+outside, func(t *testing.T, v protocol) {
				assert.Equal(t, v.fetch(t, m.around(handler)), v.fetch(t, m.around(wrap(t, handler))))
			})
		}
	}
}

func TestOurHeadersGoOutHoweverAResponseBegins(t *testing.T) {
	ways := waysToRespond(t)
	for outside, m := range middlewares {
		for name, respond := range ways {
			eachProtocol(t, name+" behind "+outside, func(t *testing.T, v protocol) {
				got := v.fetch(t, m.around(wrap(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					// With no scope this key is random, so it stands for a write that a retry would repeat.
					_, err := idempotency.StepKey(r.Context(), "pay")
					assert.NoError(t, err)
					respond(w, r)
				}))))
				assert.Equal(t, "never", got.Header.Get("Idempotency-Rerun"))
				assert.Equal(t, got.Status >= 500, got.Header.Get("Grpc-Retry-Pushback-Ms") == "-1", "status %d", got.Status)
			})
		}
	}
}

// httputil.ReverseProxy writes the headers of an upgrade by itself, from the map, once it has the connection.
func TestOurHeadersAreReadyAfterAHijack(t *testing.T) {
	for outside, m := range middlewares {
		if outside == "an opaque one" {
			continue
		}
		t.Run("behind "+outside, func(t *testing.T) {
			got := protocol(1).fetch(t, m.around(wrap(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				_, _ = idempotency.StepKey(r.Context(), "pay")
				if conn, _, err := http.NewResponseController(w).Hijack(); assert.NoError(t, err) {
					_ = (&http.Response{ProtoMajor: 1, ProtoMinor: 1, StatusCode: http.StatusOK, Header: w.Header()}).Write(conn)
					_ = conn.Close()
				}
			}))))
			assert.Equal(t, "never", got.Header.Get("Idempotency-Rerun"))
		})
	}
}

// A sourceRecorder notes the last source that its ReadFrom was given.
type sourceRecorder struct {
	*httptest.ResponseRecorder
	last io.Reader
}

func (w *sourceRecorder) ReadFrom(source io.Reader) (int64, error) {
	w.last = source
	return io.Copy(w.ResponseRecorder, source)
}

// net/http can use sendfile only if it is given the file itself, and no wrapper of ours.
func TestReadFromGetsTheHandlersOwnSource(t *testing.T) {
	w, source := &sourceRecorder{ResponseRecorder: httptest.NewRecorder()}, page(10_000)
	wrap(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.Copy(w, source)
	})).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	assert.True(t, w.last == source) //nolint:testifylint // it must be the very reader, and not an equal one
	assert.Equal(t, 10_000, w.Body.Len())
}
