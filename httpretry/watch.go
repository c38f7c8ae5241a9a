package httpretry

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http/httptrace"
	"strings"
	"sync"

	"github.com/retrybudget/retrybudget/internal/wire"
)

// A watch follows what net/http does with one attempt, which may be to send it several times. When a connection
// proves stale, net/http sends the request again on another:
//
//   - if nothing of it was written, or HTTP/2 says that the server has not processed it;
//   - over HTTP/1.1, also if it is a GET or has a key, though the server may well have run it.
//
// The watch counts those sends, and proves that a request never left. It stops only the second kind, and only for a
// request that must not be repeated.
type watch struct {
	hooks httptrace.ClientTrace
	guard guard

	mu sync.Mutex
	// target is the first address that net/http sought a connection to. strayed says that it has since sought another,
	// as it does when the base transport fetches a token.
	target  string
	strayed bool
	// conn is the latest connection. connected is false while net/http looks for the next.
	conn              net.Conn
	connected, reused bool
	// sends counts the requests whose headers were written, and answers those whose response began. They are counted
	// apart, since HTTP/2 may report the second before the first.
	sends, answers int
	// stale counts the unanswered sends on a pooled connection that net/http then replaced.
	stale int
	// These are for the guard. http2 is about the latest send, and exposed says that the request itself has gone out
	// over HTTP/1.1 with no response.
	http2, exposed, blocked bool
}

// A guard ends an attempt that net/http is about to send again. The zero value does nothing.
type guard struct {
	stop context.CancelCauseFunc
	// byKey says that the request can be told by its key from any that the base transport makes for itself.
	byKey bool
}

// errBroken stands for the error that net/http keeps to itself when it sends a request again. That is mostly EOF.
var errBroken = fmt.Errorf("the connection broke before any response: %w", io.EOF)

func (w *watch) trace(g guard) *httptrace.ClientTrace {
	w.hooks = httptrace.ClientTrace{GetConn: w.getConn, GotConn: w.gotConn, WroteHeaders: w.wroteHeaders, GotFirstResponseByte: w.gotResponse}
	if w.guard = g; g.stop != nil {
		w.hooks.WroteHeaderField = w.wroteField
	}
	return &w.hooks
}

func (w *watch) getConn(target string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.target == "" {
		w.target = target
	}
	w.connected, w.strayed = false, w.strayed || target != w.target
	if w.exposed {
		w.blocked = true
		w.guard.stop(errBroken)
	}
}

func (w *watch) gotConn(info httptrace.GotConnInfo) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.reused && info.Conn != w.conn && w.sends-w.answers > w.stale {
		w.stale++
	}
	w.conn, w.connected, w.reused, w.http2 = info.Conn, true, info.Reused, false
}

// wroteField notes that the request is going out. Only HTTP/2 begins with fields whose names have a colon.
func (w *watch) wroteField(name string, _ []string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.http2 = w.http2 || strings.HasPrefix(name, ":")
	w.exposed = w.exposed || !w.http2 && (!w.guard.byKey || strings.EqualFold(name, wire.Key) || name == otherKeyName)
}

func (w *watch) wroteHeaders() {
	w.mu.Lock()
	blocked, conn := w.blocked, w.conn
	w.sends++
	w.mu.Unlock()
	// HTTP/1.1 does not look at the context before it writes. But its connection is this request's alone, and the
	// end of the headers is still in its buffer.
	if blocked && conn != nil {
		_ = conn.Close()
	}
}

func (w *watch) gotResponse() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.answers++
	w.exposed = false
}

// neverSent is proof that no server has run the request. A base transport that ignores httptrace gives no such proof,
// since it never says that it is looking for a connection. sentOnce says that the request is one which net/http sends
// again only if it has not run, so that its looking for another connection clears the earlier ones.
func (w *watch) neverSent(sentOnce bool) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.target == "" || w.connected {
		return false
	}
	return w.conn == nil && w.sends == 0 || sentOnce && w.answers == 0 && !w.blocked && !w.strayed
}

// unanswered returns the number of sends that got no response, and how many of them a stale connection may explain.
func (w *watch) unanswered() (sends, stale int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.strayed {
		return 0, 0 // They need not be the attempt's own.
	}
	return w.sends - w.answers, w.stale
}

// peer returns the server that the attempt last went to, or nil if it has no connection.
func (w *watch) peer() net.Addr {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.conn == nil || !w.connected {
		return nil
	}
	return w.conn.RemoteAddr()
}
