package keepalive_test

import (
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
)

// recovery is how soon docs/keepalive.md says that a silent connection is replaced.
const recovery = 15 * time.Second

var (
	withPings = map[string]func(*testing.T) *fixture{
		"gRPC":  func(t *testing.T) *fixture { return startGRPC(t, dialWithPings, serverPingOptions()...) },
		"HTTP2": func(t *testing.T) *fixture { return startHTTP2(t, newHTTPClientWithPings) },
	}
	withoutPings = map[string]func(*testing.T) *fixture{
		"gRPC":  func(t *testing.T) *fixture { return startGRPC(t, dialWithoutPings) },
		"HTTP2": func(t *testing.T) *fixture { return startHTTP2(t, newHTTPClientWithoutPings) },
	}
)

// eachProtocol runs a test on a fixture that has made one call, and so has one connection.
func eachProtocol(t *testing.T, starts map[string]func(*testing.T) *fixture, test func(*testing.T, *fixture)) {
	t.Helper()
	for name, start := range starts {
		rig.Bubble(t, name, func(t *testing.T) {
			f := start(t)
			require.NoError(t, f.read())
			synctest.Wait()
			test(t, f)
		})
	}
}

// readEverySecond returns the error of each call. The calls begin half a second from now, so that none begins
// at the same instant as a ping or its timeout.
func (f *fixture) readEverySecond(d time.Duration) []error {
	errs := make([]error, d/time.Second)
	var calls sync.WaitGroup
	for i := range errs {
		time.Sleep(time.Second / 2)
		calls.Go(func() { errs[i] = f.read() })
		time.Sleep(time.Second / 2)
	}
	calls.Wait()
	return errs
}

func TestWithPingsCallsSucceedSoonAfterAConnectionGoesSilent(t *testing.T) {
	eachProtocol(t, withPings, func(t *testing.T, f *fixture) {
		f.silence()
		errs := f.readEverySecond(time.Minute)
		for second, err := range errs {
			if began := time.Duration(second) * time.Second; began < recovery-5*time.Second {
				assert.Error(t, err, "the budget of the call in second %d ends before the connection is closed", second)
			} else {
				// The calls that are waiting when the connection is closed are retried on the new one.
				assert.NoError(t, err, "the call in second %d", second)
			}
		}
		assert.Equal(t, 2, f.dials())
	})
}

func TestWithPingsAConnectionThatGoesSilentWhileIdleCostsNoCall(t *testing.T) {
	eachProtocol(t, withPings, func(t *testing.T, f *fixture) {
		f.silence()
		time.Sleep(recovery)
		synctest.Wait()
		began := time.Now()
		assert.NoError(t, f.read())
		assert.Zero(t, time.Since(began), "the call waited on the silent connection")
		assert.Equal(t, 2, f.dials())
	})
}

func TestWithoutPingsCallsKeepFailingOnASilentConnection(t *testing.T) {
	eachProtocol(t, withoutPings, func(t *testing.T, f *fixture) {
		f.silence()
		for second, err := range f.readEverySecond(3 * time.Minute) {
			require.Error(t, err, "the call in second %d", second)
		}
		assert.Equal(t, 1, f.dials())
	})
}

// healthyUses are ways to use a connection for quietSpell.
var healthyUses = map[string]func(*fixture) error{
	"idle":                func(*fixture) error { time.Sleep(quietSpell); return nil },
	"with a quiet stream": func(f *fixture) error { return f.hold() },
	"busy":                func(f *fixture) error { return errors.Join(f.readEverySecond(quietSpell)...) },
}

func TestPingsDoNotCostAHealthyConnection(t *testing.T) {
	for name, use := range healthyUses {
		t.Run(name, func(t *testing.T) {
			eachProtocol(t, withPings, func(t *testing.T, f *fixture) {
				began := time.Now()
				assert.NoError(t, use(f))
				assert.Equal(t, quietSpell, time.Since(began))
				assert.NoError(t, f.read())
				assert.Equal(t, 1, f.dials())
			})
		})
	}
}

func TestAGRPCServerWithTheDefaultPolicyDropsAClientThatPings(t *testing.T) {
	for _, name := range []string{"idle", "with a quiet stream"} {
		rig.Bubble(t, name, func(t *testing.T) {
			f := startGRPC(t, dialWithPings)
			require.NoError(t, f.read())
			if err := healthyUses[name](f); name != "idle" {
				assert.ErrorContains(t, err, "too_many_pings")
			}
			assert.NoError(t, f.read())
			assert.Greater(t, f.dials(), 1)
		})
	}
}
