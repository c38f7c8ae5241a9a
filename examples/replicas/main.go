// Replicas starts three servers on loopback, one of which hangs, and prints how calls to them fare: with
// grpc-go's own retry, and with retrybudget and failover.
package main

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/failover"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

const calls, every = 600, 5 * time.Millisecond

// Both clients make three attempts within 2 s. grpc-go has no timeout for one attempt, so a hung one takes all of that.
const stockConfig = `{"loadBalancingConfig": [{"round_robin": {}}], "methodConfig": [{"name": [{}], "timeout": "2s",
	"retryPolicy": {"maxAttempts": 3, "initialBackoff": "0.1s", "maxBackoff": "1s", "backoffMultiplier": 2,
	"retryableStatusCodes": ["UNAVAILABLE", "DEADLINE_EXCEEDED"]}}]}`

func main() {
	stock, ours, err := compare()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%d calls to three replicas, of which one hangs:\n", calls)
	fmt.Printf("%-24s%10s%10s%10s%10s\n", "", "succeed", "p50", "p90", "p99")
	stock.print("grpc-go's retry")
	ours.print("retrybudget, failover")
}

func compare() (stock, ours result, err error) {
	var replicas []resolver.Address
	for i := range 3 {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return stock, ours, err
		}
		server := grpc.NewServer() //retryvet:ignore both clients must meet the same plain servers
		testsvc.RegisterTestServiceServer(server, service{hung: i == 0})
		go server.Serve(listener) //nolint:errcheck // It ends with Stop.
		defer server.Stop()
		replicas = append(replicas, resolver.Address{Addr: listener.Addr().String()})
	}

	budget := policy.WebRequest()
	budget.Total, budget.AttemptTimeout = 2*time.Second, 300*time.Millisecond
	retry, err := interceptor.New(budget, interceptor.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		return stock, ours, err
	}
	//retryvet:ignore this is grpc-go's own retry, which the example measures
	if stock, err = offer(replicas, grpc.WithDefaultServiceConfig(stockConfig)); err != nil {
		return stock, ours, err
	}
	ours, err = offer(replicas, retry.DialOptions(failover.DialOption())...)
	return stock, ours, err
}

type result struct {
	succeeded int
	// latencies are sorted, and include those of the calls that failed.
	latencies []time.Duration
}

func offer(replicas []resolver.Address, options ...grpc.DialOption) (result, error) {
	// A real program would dial a name that resolves to every replica, such as "dns:///orders:443".
	addresses := manual.NewBuilderWithScheme("replicas")
	addresses.InitialState(resolver.State{Addresses: replicas})
	conn, err := grpc.NewClient("replicas:///", append(options, grpc.WithResolvers(addresses), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		return result{}, err
	}
	defer conn.Close() //nolint:errcheck // Nothing is in flight.
	client := testsvc.NewTestServiceClient(conn)

	var (
		wg        sync.WaitGroup
		succeeded atomic.Int32
		latencies = make([]time.Duration, calls)
	)
	for i := range calls {
		wg.Go(func() {
			began := time.Now()
			if _, err := client.Get(context.Background(), new(testsvc.GetRequest)); err == nil {
				succeeded.Add(1)
			}
			latencies[i] = time.Since(began)
		})
		time.Sleep(every)
	}
	wg.Wait()
	slices.Sort(latencies)
	return result{int(succeeded.Load()), latencies}, nil
}

func (r result) print(name string) {
	at := func(percent int) time.Duration { return r.latencies[calls*percent/100].Round(100 * time.Microsecond) }
	fmt.Printf("%-24s%9.1f%%%10v%10v%10v\n", name, 100*float64(r.succeeded)/calls, at(50), at(90), at(99))
}

type service struct {
	testsvc.UnimplementedTestServiceServer
	hung bool
}

func (s service) Get(ctx context.Context, _ *testsvc.GetRequest) (*testsvc.GetResponse, error) {
	if s.hung {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	return new(testsvc.GetResponse), nil
}
