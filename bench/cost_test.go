package bench

import (
	"context"
	"errors"
	"io"
	"runtime"
	"slices"
	"strconv"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

var request = &testsvc.ChargeRequest{Account: "acct-1042", AmountCents: 1999}

type call func(context.Context) error

// alone returns a call through the interceptors to an invoker that does nothing.
func alone(method string, interceptors ...grpc.UnaryClientInterceptor) call {
	var invoke grpc.UnaryInvoker = func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error { return nil }
	for i := len(interceptors) - 1; i >= 0; i-- {
		outer, next := interceptors[i], invoke
		invoke = func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, opts ...grpc.CallOption) error {
			return outer(ctx, method, req, reply, cc, next, opts...)
		}
	}
	reply := new(testsvc.ChargeResponse)
	return func(ctx context.Context) error { return invoke(ctx, method, request, reply, nil) }
}

// ours has the default logger, as most programs will.
func ours() *interceptor.Client { return must(interceptor.New(web)) }

type variant struct {
	lib  string
	call call
}

// The first variant is benchstat's base.
func interceptorsAlone() []variant {
	return []variant{
		{"middleware", alone(rig.Charge, middleware(web)...)},
		{"idempotent", alone(rig.Get, ours().UnaryClientInterceptor())},
		{"keyed", alone(rig.Charge, ours().UnaryClientInterceptor())},
		{"failsafe", alone(rig.Charge, failsafeWith(web))},
	}
}

func measureAll(b *testing.B, variants []variant, goroutines ...int) {
	for _, n := range goroutines {
		for _, v := range variants {
			b.Run("goroutines="+strconv.Itoa(n)+"/lib="+v.lib, func(b *testing.B) {
				b.ReportAllocs()
				loop := func(next func() bool) {
					for next() {
						if err := v.call(context.Background()); err != nil {
							b.Error(err)
						}
					}
				}
				if n == 1 {
					loop(b.Loop)
					return
				}
				b.SetParallelism(max(n/runtime.GOMAXPROCS(0), 1))
				b.RunParallel(func(pb *testing.PB) { loop(pb.Next) })
			})
		}
	}
}

// BenchmarkAlone includes the least that any interceptor with a timeout can cost: one context.WithTimeout.
func BenchmarkAlone(b *testing.B) {
	measureAll(b, append(interceptorsAlone(), variant{"timeout", alone(rig.Charge, middleware(web)[0])}), 1, 64)
}

// BenchmarkInHandler serves a keyed request that makes one call. Ours has NewServer with a Scope, so
// its Keyed call derives a key.
func BenchmarkInHandler(b *testing.B) {
	serve := must(interceptor.NewServer(interceptor.WithScope(idempotency.OneTenant))).UnaryServerInterceptor()
	info := &grpc.UnaryServerInfo{FullMethod: rig.Charge}
	inbound := metadata.NewIncomingContext(context.Background(), metadata.Pairs(
		":authority", "shop", "content-type", "application/grpc", "user-agent", "grpc-go", "idempotency-key", "order-7"))
	inbound = grpc.NewContextWithServerTransportStream(inbound, new(serverStream))

	variants := interceptorsAlone()
	for i, v := range variants {
		var handler grpc.UnaryHandler = func(ctx context.Context, _ any) (any, error) { return nil, v.call(ctx) }
		variants[i].call = func(context.Context) error { return v.call(inbound) }
		if v.lib == "idempotent" || v.lib == "keyed" {
			variants[i].call = func(context.Context) error {
				_, err := serve(inbound, request, info, handler)
				return err
			}
		}
	}
	measureAll(b, variants, 1)
}

// A serverStream copies a trailer as grpc-go's own stream does. With no stream in the context, setting a
// trailer would build an error, and the benchmark would measure that.
type serverStream struct {
	grpc.ServerTransportStream
	trailer metadata.MD
}

func (s *serverStream) SetTrailer(md metadata.MD) error {
	s.trailer = metadata.Join(md)
	return nil
}

// overBufconn gives each library a connection to one server, which has no interceptor.
func overBufconn(b *testing.B, through func(testsvc.TestServiceClient) call) (variants []variant) {
	server := rig.Serve(b, new(rig.Service))
	for _, c := range []struct {
		lib  string
		opts []grpc.DialOption
	}{
		{"middleware", middlewareDial(web)}, {"idempotent", ours().DialOptions()}, {"keyed", keyed().DialOptions()},
		{"failsafe", []grpc.DialOption{grpc.WithChainUnaryInterceptor(failsafeWith(web))}}, {"grpc-go", builtIn(web, throttling)}, {"bare", nil},
	} {
		variants = append(variants, variant{c.lib, through(server.Client(b, c.opts...))})
	}
	return variants
}

func keyed() *interceptor.Client {
	b := web
	b.Safety = policy.Keyed
	return must(interceptor.New(b))
}

func unaryCall(c testsvc.TestServiceClient) call {
	return func(ctx context.Context) error {
		_, err := c.Get(ctx, &testsvc.GetRequest{Id: "7"})
		return err
	}
}

// streamCall reads a server stream of ten messages, the one shape that middleware retries.
func streamCall(c testsvc.TestServiceClient) call {
	return func(ctx context.Context) error {
		stream, err := c.Watch(ctx, &testsvc.WatchRequest{Until: 10})
		for err == nil {
			_, err = stream.Recv()
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	}
}

func BenchmarkUnary(b *testing.B) { measureAll(b, overBufconn(b, unaryCall), 1, 64) }

func BenchmarkStream(b *testing.B) {
	// failsafe-go has no stream interceptor.
	measureAll(b, slices.DeleteFunc(overBufconn(b, streamCall), func(v variant) bool { return v.lib == "failsafe" }), 1, 64)
}
