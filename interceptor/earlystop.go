package interceptor

import (
	"context"
	"strings"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/internal/wire"
)

// This file carries an early stop, which package layer explains. gRPC sends headers only once, so any that the
// handler sets afterwards travel in the trailers, and our client puts them back.

// prepareEarlyStop is a layer.EarlyStop's Prepare.
func prepareEarlyStop(request context.Context) (context.Context, func()) {
	s := &guardedHeaders{ServerTransportStream: grpc.ServerTransportStreamFromContext(request)}
	if s.ServerTransportStream == nil {
		return request, func() {} // The interceptor has been called by hand, with no gRPC server around it.
	}
	return grpc.NewContextWithServerTransportStream(request, s), s.sendStop
}

// guardedHeaders stands in for a stream whose headers an early stop may use up. grpc-go's own would then return an
// error, which the handler would not have got without us.
type guardedHeaders struct {
	grpc.ServerTransportStream
	mu      sync.Mutex
	stopped bool
}

// sendStop fails if the handler has sent its headers already.
func (s *guardedHeaders) sendStop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = s.ServerTransportStream.SendHeader(metadata.Pairs(wire.PushbackMs, wire.DoNotRetry, wire.EarlyStop, wire.Yes)) == nil
}

func (s *guardedHeaders) SetHeader(md metadata.MD) error {
	return s.deliver(md, s.ServerTransportStream.SetHeader)
}

func (s *guardedHeaders) SendHeader(md metadata.MD) error {
	return s.deliver(md, s.ServerTransportStream.SendHeader)
}

func (s *guardedHeaders) deliver(md metadata.MD, asHeader func(metadata.MD) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.stopped {
		return asHeader(md)
	}
	renamed := make(metadata.MD, len(md))
	for name, values := range md {
		// grpc-go would have left these out, and a colon within a name breaks the whole answer.
		if !strings.HasPrefix(name, ":") && name != "content-type" {
			renamed[wire.LateHeader+name] = values
		}
	}
	return s.SetTrailer(renamed)
}

// hasLateHeaders reports whether the trailers hold any.
func (a *received) hasLateHeaders() bool {
	for name := range a.trailer {
		if strings.HasPrefix(name, wire.LateHeader) {
			return true
		}
	}
	return false
}

// undoEarlyStop gives an attempt that did get its answer the metadata that it would have had with no early stop.
// The answer itself says whether a stop still holds.
func (a *received) undoEarlyStop(succeeded bool) {
	if len(a.header[wire.EarlyStop]) == 0 || !succeeded && len(a.trailer) == 0 {
		return
	}
	delete(a.header, wire.EarlyStop)
	if pushback := a.header[wire.PushbackMs]; len(pushback) > 1 {
		a.header[wire.PushbackMs] = pushback[:len(pushback)-1] // The others are the handler's own.
	} else {
		delete(a.header, wire.PushbackMs)
	}
	for late, values := range a.trailer {
		if name, ok := strings.CutPrefix(late, wire.LateHeader); ok {
			a.header.Append(name, values...)
			delete(a.trailer, late)
		}
	}
}
