// Package bench measures retrybudget beside its peers. `make bench` runs it, and docs/benchmarks.md has
// the results. It is a module of its own so that the peers are no dependency of the library.
package bench

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/adaptivethrottler"
	"github.com/failsafe-go/failsafe-go/budget"
	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/failsafegrpc"
	failsafetimeout "github.com/failsafe-go/failsafe-go/timeout"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/timeout"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/testkit/scenario"
	"github.com/retrybudget/retrybudget/policy"
)

// web is what every library is set up to match, as far as it can, unless an experiment says otherwise.
var web = policy.WebRequest()

const jitter = 0.3

type contender struct {
	name string
	scenario.Stack
}

// contendersFor returns each library set up to match b. The first two are ours, without and with a MaxPause.
func contendersFor(b policy.Budget) []contender {
	plain, pausing := b, b
	plain.MaxPause, pausing.MaxPause = 0, cmp.Or(b.MaxPause, 300*time.Millisecond)
	return []contender{
		own("retrybudget", plain),
		own("retrybudget, MaxPause", pausing),
		peer("grpc-go", func() []grpc.DialOption { return builtIn(b, "") }),
		peer("grpc-go, throttled", func() []grpc.DialOption { return builtIn(b, throttling) }),
		peer("go-grpc-middleware", func() []grpc.DialOption { return middlewareDial(b) }),
		unaryPeer("failsafe-go", func() grpc.UnaryClientInterceptor { return failsafeWith(b) }),
		unaryPeer("failsafe-go, breaker", func() grpc.UnaryClientInterceptor { return failsafeWith(b, breaker()) }),
		unaryPeer("failsafe-go, throttler", func() grpc.UnaryClientInterceptor {
			return failsafeWith(b, adaptivethrottler.NewWithDefaults[any]())
		}),
		unaryPeer("no retries", func() grpc.UnaryClientInterceptor { return timeout.UnaryClientInterceptor(b.AttemptTimeout) }),
	}
}

// quiet keeps the warnings of a simulated outage from burying the tables.
var quiet = slog.New(slog.DiscardHandler)

func own(name string, b policy.Budget, opts ...grpc.DialOption) contender {
	return contender{name, scenario.Stack{
		Dial: func() []grpc.DialOption {
			return must(interceptor.New(b, interceptor.WithLogger(quiet))).DialOptions(opts...)
		},
		Server: func() []grpc.ServerOption {
			return must(interceptor.NewServer(interceptor.WithServerLogger(quiet))).ServerOptions()
		},
	}}
}

func unaryPeer(name string, build func() grpc.UnaryClientInterceptor) contender {
	return peer(name, func() []grpc.DialOption { return []grpc.DialOption{grpc.WithChainUnaryInterceptor(build())} })
}

func names(contenders []contender) (all []string) {
	for _, c := range contenders {
		all = append(all, c.name)
	}
	return all
}

func peer(name string, dial func() []grpc.DialOption) contender {
	return contender{name, scenario.Stack{Dial: dial, Server: func() []grpc.ServerOption { return nil }}}
}

const throttling = `"retryThrottling": {"maxTokens": 10, "tokenRatio": 0.1},`

// builtIn has no attempt timeout, since grpc-go has no such setting, and its jitter is a fixed 20%.
// more is any other fields of the service config, each with its comma.
func builtIn(b policy.Budget, more string) []grpc.DialOption {
	return []grpc.DialOption{grpc.WithDefaultServiceConfig(fmt.Sprintf(`{%s "methodConfig": [{"name": [{}], "timeout": "%gs",
		"retryPolicy": {"maxAttempts": %d, "initialBackoff": "%gs", "maxBackoff": "%gs", "backoffMultiplier": 2,
			"retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED"]}}]}`,
		more, b.Total.Seconds(), b.MaxAttempts, b.BaseDelay.Seconds(), b.MaxDelay.Seconds()))}
}

func middlewareOptions(b policy.Budget) []retry.CallOption {
	return []retry.CallOption{
		retry.WithMax(uint(b.MaxAttempts)),
		retry.WithPerRetryTimeout(b.AttemptTimeout),
		retry.WithBackoff(retry.BackoffExponentialWithJitterBounded(b.BaseDelay, jitter, b.MaxDelay)),
		retry.WithCodes(codes.Unavailable, codes.ResourceExhausted, codes.DeadlineExceeded),
	}
}

func middleware(b policy.Budget) []grpc.UnaryClientInterceptor {
	return []grpc.UnaryClientInterceptor{timeout.UnaryClientInterceptor(b.Total), retry.UnaryClientInterceptor(middlewareOptions(b)...)}
}

func middlewareDial(b policy.Budget) []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(middleware(b)...),
		grpc.WithChainStreamInterceptor(retry.StreamClientInterceptor(middlewareOptions(b)...)),
	}
}

// failsafeWith has failsafe-go's default budget: retries may be 20% of the calls in flight, and at least 3.
// guards go between the retries and the attempt's timeout, so that they see each attempt.
func failsafeWith(b policy.Budget, guards ...failsafe.Policy[any]) grpc.UnaryClientInterceptor {
	retries := failsafegrpc.NewRetryPolicyBuilder[any]().
		HandleErrors(failsafetimeout.ErrExceeded).
		WithMaxAttempts(b.MaxAttempts).
		WithBackoff(b.BaseDelay, b.MaxDelay).
		WithJitterFactor(jitter).
		WithBudget(budget.New()).
		ReturnLastFailure().
		Build()
	return failsafegrpc.NewUnaryClientInterceptor(slices.Concat(
		[]failsafe.Policy[any]{failsafetimeout.New[any](b.Total), retries},
		guards,
		[]failsafe.Policy[any]{failsafetimeout.New[any](b.AttemptTimeout)},
	)...)
}

// breaker opens after five failures in a row, for a second. By default one failure would open it for a minute.
func breaker() failsafe.Policy[any] {
	return circuitbreaker.NewBuilder[any]().WithFailureThreshold(5).WithSuccessThreshold(1).WithDelay(time.Second).Build()
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
