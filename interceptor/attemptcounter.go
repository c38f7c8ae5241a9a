package interceptor

import (
	"context"
	"sync/atomic"

	"google.golang.org/grpc/stats"

	"github.com/retrybudget/retrybudget/internal/engine"
)

// An attemptCounter is a stats.Handler for a connection that was dialled while its policy observed. Such a connection
// keeps grpc-go's own retry, whose attempts no interceptor can see.
type attemptCounter struct{ client *Client }

// A countedAttempt is one of grpc-go's attempts for a call of ours. It has either observed or enforced.
type countedAttempt struct {
	observed *observedCall
	enforced *attempt
	// opened is set once its headers have gone out.
	opened atomic.Bool
}

// TagRPC uses the attemptCounter itself as the context's key, since a connection may have one for each of several Clients.
func (c attemptCounter) TagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	ours := func(t target) bool { return t.client == c.client && t.method == info.FullMethodName }
	var counted *countedAttempt
	if a := attemptFrom(ctx); a != nil && ours(a.target) {
		counted = &countedAttempt{enforced: a}
	} else if o := observedFrom(ctx); o != nil && ours(o.target) {
		counted = &countedAttempt{observed: o}
	}
	return context.WithValue(ctx, c, counted)
}

func (c attemptCounter) HandleRPC(ctx context.Context, event stats.RPCStats) {
	counted, _ := ctx.Value(c).(*countedAttempt)
	if counted == nil {
		return
	}
	switch event := event.(type) {
	case *stats.Begin:
		if counted.observed != nil {
			counted.observed.attemptBegan(event.IsTransparentRetryAttempt)
		} else if !event.IsTransparentRetryAttempt {
			counted.enforced.countAttemptOfGRPC()
		}
	case *stats.OutHeader:
		counted.opened.Store(true)
	case *stats.End:
		if counted.observed != nil {
			r := engine.Result{Trailer: event.Trailer}
			r.Err, r.NeverSent = event.Error, !counted.opened.Load()
			counted.observed.attemptEnded(r)
		}
	}
}

func (attemptCounter) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (attemptCounter) HandleConn(context.Context, stats.ConnStats)                       {}

// countAttemptOfGRPC is called as each of grpc-go's attempts begins. Each send of ours, or of an inner interceptor,
// explains one of them.
func (a *attempt) countAttemptOfGRPC() {
	if a.attemptsOfGRPC.Add(1) > a.finishes.Load()+1 {
		a.report(a, engine.LayerGRPC, "the connection was dialled while the policy observed, so it is still on. Its attempts count against the budget; restart to turn it off")
	}
}
