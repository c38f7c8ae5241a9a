package interceptor

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/internal/wire/message"
)

// unary is the unary interceptor. It runs the engine's loop, which makes each attempt through a unaryCall.
func (cl *Client) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	to, enclosing := target{cl, cc, method}, attemptFrom(ctx)
	// A Client that is installed twice lets its own attempts through.
	if enclosing.passesAgain(to, opts) {
		return invoker(ctx, method, req, reply, cc, opts...)
	}
	if cl.engine.Observing() {
		if o, err := to.observe(ctx, req, opts); err != nil {
			return runOnFinish(opts, err)
		} else if o != nil {
			return o.unary(req, reply, invoker, opts)
		}
	}
	u := unaryCall{grpcCall: grpcCall{target: to, ctx: ctx, opts: opts}, request: req, reply: newReplyTarget(reply), invoker: invoker}
	var state engine.Driver
	now := time.Now()
	if err := u.begin(&state, enclosing, shape{request: req, canHedge: u.reply.message != nil}, now); err != nil {
		return runOnFinish(opts, err)
	}

	var (
		last *unaryAttempt
		err  error
	)
	if u.hedged = state.Budget().HedgeAfter > 0; !u.hedged {
		last, err = engine.Retry(&state, u, now)
	} else if last, err = engine.Hedge(&state, u, now); err == nil {
		proto.Reset(u.reply.message)
		proto.Merge(u.reply.message, message.Of(last.reply))
	}
	engine.Remember(&state, requestTo{to, u.ctx, req}, err)
	u.end(&state)
	if last != nil {
		last.got.handTo(opts)
	}
	return runOnFinish(opts, err)
}

// A unaryCall is the engine.Transport of a unary call.
type unaryCall struct {
	grpcCall
	request any
	reply   replyTarget
	invoker grpc.UnaryInvoker
	hedged  bool
}

type unaryAttempt struct {
	attempt
	reply any
	opts  []grpc.CallOption
}

// NewAttempt gives the attempt a context that ends at its timeout, and somewhere to put its answer.
func (u unaryCall) NewAttempt(plan engine.Plan) *unaryAttempt {
	a := &unaryAttempt{reply: u.reply.given}
	switch {
	case u.hedged:
		a.reply = message.Unwrap(u.reply.message.ProtoReflect().New().Interface())
	case plan.Previous > 0:
		u.reply.reset()
	}
	ctx, cancel := u.ctx, context.CancelFunc(nil)
	if !plan.ByCallersDeadline {
		ctx, cancel = context.WithDeadline(ctx, plan.Deadline)
	}
	a.opts = append(u.prepare(ctx, cancel, &a.attempt, plan), grpc.Header(&a.got.header), grpc.Trailer(&a.got.trailer))
	return a
}

// Send passes the attempt down the interceptor chain to grpc-go. One that times out comes back with an
// error like any other: policy tells a timeout by the clock.
func (u unaryCall) Send(a *unaryAttempt) engine.Result {
	defer a.Cancel()
	err := u.invoker(&a.attempt, u.method, u.request, a.reply, u.cc, a.opts...)
	return u.result(&a.attempt, ending{err, &a.got, err != nil && a.neverSent()})
}
