package httpretry_test

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/policy"
)

// net/http's server cannot be made to refuse a stream, so these tests write the frames by hand.

const (
	frameHeaders, frameReset, frameSettings, frameGoAway = 1, 3, 4, 7
	codeRefusedStream                                    = 7
)

func writeFrame(conn net.Conn, kind, flags byte, stream uint32, payload []byte) {
	_, _ = conn.Write(append(binary.BigEndian.AppendUint32([]byte{0, 0, byte(len(payload)), kind, flags}, stream), payload...))
}

type frames func(conn net.Conn, stream uint32)

func resetWith(code uint32) frames {
	return func(conn net.Conn, stream uint32) {
		writeFrame(conn, frameReset, 0, stream, binary.BigEndian.AppendUint32(nil, code))
	}
}

// goAway says whether the stream may have been processed, and then stops writing.
func goAway(processed bool) frames {
	return func(conn net.Conn, stream uint32) {
		if !processed {
			stream = 0
		}
		writeFrame(conn, frameGoAway, 0, 0, append(binary.BigEndian.AppendUint32(nil, stream), 0, 0, 0, 0))
		_ = conn.(*net.TCPConn).CloseWrite()
	}
}

// serveFrames answers its first request with first, and the others with a 200. It counts their arrivals.
func serveFrames(t *testing.T, first frames) (base *http.Transport, url string, _ *atomic.Int32) {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var (
		running  sync.WaitGroup
		arrivals atomic.Int32
	)
	serve := func(conn net.Conn) {
		defer conn.Close() //nolint:errcheck // nothing is left to write
		_, err := io.CopyN(io.Discard, conn, int64(len("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")))
		writeFrame(conn, frameSettings, 0, 0, nil)
		for head := make([]byte, 9); err == nil; {
			if _, err = io.ReadFull(conn, head); err != nil {
				return
			}
			_, err = io.CopyN(io.Discard, conn, int64(binary.BigEndian.Uint32(head)>>8))
			switch stream := binary.BigEndian.Uint32(head[5:]); {
			case head[3] != frameHeaders:
			case arrivals.Add(1) == 1:
				first(conn, stream)
			default:
				writeFrame(conn, frameHeaders, 5, stream, []byte{0x88}) // The flags end the stream, and 0x88 is ":status: 200".
			}
		}
	}
	running.Go(func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			running.Go(func() { serve(conn) })
		}
	})
	var dialled []net.Conn
	var mu sync.Mutex
	base = &http.Transport{Protocols: new(http.Protocols), DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			dialled = append(dialled, conn)
		}
		return conn, err
	}}
	base.Protocols.SetUnencryptedHTTP2(true)
	t.Cleanup(func() {
		_ = l.Close()
		mu.Lock()
		for _, conn := range dialled {
			_ = conn.Close()
		}
		mu.Unlock()
		running.Wait()
	})
	return base, "http://" + l.Addr().String(), &arrivals
}

func TestHTTP2Frames(t *testing.T) {
	var (
		replaced = []policy.Reason{policy.ReasonOK}
		retried  = []policy.Reason{policy.ReasonRetryable, policy.ReasonOK}
		unsafe   = []policy.Reason{policy.ReasonUnsafe}
	)
	for name, c := range map[string]struct {
		first     frames
		get, post []policy.Reason
	}{
		"GOAWAY before the request": {goAway(false), replaced, replaced},
		"GOAWAY and then a close":   {goAway(true), retried, unsafe},
		"REFUSED_STREAM":            {resetWith(codeRefusedStream), replaced, replaced},
	} {
		for request, want := range map[string][]policy.Reason{"GET /": c.get, "POST /": c.post, "POST /with-body": c.post} {
			for kind, wrap := range bases {
				t.Run(name+" meets "+request+" through "+kind, func(t *testing.T) {
					send := func(ours bool) (*client, reply, int32) {
						base, url, arrivals := serveFrames(t, c.first)
						client := newClient(t, within(), wrap(base), url)
						if !ours {
							client.Transport = base
						}
						var body io.Reader
						if request == "POST /with-body" {
							body = order()
						}
						got := client.send(t.Context(), request, body)
						return client, got, arrivals.Load()
					}
					client, got, arrivals := send(true)
					assert.Equal(t, want, client.reasons(), "%v", got.err)
					if len(want) == 1 {
						_, alone, arrivalsAlone := send(false)
						assert.Equal(t, alone.status, got.status)
						assert.Equal(t, arrivalsAlone, arrivals)
					}
				})
			}
		}
	}
}

func TestAWriteThatGOAWAYTurnedAwayWaitsForItsServerToRestart(t *testing.T) {
	base, url, arrivals := serveFrames(t, goAway(false))
	var dials atomic.Int32
	dial := base.DialContext
	base.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		if dials.Add(1) == 2 {
			return nil, syscall.ECONNREFUSED
		}
		return dial(ctx, network, address)
	}
	c := newClient(t, web(quick), base, url)
	assert.Equal(t, 200, c.send(t.Context(), "POST /", order()).status)
	assert.Equal(t, []policy.Reason{policy.ReasonNeverSent, policy.ReasonOK}, c.reasons())
	assert.EqualValues(t, 2, arrivals.Load())
}
