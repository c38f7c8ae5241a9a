package interceptor

import (
	"context"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/internal/run/keys"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/message"
)

// An exchange is a gRPC request and its answer, as an engine.Exchange. It ignores the errors from setting
// metadata, which mean only that the caller has gone or has had its headers.
type exchange struct {
	ctx    context.Context
	method string
	// request is nil for a stream.
	request any
	// fingerprint is the user's, or nil.
	fingerprint keys.Fingerprinter
}

func (e exchange) Method() string              { return e.method }
func (e exchange) Stream() bool                { return e.request == nil }
func (e exchange) Header(name string) []string { return metadata.ValueFromIncomingContext(e.ctx, name) }

func (e exchange) RetrySignals() (retry, byEnvoy bool) {
	if !mayHaveRetrySignals(e.ctx) {
		return false, false
	}
	return wire.ReadRetrySignals(e.Header)
}

func (e exchange) Fingerprint() ([]byte, error) {
	m := message.Of(e.request)
	if m == nil || e.fingerprint == nil {
		return keys.Fingerprint(e.request), nil
	}
	sum, err := e.fingerprint.Sum(e.ctx, m)
	return sum[:], err
}

func (e exchange) SetTrailer(name, value string) {
	_ = grpc.SetTrailer(e.ctx, metadata.Pairs(name, value))
}

func (e exchange) HandlerPushback(now time.Time) wire.Pushback {
	return wire.FromMetadata(e.trailerSoFar(), now)
}

// SendPushback puts p in the trailers. It avoids headers, which keep stock clients from retrying at all.
//
// A pushback value that the handler set cannot be taken back. It stands, unless it allows a retry that p
// forbids. Then a second value makes our client stop. grpc-js reads only the first, so in that case we do
// send headers.
func (e exchange) SendPushback(p wire.Pushback) {
	trailer := e.trailerSoFar()
	values := trailer[wire.PushbackMs]
	if (p.Stop || p.Spent > 0) && len(values) > 0 && values[0] != wire.DoNotRetry {
		_ = grpc.SendHeader(e.ctx, nil)
	}
	switch byHandler := wire.FromPushbackMs(values, trailer[wire.Spent]); {
	case byHandler.Stop && !wire.IsStallRefusal(trailer):
	case p.Stop:
		e.SetTrailer(wire.PushbackMs, wire.DoNotRetry)
		if len(trailer[wire.Spent]) == 1 {
			e.SetTrailer(wire.Spent, "0") // A client ignores a count that is repeated, which leaves a plain stop.
		}
	case byHandler.Spent > 0:
	case p.Spent > 0:
		e.SetTrailer(wire.PushbackMs, wire.DoNotRetry)
		e.SetTrailer(wire.Spent, strconv.Itoa(p.Spent))
	case p.Hinted && len(values) == 0:
		e.SetTrailer(wire.PushbackMs, wire.FormatHint(p.Hint))
	}
}

// trailerSoFar asks grpc-go's own stream, since wrapping it would break grpc.SetSendCompressor.
func (e exchange) trailerSoFar() metadata.MD {
	if stream, ok := grpc.ServerTransportStreamFromContext(e.ctx).(interface{ Trailer() metadata.MD }); ok {
		return stream.Trailer()
	}
	return nil
}
