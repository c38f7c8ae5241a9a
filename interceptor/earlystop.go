package interceptor

import (
	"context"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/internal/wire"
)

// This file carries an early stop, which package layer explains. gRPC sends headers only once, so any that the
// handler sets afterwards travel in the trailers, and our client puts them back.

// sendEarlyStop is a layer.EarlyStop's Send.
func sendEarlyStop(request context.Context) context.Context {
	if grpc.SendHeader(request, metadata.Pairs(wire.PushbackMs, wire.DoNotRetry, wire.EarlyStop, wire.Yes)) != nil {
		return nil
	}
	return grpc.NewContextWithServerTransportStream(request, lateHeaders{grpc.ServerTransportStreamFromContext(request)})
}

// lateHeaders stands in for a stream whose headers an early stop has used up. grpc-go's own would return an error,
// which the handler would not have got without us.
type lateHeaders struct{ grpc.ServerTransportStream }

func (s lateHeaders) SendHeader(md metadata.MD) error { return s.SetHeader(md) }

func (s lateHeaders) SetHeader(md metadata.MD) error {
	renamed := make(metadata.MD, len(md))
	for name, values := range md {
		// grpc-go would have left out pseudo-headers, and a colon within a name breaks the whole answer.
		if !strings.HasPrefix(name, ":") {
			renamed[wire.LateHeader+name] = values
		}
	}
	return s.SetTrailer(renamed)
}

// undoEarlyStop gives an attempt that did get its answer the metadata that it would have had with no early stop.
// The answer itself says whether a stop still holds.
func (a *answer) undoEarlyStop(succeeded bool) {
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
