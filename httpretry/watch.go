package httpretry

import (
	"context"
	"net"
	"net/http/httptrace"
	"regexp"
	"sync"
)

// A watch follows what net/http does with one attempt. It proves that a request never left, and it stops
// net/http's own retries.
//
// Those come when a connection breaks or a stream is reset before any response. net/http then sends a GET, or any
// request with an Idempotency-Key, again on every idle connection that it has. Over HTTP/2 it does so for a POST
// too, after a PROTOCOL_ERROR that does not prove that the request has not run. It has no setting to prevent either.
type watch struct {
	hooks  httptrace.ClientTrace
	cancel context.CancelCauseFunc

	mu   sync.Mutex
	conn net.Conn
	// asked is set once net/http has begun to look for a connection.
	asked bool
	// sends counts the requests whose headers were written. There can be several, since a base transport may fetch
	// a token or answer a challenge. unanswered says that the last has had no response.
	sends      int
	unanswered bool
	blocked    bool
}

func (w *watch) trace(cancel context.CancelCauseFunc) *httptrace.ClientTrace {
	w.cancel = cancel
	w.hooks = httptrace.ClientTrace{GetConn: w.getConn, GotConn: w.gotConn, WroteHeaders: w.wroteHeaders, GotFirstResponseByte: w.gotResponse}
	return &w.hooks
}

func (w *watch) getConn(string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.asked = true
	w.blockResend()
}

func (w *watch) gotConn(info httptrace.GotConnInfo) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.conn = info.Conn
	w.blockResend()
}

// blockResend needs mu.
func (w *watch) blockResend() {
	if w.unanswered {
		w.blocked = true
		w.cancel(errBroken)
	}
}

func (w *watch) wroteHeaders() {
	w.mu.Lock()
	blocked, conn := w.blocked, w.conn
	w.sends++
	w.unanswered = true
	w.mu.Unlock()
	// HTTP/2 looks at the context before it writes, and so never gets here once it is blocked. HTTP/1.1 does not
	// look. But its connection is this request's alone, and the end of the headers is still in its buffer.
	if blocked && conn != nil {
		_ = conn.Close()
	}
}

func (w *watch) gotResponse() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.unanswered = false
}

// neverConnected is proof that nothing was sent. A base transport that ignores httptrace gives no such proof,
// since it never says that it is looking for a connection.
func (w *watch) neverConnected() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.asked && w.conn == nil && w.sends == 0
}

// cannotResend begins net/http's error for a request that it would send again, if it had a way to get the body.
const cannotResend = `^http2: Transport: cannot retry err \[`

var (
	cannotResendText = regexp.MustCompile(cannotResend + `(.*)\] after `)
	// turnedAwayText has the causes for which HTTP/2 promises that the server has not processed the stream.
	turnedAwayText = regexp.MustCompile(cannotResend + `(http2: Transport received Server's graceful shutdown GOAWAY|stream error: stream ID \d+; REFUSED_STREAM)`)
)

// turnedAway reports whether an attempt that failed with err is as good as never sent.
func (w *watch) turnedAway(err error) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return (w.sends == 0 || w.sends == 1 && w.unanswered) && turnedAwayText.MatchString(err.Error())
}

// peer returns the server that the attempt went to, or nil.
func (w *watch) peer() net.Addr {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.conn == nil {
		return nil
	}
	return w.conn.RemoteAddr()
}
