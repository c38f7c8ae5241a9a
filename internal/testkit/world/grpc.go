package world

import (
	"context"
	"errors"
	"io"
	"strconv"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/scenario"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// Run offers the world's calls to a gRPC library. The stack chooses the balancer, and should build on [Balancer].
func (w World) Run(t rig.TB, stack scenario.Stack) Result {
	r, store := w.newRun(), retrytest.NewDurableStore()
	var cluster rig.Cluster
	for i := range w.Replicas {
		b := r.newBackend(i)
		opts := append(stack.Server(), grpc.UnaryInterceptor(b.aroundWrites))
		if w.Work == DeduplicatedWrites {
			once, err := idempotency.UnaryServerInterceptor(store, idempotency.OneTenant)
			require.NoError(t, err)
			opts = append(opts, grpc.ChainUnaryInterceptor(once))
		}
		cluster = append(cluster, rig.Serve(t, service(b.serveGRPC), opts...))
	}
	dial := func() sender {
		conn, _ := cluster.Dial(t, stack.Dial()...)
		conn.Connect()
		synctest.Wait()
		return r.senderOn(testsvc.NewTestServiceClient(conn))
	}
	if w.Gateway {
		cluster = rig.Cluster{rig.Serve(t, service(r.relay(dial())), stack.Server()...)}
	}
	return r.offer(dial)
}

type visitKey struct{}

// aroundWrites stands outside the deduplicator, so that it also counts the attempts which that answers.
func (b *backend) aroundWrites(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	write, ok := req.(*testsvc.ChargeRequest)
	if !ok {
		return next(ctx, req)
	}
	v := b.arrive(int(write.GetAmountCents()))
	reply, err := next(context.WithValue(ctx, visitKey{}, v), req)
	if v.losesReply && err == nil {
		return nil, errFault
	}
	return reply, err
}

func (b *backend) serveGRPC(ctx context.Context, call int) error {
	v, counted := ctx.Value(visitKey{}).(visit)
	if !counted {
		v = b.arrive(call)
	}
	return b.handle(ctx, v)
}

const streamMessages = 2

// service serves each kind of work with handle.
func service(handle sender) *rig.Service {
	return &rig.Service{
		OnGet: func(ctx context.Context, req *testsvc.GetRequest) (*testsvc.GetResponse, error) {
			call, err := strconv.Atoi(req.GetId())
			if err != nil {
				return nil, err
			}
			return new(testsvc.GetResponse), handle(ctx, call)
		},
		OnCharge: func(ctx context.Context, req *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
			return new(testsvc.ChargeResponse), handle(ctx, int(req.GetAmountCents()))
		},
		OnWatch: func(req *testsvc.WatchRequest, stream testsvc.TestService_WatchServer) error {
			err := handle(stream.Context(), int(req.GetAfter()))
			for n := 0; n < streamMessages && err == nil; n++ {
				err = stream.Send(new(testsvc.WatchResponse))
			}
			return err
		},
	}
}

func (r *run) senderOn(client testsvc.TestServiceClient) sender {
	return func(ctx context.Context, call int) (err error) {
		switch r.Work {
		case Reads:
			_, err = client.Get(ctx, &testsvc.GetRequest{Id: strconv.Itoa(call)})
		case Streams:
			var stream testsvc.TestService_WatchClient
			for stream, err = client.Watch(ctx, &testsvc.WatchRequest{After: int64(call)}); err == nil; {
				_, err = stream.Recv()
			}
			if errors.Is(err, io.EOF) {
				return nil
			}
		default:
			_, err = client.Charge(ctx, &testsvc.ChargeRequest{AmountCents: int64(call)})
		}
		return err
	}
}
