package loops

import (
	"bufio"
	"errors"
	"io"
	"iter"
	"log"
	"os"
	"time"

	channelz "google.golang.org/grpc/channelz/grpc_channelz_v1"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
)

func check(name string) error {
	_, err := client.Check(ctx, &pb.HealthCheckRequest{Service: name})
	return err
}

func paging(c channelz.ChannelzClient) error {
	for start := int64(0); ; {
		page, err := c.GetServers(ctx, &channelz.GetServersRequest{StartServerId: start})
		if err != nil || page.End {
			return err
		}
		start = page.Server[0].Ref.ServerId
	}
}

func recursivePaging(c channelz.ChannelzClient, start int64) error {
	page, err := c.GetServers(ctx, &channelz.GetServersRequest{StartServerId: start})
	if err != nil || page.End {
		return err
	}
	return recursivePaging(c, start+100)
}

func batchThatContinuesOnError(names []string) {
	for _, name := range names {
		if err := check(name); err != nil {
			continue
		}
		log.Print(name)
	}
}

type node struct {
	name string
	next *node
}

func firstThatWorks(names []string, set map[string]bool, queue chan string, seq iter.Seq[string], lines *bufio.Scanner, list *node) {
	for _, name := range names {
		if check(name) == nil {
			break
		}
	}
	for attempt := range 3 {
		if check(names[attempt%len(names)]) == nil {
			break
		}
	}
	for name := range set {
		if check(name) == nil {
			break
		}
	}
	for name := range queue {
		if check(name) == nil {
			break
		}
	}
	for name := range seq {
		if check(name) == nil {
			break
		}
	}
	for lines.Scan() {
		if check(lines.Text()) == nil {
			break
		}
	}
	for n := list; n != nil; n = n.next {
		if check(n.name) == nil {
			break
		}
	}
	for rest := names; len(rest) > 0; rest = rest[1:] {
		if check(rest[0]) == nil {
			break
		}
	}
}

func endpointPassedOnTheSide(endpoints []string, use func(string)) {
	for _, endpoint := range endpoints {
		use(endpoint)
		if ping() == nil {
			return
		}
	}
}

func endpointCapturedByClosure(names []string) {
	for i := 0; i < len(names); i++ {
		if func() error { return check(names[i]) }() == nil {
			return
		}
	}
}

func recursiveFailover(names []string) error {
	if err := check(names[0]); err == nil || len(names) == 1 {
		return err
	}
	return recursiveFailover(names[1:])
}

func pollingThatToleratesErrors() {
	for {
		reply, err := client.Check(ctx, req)
		if err != nil {
			continue
		}
		if reply.Status == pb.HealthCheckResponse_SERVING {
			return
		}
	}
}

func pollingWithVerifier(verify func(*pb.HealthCheckResponse) error) {
	for {
		if reply, err := client.Check(ctx, req); err == nil && verify(reply) == nil {
			return
		}
	}
}

var errNotFound = errors.New("not found")

func untilItExists() {
	for status.Code(ping()) == codes.NotFound {
	}
	for errors.Is(ping(), errNotFound) {
	}
}

func waitForServer() {
	for ping() != nil {
		time.Sleep(time.Second)
	}
}

func heartbeat(ticker *time.Ticker) {
	failures := 0
	for range ticker.C {
		if ping() == nil {
			failures = 0
		} else if failures++; failures == 3 {
			return
		}
	}
}

func holdsLease() {
	for held := false; ; time.Sleep(time.Second) {
		if held {
			held = ping() == nil
		} else if ping() == nil {
			held = true
		}
	}
}

func worker(jobs chan string) {
	for {
		select {
		case <-ctx.Done():
			return
		case name := <-jobs:
			if check(name) != nil {
				continue
			}
		}
	}
}

func readsStream(stream pb.Health_WatchClient) {
	for {
		if _, err := stream.Recv(); err == io.EOF {
			return
		}
	}
}

func watchesForEver() {
	for {
		stream, err := client.Watch(ctx, req)
		for err == nil {
			_, err = stream.Recv()
		}
	}
}

func backsOffAroundOtherWork() error {
	for {
		if err := ping(); err != nil {
			return err
		}
		if os.Remove("lock") == nil {
			return nil
		}
	}
}

func exitsOnFailure() {
	for {
		err := ping()
		if err == nil {
			return
		}
		log.Fatal(err)
	}
}

func fallsBackOnce() error {
	if check("primary") == nil {
		return nil
	}
	return check("secondary")
}
