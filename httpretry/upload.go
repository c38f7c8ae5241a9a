package httpretry

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
)

// A requestBody hands out the body of a request, once for each attempt. The bodies from GetBody may share one
// file's offset, so an attempt gets its own only once those of the attempt before it can be read no more.
type requestBody struct {
	request *http.Request
	// sent says that the request's own Body has gone to the base transport, and reopened that copyTo has called GetBody.
	sent, reopened bool
	// lent is what the latest attempt has been given, or nil.
	lent *loan
}

func (b *requestBody) exists() bool { return b.request.Body != nil && b.request.Body != http.NoBody }

func (b *requestBody) canRepeat() bool { return !b.exists() || b.request.GetBody != nil }

// open returns the body for an attempt. It must exist.
func (b *requestBody) open(ctx context.Context) (io.ReadCloser, error) {
	if err := b.stop(ctx); err != nil {
		return nil, err
	}
	b.lent = &loan{getBody: b.request.GetBody}
	if b.sent || b.reopened {
		return b.lent.again()
	}
	b.sent = true
	return b.lent.add(b.request.Body), nil
}

// A loan is the bodies that one attempt has been given. It has several if net/http sends the request again, or if the
// base transport reads one to sign it.
type loan struct {
	getBody func() (io.ReadCloser, error)

	mu sync.Mutex
	// uploads leaves out the bodies that are in memory, which share nothing and never block.
	uploads []*upload
}

// again is the attempt's GetBody.
func (l *loan) again() (io.ReadCloser, error) {
	source, err := l.getBody()
	if err != nil {
		return nil, err
	}
	return l.add(source), nil
}

func (l *loan) add(source io.ReadCloser) io.ReadCloser {
	if own := takeFromMemory(source); own != nil {
		return own
	}
	u := &upload{source: source, reading: make(chan struct{}, 1)}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.uploads = append(l.uploads, u)
	return u
}

// close closes the uploads, and returns them. l may be nil.
func (l *loan) close() []*upload {
	if l == nil {
		return nil
	}
	l.mu.Lock()
	uploads := l.uploads
	l.mu.Unlock()
	for _, u := range uploads {
		_ = u.Close()
	}
	return uploads
}

var nopCloserType = reflect.TypeOf(io.NopCloser(new(bytes.Reader)))

// takeFromMemory returns a reader of source's bytes that has an offset of its own, or nil unless source is in memory.
// Such a body must not be wrapped, since net/http writes it together with the headers only if it knows its type.
// source is left at its end, as net/http would leave it.
func takeFromMemory(source io.ReadCloser) io.ReadCloser {
	if source == http.NoBody {
		return source
	}
	if reflect.TypeOf(source) != nopCloserType {
		return nil
	}
	switch r := reflect.ValueOf(source).Field(0).Interface().(type) {
	case *bytes.Buffer:
		return io.NopCloser(bytes.NewReader(r.Next(r.Len())))
	case *bytes.Reader:
		defer r.Seek(0, io.SeekEnd) //nolint:errcheck // this cannot fail
		return io.NopCloser(new(*r))
	case *strings.Reader:
		defer r.Seek(0, io.SeekEnd) //nolint:errcheck // this cannot fail
		return io.NopCloser(new(*r))
	default:
		return nil
	}
}

// stop ends the uploads, since net/http may go on reading one after its response has come.
// If ctx ends before a Read that is under way does, the error is ctx's cause.
func (b *requestBody) stop(ctx context.Context) error {
	for _, u := range b.lent.close() {
		select {
		case u.reading <- struct{}{}:
			<-u.reading
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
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
	if err := b.stop(ctx); err != nil {
		return err
	}
	b.reopened = true
	body, err := b.request.GetBody()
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

// An upload is a body that the base transport reads. Once it is closed, which reaches its source only once, no Read does.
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
