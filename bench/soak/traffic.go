package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

const messages = 5

var errWrong = errors.New("the answer is wrong")

var resume = interceptor.Resume(func(req *testsvc.WatchRequest, last *testsvc.WatchResponse) (*testsvc.WatchRequest, bool) {
	req.After = last.GetSequence()
	return req, true
})

type traffic struct {
	client  testsvc.TestServiceClient
	retrier *policy.Retrier
	effects []atomic.Int32

	lost, cancelled, committed, reruns atomic.Int64
}

// run makes calls until they are done or until ends, and returns how many it made.
func (t *traffic) run(until context.Context, calls int) int64 {
	mix := []func(context.Context, int64) error{t.get, t.get, t.get, t.keep, t.charge, t.charge, t.charge, t.watch, t.upload, t.chat}
	var (
		next atomic.Int64
		wg   sync.WaitGroup
	)
	for range callers {
		wg.Go(func() {
			for until.Err() == nil {
				n := next.Add(1) - 1
				if n >= int64(calls) {
					return
				}
				t.call(mix[n%int64(len(mix))], n)
			}
		})
	}
	wg.Wait()
	return min(next.Load(), int64(calls))
}

func (t *traffic) call(call func(context.Context, int64) error, n int64) {
	// Most calls are never cancelled, so that a stream which is left open shows as a leak.
	ctx := context.Background()
	if rand.IntN(50) == 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(ctx)
		defer cancel()
		defer time.AfterFunc(rand.N(2*time.Millisecond), cancel).Stop()
	}
	err := call(ctx, n)
	switch e, gaveUp := errors.AsType[*policy.Error](err); {
	case err == nil:
	case ctx.Err() != nil && (status.Code(err) != codes.Unknown || errors.Is(err, context.Canceled)):
		t.cancelled.Add(1)
	case gaveUp && e.Reason == policy.ReasonCommitted:
		t.committed.Add(1)
	case t.lost.Add(1) <= 10:
		fmt.Printf("call %d: %v\n", n, err)
	}
}

func check(err error, right bool) error {
	if err == nil && !right {
		return errWrong
	}
	return err
}

func (t *traffic) get(ctx context.Context, n int64) error {
	id := strconv.FormatInt(n, 10)
	reply, err := t.client.Get(ctx, &testsvc.GetRequest{Id: id})
	return check(err, reply.GetValue() == id)
}

func (t *traffic) charge(ctx context.Context, n int64) error {
	reply, err := t.client.Charge(ctx, &testsvc.ChargeRequest{AmountCents: n})
	return check(err, reply.GetChargeId() == strconv.FormatInt(n, 10) && t.effects[n].Load() > 0)
}

func (t *traffic) watch(ctx context.Context, _ int64) error {
	stream, err := t.client.Watch(ctx, &testsvc.WatchRequest{Until: messages}, resume)
	if err != nil {
		return err
	}
	return inOrder(stream.Recv)
}

// keep is watch with the cursor in the caller's hands.
func (t *traffic) keep(ctx context.Context, _ int64) error {
	var cursor, runs int64
	err := t.retrier.Keep(ctx, func(ctx context.Context, progress func()) error {
		runs++
		stream, err := t.client.Watch(ctx, &testsvc.WatchRequest{After: cursor, Until: messages})
		for err == nil {
			var m *testsvc.WatchResponse
			m, err = stream.Recv()
			if err = check(err, m.GetSequence() == cursor+1); err == nil {
				cursor++
				progress()
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	})
	t.reruns.Add(max(runs-1, 0))
	return check(err, cursor == messages)
}

func (t *traffic) upload(ctx context.Context, _ int64) error {
	stream, err := t.client.Upload(ctx)
	if err != nil {
		return err
	}
	for range messages {
		_ = stream.Send(&testsvc.UploadRequest{Payload: make([]byte, 100)}) // the receive has the status
	}
	reply, err := stream.CloseAndRecv()
	return check(err, reply.GetMessages() == messages)
}

func (t *traffic) chat(ctx context.Context, _ int64) error {
	stream, err := t.client.Chat(ctx)
	if err != nil {
		return err
	}
	for n := range int64(messages) {
		_ = stream.Send(&testsvc.ChatRequest{Sequence: n + 1}) // the receive has the status
	}
	return errors.Join(stream.CloseSend(), inOrder(stream.Recv))
}

func inOrder[T interface{ GetSequence() int64 }](recv func() (T, error)) error {
	for want := int64(1); ; want++ {
		m, err := recv()
		if errors.Is(err, io.EOF) {
			return check(nil, want == messages+1)
		}
		if err = check(err, m.GetSequence() == want); err != nil {
			return err
		}
	}
}

type footprint struct {
	goroutines int
	heap       uint64
}

// settle measures the process with a connection up and no call in flight.
func (t *traffic) settle() (footprint, error) {
	err := t.get(context.Background(), 0)
	time.Sleep(500 * time.Millisecond)
	runtime.GC()
	runtime.GC() // the second empties the pools
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return footprint{runtime.NumGoroutine(), m.HeapAlloc}, err
}
