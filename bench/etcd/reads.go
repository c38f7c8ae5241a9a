//go:build unix

package main

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/failover"
	"github.com/retrybudget/retrybudget/policy"
)

const (
	reads, every = 6000, time.Second / 200
	stopAfter    = time.Second
	roundRobin   = `"loadBalancingConfig": [{"round_robin": {}}]`
)

// compareReads stops a follower with SIGSTOP, and prints how many serializable reads succeed under each way to retry.
func compareReads() error {
	budget := policy.WebRequest()
	budget.DefaultSafety = policy.Idempotent // This program only reads.
	for _, c := range []struct {
		name   string
		ours   bool
		option grpc.DialOption
	}{
		{"grpc-go, round_robin", false, grpc.WithDefaultServiceConfig(`{` + roundRobin + `, "methodConfig": [{"name": [{}], "timeout": "5s",
			"retryPolicy": {"maxAttempts": 3, "initialBackoff": "0.1s", "maxBackoff": "1s", "backoffMultiplier": 2,
			"retryableStatusCodes": ["UNAVAILABLE", "DEADLINE_EXCEEDED"]}}]}`)},
		{"retrybudget, round_robin", true, grpc.WithDefaultServiceConfig(`{` + roundRobin + `}`)},
		{"retrybudget, failover", true, failover.DialOption()},
	} {
		options := []grpc.DialOption{c.option}
		if c.ours {
			retry, err := interceptor.New(budget, interceptor.WithLogger(slog.New(slog.DiscardHandler)))
			if err != nil {
				return err
			}
			options = retry.DialOptions(options...)
		}
		if err := measure(c.name, options); err != nil {
			return err
		}
	}
	return nil
}

func measure(name string, options []grpc.DialOption) error {
	members, stop, err := startCluster()
	defer stop()
	if err != nil {
		return err
	}
	follower, err := await(members, isFollower)
	if err != nil {
		return err
	}
	conn, err := dial(members, options...)
	if err != nil {
		return err
	}
	defer conn.Close() //nolint:errcheck // Nothing is in flight.

	var (
		calls     sync.WaitGroup
		results   = make([]error, reads)
		latencies = make([]time.Duration, reads)
		start     = time.Now()
	)
	for i := range reads {
		if time.Duration(i)*every == stopAfter {
			if err := follower.process.Process.Signal(syscall.SIGSTOP); err != nil {
				return err
			}
		}
		time.Sleep(time.Until(start.Add(time.Duration(i) * every)))
		calls.Go(func() {
			began := time.Now()
			results[i] = conn.Invoke(context.Background(), "/etcdserverpb.KV/Range", serializableRange(), new(emptypb.Empty))
			latencies[i] = time.Since(began)
		})
	}
	calls.Wait()
	slices.Sort(latencies)
	failed := len(slices.DeleteFunc(results, func(err error) bool { return err == nil }))
	fmt.Printf("%-26s %d of %d reads succeed, p95 %v\n", name, reads-failed, reads, latencies[reads*95/100].Round(time.Millisecond))
	return nil
}

func serializableRange() *emptypb.Empty {
	const serializableField = 7
	return message(firstField("key"), number(serializableField, 1))
}
