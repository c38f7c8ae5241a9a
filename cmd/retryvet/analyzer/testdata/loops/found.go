package loops

import (
	"context"
	"errors"
	"io"
	"iter"
	"log"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
)

var (
	ctx    context.Context
	client pb.HealthClient
	req    *pb.HealthCheckRequest
)

func ping() error {
	_, err := client.Check(ctx, req)
	return err
}

func breakOnSuccess() {
	for i := 0; i < 3; i++ {
		if _, err := client.Check(ctx, req); err == nil { // want `^loop: client.Check makes a gRPC call and is repeated when it fails.*policy.Do$`
			break
		}
	}
}

func continueOnError() error {
	for range 3 {
		if err := ping(); err != nil { // want `loop: ping`
			continue
		}
		return nil
	}
	return errors.New("gave up")
}

func whileError() {
	err := ping()
	for err != nil {
		err = ping() // want `loop:`
	}
}

func callInPostStatement() {
	for err := ping(); err != nil; err = ping() { // want `loop:`
		time.Sleep(time.Second)
	}
}

func flag() {
	for done := false; !done; {
		if ping() == nil { // want `loop:`
			done = true
		}
	}
}

func jump() {
again:
	if ping() != nil { // want `loop:`
		goto again
	}
}

func recursive(name string, left int) error {
	_, err := client.Check(ctx, &pb.HealthCheckRequest{Service: name}) // want `loop:`
	if err != nil && left > 0 {
		return recursive(name, left-1)
	}
	return err
}

func recursiveClosure() {
	var try func()
	try = func() {
		if ping() != nil { // want `loop:`
			go try()
		}
	}
	try()
}

func selectWithTimer(timer *time.Timer) {
	for delay := time.Second; ; delay *= 2 {
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
			if ping() == nil { // want `loop:`
				return
			}
			timer.Reset(delay)
		}
	}
}

func tableOfDelays() {
	for _, delay := range []time.Duration{1, 2, 4} {
		time.Sleep(delay)
		if ping() == nil { // want `loop:`
			return
		}
	}
}

func iterator(attempts iter.Seq[int]) error {
	for range attempts {
		if ping() == nil { // want `loop:`
			return nil
		}
	}
	return errors.New("gave up")
}

func switchOnCode() error {
	for {
		switch err := ping(); status.Code(err) { // want `loop:`
		case codes.Unavailable, codes.Aborted:
		default:
			return err
		}
	}
}

func fromError() {
	for {
		if s, ok := status.FromError(ping()); !ok || s.Code() != codes.ResourceExhausted { // want `loop:`
			return
		}
	}
}

var retryCodes = []codes.Code{codes.Unavailable}
var retryable = map[codes.Code]bool{codes.Unavailable: true}

func listOfCodes() {
	for slices.Contains(retryCodes, status.Code(ping())) { // want `loop:`
	}
	for retryable[status.Code(ping())] { // want `loop:`
	}
}

func settled(err error) bool { return status.Code(err) != codes.Unavailable }

func ownPredicate() {
	for !settled(ping()) { // want `loop:`
	}
}

func errorsIs() {
	for errors.Is(ping(), context.DeadlineExceeded) { // want `loop:`
	}
}

func capturedError() (err error) {
	defer func() { log.Print(err) }()
	for range 3 {
		if err = ping(); err == nil { // want `loop:`
			return
		}
	}
	return
}

func twoCallsGiveOneFinding() {
	for {
		if ping() != nil { // want `loop:`
			continue
		}
		if ping() == nil {
			return
		}
	}
}

func retryInsideBatch(names []string) {
	for _, name := range names {
		for range 3 {
			if _, err := client.Check(ctx, &pb.HealthCheckRequest{Service: name}); err == nil { // want `loop:`
				break
			}
		}
	}
}

func retryAroundFailover(replicas []pb.HealthClient) {
	for range 3 {
		for _, replica := range replicas {
			if _, err := replica.Check(ctx, req); err == nil { // want `loop:`
				return
			}
		}
	}
}

func try(attempt int) error { return ping() }

func passesTheAttempt() {
	for i := range 3 {
		if try(i) == nil { // want `loop:`
			return
		}
	}
}

func methodValue() {
	check := client.Check
	for {
		if _, err := check(ctx, req); err == nil { // want `loop:`
			return
		}
	}
}

func closurePerAttempt() {
	for {
		err := func() error { // want `loop: this function makes`
			ctx, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			_, err := client.Check(ctx, req)
			return err
		}()
		if err == nil {
			return
		}
	}
}

func inGoroutine(g *errgroup.Group) {
	g.Go(func() error {
		for ping() != nil { // want `loop:`
		}
		return nil
	})
}

func aroundGroup() {
	for {
		var g errgroup.Group
		g.Go(ping)
		if g.Wait() == nil { // want `loop: g.Wait`
			return
		}
	}
}

type checker interface {
	Check(context.Context, *pb.HealthCheckRequest, ...grpc.CallOption) (*pb.HealthCheckResponse, error)
}

func narrowInterface[C checker](c C) {
	for {
		if _, err := c.Check(ctx, req); err == nil { // want `loop:`
			return
		}
	}
}

func interceptor(ctx context.Context, method string, in, out any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	for invoke(ctx, method, in, out, cc, opts...) != nil { // want `loop:`
	}
	return nil
}

func checksTheReplyToo() {
	for {
		if reply, err := client.Check(ctx, req); reply != nil && err == nil { // want `loop:`
			return
		}
	}
}

func reopensBrokenStream() error {
	for {
		stream, err := client.Watch(ctx, req) // want `loop:.*Retrier.Keep`
		if err != nil {
			return err
		}
		for err == nil {
			_, err = stream.Recv()
		}
		if err == io.EOF {
			return nil
		}
	}
}
