package idempotency

import (
	"context"
	"strings"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/wire"
)

var errHeaderSent = status.Error(codes.Internal, "the headers have been sent already")

// A recorder is the handler's grpc.ServerTransportStream. grpc-go's own refuses metadata once the
// caller has gone, which is just when a duplicate will come for it.
type recorder struct {
	caller context.Context
	method string

	mu              sync.Mutex
	header, trailer metadata.MD
	headerSent      bool
}

func (r *recorder) Method() string { return r.method }

// Context is the request's own, as it is for grpc-go's stream. A client's interceptor reads it.
func (r *recorder) Context() context.Context { return r.caller }

func (r *recorder) SetHeader(md metadata.MD) error { return r.addHeader(md, false) }

func (r *recorder) SendHeader(md metadata.MD) error { return r.addHeader(md, true) }

func (r *recorder) addHeader(md metadata.MD, send bool) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.headerSent {
		return errHeaderSent
	}
	r.header, r.headerSent = joinOwn(r.header, md), send
	if send {
		_ = grpc.SendHeader(r.caller, r.header.Copy()) // a caller that has gone must not fail the handler
	}
	return nil
}

func (r *recorder) SetTrailer(md metadata.MD) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.trailer = joinOwn(r.trailer, md)
	return nil
}

// joinOwn leaves out what a handler that relays another server's metadata must not pass on.
// It makes a new map, so that an answer taken earlier does not change.
func joinOwn(have, md metadata.MD) metadata.MD {
	joined := metadata.Join(have)
	for name, values := range md {
		switch strings.ToLower(name) {
		case wire.Ack, wire.Local, wire.Replayed, wire.Rerun, "content-type", "grpc-status-details-bin":
		default:
			joined.Append(name, values...)
		}
	}
	return joined
}

func (r *recorder) answer(reply any, err error) answer {
	r.mu.Lock()
	defer r.mu.Unlock()
	return answer{reply: reply, err: err, header: r.header, trailer: r.trailer}
}

// send gives the caller what it does not have yet of a.
func (r *recorder) send(a answer) (any, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.headerSent {
		a.header = nil
	}
	return a.send(r.caller)
}
