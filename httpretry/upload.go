package httpretry

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync/atomic"
)

// A requestBody hands out the body of a request, once for each attempt. The bodies from GetBody may share one
// file's offset, so only one of them is ever read at a time.
type requestBody struct {
	request *http.Request
	// latest is the last body that went to the base transport, or nil.
	latest *upload
	// sent says that the request's own Body has gone there, and reopened that GetBody has been called.
	sent, reopened bool
}

func (b *requestBody) exists() bool { return b.request.Body != nil && b.request.Body != http.NoBody }

func (b *requestBody) canRepeat() bool { return !b.exists() || b.request.GetBody != nil }

// open returns the body for an attempt. It must exist.
func (b *requestBody) open(ctx context.Context) (_ *upload, err error) {
	source := b.request.Body
	if b.sent || b.reopened {
		if source, err = b.reopen(ctx); err != nil {
			return nil, err
		}
	} else {
		b.sent = true
	}
	b.latest = &upload{source: source, reading: make(chan struct{}, 1)}
	return b.latest, nil
}

// reopen first stops the last upload, since net/http may go on reading one after its response has come.
// If ctx ends before a Read that is under way does, the error is ctx's cause.
func (b *requestBody) reopen(ctx context.Context) (io.ReadCloser, error) {
	if u := b.latest; u != nil {
		_ = u.Close()
		select {
		case u.reading <- struct{}{}:
			<-u.reading
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	b.reopened = true
	return b.request.GetBody()
}

// copyTo writes the body to w, and leaves it fit to be sent.
func (b *requestBody) copyTo(ctx context.Context, w io.Writer) error {
	if !b.exists() {
		return nil
	}
	if !b.canRepeat() {
		return errors.ErrUnsupported
	}
	ctx, cancel := context.WithTimeout(ctx, drainGrace)
	defer cancel()
	body, err := b.reopen(ctx)
	if err != nil {
		return err
	}
	_, err = io.Copy(w, body)
	return errors.Join(err, body.Close())
}

// closeIfUnsent keeps a RoundTripper's promise to close the body, whatever happens.
func (b *requestBody) closeIfUnsent() {
	if b.exists() && !b.sent {
		_ = b.request.Body.Close()
	}
}

// An upload is one attempt's body. Once it is closed, which reaches its source only once, no Read does.
type upload struct {
	source io.ReadCloser
	closed atomic.Bool
	// reading holds a value during each Read.
	reading chan struct{}
}

func (u *upload) Read(p []byte) (int, error) {
	u.reading <- struct{}{}
	defer func() { <-u.reading }()
	if u.closed.Load() {
		return 0, http.ErrBodyReadAfterClose
	}
	n, err := u.source.Read(p)
	if u.closed.Load() {
		return 0, http.ErrBodyReadAfterClose // An EOF that Close brought about must not pass for the body's end.
	}
	return n, err
}

func (u *upload) Close() error {
	if u.closed.Swap(true) {
		return nil
	}
	return u.source.Close()
}
