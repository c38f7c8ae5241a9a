package reload_test

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy/policyfile"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

const service = "retrybudget.testsvc.v1.TestService"

func imported(t *testing.T, config string) []grpc.DialOption {
	t.Helper()
	text, err := policyfile.ImportServiceConfig("config.json", []byte(config), "")
	require.NoError(t, err)
	file, err := policyfile.Parse("retry.yaml", text)
	require.NoError(t, err)
	set, err := file.Dependency(service)
	require.NoError(t, err)
	retry, err := interceptor.New(set)
	require.NoError(t, err)
	return retry.DialOptions()
}

func TestImportedPolicyDoesWhatGRPCDid(t *testing.T) {
	const retry = `"retryPolicy": {"maxAttempts": %d, "initialBackoff": %q, "maxBackoff": "0.1s", "backoffMultiplier": 2, "retryableStatusCodes": [%s]}`
	named := func(method, rest string) string {
		return fmt.Sprintf(`{"name": [{"service": %q, "method": %q}], "timeout": "2s", %s}`, service, method, rest)
	}
	configs := map[string]string{
		"one method":     named("Get", fmt.Sprintf(retry, 4, "0.01s", `"ABORTED"`)),
		"over the cap":   named("", fmt.Sprintf(retry, 9, "0.01s", `"UNAVAILABLE", "DEADLINE_EXCEEDED"`)),
		"tiny back-off":  named("", fmt.Sprintf(retry, 3, "0.0001s", `"UNAVAILABLE"`)),
		"one is exempt":  named("", fmt.Sprintf(retry, 3, "0.01s", `"UNAVAILABLE"`)) + "," + named("Charge", `"waitForReady": false`),
		"a stray space":  named(" Get", fmt.Sprintf(retry, 3, "0.01s", `"UNAVAILABLE"`)),
		"only a timeout": named("", `"waitForReady": false`),
	}
	faults := []retrytest.Fault{
		retrytest.Fail(codes.Unavailable), retrytest.Fail(codes.Aborted), retrytest.Fail(codes.ResourceExhausted),
		retrytest.Fail(codes.DeadlineExceeded), retrytest.PushBack(-1), retrytest.PushBack(50 * ms),
		retrytest.Pass().After(1900 * ms), retrytest.Pass().After(10 * time.Second),
	}
	for name, methods := range configs {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				config := `{"methodConfig": [` + methods + `]}`
				for _, fault := range faults {
					outcome := func(opts ...grpc.DialOption) string {
						server, seen := failing(t, fault)
						client := server.Client(t, opts...)
						_, err := client.Charge(t.Context(), new(testsvc.ChargeRequest))
						return fmt.Sprintln("Get:", status.Code(rig.CallGet(t.Context(), client)), len(seen.Arrivals(rig.Get)),
							"Charge:", status.Code(err), len(seen.Arrivals(rig.Charge)))
					}
					assert.Equal(t, outcome(grpc.WithDefaultServiceConfig(config)), outcome(imported(t, config)...), "%+v", fault)
				}
			})
		})
	}
}

func TestImportedHedgingPolicyHedges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, faults := failing(t, retrytest.Fail(codes.Unavailable))
		client := server.Client(t, imported(t, `{"methodConfig": [{"name": [{"service": "`+service+`"}], "timeout": "2s",
			"hedgingPolicy": {"maxAttempts": 3, "hedgingDelay": "0.02s"}}]}`)...)

		faults.Script(rig.Get, retrytest.Hang(), retrytest.Hang(), retrytest.Pass())
		began := time.Now()
		require.NoError(t, rig.CallGet(t.Context(), client))
		assert.Equal(t, 40*ms, time.Since(began))

		require.Error(t, rig.CallGet(t.Context(), client))
		assert.Len(t, faults.Arrivals(rig.Get), 3+1, "with no nonFatalStatusCodes, every failure is fatal")
	})
}
