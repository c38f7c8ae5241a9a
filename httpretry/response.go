package httpretry

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"time"
)

const (
	// drainLimit is the most that is read of a response before its caller has it. A longer one that is retried costs
	// its connection.
	drainLimit = 64 << 10
	// drainGrace is the longest that a retry with a shorter wait is held up for that.
	drainGrace = 50 * time.Millisecond
)

// A responseBody ends its attempt's context once it is read or closed. It can also hold its start in memory, for the
// response check or to free its connection.
type responseBody struct {
	source  io.ReadCloser
	attempt *attempt
	// idle is the budget's IdleTimeout. timer is nil until it is first needed.
	idle  time.Duration
	timer *time.Timer

	// done is nil unless the body is read ahead. Until it is closed, start and err belong to that goroutine.
	done  chan struct{}
	start bytes.Buffer
	// err is the source's first error.
	err error
}

func (b *responseBody) Read(p []byte) (int, error) {
	if b.done != nil {
		<-b.done
	}
	if b.start.Len() > 0 {
		return b.start.Read(p)
	}
	n, err := b.readSource(p)
	if err != nil {
		b.attempt.cancel(nil)
	}
	return n, err
}

// readSource times only the wait for the server, so that a slow reader is not taken for a stall.
func (b *responseBody) readSource(p []byte) (n int, err error) {
	if b.err != nil {
		return 0, b.err
	}
	if b.idle > 0 {
		if b.timer == nil {
			b.timer = time.AfterFunc(b.idle, func() { b.attempt.cancel(errIdle) })
		}
		b.timer.Reset(b.idle)
		defer b.timer.Stop()
	}
	// HTTP/2 reports only that the context was cancelled.
	if n, b.err = b.source.Read(p); errors.Is(b.err, context.Canceled) && errors.Is(context.Cause(b.attempt), errIdle) {
		b.err = errIdle
	}
	return n, b.err
}

// A peeker reads on from the start of a body that is in memory, and adds what it reads to that.
type peeker struct{ body *responseBody }

func (r peeker) Read(p []byte) (int, error) {
	n, err := r.body.readSource(p)
	r.body.start.Write(p[:n])
	return n, err
}

func (b *responseBody) Close() error {
	defer b.attempt.cancel(nil)
	if b.done != nil {
		b.attempt.cancel(nil) // This ends a read ahead that is still waiting.
	}
	return b.source.Close()
}

// await waits up to limit for the read ahead. b may be nil.
func (b *responseBody) await(ctx context.Context, limit time.Duration) {
	if b == nil || limit <= 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	select {
	case <-b.done:
	case <-ctx.Done():
	}
}

// keep makes resp the attempt's response.
func (a *attempt) keep(resp *http.Response) {
	a.response, resp.Request = resp, a.call.request
	// The key is for a redirect, and for a caller that will submit the request again. The attempt's own request will
	// not do, since its context ends with the body.
	if a.key != "" {
		resp.Request = new(*a.call.request)
		resp.Request.Header = withKeyInSight(a.request.Header)
	}
	if resp.Body == nil {
		resp.Body = http.NoBody
	}
	// The body of a 101 is the connection itself. It must stay writable, and no longer depends on the context.
	if resp.Body != http.NoBody && resp.StatusCode != http.StatusSwitchingProtocols {
		a.body.source, a.body.attempt, a.body.idle, resp.Body = resp.Body, a, a.call.state.Budget().IdleTimeout, &a.body
	}
}

// readAhead begins to read the attempt's response into memory, and returns its body. It returns nil if there is
// nothing to begin. a may be nil, and must not be running.
func (a *attempt) readAhead() *responseBody {
	if a == nil || a.response == nil || a.body.source == nil || a.body.done != nil || a.response.ContentLength > drainLimit {
		return nil
	}
	b := &a.body
	b.done = make(chan struct{})
	go func() {
		defer close(b.done)
		// Asking for one byte more finds the end of a body that just fits.
		_, _ = io.CopyN(io.Discard, peeker{b}, int64(drainLimit+1-b.start.Len()))
	}()
	return b
}

// Discard frees an attempt whose response nobody will read. a may be nil.
func (a *attempt) Discard() {
	if a == nil || a.handedOver {
		return
	}
	// Close may wait for the network unless the context has ended. A body that was read whole has freed its connection.
	a.cancel(nil)
	if a.response != nil {
		_ = a.response.Body.Close()
		a.response = nil
	}
}

// handOver gives up the attempt's response, which is then the caller's to close.
func (a *attempt) handOver() *http.Response {
	a.handedOver = true
	return a.response
}
