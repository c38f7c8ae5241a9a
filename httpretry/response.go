package httpretry

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"time"
)

const (
	// drainLimit is the most that is read of a response which is to be retried. A longer one costs its connection.
	drainLimit = 64 << 10
	// drainGrace is the longest that a retry with a shorter wait is held up for that.
	drainGrace = 50 * time.Millisecond
)

// A responseBody ends its attempt's context once it is read or closed. It can also read its start ahead of time.
type responseBody struct {
	source io.ReadCloser
	cancel context.CancelCauseFunc

	// done is nil unless the body is read ahead. Until it is closed, start and err belong to that goroutine.
	done  chan struct{}
	start bytes.Buffer
	err   error
}

func (b *responseBody) Read(p []byte) (int, error) {
	if b.done != nil {
		<-b.done
		if b.start.Len() > 0 {
			return b.start.Read(p)
		}
	}
	n, err := 0, b.err
	if err == nil {
		n, err = b.source.Read(p)
	}
	if err != nil {
		b.cancel(nil)
	}
	return n, err
}

func (b *responseBody) Close() error {
	defer b.cancel(nil)
	if b.done != nil {
		b.cancel(nil) // This ends a read ahead that is still waiting.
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
	if a.call.state.Key() != "" {
		resp.Request = new(*a.call.request)
		resp.Request.Header = a.request.Header
	}
	if resp.Body == nil {
		resp.Body = http.NoBody
	}
	// The body of a 101 is the connection itself. It must stay writable, and no longer depends on the context.
	if resp.Body == http.NoBody || resp.StatusCode == http.StatusSwitchingProtocols {
		a.cancel(nil)
		return
	}
	a.body.source, a.body.cancel, resp.Body = resp.Body, a.cancel, &a.body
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
		_, b.err = io.CopyN(&b.start, b.source, drainLimit+1)
	}()
	return b
}

// discard frees an attempt whose response nobody will read. a may be nil.
func (a *attempt) discard() {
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
