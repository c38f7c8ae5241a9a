package bench

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/timeout"
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/failover"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/scenario"
	"github.com/retrybudget/retrybudget/internal/testkit/world"
	"github.com/retrybudget/retrybudget/policy"
)

// This file sets each library up for the worlds.

// A library is one way to retry, or not to.
type library struct {
	name string
	ours bool
	// run gives ours the observer, so that a replay can tell what it decided.
	run func(*testing.T, world.World, policy.Observer) world.Result
}

const (
	roundRobin   = `"loadBalancingConfig": [{"` + world.Balancer + `": {}}]`
	withFailover = `"loadBalancingConfig": [{"` + failover.Name + `": {"childPolicy": [{"` + world.Balancer + `": {}}]}}]`
	// retriedReads is for the peers, which cannot tell when a write is safe to send again.
	retriedReads = `"methodConfig": [{"name": [{"service": "retrybudget.testsvc.v1.TestService", "method": "Get"},
		{"service": "retrybudget.testsvc.v1.TestService", "method": "Watch"}],
		"retryPolicy": {"maxAttempts": 3, "initialBackoff": "0.1s", "maxBackoff": "1s", "backoffMultiplier": 2,
			"retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"]}}]`
)

func serviceConfig(fields string) grpc.DialOption {
	return grpc.WithDefaultServiceConfig(fmt.Sprintf("{%s}", fields))
}

var (
	noRetries     = stock("no retries", serviceConfig(roundRobin))
	grpcGo        = stock("grpc-go", serviceConfig(retriedReads+","+roundRobin))
	grpcThrottled = stock("grpc-go, throttled", serviceConfig(throttling+retriedReads+","+roundRobin))
	grpcMiddle    = stock("go-grpc-middleware", append(middlewareOnReads(), serviceConfig(roundRobin))...)

	plainHTTP = library{"net/http", false, func(t *testing.T, w world.World, _ policy.Observer) world.Result {
		return w.RunHTTP(t, scenario.HTTPStack{Transport: func(base http.RoundTripper) http.RoundTripper { return base }})
	}}
)

func stock(name string, opts ...grpc.DialOption) library {
	return library{name, false, func(t *testing.T, w world.World, _ policy.Observer) world.Result {
		return w.Run(t, peer(name, func() []grpc.DialOption { return opts }).Stack)
	}}
}

// onlyTimeout is a client that does not retry, and ends each unary call when a budget would end its first attempt.
func onlyTimeout(limit time.Duration) library {
	return stock(fmt.Sprintf("no retries, %v timeout", limit), serviceConfig(roundRobin), grpc.WithChainUnaryInterceptor(timeout.UnaryClientInterceptor(limit)))
}

// middlewareOnReads has no attempt timeout, as grpc-go has none.
func middlewareOnReads() []grpc.DialOption {
	opts := append(middlewareOptions(web), retry.WithPerRetryTimeout(0))
	return []grpc.DialOption{onReads(retry.UnaryClientInterceptor(opts...)), grpc.WithChainStreamInterceptor(retry.StreamClientInterceptor(opts...))}
}

func onReads(retrying grpc.UnaryClientInterceptor) grpc.DialOption {
	return grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		if method != rig.Get {
			return invoke(ctx, method, req, reply, cc, opts...)
		}
		return retrying(ctx, method, req, reply, cc, invoke, opts...)
	})
}

// oursOverGRPC has failover and NewServer, and takes each write for Confirmed, as the README does.
func oursOverGRPC(name string, b policy.Budget) library {
	b.DefaultSafety = policy.Confirmed
	return library{name, true, func(t *testing.T, w world.World, o policy.Observer) world.Result {
		stack := own(name, b).Stack
		stack.Dial = func() []grpc.DialOption {
			return must(interceptor.New(b, interceptor.WithLogger(quiet), interceptor.WithObserver(o))).DialOptions(serviceConfig(withFailover))
		}
		return w.Run(t, stack)
	}}
}

// oursByDo runs each unary read in a Do, on a connection that has no interceptor of ours.
func oursByDo(name string, b policy.Budget) library {
	return library{name, true, func(t *testing.T, w world.World, o policy.Observer) world.Result {
		return w.Run(t, peer(name, func() []grpc.DialOption {
			retrier := must(policy.NewRetrier(b, policy.WithLogger(quiet), policy.WithObserver(o)))
			do := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				return retrier.Do(ctx, func(ctx context.Context) error { return invoke(ctx, method, req, reply, cc, slices.Clip(opts)...) })
			}
			return []grpc.DialOption{serviceConfig(roundRobin), onReads(do)}
		}).Stack)
	}}
}

func oursOverHTTP(name string, b policy.Budget) library {
	return library{name, true, func(t *testing.T, w world.World, o policy.Observer) world.Result {
		return w.RunHTTP(t, scenario.HTTPStack{
			Transport: func(base http.RoundTripper) http.RoundTripper {
				return must(httpretry.NewTransport(b, base, httpretry.WithLogger(quiet), httpretry.WithObserver(o)))
			},
			Handler: func(next http.Handler) http.Handler {
				return must(httpretry.NewHandler(next, httpretry.WithHandlerLogger(quiet)))
			},
		})
	}}
}
