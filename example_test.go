package retrybudget_test

import (
	"log"
	"net/http"

	"go.opentelemetry.io/otel"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/retrybudget/retrybudget"
)

func ExampleOpen() {
	if err := setUp(http.NewServeMux(), "dns:///ledger:443", grpc.WithTransportCredentials(insecure.NewCredentials())); err != nil {
		log.Fatal(err)
	}
}

func setUp(admin *http.ServeMux, target string, creds grpc.DialOption) error {
	meters := otel.GetMeterProvider()

	svc, err := retrybudget.Open("retry.yaml", retrybudget.WithMeterProvider(meters), retrybudget.WithLimits("org.yaml"))
	if err != nil {
		return err
	}
	defer svc.Close()
	ledger, err := svc.Dial("ledger", target, creds)
	if err != nil {
		return err
	}
	server := grpc.NewServer(svc.ServerOptions()...)
	admin.Handle("/debug/retrybudget", svc.DebugHandler())

	// A real service registers its handlers here, and serves.
	server.Stop()
	return ledger.Close()
}
