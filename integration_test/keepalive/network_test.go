package keepalive_test

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
)

// A network makes in-memory connections, counts them, and can silence them.
type network struct {
	connect func(context.Context) (net.Conn, error)

	mu    sync.Mutex
	conns []*lossyConn
}

func (n *network) dial(ctx context.Context) (net.Conn, error) {
	conn, err := n.connect(ctx)
	if err != nil {
		return nil, err
	}
	lossy := &lossyConn{Conn: conn}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.conns = append(n.conns, lossy)
	return lossy, nil
}

func (n *network) dials() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return len(n.conns)
}

// silence drops all further traffic on the open connections, as a firewall does when it has forgotten them.
// New connections work.
func (n *network) silence() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, conn := range n.conns {
		conn.silent.Store(true)
	}
}

// A lossyConn is the client's end of a connection. Once it is silent, bytes are lost in both directions with no error.
type lossyConn struct {
	net.Conn
	silent atomic.Bool
}

func (c *lossyConn) Read(p []byte) (int, error) {
	for {
		n, err := c.Conn.Read(p)
		if !c.silent.Load() {
			return n, err
		}
		if err != nil {
			return 0, err
		}
	}
}

func (c *lossyConn) Write(p []byte) (int, error) {
	if c.silent.Load() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}
