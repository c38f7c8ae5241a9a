package world

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/scenario"
)

// RunHTTP is Run over HTTP/1.1. A read is a GET and a write is a POST, which no server deduplicates. The replicas
// stand behind a round-robin proxy, so a client cannot choose between them.
func (w World) RunHTTP(t rig.TB, stack scenario.HTTPStack) Result {
	if stack.Handler == nil {
		stack.Handler = func(next http.Handler) http.Handler { return next }
	}
	r := w.newRun()
	var (
		replicas []http.Handler
		requests atomic.Uint32
	)
	for i := range w.Replicas {
		replicas = append(replicas, stack.Handler(handler(r.newBackend(i).serveHTTP)))
	}
	base := rig.ServeHTTP(t, http.HandlerFunc(func(out http.ResponseWriter, req *http.Request) {
		replicas[int(requests.Add(1))%len(replicas)].ServeHTTP(out, req)
	}))
	dial := func() sender { return r.senderThrough(stack.Transport(base)) }
	if w.Gateway {
		base = rig.ServeHTTP(t, stack.Handler(handler(r.relay(dial()))))
	}
	return r.offer(dial)
}

func (b *backend) serveHTTP(ctx context.Context, call int) error {
	v := b.arrive(call)
	err := b.handle(ctx, v)
	if v.losesReply && err == nil {
		return errFault
	}
	return err
}

func handler(handle sender) http.Handler {
	return http.HandlerFunc(func(out http.ResponseWriter, req *http.Request) {
		call, err := strconv.Atoi(req.URL.RawQuery)
		if err == nil {
			err = handle(req.Context(), call)
		}
		switch status.Code(err) {
		case codes.OK:
		case codes.ResourceExhausted:
			out.WriteHeader(http.StatusTooManyRequests)
		default:
			out.WriteHeader(http.StatusServiceUnavailable)
		}
	})
}

func (r *run) senderThrough(transport http.RoundTripper) sender {
	method := http.MethodGet
	if r.Work.IsWrite() {
		method = http.MethodPost
	}
	return func(ctx context.Context, call int) error {
		req, err := http.NewRequestWithContext(ctx, method, "http://world.test/?"+strconv.Itoa(call), nil)
		if err != nil {
			return err
		}
		resp, err := transport.RoundTrip(req)
		if err != nil {
			return err
		}
		_, err = io.Copy(io.Discard, resp.Body)
		switch err = errors.Join(err, resp.Body.Close()); resp.StatusCode {
		case http.StatusOK:
			return err
		case http.StatusTooManyRequests:
			return errShed
		default:
			return errFault
		}
	}
}
