package scenario

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// Workers runs 32 workers of one client against a server that is down for 20 s, and returns the arrivals in
// that time. Each worker makes a call, takes 15 ms to fetch its next message, and goes on whatever the result.
func Workers(t rig.TB, stack Stack) int {
	var (
		arrivals atomic.Int64
		back     = time.Now().Add(20 * time.Second)
		wg       sync.WaitGroup
	)
	server := rig.Serve(t, &rig.Service{OnGet: func(context.Context, *testsvc.GetRequest) (_ *testsvc.GetResponse, err error) {
		if time.Now().Before(back) {
			arrivals.Add(1)
			err = errSick
		}
		time.Sleep(answerTime)
		return new(testsvc.GetResponse), err
	}}, stack.Server()...)
	client := server.Client(t, stack.Dial()...)
	for range 32 {
		wg.Go(func() {
			for time.Now().Before(back) {
				_, _ = client.Get(context.Background(), new(testsvc.GetRequest)) // The message goes back to its queue.
				time.Sleep(15 * time.Millisecond)
			}
		})
	}
	wg.Wait()
	return int(arrivals.Load())
}
