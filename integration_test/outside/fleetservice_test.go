package outside

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	oldretry "github.com/grpc-ecosystem/go-grpc-middleware/retry"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	otelprom "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget"
)

// This file is the program that each service of the fleet runs. The test binary becomes it if serviceVariable is set.
//
//	user ─HTTP─▶ gateway ─gRPC─▶ orders ─HTTP─▶ payments ─gRPC─▶ ledger

const serviceVariable = "RETRYBUDGET_TEST_SERVICE"

// reportTakes is how long the one slow endpoint takes.
const reportTakes = 2 * time.Second

// addresses are what a service prints once it listens.
type addresses struct{ Service, Admin string }

// runService serves until its standard input closes, which it does when the test ends in any way.
// next is the address of the service's dependency.
func runService(name, policyFile, next string) error {
	registry := prometheus.NewRegistry()
	exporter, err := otelprom.New(otelprom.WithRegisterer(registry))
	if err != nil {
		return err
	}
	svc, err := retrybudget.Open(policyFile,
		retrybudget.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(exporter))),
		retrybudget.WithLogger(slog.New(slog.NewTextHandler(os.Stderr, nil))),
		retrybudget.WithReloadInterval(50*time.Millisecond),
	)
	if err != nil {
		return err
	}
	defer svc.Close()

	serve, err := programs[name](svc, next)
	if err != nil {
		return err
	}
	admin := http.NewServeMux()
	admin.Handle("/metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	admin.Handle("/debug/retrybudget", svc.DebugHandler())

	ended := make(chan error, 3)
	var at addresses
	for address, serve := range map[*string]serveFunc{&at.Service: serve, &at.Admin: (&http.Server{Handler: admin}).Serve} {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return err
		}
		*address = listener.Addr().String()
		go func() { ended <- serve(listener) }()
	}
	if err := json.NewEncoder(os.Stdout).Encode(at); err != nil {
		return err
	}
	go func() {
		_, err := io.Copy(io.Discard, os.Stdin)
		ended <- err
	}()
	return <-ended
}

type serveFunc func(net.Listener) error

var programs = map[string]func(svc *retrybudget.Service, next string) (serveFunc, error){
	"gateway": gatewayProgram, "orders": ordersProgram, "payments": paymentsProgram, "ledger": ledgerProgram,
}

// gatewayProgram passes /Method?id=… on to orders. It still has its old retries, which repeat writes too.
func gatewayProgram(svc *retrybudget.Service, next string) (serveFunc, error) {
	orders, err := svc.Dial("orders", "passthrough:///"+next, plaintext, grpc.WithChainUnaryInterceptor(oldretry.UnaryClientInterceptor(oldretry.WithMax(3))))
	return forward(svc, orders, "/shop.v1.Orders"), err
}

func ordersProgram(svc *retrybudget.Service, next string) (serveFunc, error) {
	payments, err := svc.Transport("payments", new(http.Transport))
	var placed sync.Map
	server := grpc.NewServer(svc.ServerOptions()...)
	register(server, "shop.v1.Orders", map[string]method{
		"Get": func(ctx context.Context, _ string) error {
			_, err := download(ctx, payments, "http://"+next+"/Get")
			return err
		},
		"Find": func(_ context.Context, id string) error { return status.Errorf(codes.NotFound, "no order %s", id) },
		// Place is a write that fails the first time for each id, so its result shows whether anything retried it.
		"Place": func(_ context.Context, id string) error {
			if _, again := placed.LoadOrStore(id, true); !again {
				return errBroken
			}
			return nil
		},
		"Report": func(ctx context.Context, _ string) error {
			time.Sleep(reportTakes)
			return ctx.Err()
		},
	})
	return server.Serve, err
}

func paymentsProgram(svc *retrybudget.Service, next string) (serveFunc, error) {
	ledger, err := svc.Dial("ledger", "passthrough:///"+next, plaintext)
	return forward(svc, ledger, "/shop.v1.Ledger"), err
}

func ledgerProgram(svc *retrybudget.Service, _ string) (serveFunc, error) {
	server := grpc.NewServer(svc.ServerOptions()...)
	register(server, "shop.v1.Ledger", map[string]method{"Get": func(context.Context, string) error { return nil }})
	return server.Serve, nil
}

// forward calls the method that a request's path names, and answers with the text of the call's error, or with "ok".
func forward(svc *retrybudget.Service, conn *grpc.ClientConn, service string) serveFunc {
	server := &http.Server{Handler: svc.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		result := "ok"
		if err := invoke(r.Context(), conn, service+r.URL.Path, r.FormValue("id")); err != nil {
			w.WriteHeader(http.StatusServiceUnavailable)
			result = err.Error()
		}
		_, _ = fmt.Fprint(w, result) // An error means that the caller has left.
	}))}
	return server.Serve
}
