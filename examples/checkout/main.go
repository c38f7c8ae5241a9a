// Checkout is a web shop that charges and ships each order once, through lost replies, crashes and moving prices.
// docs/writes.md explains it. Read checkout.go first, and then retries.go and front.go.
//
//	browser ──▶ front ──▶ checkout ──▶ catalog, payments, shipping
//
// This runs everything in one process, and prints the address to open:
//
//	go run ./examples/checkout
//
// Add -database postgres://localhost/scratch to use PostgreSQL instead of memory. That creates the store's tables, and
// one named example_entries.
//
// With a database, each service can run as its own process, as many times as you like. Each prints its address, which
// you give to the service above it:
//
//	checkout -database $DB -run tables
//	checkout -run catalog
//	checkout -database $DB -run payments
//	checkout -database $DB -run shipping
//	checkout -database $DB -run checkout -catalog $C1,$C2 -payments $P1,$P2 -shipping $S1,$S2
//	checkout -run front -checkout $K1,$K2
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/proto/shop"
)

type settings struct {
	run, database string
	port          int
	// Each of these lists the addresses of a service's replicas.
	checkout, catalog, payments, shipping string
}

func main() {
	var s settings
	flag.StringVar(&s.run, "run", "all", "what to run: all, front, checkout, catalog, payments, shipping, or tables to create those")
	flag.StringVar(&s.database, "database", "", "the `URL` of a PostgreSQL database; without it, -run all keeps everything in memory")
	flag.IntVar(&s.port, "port", 0, "the loopback port to listen on; by default the system picks one")
	flag.StringVar(&s.checkout, "checkout", "", "for -run front, the checkout's `addresses`, with commas between them")
	flag.StringVar(&s.catalog, "catalog", "", "for -run checkout, the catalog's `addresses`")
	flag.StringVar(&s.payments, "payments", "", "for -run checkout, the payment service's `addresses`")
	flag.StringVar(&s.shipping, "shipping", "", "for -run checkout, the shipping service's `addresses`")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, s, os.Stdout)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

// run prints the address that it listens on, and serves until ctx ends.
func run(ctx context.Context, s settings, out io.Writer) error {
	if err := s.check(); err != nil {
		return err
	}
	if s.database != "" && s.runs("tables") {
		if err := createTables(ctx, s.database); err != nil || s.run == "tables" {
			return err
		}
	}
	listener, err := net.Listen("tcp", net.JoinHostPort("127.0.0.1", strconv.Itoa(s.port)))
	if err != nil {
		return err
	}
	defer listener.Close() //nolint:errcheck // A server that has stopped has closed it already.
	if _, err := fmt.Fprintln(out, "listening on", s.scheme()+listener.Addr().String()); err != nil {
		return err
	}
	switch s.run {
	case "all":
		return serveAll(ctx, s, listener)
	case "front":
		return serveFront(ctx, s, listener)
	default:
		return serveGRPC(ctx, s, listener)
	}
}

func (s settings) runs(part string) bool { return s.run == part || s.run == "all" }

func (s settings) scheme() string {
	if s.runs("front") {
		return "http://"
	}
	return ""
}

func (s settings) check() error {
	switch s.run {
	case "all", "catalog":
	case "front":
		if s.checkout == "" {
			return errors.New("-run front needs -checkout")
		}
	case "checkout":
		if s.database == "" || s.catalog == "" || s.payments == "" || s.shipping == "" {
			return errors.New("-run checkout needs -database, -catalog, -payments and -shipping")
		}
	case "tables", "payments", "shipping":
		// Replicas with a memory store each would not know one another's keys.
		if s.database == "" {
			return fmt.Errorf("-run %s needs -database", s.run)
		}
	default:
		return fmt.Errorf("-run %q is unknown; -help lists the choices", s.run)
	}
	return nil
}

// serveAll puts the gRPC services on one further port, where they call each other as separate processes would.
func serveAll(ctx context.Context, s settings, web net.Listener) error {
	inner, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	defer inner.Close() //nolint:errcheck // A server that has stopped has closed it already.
	address := inner.Addr().String()
	s.checkout, s.catalog, s.payments, s.shipping = address, address, address, address

	ctx, stop := context.WithCancel(ctx)
	ended := make(chan error)
	go func() { ended <- serveGRPC(ctx, s, inner) }()
	go func() { ended <- serveFront(ctx, s, web) }()
	err = <-ended
	stop()
	return errors.Join(err, <-ended)
}

func serveFront(ctx context.Context, s settings, listener net.Listener) error {
	conn, err := dial(s.checkout, orderBudget)
	if err != nil {
		return err
	}
	defer conn.Close() //nolint:errcheck // It fails only if closed twice.
	server := &http.Server{Handler: newFront(shop.NewCheckoutServiceClient(conn)), ReadHeaderTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { _ = server.Close() }) // A customer who is cut off submits the form again.
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func serveGRPC(ctx context.Context, s settings, listener net.Listener) error {
	data, err := openStorage(ctx, s.database)
	if err != nil {
		return err
	}
	defer data.close()
	options, err := serverOptions(data.store)
	if err != nil {
		return err
	}
	server := grpc.NewServer(options...)
	if s.runs("catalog") {
		shop.RegisterCatalogServiceServer(server, new(catalog))
	}
	if s.runs("payments") {
		shop.RegisterPaymentServiceServer(server, payments{ledger: data.ledger})
	}
	if s.runs("shipping") {
		shop.RegisterShippingServiceServer(server, shipping{ledger: data.ledger})
	}
	if s.runs("checkout") {
		var conns [3]*grpc.ClientConn
		for i, addresses := range []string{s.catalog, s.payments, s.shipping} {
			if conns[i], err = dial(addresses, stepBudget); err != nil {
				return err
			}
			defer conns[i].Close() //nolint:errcheck // It fails only if closed twice.
		}
		shop.RegisterCheckoutServiceServer(server, checkout{
			catalog:  shop.NewCatalogServiceClient(conns[0]),
			payments: shop.NewPaymentServiceClient(conns[1]),
			shipping: shop.NewShippingServiceClient(conns[2]),
		})
	}
	// Serve returns only when the handlers have ended, so none finds its connections or its store closed.
	context.AfterFunc(ctx, server.GracefulStop)
	if err := server.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}
