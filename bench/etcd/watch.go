//go:build unix

package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/failover"
	"github.com/retrybudget/retrybudget/policy"
)

const (
	watches, leaderKills = 6, 5
	outage               = 30 * time.Second
)

// watchThroughKills writes one key again and again, so each revision of the store is one event. It fails unless
// every watch gets each revision once and in order.
func watchThroughKills() error {
	members, stop, err := startCluster()
	defer stop()
	if err != nil {
		return err
	}
	budget := policy.ScheduledJob()
	budget.DefaultSafety = policy.Idempotent // A put that is repeated is just one more event.
	retrier, err := policy.NewRetrier(budget, policy.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		return err
	}
	retry, err := interceptor.New(retrier)
	if err != nil {
		return err
	}
	conn, err := dial(members, retry.DialOptions(failover.DialOption(), grpc.WithConnectParams(grpc.ConnectParams{
		Backoff: backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, MaxDelay: 2 * time.Second}, MinConnectTimeout: 5 * time.Second,
	}))...)
	if err != nil {
		return err
	}
	defer conn.Close() //nolint:errcheck // The program is ending.
	if _, err := await(members, isLeader); err != nil {
		return err
	}
	first, err := put(conn)
	if err != nil {
		return err
	}

	ctx, cancel := context.WithCancelCause(context.Background())
	var (
		running sync.WaitGroup
		cursors [watches]atomic.Uint64
		opened  atomic.Int64
		stopped atomic.Bool
	)
	defer running.Wait()
	defer cancel(nil)
	for i := range cursors {
		cursors[i].Store(first)
		running.Go(func() {
			cancel(retrier.Keep(ctx, func(ctx context.Context, progress func()) error {
				opened.Add(1)
				return follow(ctx, conn, &cursors[i], progress)
			}))
		})
	}
	var writer sync.WaitGroup
	writer.Go(func() {
		for ; !stopped.Load(); time.Sleep(10 * time.Millisecond) {
			_, _ = put(conn) // Whether or not it took effect, the revisions stay consecutive.
		}
	})
	err = wreck(members)
	stopped.Store(true)
	writer.Wait()
	last, putErr := put(conn)
	if err := errors.Join(err, putErr); err != nil {
		return err
	}

	for i := range cursors {
		for end := time.Now().Add(time.Minute); cursors[i].Load() != last; time.Sleep(10 * time.Millisecond) {
			if ctx.Err() != nil || time.Now().After(end) {
				return fmt.Errorf("a watch got to revision %d of %d: %w", cursors[i].Load(), last, context.Cause(ctx))
			}
		}
	}
	fmt.Printf("%d watches each got all %d events once and in order, over %d runs, %d leader kills and an outage of %v\n",
		watches, last-first, opened.Load(), leaderKills, outage)
	return nil
}

// put returns the store's revision.
func put(conn *grpc.ClientConn) (uint64, error) {
	const header, revision = 1, 3
	reply := new(emptypb.Empty)
	if err := conn.Invoke(context.Background(), "/etcdserverpb.KV/Put", message(firstField("key")), reply); err != nil {
		return 0, err
	}
	return numbersAt(reply.ProtoReflect().GetUnknown(), header, revision)[0], nil
}

func follow(ctx context.Context, conn *grpc.ClientConn, cursor *atomic.Uint64, progress func()) error {
	const startRevision, events, keyValue, modRevision = 3, 11, 2, 3
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/etcdserverpb.Watch/Watch")
	if err != nil {
		return err
	}
	// RecvMsg has the status if this fails.
	_ = stream.SendMsg(message(firstField(string(slices.Concat(firstField("key"), number(startRevision, cursor.Load()+1))))))
	for {
		response := new(emptypb.Empty)
		if err := stream.RecvMsg(response); err != nil {
			return err
		}
		for _, revision := range numbersAt(response.ProtoReflect().GetUnknown(), events, keyValue, modRevision) {
			if !cursor.CompareAndSwap(revision-1, revision) {
				return fmt.Errorf("revision %d came after %d", revision, cursor.Load())
			}
		}
		progress()
	}
}

// wreck kills the leader several times, and then every member.
func wreck(members []*member) error {
	restart := func(downFor time.Duration, victims ...*member) (err error) {
		time.Sleep(3 * time.Second)
		for _, m := range victims {
			m.kill()
		}
		time.Sleep(downFor)
		for _, m := range victims {
			err = errors.Join(err, m.start())
		}
		return err
	}
	for range leaderKills {
		leader, err := await(members, isLeader)
		if err == nil {
			err = restart(3*time.Second, leader)
		}
		if err != nil {
			return err
		}
	}
	if err := restart(outage, members...); err != nil {
		return err
	}
	_, err := await(members, isLeader)
	time.Sleep(5 * time.Second)
	return err
}
