package libraries

import (
	"context"
	"errors"
	"net/http"
	"os"
	"time"

	avast3 "github.com/avast/retry-go"
	avast4 "github.com/avast/retry-go/v4"
	avast5 "github.com/avast/retry-go/v5"
	backoff2 "github.com/cenkalti/backoff"
	backoff3 "github.com/cenkalti/backoff/v3"
	backoff4 "github.com/cenkalti/backoff/v4"
	backoff5 "github.com/cenkalti/backoff/v5"
	backoff6 "github.com/cenkalti/backoff/v6"
	backoff7 "github.com/cenkalti/backoff/v7"
	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/retrypolicy"
	"github.com/sethvargo/go-retry"
	pb "google.golang.org/grpc/health/grpc_health_v1"

	"example.com/shop/helpers"
)

var (
	ctx    context.Context
	client pb.HealthClient
)

func ping() error {
	_, err := client.Check(ctx, nil)
	return err
}

func fetch() (*http.Response, error) { return http.Get("http://shop") }

func unlock() error { return os.Remove("lock") }

func cenkalti(b backoff4.BackOff) {
	backoff2.Retry(ping, b)            // want `^library: backoff2.Retry retries a gRPC call with cenkalti/backoff.*policy.Do`
	backoff3.RetryNotify(ping, b, nil) // want `library:`
	backoff4.RetryWithData(fetch, b)   // want `library: .* an HTTP call`
	backoff5.Retry(ctx, fetch)         // want `library:`
	backoff6.Retry(ctx, fetch)         // want `library:`
	backoff7.Retry(ctx, fetch)         // want `library:`
	helpers.WithBackoff(ping)          // want `library: helpers.WithBackoff .* cenkalti/backoff`
	for ping() != nil {                // want `loop:`
		time.Sleep(b.NextBackOff())
	}

	backoff4.Retry(unlock, b)
	helpers.WithBackoff(unlock)
	backoff4.Retry(func() error {
		reply, err := client.Check(ctx, nil)
		if err != nil {
			return backoff4.Permanent(err)
		}
		if reply.Status != pb.HealthCheckResponse_SERVING {
			return errors.New("not yet")
		}
		return nil
	}, b)
}

func avast() {
	avast3.Do(ping)                                // want `library: .* avast/retry-go`
	avast4.Do(ping, avast4.Attempts(3))            // want `library:`
	avast4.DoWithData(fetch)                       // want `library:`
	avast5.New().Do(ping)                          // want `library:`
	avast5.NewWithData[*http.Response]().Do(fetch) // want `library:`

	avast4.Do(unlock)
}

func sethvargo(b retry.Backoff) {
	retry.Do(ctx, b, func(context.Context) error { return retry.RetryableError(ping()) }) // want `library: .* sethvargo/go-retry`
	retry.Fibonacci(ctx, time.Second, func(context.Context) error {                       // want `library:`
		if err := ping(); err != nil {
			return retry.RetryableError(errors.New("ping failed"))
		}
		return nil
	})

	retry.Do(ctx, b, func(context.Context) error {
		if err := ping(); err != nil {
			return err // It is not marked, so the library does not retry it.
		}
		return retry.RetryableError(unlock())
	})
}

type service struct{ executor failsafe.Executor[any] }

func newService() *service { return &service{failsafe.With(retrypolicy.NewWithDefaults[any]())} }

func (s *service) failsafe(elsewhere failsafe.Executor[any]) {
	retries, breaker := retrypolicy.NewWithDefaults[any](), circuitbreaker.NewWithDefaults[any]()
	failsafe.With(retries, breaker).WithContext(ctx).Run(ping) // want `library: .* failsafe-go`
	failsafe.With(breaker).Compose(retries).Run(ping)          // want `library:`
	s.executor.Run(ping)                                       // want `library:`

	failsafe.With(retries).Run(unlock)
	failsafe.With(breaker).Run(ping)
	elsewhere.Run(ping)
}

func avastWithPredicate(s *helpers.Store) {
	ready := func() error { return s.Ready(ctx) }
	warming := func(err error) bool { return errors.Is(err, helpers.ErrWarming) }
	avast4.Do(ready, avast4.RetryIf(warming))
	avast5.New(avast5.RetryIf(warming)).Do(ready)

	avast4.Do(ready, avast4.RetryIf(func(err error) bool { return !warming(err) })) // want `library:`
}
