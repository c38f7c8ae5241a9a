package interceptor

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/wire/memo"
)

// connections holds what a Client has learnt about each connection. Most never need an entry.
type connections struct {
	byConn sync.Map
	// untilSweep counts down the entries that may be added before the closed ones are cleared out.
	untilSweep atomic.Int64
}

// find returns nil if nothing is known.
func (cs *connections) find(cc *grpc.ClientConn) *connection {
	v, _ := cs.byConn.Load(cc)
	conn, _ := v.(*connection)
	return conn
}

func (cs *connections) get(cc *grpc.ClientConn) *connection {
	if conn := cs.find(cc); conn != nil {
		return conn
	}
	if cs.untilSweep.Add(-1) == -1 {
		cs.sweep()
	}
	v, _ := cs.byConn.LoadOrStore(cc, new(connection))
	return v.(*connection)
}

// sweep clears out the closed connections, since nothing announces a Close. The next sweep comes when the
// entries have doubled, so that each new one costs the same however many there are.
func (cs *connections) sweep() {
	var open int64
	for key := range cs.byConn.Range {
		if cc := key.(*grpc.ClientConn); cc != nil && cc.GetState() == connectivity.Shutdown {
			cs.byConn.Delete(cc)
		} else {
			open++
		}
	}
	cs.untilSweep.Store(open)
}

type connection struct {
	// confirmations has an entry for each Confirmed method.
	confirmations memo.Map[*engine.Confirmation]

	dialFailures engine.DialFailures
}

// dialled ends a streak of dial failures.
func (c *connection) dialled() {
	if c != nil {
		c.dialFailures.Succeeded()
	}
}

var errConnectionClosed = errors.New("the connection was closed")

// sleep waits for d, or until ctx ends. It returns an error, at once, if cc is closed.
func sleep(ctx context.Context, cc *grpc.ClientConn, d time.Duration) error {
	if cc == nil {
		clock.Sleep(ctx, d)
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, d)
	defer cancel()
	for state := cc.GetState(); state != connectivity.Shutdown; state = cc.GetState() {
		if !cc.WaitForStateChange(ctx, state) {
			return nil
		}
	}
	return errConnectionClosed
}

func awaitConnection(ctx context.Context, cc *grpc.ClientConn, limit time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for state := cc.GetState(); state != connectivity.Ready && state != connectivity.Shutdown; state = cc.GetState() {
		if state == connectivity.Idle {
			cc.Connect()
		}
		if !cc.WaitForStateChange(ctx, state) {
			return
		}
	}
}
