package interceptor

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/engine/unserved"
	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/policy"
)

// An observedCall is a call that is passed on unchanged, because its policy has Observe. It adds only call options
// that read, and follows the attempts that other layers make beneath it.
type observedCall struct {
	context.Context
	target
	preview *engine.Preview
	options callOptions
	isUnary bool
	// got is written by grpc-go as each send finishes.
	got received

	mu sync.Mutex
	// failure is how the latest attempt beneath ended, and failed is when. Its Err is nil unless that attempt failed.
	failure engine.Result
	failed  time.Time
	// finishes counts the sends that grpc-go has finished. finished says that the latest failure was the end of one, so
	// that whoever retries it is an interceptor and not grpc-go itself.
	finishes int
	finished bool
	// seesAttempts is set once an attemptCounter has reported.
	seesAttempts bool
}

type observedKey struct{}

func observedFrom(ctx context.Context) *observedCall {
	o, _ := ctx.Value(observedKey{}).(*observedCall)
	return o
}

func (o *observedCall) Value(key any) any {
	if key == (observedKey{}) {
		return o
	}
	return o.Context.Value(key)
}

// observe returns nil and no error if the call is to be enforced after all. request is nil for a stream.
func (t target) observe(ctx context.Context, request any, opts []grpc.CallOption) (*observedCall, error) {
	o := &observedCall{Context: ctx, target: t, isUnary: request != nil, got: nothingReceived()}
	req := engine.Request{Request: policy.Request{Method: t.method}, Stream: request == nil, Unserved: unserved.Find(ctx)}
	_ = o.options.read(opts, &req) // A bad option would fail the call only if the policy were enforced.
	req.HeaderKeys, req.InboundKeys = metadata.ValueFromOutgoingContext(ctx, wire.Key), metadata.ValueFromIncomingContext(ctx, wire.Key)

	attempt := 0
	if req.ByMiddleware = (&grpcCall{target: t, ctx: ctx}).underMiddleware(); req.ByMiddleware {
		_, values := middlewareSignal(ctx)
		n, _ := strconv.ParseUint(values[len(values)-1], 10, 8)
		attempt = int(n)
	}
	var err error
	if o.preview, err = engine.BeginPreview(ctx, &t.client.engine, requestTo{t, ctx, request}, req, attempt); o.preview == nil {
		return nil, err
	}
	if key, add := o.preview.Key(); add {
		md, _ := metadata.FromOutgoingContext(ctx)
		md = metadata.Join(md)
		md.Set(wire.Key, key)
		o.Context = metadata.NewOutgoingContext(ctx, md)
	}
	o.options.deliveries.callBegan()
	return o, nil
}

func (o *observedCall) unary(req, reply any, invoker grpc.UnaryInvoker, opts []grpc.CallOption) error {
	opts = append(slices.Clip(opts), grpc.Peer(&o.got.peer), grpc.Header(&o.got.header), grpc.Trailer(&o.got.trailer), grpc.OnFinish(o.onFinish))
	err := invoker(o, o.method, req, reply, o.cc, opts...)
	r := engine.Result{Failure: policy.Failure{Err: err}, Header: o.got.header, Trailer: o.got.trailer}
	if o.got.opened() {
		r.Peer = o.got.peer.Addr
	}
	o.end(r, o.got.opened())
	return err
}

func (o *observedCall) end(r engine.Result, opened bool) {
	o.mu.Lock()
	r.NeverSent = r.Err != nil && !opened && o.finishes > 0
	o.mu.Unlock()
	key, _ := o.preview.Key()
	o.options.deliveries.callEnded(key, o.preview.End(r))
}

// onFinish hears of the end of each send. On a connection with no attemptCounter, a second one is the only sign that an
// interceptor has retried.
func (o *observedCall) onFinish(err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.seesAttempts {
		o.noteRetry(o.failed)
		o.failure, o.failed = engine.Result{}, time.Now()
		if o.isUnary {
			o.failure.NeverSent, o.failure.Trailer = !o.got.opened(), o.got.trailer
		}
	}
	o.failure.Err = err
	o.finishes++
	o.finished = true
}

var errUnseen = status.Error(codes.Unavailable, "the attempt failed, with a status that grpc-go did not report")

// attemptBegan and attemptEnded are for the attemptCounter.
func (o *observedCall) attemptBegan(transparent bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !transparent {
		o.noteRetry(time.Now())
	}
	o.seesAttempts, o.failure, o.finished = true, engine.Result{}, false
}

func (o *observedCall) attemptEnded(r engine.Result) {
	o.mu.Lock()
	defer o.mu.Unlock()
	// grpc-go reports no error if the server ended the attempt while its request was still being sent. If the attempt
	// really succeeded, onFinish will say so before any other begins.
	r.Err = cmp.Or(r.Err, errUnseen)
	o.failure, o.failed = r, time.Now()
}

// noteRetry is told when an attempt began, and does nothing unless that followed a failure. It needs mu.
func (o *observedCall) noteRetry(began time.Time) {
	if o.failure.Err == nil {
		return
	}
	o.preview.Retried(o.failure, o.failed, began)
	switch {
	case !o.finished:
		o.report(o, engine.LayerGRPC, "it stays on until the connection is dialled while the policy is enforced; move its retryPolicy to the budget")
	case status.Code(o.failure.Err) != codes.Unauthenticated: // That is taken for the refreshing of a credential.
		o.report(o, engine.LayerInner, "enforcing the policy will block its re-sends after a retryable failure; remove it then")
	}
}
