package stress_test

import (
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A proxy carries TCP connections to one server, and breaks each after a random time.
type proxy struct {
	address, server string
	broken          atomic.Int64
	running         sync.WaitGroup
}

func startProxy(t *testing.T, server string, r *rand.Rand) *proxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	p := &proxy{address: listener.Addr().String(), server: server}
	p.running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			f := newFate(r)
			p.running.Go(func() { p.carry(client.(*net.TCPConn), f) })
		}
	})
	t.Cleanup(func() {
		require.NoError(t, listener.Close())
		p.running.Wait()
	})
	return p
}

// A fate is what happens to one connection: it works, then stalls, and then ends.
type fate struct {
	works, stalls time.Duration
	// recovers is how long it works again after the stall.
	recovers time.Duration
	// reset ends it with a RST, and not a FIN.
	reset bool
}

func newFate(r *rand.Rand) fate {
	upTo := func(d time.Duration) time.Duration { return time.Duration(r.Int64N(int64(d))) }
	// The short lives end during the handshake, or while the first streams open.
	f := fate{works: upTo([]time.Duration{2 * ms, 20 * ms, 200 * ms, 600 * ms}[r.IntN(4)]), reset: r.IntN(2) == 0}
	if r.IntN(3) == 0 {
		f.stalls, f.recovers = upTo(400*ms), upTo(50*ms)*time.Duration(r.IntN(2))
	}
	return f
}

func (p *proxy) carry(client *net.TCPConn, f fate) {
	defer client.Close() //nolint:errcheck // Breaking the connection is the point.
	server, err := net.Dial("tcp", p.server)
	if err != nil {
		return
	}
	defer server.Close() //nolint:errcheck // The same goes here.
	// A small buffer lets a stall reach the client's writer, so that new streams queue behind it.
	_ = client.SetReadBuffer(16 << 10)

	stallAt := time.Now().Add(f.works)
	pump := func(to, from net.Conn) {
		buffer := make([]byte, 8<<10)
		for {
			n, err := from.Read(buffer)
			if time.Now().After(stallAt) {
				time.Sleep(time.Until(stallAt.Add(f.stalls)))
			}
			if _, writeErr := to.Write(buffer[:n]); err != nil || writeErr != nil {
				return
			}
		}
	}
	p.running.Go(func() { pump(server, client) })
	p.running.Go(func() { pump(client, server) })
	time.Sleep(f.works + f.stalls + f.recovers)
	if p.broken.Add(1); f.reset {
		_ = client.SetLinger(0)
	}
}
