// Quickstart starts a gRPC server on loopback, and shows what a client does about its failures.
package main

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func main() {
	if err := run(context.Background(), log.New(os.Stdout, "", 0)); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, out *log.Logger) error {
	server := new(shop)
	addr, stop, err := serve(server)
	if err != nil {
		return err
	}
	defer stop()

	budget := policy.Within(5 * time.Second) // up to 3 attempts within 5 s
	// Within retries a write only once its server has shown a durable store. We know that this one deduplicates.
	charges := budget
	charges.Method, charges.Safety = testsvc.TestService_Charge_FullMethodName, policy.Keyed
	budgets, err := policy.NewSet(budget, charges)
	if err != nil {
		return err
	}
	retry, err := interceptor.New(budgets,
		interceptor.WithLogger(slog.New(slog.DiscardHandler)), // the observer tells the story instead
		interceptor.WithObserver(policy.Observer{OnAttempt: func(_ context.Context, r policy.Record) {
			out.Print(describe(r))
		}}))
	if err != nil {
		return err
	}
	conn, err := grpc.NewClient(addr, retry.DialOptions(grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		return err
	}
	defer conn.Close() //nolint:errcheck // the program is ending
	client := testsvc.NewTestServiceClient(conn)

	for _, scene := range []struct{ title, id string }{
		{"A blip is ridden out", "blip"},
		{"The server says to wait 700 ms, and is obeyed", "busy"},
		{"A permanent error is left alone", "missing"},
		{"An outage exhausts the budget", "outage"},
	} {
		out.Print(scene.title)
		if reply, err := client.Get(ctx, &testsvc.GetRequest{Id: scene.id}); err != nil {
			out.Printf("  => %v\n\n", err)
		} else {
			out.Printf("  => %s\n\n", reply.GetValue())
		}
	}

	out.Print("A charge's reply is lost, and its key keeps the retry from charging again")
	reply, err := client.Charge(ctx, &testsvc.ChargeRequest{Account: "acct-7", AmountCents: 1999})
	if err != nil {
		return err
	}
	out.Printf("  => %s; charges made: %d", reply.GetChargeId(), server.charges.Load())
	return nil
}

func describe(r policy.Record) string {
	line := fmt.Sprintf("  attempt %d  %-12s %s (%s)", r.Attempt, r.StatusCode, r.Decision, r.Reason)
	if r.Decision == policy.Retry {
		line += " in " + r.Delay.Round(time.Millisecond).String()
	}
	return line
}
