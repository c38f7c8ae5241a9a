// Soak makes mixed calls over loopback TCP while replicas fail and restart, callers cancel and the policy is
// reloaded. It exits with 1 if a call was lost, an effect was repeated, goroutines or heap were left behind, or the
// run was too short to exercise failover, pausing and Keep.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/failover"
	"github.com/retrybudget/retrybudget/internal/clock"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

const (
	callers      = 32
	troubleEvery = time.Second
	reloadEvery  = 20 * time.Millisecond
	arrivalEvery = 100 * time.Millisecond
	// The slack covers what a connection keeps and the runtime's own workers.
	goroutineSlack, heapSlack = 5, 1 << 20
)

func main() {
	calls := flag.Int("calls", 1_000_000, "how many calls to make")
	limit := flag.Duration("limit", 10*time.Minute, "stop after this long, however many calls are left")
	flag.Parse()
	if *calls < 1 || *limit <= 0 {
		log.Fatal("-calls and -limit must be positive")
	}
	slog.SetDefault(slog.New(slog.DiscardHandler))
	ok, err := soak(*calls, *limit)
	if err != nil {
		fmt.Println(err)
	}
	if !ok {
		os.Exit(1)
	}
}

func soak(calls int, limit time.Duration) (ok bool, err error) {
	service := &service{effects: make([]atomic.Int32, calls)}
	if err := service.startEmpty(); err != nil {
		return false, err
	}
	defer service.stop()

	var seen events
	retrier, err := policy.NewRetrier(budget(0), policy.WithObserver(seen.observer()))
	if err != nil {
		return false, err
	}
	retry, err := interceptor.New(retrier)
	if err != nil {
		return false, err
	}
	conn, err := grpc.NewClient("soak:///", retry.DialOptions(
		failover.DialOption(), grpc.WithResolvers(service.resolver("soak")),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
			MinConnectTimeout: 5 * time.Second,
		}))...)
	if err != nil {
		return false, err
	}
	defer conn.Close() //nolint:errcheck // the program is ending
	traffic := &traffic{client: testsvc.NewTestServiceClient(conn), retrier: retrier, effects: service.effects}

	before, err := traffic.settle()
	if err != nil {
		return false, err
	}
	began := time.Now()
	trouble, calm := context.WithTimeout(context.Background(), limit)
	defer calm()
	var (
		wg                    sync.WaitGroup
		troubles, reloads     int
		troubleErr, reloadErr error
	)
	wg.Go(func() {
		troubles, troubleErr = every(trouble, troubleEvery, service.trouble)
	})
	wg.Go(func() {
		reloads, reloadErr = every(trouble, reloadEvery, func(n int) error { return retry.Update(budget(n)) })
	})
	// Only calls that begin during an outage can show it, and the callers are all held by the calls that they began
	// before it. So a few reads also arrive on a schedule.
	wg.Go(func() {
		_, _ = every(trouble, arrivalEvery, func(int) error {
			wg.Go(func() {
				if _, err := traffic.client.Get(trouble, new(testsvc.GetRequest)); err != nil && trouble.Err() == nil {
					traffic.lost.Add(1)
				}
			})
			return nil
		})
	})
	made := traffic.run(trouble, calls)
	took := time.Since(began)
	calm()
	wg.Wait()

	// The records are meant to stay, so the heap is measured beside an empty store.
	service.stop()
	if err := errors.Join(troubleErr, reloadErr, service.startEmpty()); err != nil {
		return false, err
	}
	after, err := traffic.settle()
	if err != nil {
		return false, err
	}
	duplicates := service.duplicates()
	fmt.Printf("calls              %d in %v, with %d retries, %d troubles and %d reloads\n", made, took.Round(time.Second), seen.retries.Load(), troubles, reloads)
	fmt.Printf("exercised          %d replicas set aside, %d outages, %d reruns of Keep\n", seen.setAside.Load(), seen.outages.Load(), traffic.reruns.Load())
	fmt.Printf("cancelled          %d\n", traffic.cancelled.Load())
	fmt.Printf("broke after commit %d (streams that had delivered, and cannot resume)\n", traffic.committed.Load())
	fmt.Printf("lost calls         %d\n", traffic.lost.Load())
	fmt.Printf("duplicate effects  %d\n", duplicates)
	fmt.Printf("goroutines         %d at the start, %d at the end\n", before.goroutines, after.goroutines)
	fmt.Printf("heap               %d KiB at the start, %d KiB at the end\n", before.heap>>10, after.heap>>10)
	return traffic.lost.Load() == 0 && duplicates == 0 && min(seen.setAside.Load(), seen.outages.Load(), traffic.reruns.Load()) > 0 &&
		after.goroutines <= before.goroutines+goroutineSlack && after.heap <= before.heap+heapSlack, nil
}

// budget returns the nth version of the policy. Every other one hedges, and all outlast the service's outage.
func budget(n int) policy.Budget {
	b := policy.WebRequest()
	b.MaxAttempts, b.Total, b.MaxPause, b.HedgeAfter = 8, 15*time.Second, 10*time.Second, time.Duration(n%2)*50*time.Millisecond
	return b
}

type events struct{ retries, setAside, outages atomic.Int64 }

func (e *events) observer() policy.Observer {
	return policy.Observer{
		OnCall: func(_ context.Context, r policy.Record) { e.retries.Add(int64(r.Retries)) },
		OnReplica: func(_ context.Context, c policy.ReplicaChange) {
			if c.SetAside {
				e.setAside.Add(1)
			}
		},
		OnDependency: func(_ context.Context, c policy.DependencyChange) {
			if c.Down {
				e.outages.Add(1)
			}
		},
	}
}

// every calls f each interval until ctx ends, and returns how often it did.
func every(ctx context.Context, interval time.Duration, f func(n int) error) (n int, err error) {
	for ; err == nil; n++ {
		if clock.Sleep(ctx, interval); ctx.Err() != nil {
			break
		}
		err = f(n)
	}
	return n, err
}
