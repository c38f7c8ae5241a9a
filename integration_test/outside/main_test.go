package outside

import (
	"context"
	"log"
	"log/slog"
	"os"
	"testing"

	"go.uber.org/goleak"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func TestMain(m *testing.M) {
	if name := os.Getenv(serviceVariable); name != "" {
		if err := runService(name, os.Args[1], os.Args[2]); err != nil {
			log.Fatal(err)
		}
		return
	}
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

func budgetFor(dependency string, defaultSafety policy.Safety) policy.Budget {
	b := policy.WebRequest()
	b.Dependency, b.DefaultSafety = dependency, defaultSafety
	return b
}

func charge(ctx context.Context, c testsvc.TestServiceClient) error {
	_, err := c.Charge(ctx, &testsvc.ChargeRequest{AmountCents: 100})
	return err
}

// get takes no call options, so that it can be passed as a call.
func get(ctx context.Context, c testsvc.TestServiceClient) error { return rig.CallGet(ctx, c) }
