// Payments makes charges that take effect exactly once, on PostgreSQL: through a lost reply, and
// through a resubmission to a server that has been replaced.
//
//	DATABASE_URL=postgres://localhost/scratch go run ./examples/payments
//
// It creates the store's tables, and one named example_ledger, in that database.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"net"
	"os"

	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/idempotency/pgstore"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func main() {
	if err := run(context.Background(), os.Getenv("DATABASE_URL")); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, database string) error {
	if database == "" {
		return errors.New("set DATABASE_URL to a PostgreSQL database in which this example may create tables")
	}
	pool, err := pgxpool.New(ctx, database)
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := pgstore.Migrate(ctx, pool); err != nil {
		return err
	}
	if _, err := pool.Exec(ctx, createLedger); err != nil {
		return err
	}
	account := rand.Text()

	// A Confirmed call is retried once the server has shown, by an answer, that it keeps keys durably.
	fmt.Println("Two orders. The reply to the second is lost, and the client retries.")
	faults := new(retrytest.Injector)
	faults.Script(testsvc.TestService_Charge_FullMethodName, retrytest.Pass(), retrytest.LoseReply())
	if err := session(ctx, pool, faults, account, "order-1", "order-2"); err != nil {
		return err
	}
	fmt.Println("The server is replaced, and the first order is submitted again.")
	if err := session(ctx, pool, new(retrytest.Injector), account, "order-1"); err != nil {
		return err
	}

	var charges int
	if err := pool.QueryRow(ctx, `SELECT count(*) FROM example_ledger WHERE account = $1`, account).Scan(&charges); err != nil {
		return err
	}
	fmt.Println("Charges in the ledger:", charges)
	return nil
}

// session starts a server, pays for the orders, and stops it.
func session(ctx context.Context, pool *pgxpool.Pool, faults *retrytest.Injector, account string, orders ...string) error {
	store, err := pgstore.New(pool)
	if err != nil {
		return err
	}
	defer store.Close()
	once, err := idempotency.UnaryServerInterceptor(store, idempotency.OneTenant)
	if err != nil {
		return err
	}
	signals, err := interceptor.NewServer()
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	// The injector stands in for a bad network. A real server has only the other two.
	server := grpc.NewServer(faults.ServerOptions(signals.ServerOptions(grpc.ChainUnaryInterceptor(once))...)...)
	testsvc.RegisterTestServiceServer(server, ledger{pool: pool})
	go server.Serve(listener) //nolint:errcheck // it ends with GracefulStop
	defer server.GracefulStop()
	return pay(ctx, listener.Addr().String(), account, orders)
}

func pay(ctx context.Context, address, account string, orders []string) error {
	budget := policy.MessageHandler()
	budget.Dependency, budget.DefaultSafety = "ledger", policy.Confirmed
	retry, err := interceptor.New(budget)
	if err != nil {
		return err
	}
	conn, err := grpc.NewClient("passthrough:///"+address, retry.DialOptions(grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		return err
	}
	defer conn.Close() //nolint:errcheck // every call has ended

	for _, order := range orders {
		var trailer metadata.MD
		reply, err := testsvc.NewTestServiceClient(conn).Charge(ctx, &testsvc.ChargeRequest{Account: account, AmountCents: 1999},
			idempotency.Key(account+"/"+order), grpc.Trailer(&trailer))
		if err != nil {
			return err
		}
		fmt.Printf("  %s: %s, replayed: %t\n", order, reply.GetChargeId(), len(trailer.Get("idempotent-replayed")) > 0)
	}
	return nil
}
