package httpretry_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/policy"
)

// These tests run on real TCP, over both versions of HTTP.

func TestStatuses(t *testing.T) {
	eachProtocol(t, "a retry reuses the connection", func(t *testing.T, v protocol) {
		c, s := v.start(t, web(quick, func(b *policy.Budget) { b.BaseDelay = 200 * ms }), answer(503, strings.Repeat("x", 60_000)), ok)
		got := c.send(t.Context(), "PUT /a", order())
		require.NoError(t, got.err)
		assert.Equal(t, "done", got.body)
		assert.Equal(t, "done", c.send(t.Context(), "GET /a", nil).body)
		assert.EqualValues(t, 1, s.conns.Load())
		assert.Equal(t, []string{"", "1", ""}, s.headers("Grpc-Previous-Rpc-Attempts"))
	})
	eachProtocol(t, "the caller gets the last response", func(t *testing.T, v protocol) {
		c, s := v.start(t, web(quick), down, down, answer(502, "the third"))
		got := c.send(t.Context(), "GET /a", nil)
		require.NoError(t, got.err)
		assert.Equal(t, 502, got.status)
		assert.Equal(t, "the third", got.body)
		assert.Len(t, s.arrived(), 3)
	})
	eachProtocol(t, "an endless error body does not hold up the retry", func(t *testing.T, v protocol) {
		endless := func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusServiceUnavailable)
			_, _ = io.Copy(w, zeros{})
		}
		stuck := func(w http.ResponseWriter, r *http.Request) {
			w.WriteHeader(http.StatusServiceUnavailable)
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		}
		c, _ := v.start(t, web(quick), endless, stuck, ok)
		assert.Equal(t, "done", c.send(t.Context(), "GET /a", nil).body)
	})
	eachProtocol(t, "both forms of Retry-After", func(t *testing.T, v protocol) {
		t.Parallel()
		date := time.Now().Add(4 * time.Second).Truncate(time.Second)
		c, s := v.start(t, web(quick), answer(429, "", "Retry-After", "1"), answer(503, "", "Retry-After", date.UTC().Format(http.TimeFormat)), ok)
		assert.Equal(t, "done", c.send(t.Context(), "GET /a", nil).body)
		arrivals := s.arrived()
		require.Len(t, arrivals, 3)
		assert.GreaterOrEqual(t, arrivals[1].at.Sub(arrivals[0].at), time.Second)
		assert.False(t, arrivals[2].at.Before(date))
	})
	eachProtocol(t, "a redirect is followed, and its target retried", func(t *testing.T, v protocol) {
		echo := func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }
		c, s := v.start(t, web(quick), answer(307, "", "Location", "/b"), down, echo)
		got := c.send(t.Context(), "POST /a", order(), "Idempotency-Key", "k")
		assert.Equal(t, `{"cents":100}`, got.body)
		assert.Equal(t, []string{"k", "k", "k"}, s.headers("Idempotency-Key"))
		assert.Equal(t, []string{"", "", "1"}, s.headers("Grpc-Previous-Rpc-Attempts"))
	})
}

func closedAddress(t *testing.T) string {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, l.Close())
	return l.Addr().String()
}

// resettingAddress accepts connections, and resets each at once.
func resettingAddress(t *testing.T) string {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var running sync.WaitGroup
	running.Go(func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			reset(conn)
		}
	})
	t.Cleanup(func() { _ = l.Close(); running.Wait() })
	return l.Addr().String()
}

func reset(conn net.Conn) {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	_ = conn.(*net.TCPConn).SetLinger(0)
	_ = conn.Close()
}

func resetAfterReading(_ http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	reset(r.Context().Value(connKey{}).(net.Conn))
}

func TestARequestThatNeverLeftIsRetriedWhateverItsSafety(t *testing.T) {
	for name, badAddress := range map[string]func(*testing.T) string{"a refused dial": closedAddress, "a reset before the request": resettingAddress} {
		eachProtocol(t, name, func(t *testing.T, v protocol) {
			c, s := v.start(t, web(quick), ok)
			var dials atomic.Int32
			bad := badAddress(t)
			s.base().DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
				if dials.Add(1) <= 2 {
					address = bad
				}
				return new(net.Dialer).DialContext(ctx, network, address)
			}
			assert.Equal(t, "done", c.send(t.Context(), "POST /a", order()).body)
			assert.Equal(t, []policy.Reason{policy.ReasonNeverSent, policy.ReasonNeverSent, policy.ReasonOK}, c.reasons())
			assert.Len(t, s.arrived(), 1)
		})
	}
}

func TestTimeouts(t *testing.T) {
	brief := func(b *policy.Budget) { b.AttemptTimeout = time.Second }
	eachProtocol(t, "a hung server", func(t *testing.T, v protocol) {
		t.Parallel()
		c, s := v.start(t, web(quick, brief), hang, ok, hang)
		assert.Equal(t, "done", c.send(t.Context(), "GET /a", nil).body)

		err := c.send(t.Context(), "POST /a", order()).err
		gaveUp(t, err, policy.ReasonUnsafe)
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		inURL, _ := errors.AsType[*url.Error](err)
		assert.True(t, inURL.Timeout())
		assert.Len(t, s.arrived(), 3)
	})
	eachProtocol(t, "a body may outlast the attempt and the total", func(t *testing.T, v protocol) {
		t.Parallel()
		c, s := v.start(t, web(quick, brief, func(b *policy.Budget) { b.Total = 1100 * ms }), func(w http.ResponseWriter, _ *http.Request) {
			for range 3 {
				_, _ = io.WriteString(w, "part ")
				w.(http.Flusher).Flush()
				time.Sleep(500 * ms)
			}
		})
		got := c.send(t.Context(), "GET /a", nil)
		require.NoError(t, got.err)
		assert.Equal(t, "part part part ", got.body)
		assert.Len(t, s.arrived(), 1)
	})
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

func TestALargeUploadIsRetriedInFlatMemory(t *testing.T) {
	size := underrace.Shrink[int64](100<<20, 12<<20)
	path := filepath.Join(t.TempDir(), "upload")
	require.NoError(t, os.WriteFile(path, nil, 0o600))
	require.NoError(t, os.Truncate(path, size))
	open := func() (io.ReadCloser, error) { return os.Open(path) }

	eachProtocol(t, "100 MB", func(t *testing.T, v protocol) {
		var held atomic.Int64
		count := func(w http.ResponseWriter, r *http.Request) {
			n, _ := io.Copy(io.Discard, r.Body)
			held.Store(rig.LiveHeap())
			_, _ = io.WriteString(w, strconv.FormatInt(n, 10))
		}
		c, _ := v.start(t, web(quick, keyed), down, count)
		before := rig.LiveHeap()
		// Inside Do, the body is also hashed for its key.
		require.NoError(t, policy.Do(t.Context(), web(quick), func(ctx context.Context) error {
			body, err := open()
			require.NoError(t, err)
			req, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url, body)
			require.NoError(t, err)
			req.GetBody, req.ContentLength = open, size
			got := c.read(req)
			assert.Equal(t, strconv.FormatInt(size, 10), got.body)
			return got.err
		}))
		assert.Less(t, held.Load()-before, int64(8<<20))
	})
}

// A slowSeeker is a file that every attempt shares. Its reads are slow, so one is under way when an answer comes early.
type slowSeeker struct{ *strings.Reader }

func (s slowSeeker) Read(p []byte) (int, error) {
	time.Sleep(2 * ms)
	return s.Reader.Read(p[:min(len(p), 8<<10)])
}

func TestRequestBodiesOverTCP(t *testing.T) {
	eachProtocol(t, "a retry does not share its body with the attempt before it", func(t *testing.T, v protocol) {
		text := strings.Repeat("0123456789", 20_000)
		early := func(w http.ResponseWriter, _ *http.Request) {
			_ = http.NewResponseController(w).EnableFullDuplex() // Otherwise HTTP/1.1 reads the body before it answers.
			w.Header().Set("Retry-After", "0")
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		count := func(w http.ResponseWriter, r *http.Request) {
			n, _ := io.Copy(io.Discard, r.Body)
			_, _ = io.WriteString(w, strconv.FormatInt(n, 10))
		}
		for range 5 {
			c, _ := v.start(t, web(quick), early, count)
			file := slowSeeker{strings.NewReader(text)}
			req, err := http.NewRequestWithContext(t.Context(), http.MethodPut, c.url, struct{ io.Reader }{file})
			require.NoError(t, err)
			req.GetBody = func() (io.ReadCloser, error) {
				_, err := file.Seek(0, io.SeekStart)
				return io.NopCloser(struct{ io.Reader }{file}), err
			}
			require.Equal(t, strconv.Itoa(len(text)), c.read(req).body)
		}
	})
	eachProtocol(t, "the timeout ends an upload whose source has stalled", func(t *testing.T, v protocol) {
		c, _ := v.start(t, web(quick, func(b *policy.Budget) { b.AttemptTimeout = 200 * ms }), hang)
		source, _ := io.Pipe()
		assert.ErrorIs(t, c.send(t.Context(), "POST /", source).err, context.DeadlineExceeded)
	})
	eachProtocol(t, "a key that we made survives a redirect", func(t *testing.T, v protocol) {
		c, s := v.start(t, web(quick, keyed), abort, answer(307, "", "Location", "/b"), answer(303, "", "Location", "/c"), ok)
		assert.Equal(t, "done", c.send(t.Context(), "POST /a", order()).body)
		keys := s.headers("Idempotency-Key")
		assert.Equal(t, []string{keys[0], keys[0], keys[0], ""}, keys)
	})
}
